"""The coordinator as a real process, killed and starved."""

import os
import random
import resource
import signal
import time
from functools import partial

import pytest

from tests.support.processes import history, summary, wait_until

KILLS = 50


def test_fifty_kills_at_random_instants_lose_and_repeat_nothing(shell):
    generator = random.Random(1)
    shell.configure(rounds=10**6, workers=4, extra='server.optimizer = "momentum"')
    names = [f"worker-{site}" for site in range(4)]
    workers = [shell.join(shell.invite(name), "--state", shell.folder / name) for name in names]
    seen = []
    for _ in range(KILLS):
        coordinator = shell.start("serve")
        # Mostly amid rounds, of which a commit is a good part; sometimes while starting or recovering.
        if generator.random() < 0.8:
            wait_until(lambda seen=seen: len(history(shell.out)) > len(seen))
        time.sleep(generator.uniform(0, 0.15))
        coordinator.kill()
        assert coordinator.process.exitcode == -signal.SIGKILL, coordinator.output
        now = history(shell.out)
        assert now[: len(seen)] == seen
        seen = now
    rounds = f"rounds={len(seen) + 3}"
    shell.start("serve", rounds).succeeds()
    for worker in workers:
        worker.succeeds()
    # These sites keep only their secrets, so their folders can serve the undisturbed run too.
    for name in names:
        shell.join(shell.invite(name, out=shell.folder / "calm"), "--state", shell.folder / name)
    shell.start("serve", rounds, out=shell.folder / "calm").succeeds()

    records = history(shell.out)
    assert records[: len(seen)] == seen
    assert [record["round"] for record in records] == list(range(1, len(seen) + 4))
    calm = history(shell.folder / "calm")
    assert [(each["digest"], each["verdicts"]) for each in records] == [
        (each["digest"], each["verdicts"]) for each in calm
    ]
    assert (shell.out / "model.safetensors").read_bytes() == (shell.folder / "calm/model.safetensors").read_bytes()
    assert summary(shell.out)["bytes"]["up"] == sum(record["bytes"]["up"] for record in records)


@pytest.mark.parametrize("largest_file", [20_000, 60_000], ids=["the journal", "the history"])
def test_a_write_that_fails_stops_the_run_and_the_same_command_resumes(shell, largest_file):
    shell.configure(rounds=80, workers=2)
    workers = [shell.join(shell.invite(f"worker-{site}")) for site in range(2)]
    limit = partial(resource.setrlimit, resource.RLIMIT_FSIZE, (largest_file, largest_file))
    assert "Cannot write to" in shell.start("serve", prepare=limit).fails()
    kept = history(shell.out)
    assert 0 < len(kept) < 80
    shell.start("serve").succeeds()
    assert [record["digest"] for record in history(shell.out)[: len(kept)]] == [record["digest"] for record in kept]
    assert summary(shell.out)["rounds"] == 80
    for worker in workers:
        worker.succeeds()


def test_a_second_coordinator_on_the_same_folder_or_port_is_refused(shell):
    shell.configure(rounds=2, workers=1)
    first = shell.start("serve")
    first.says("Listening")
    assert "Another coordinator is using" in shell.start("serve").fails()
    assert "the port is in use" in shell.start("serve", out=shell.folder / "other").fails()
    shell.join(shell.invite("site")).succeeds()
    first.succeeds()


def test_a_terminated_coordinator_saves_its_model_and_leaves_its_workers_waiting(shell):
    shell.configure(rounds=10**6, workers=1)
    worker = shell.join(shell.invite("site"))
    coordinator = shell.start("serve")
    wait_until(lambda: history(shell.out))
    os.kill(coordinator.process.pid, signal.SIGTERM)
    assert coordinator.wait() == 130
    assert summary(shell.out)["status"] == "interrupted"
    assert (shell.out / "model.safetensors").exists()
    shell.start("serve", f"rounds={len(history(shell.out)) + 1}").succeeds()
    worker.succeeds()
