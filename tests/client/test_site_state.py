"""A site's state outlives rounds and processes, and its randomness is its own."""

import math
import random
import time
from dataclasses import replace

import pytest
import torch

import fedsieve
from fedsieve import FedsieveError
from fedsieve_client.site_state import SiteFolder
from fedsieve_client.training import Trainer
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.loading import load_config
from fedsieve_common.errors import StoreError
from fedsieve_common.messages import Job
from fedsieve_common.model.user_code import seed_generators
from tests.support import toy
from tests.support.own_model import same_weights, simulate
from tests.support.processes import history, wait_until


def outcomes(records):
    return [(record["digest"], record["sites"]) for record in records]


def assert_counts_every_call(reported):
    """A whole round reports the next count, and a split one the mean of the next two."""
    count = 0
    for mean in reported:
        assert mean in (count + 1, count + 1.5)
        count = math.ceil(mean)


def test_state_is_the_same_in_one_process_in_several_over_grpc_and_after_a_resume(tmp_path):
    alone = simulate(toy.remembering, rounds=6)
    last = alone.history[-1]["sites"]["worker-1"]
    assert_counts_every_call([record["sites"]["worker-1"]["calls"] for record in alone.history])
    assert last["lr"] == pytest.approx(0.01 * 0.999**30)
    simulate(toy.remembering, rounds=3, out=tmp_path, processes=2)
    settings = {"workers": 3, "training": {"steps": 5, "lr": 0.1}, "progress": False}
    resumed = fedsieve.run(toy.remembering, rounds=6, out=tmp_path, **settings)
    assert outcomes(resumed.history) == outcomes(alone.history)
    torch.testing.assert_close(resumed.local, alone.local, rtol=0, atol=0)


def test_a_site_keeps_its_state_through_the_rounds_that_it_sits_out():
    records = simulate(toy.remembering, rounds=12, workers=8, per_round=3).history
    for site in range(8):
        calls = [record["sites"][name]["calls"] for record in records if (name := f"worker-{site}") in record["sites"]]
        assert_counts_every_call(calls)


def test_the_optimizer_s_state_is_kept_unless_the_config_says_otherwise():
    def trained(rounds, **training):
        return simulate(toy.task, rounds=rounds, training={"momentum": 0.9} | training).model

    assert same_weights(trained(1), trained(1, keep_optimizer=False))
    assert not same_weights(trained(2), trained(2, keep_optimizer=False))


def test_state_that_cannot_be_stored_is_refused():
    task = replace(toy.task, train=lambda model, batches: batches.site.state.update(rest=iter(batches)))
    with pytest.raises(FedsieveError, match=r"site\.state holds something that cannot be stored"):
        simulate(task)


def test_kills_of_workers_and_coordinator_at_random_instants_give_the_undisturbed_result(shell):
    generator = random.Random(2)
    shell.configure(rounds=10**6, workers=3, extra="quorum = 3", task="remembering")

    def join(invite, folder):
        return shell.join(invite, "--state", shell.folder / folder / invite.stem, task="remembering")

    invites = [shell.invite(f"worker-{site}") for site in range(3)]
    workers, coordinator = [join(invite, "disturbed") for invite in invites], shell.start("serve")
    for _ in range(10):
        seen = len(history(shell.out))
        wait_until(lambda seen=seen: len(history(shell.out)) > seen)
        time.sleep(generator.uniform(0, 0.05))
        if (victim := generator.randrange(4)) == 3:
            coordinator.kill()
            coordinator = shell.start("serve")
        else:
            workers[victim].kill()
            workers[victim] = join(invites[victim], "disturbed")
    coordinator.kill()
    rounds = f"rounds={len(history(shell.out)) + 3}"
    shell.start("serve", rounds).succeeds()

    calm = shell.folder / "calm-run"
    for invite in invites:
        secret = shell.folder / "calm" / invite.stem / "secret"
        secret.parent.mkdir(parents=True)
        (shell.folder / "disturbed" / invite.stem / "secret").copy(secret)
        join(shell.invite(invite.stem, out=calm), "calm")
    shell.start("serve", rounds, out=calm).succeeds()
    assert outcomes(history(shell.out)) == outcomes(history(calm))


def test_the_coordinator_cannot_reproduce_the_randomness_of_a_site_that_joined(shell):
    shell.configure(rounds=3, workers=1, task="remembering")
    shell.join(shell.invite("worker-0"), task="remembering")
    shell.start("serve").succeeds()
    shell.start("simulate", out=shell.folder / "replayed").succeeds()
    real, replayed = (
        {record["sites"]["worker-0"]["noise"] for record in history(out)}
        for out in (shell.out, shell.folder / "replayed")
    )
    assert len(real | replayed) == 6
    (secret,) = (shell.folder / "state-home").rglob("secret")
    assert secret.stat().st_mode & 0o077 == 0


def test_a_job_that_is_replayed_on_another_model_gets_other_noise():
    trainer = Trainer(toy.remembering, load_config(None, {"task": "toy", "rounds": 2, "workers": 1}).for_workers())
    state = trainer.load_site(0, secret=bytes(32))

    def noise():
        return next(trainer.train(Job(1, RoundKey(0), 0, 1), trainer.recall(state))).returned["noise"]

    first = noise()
    assert noise() == first
    trainer.replica.weights[0] += 1
    assert noise() != first


def test_all_of_a_secret_seed_counts():
    def draw(seed):
        seed_generators(seed)
        return torch.rand(4).tolist()

    assert draw(2**200 + 5) == draw(2**200 + 5) != draw(2**201 + 5)


def test_a_folder_gives_the_state_before_a_round_however_often_that_round_is_played(tmp_path):
    folder = SiteFolder(tmp_path)
    for number in (1, 2, 5, 5, 6):
        folder.write(number, bytes([number]))
    folder.wait_for_disk()
    assert (folder.read(6), folder.read(7)) == (b"\5", b"\6")
    assert len(list(tmp_path.iterdir())) == 2


def test_a_torn_file_gives_way_to_the_one_before_and_another_run_s_folder_is_refused(tmp_path):
    folder = SiteFolder(tmp_path, b"run")
    folder.write(1, b"first")
    folder.write(2, b"second")
    torn = tmp_path / "round-00000002.state"
    torn.write_bytes(torn.read_bytes()[:-1])
    assert folder.read(3) == b"first"
    with pytest.raises(StoreError, match="another run or site"):
        SiteFolder(tmp_path, b"other").read(3)
