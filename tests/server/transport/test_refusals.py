"""A bad update is refused with its sender named, and the round goes on."""

import math
import struct
from dataclasses import replace

import numpy as np
import pytest

from fedsieve_common.errors import RunError, TaskError
from fedsieve_common.messages import Failure
from fedsieve_common.wire.frames import CHUNK_BYTES
from fedsieve_proto import fedsieve_pb2 as pb
from tests.support import toy
from tests.support.stage import asynchronous, staged, until


def with_first_part(change):
    return lambda update: replace(update, parts=(change(update.parts[0]), *update.parts[1:]))


def refusals(records):
    return [(refusal["worker"], refusal["kind"]) for record in records for refusal in record["refused"]]


SPOILERS = {
    "nan": (with_first_part(lambda part: struct.pack("<f", math.nan) + part[4:]), "malformed"),
    "infinity": (with_first_part(lambda part: struct.pack("<f", math.inf) + part[4:]), "malformed"),
    "short": (with_first_part(lambda part: part[:-4]), "malformed"),
    "one part": (lambda update: replace(update, parts=update.parts[:1]), "malformed"),
    "long": (with_first_part(lambda part: part * 3), "oversized"),
    "many chunks": (with_first_part(lambda part: bytes(3 * CHUNK_BYTES)), "oversized"),
    "buffers that it has not": (lambda update: replace(update, buffers=b"\x01"), "malformed"),
    "nan metric": (lambda update: replace(update, metrics={"loss": math.nan}), "malformed"),
    "own failure": (lambda update: Failure("\x1b[2Jforged\nline", fatal=False), "failed"),
}


@pytest.mark.parametrize("scheme", ["subspace", "none"])
@pytest.mark.parametrize("case", SPOILERS)
@asynchronous
async def test_a_spoilt_update_is_refused_and_its_sender_may_try_next_round(tmp_path, case, scheme):
    spoil, kind = SPOILERS[case]
    async with staged(tmp_path, workers=4, rounds=2, compression={"scheme": scheme}) as stage:
        stage.join_honest(3)
        scripted = await stage.scripted("mallory")
        await scripted.send(spoil(await scripted.next_update()))
        await scripted.behave()
        first, second = await stage.finished()
    assert refusals([first, second]) == [("mallory", kind)]
    assert first["refused"][0]["reason"].isprintable()
    assert first["workers"] == ["honest-0", "honest-1", "honest-2"]
    assert "mallory" in second["workers"]
    assert np.isfinite(stage.replica.weights).all()


@pytest.mark.parametrize(
    ("raw", "kind"),
    [
        (b"\xff\xff\xff", "malformed"),
        (pb.Frame(body=b"stray").SerializeToString(), "malformed"),
        (pb.Frame(step=pb.Step(round=1)).SerializeToString(), "malformed"),
        (pb.Frame(update=pb.Update(round=1), remaining=2**60).SerializeToString(), "oversized"),
        (pb.Frame(update=pb.Update(round=1), body=bytes(2 * CHUNK_BYTES)).SerializeToString(), "oversized"),
    ],
    ids=["not protobuf", "no header", "wrong kind", "huge claim", "unchunked"],
)
@asynchronous
async def test_a_bad_frame_is_refused_by_name(tmp_path, raw, kind):
    async with staged(tmp_path, workers=4, rounds=1) as stage:
        stage.join_honest(3)
        scripted = await stage.scripted("mallory")
        await scripted.next_update()
        await scripted.call.write(raw)
        await until(lambda: stage.round == 1)
        stage.transport.give_up_on("mallory", "the test is over")
        await scripted.channel.close()
        assert refusals(await stage.finished()) == [("mallory", kind)]


@asynchronous
async def test_the_first_of_two_answers_stands(tmp_path):
    async with staged(tmp_path, workers=2, rounds=1) as stage:
        twice, other = await stage.scripted("twice"), await stage.scripted("other")
        update = await twice.next_update()
        await twice.send(update)
        await twice.send(update)
        await until(lambda: stage.transport.sessions["twice"].traffic.up > 2 * update.size)
        stage.spawn(twice.behave())
        await other.behave()
        records = await stage.finished()
    assert records[0]["workers"] == ["twice", "other"]
    assert refusals(records) == [("twice", "duplicate")]


@asynchronous
async def test_a_deadline_closes_the_round_and_the_late_answer_is_refused(tmp_path):
    async with staged(tmp_path, workers=3, rounds=10**6, deadline=1) as stage:
        stage.join_honest(2)
        scripted = await stage.scripted("frozen")
        update = await scripted.next_update()
        await until(lambda: stage.round >= 3)
        await scripted.send(update)
        stage.spawn(scripted.behave())
        await until(lambda: "frozen" in stage.coordinator.totals.last["workers"])
        stage.finish_soon()
        records = await stage.finished()
    assert records[0]["missing"] == ["frozen"]
    assert records[1]["missing"] == []
    assert refusals(records) == [("frozen", "late")]


@asynchronous
async def test_no_claim_of_a_worker_changes_its_weight(tmp_path):
    digests = []
    for run, claims in enumerate([{}, {"samples": 1e12}, {"samples": 0}, {"samples": -1}]):
        async with staged(tmp_path / str(run), workers=3, rounds=1) as stage:
            stage.join_honest(2)
            scripted = await stage.scripted("boaster")
            await scripted.send(replace(await scripted.next_update(), metrics=claims))
            await scripted.behave()
            (record,) = await stage.finished()
        assert "boaster" in record["workers"]
        digests.append(record["digest"])
    assert len(set(digests)) == 1


@asynchronous
async def test_a_wrong_model_is_refused_at_joining_with_the_first_tensor_that_differs(tmp_path):
    async with staged(tmp_path, workers=2, rounds=1, join_wait=0) as stage:
        with pytest.raises(TaskError, match=r"0\.weight \[65, 16\].*0\.weight \[64, 16\]"):
            await stage.join(stage.invite("wide"), toy.wider)
        stage.join_honest(1)
        (record,) = await stage.finished()
    assert refusals([record]) == [("wide", "failed")]
    assert "0.weight [65, 16]" in record["refused"][0]["reason"]


@asynchronous
async def test_a_round_that_cannot_reach_its_quorum_fails_the_run_with_the_cause(tmp_path):
    async with staged(tmp_path, workers=2, quorum=2) as stage:
        (honest,) = stage.join_honest(1)
        scripted = await stage.scripted("mallory")
        await scripted.next_update()
        await scripted.send(Failure("out of memory", fatal=False))
        await scripted.behave()
        for ending in (stage.run, honest):
            with pytest.raises(RunError, match="mallory: out of memory"):
                await ending
