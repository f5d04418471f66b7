"""Workers join late, leave, return and fall out of step."""

import asyncio
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from fedsieve_common.errors import RunError
from fedsieve_common.wire.frames import CHUNK_BYTES, answer_message
from fedsieve_server.membership import Roster
from tests.support import toy
from tests.support.relay import Relay
from tests.support.stage import asynchronous, staged, until

OPEN_ENDED = 10**6


def booked(records, name, kind):
    return sum(record["ledger"].get(name, {}).get(kind, 0) for record in records)


def in_step(stage, name):
    return stage.workers[name].trainer.replica.version() == stage.replica.version()


async def takes_part(stage, name):
    await until(lambda: stage.coordinator.totals.last and name in stage.coordinator.totals.last["workers"])


@pytest.mark.parametrize(("absence", "downloads"), [(2, 0), (80, 1)])
@asynchronous
async def test_a_returning_worker_gets_steps_or_a_snapshot_whichever_is_smaller(tmp_path, absence, downloads):
    async with staged(tmp_path, workers=2, rounds=absence + 3) as stage:
        invite = stage.invite("returner")
        away = stage.join(invite)
        pacer = await stage.scripted("pacer")
        await pacer.send(await pacer.next_update())
        update = await pacer.next_update()
        await until(lambda: stage.workers["returner"].trainer.replica.round == 1)
        away.cancel()
        for _ in range(absence):
            await pacer.send(update)
            update = await pacer.next_update()
        back = stage.join(invite)
        await until(lambda: "returner" in stage.transport.idle())
        await pacer.send(update)
        await asyncio.gather(pacer.behave(), back)
        records = await stage.finished()
    snapshot, step = stage.replica.snapshot_size, stage.coordinator.store.last_step_size
    assert (absence * step > snapshot) == bool(downloads)
    assert booked(records, "returner", "model_down") == downloads * snapshot
    assert "returner" in records[-1]["workers"]
    assert in_step(stage, "returner")


@asynchronous
async def test_a_worker_that_joins_during_aggregation_takes_part_later(tmp_path):
    loop, evaluating, joined = asyncio.get_running_loop(), asyncio.Event(), asyncio.Event()

    def evaluate(model):
        loop.call_soon_threadsafe(evaluating.set)
        asyncio.run_coroutine_threadsafe(joined.wait(), loop).result()
        return {}

    async with staged(tmp_path, replace(toy.task, evaluate=evaluate), workers=2, join_wait=0) as stage:
        stage.join_honest(1)
        await evaluating.wait()
        late = stage.join(stage.invite("late"))
        await until(lambda: "late" in stage.transport.idle())
        joined.set()
        await late
        records = await stage.finished()
    assert ["late" in record["workers"] for record in records] == [False, True, True]
    assert in_step(stage, "late")


@asynchronous
async def test_a_replica_that_goes_wrong_is_resynchronised(tmp_path):
    async with staged(tmp_path, workers=2, quorum=2, rounds=OPEN_ENDED) as stage:
        workers = stage.join_honest(2)
        await until(lambda: stage.round >= 2)
        stage.workers["honest-1"].trainer.replica.weights[5] += 1e-3
        stage.finish_soon()
        await asyncio.gather(*workers)
        records = await stage.finished()
    assert booked(records, "honest-1", "model_down") == stage.replica.snapshot_size
    assert booked(records, "honest-0", "model_down") == 0
    assert in_step(stage, "honest-1")


@asynchronous
async def test_a_worker_that_dies_mid_upload_does_not_hold_the_round(tmp_path):
    task = replace(toy.task, model=lambda: toy.mlp(30_000))
    async with staged(tmp_path, task, workers=2, rounds=1, compression={"scheme": "none"}) as stage:
        stage.join_honest(1)
        scripted = await stage.scripted("dying")
        await scripted.call.write(next(answer_message(await scripted.next_update()).frames()))
        await until(lambda: stage.transport.sessions["dying"].traffic.payload_up == CHUNK_BYTES)
        await scripted.channel.close()
        stage.transport.give_up_on("dying", "the test is over")
        (record,) = await stage.finished()
    assert (record["workers"], record["missing"]) == (["honest-0"], ["dying"])


@asynchronous
async def test_a_model_over_the_message_limit_streams_both_ways(tmp_path):
    task = replace(toy.task, model=lambda: toy.mlp(60_000))
    other_start = replace(task, model=lambda: (torch.rand(1), toy.mlp(60_000))[1])
    settings = {"workers": 1, "rounds": 2, "compression": {"scheme": "none"}, "training": {"lr": 1e-4}}
    async with staged(tmp_path, task, **settings) as stage:
        await stage.join(stage.invite("big"), other_start)
        records = await stage.finished()
    for kind in ("payload_up", "payload_down", "model_down"):
        assert records[0]["ledger"]["big"][kind] > 4 << 20
    assert in_step(stage, "big")


@asynchronous
async def test_frozen_tensors_travel_only_to_a_worker_that_has_others(tmp_path):
    def model(shift):
        module = toy.mlp()
        module[0].requires_grad_(False).weight.add_(shift)
        return module

    async with staged(tmp_path, replace(toy.task, model=lambda: model(0)), workers=2) as stage:
        odd = stage.join(stage.invite("odd"), replace(toy.task, model=lambda: model(1)))
        await asyncio.gather(odd, *stage.join_honest(1))
        records = await stage.finished()
    assert booked(records, "odd", "model_down") == 4 * (16 * 64 + 64)
    assert booked(records, "honest-0", "model_down") == 0
    assert torch.equal(stage.workers["odd"].trainer.model[0].weight, stage.coordinator.model.module[0].weight)


@asynchronous
async def test_per_round_samples_a_cohort_and_a_worker_outside_it_can_save_the_final_model(tmp_path):
    async with staged(tmp_path, workers=8, per_round=3, rounds=12) as stage:
        await asyncio.gather(*(stage.join(stage.invite(name), save_to=tmp_path / name) for name in "abcdefgh"))
        records = await stage.finished()
    assert {len(record["workers"]) for record in records} == {3}
    assert len({name for record in records for name in record["workers"]}) >= 7
    final = load_file(stage.folder.model)
    for name in "abcdefgh":
        assert all(torch.equal(tensor, final[key]) for key, tensor in load_file(tmp_path / name).items())


@asynchronous
async def test_a_revoked_worker_is_cut_off_and_a_new_one_takes_its_site(tmp_path):
    async with staged(tmp_path, workers=2, rounds=OPEN_ENDED) as stage:
        stage.join_honest(1)
        invite = stage.invite("leaver")
        leaver = stage.join(invite)
        await takes_part(stage, "leaver")
        Roster(stage.folder).revoke("leaver")
        for attempt in (lambda: leaver, lambda: stage.join(invite)):
            with pytest.raises(RunError, match="the invite of leaver was revoked"):
                await attempt()
        heir = stage.invite("heir")
        stage.join(heir)
        await takes_part(stage, "heir")
    assert heir.site == invite.site


@asynchronous
async def test_unknown_and_duplicate_identities_are_refused(tmp_path):
    async with staged(tmp_path, workers=2) as stage:
        scripted = await stage.scripted("original")
        with pytest.raises(RunError, match="the credential is unknown"):
            await stage.join(scripted.invite.model_copy(update={"credential": "x" * 43}))
        with pytest.raises(RunError, match="original is connected already"):
            await stage.join(scripted.invite)
        stage.join_honest(1)
        await scripted.behave()
        assert "original" in (await stage.finished())[-1]["workers"]


@asynchronous
async def test_a_worker_refuses_a_coordinator_that_its_invite_does_not_name(tmp_path):
    async with staged(tmp_path / "ours", workers=1) as ours, staged(tmp_path / "other", workers=1) as other:
        with pytest.raises(RunError, match="not the coordinator that this invite names"):
            await ours.join(ours.invite("site").model_copy(update={"address": other.address}))


@asynchronous
async def test_a_dead_link_is_noticed_at_both_ends_and_the_worker_comes_back(tmp_path):
    async with staged(tmp_path, workers=2, rounds=OPEN_ENDED, deadline=600, network={"keepalive": 3}) as stage:
        with Relay(stage.address) as relay:
            stage.join_honest(1)
            stage.join(stage.invite("far").model_copy(update={"address": relay.address}), keepalive=6)
            await takes_part(stage, "far")
            relay.silence()
            await until(lambda: "far" not in stage.coordinator.totals.last["workers"])
            await takes_part(stage, "far")
