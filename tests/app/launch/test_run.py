"""`demo` and `run`: real processes on this machine."""

import os
import resource
import signal
import subprocess
import sys
from functools import partial

import psutil
import pytest

from tests.support.processes import TOY, history, summary, wait_until


def test_the_demo_learns_and_names_its_attackers(tmp_path):
    command = [sys.executable, "-m", "fedsieve", "demo", "--out", tmp_path]
    output = subprocess.run(command, check=True, capture_output=True, text=True).stdout
    result = summary(tmp_path)
    assert len(result["workers"]) >= 8
    assert result["metrics"]["accuracy"] >= 0.94
    assert len(result["byzantine"]) == 2
    assert result["persistently_flagged"] == result["byzantine"]
    assert result["bytes"]["dense"] > 200 * (result["bytes"]["up"] + result["bytes"]["down"])
    for words in (*(f"  {name} in " for name in result["byzantine"]), "accuracy", "Float32 FedAvg would have moved"):
        assert words in output


def test_run_and_simulate_give_the_same_model_and_payloads_every_time(shell):
    shell.configure(rounds=8, workers=6, extra='per_round = 5\nattack.kind = "sign-flip"')
    outs = {name: shell.folder / name for name in ("run", "again", "shared", "simulate", "other")}
    shell.start("run", out=outs["run"]).succeeds()
    shell.start("run", out=outs["again"]).succeeds()
    shell("run", shell.config, "--out", outs["shared"], "--processes", 2).succeeds()
    shell.start("simulate", out=outs["simulate"]).succeeds()
    shell("simulate", shell.config, "--out", outs["other"], "--processes", 1, "--set", "seed=1").succeeds()
    models = {name: (out / "model.safetensors").read_bytes() for name, out in outs.items()}
    assert models["run"] == models["again"] == models["shared"] == models["simulate"] != models["other"]
    real, simulated = summary(outs["run"]), summary(outs["simulate"])
    for kind in ("payload_up", "payload_down", "model_down", "dense"):
        assert real["bytes"][kind] == simulated["bytes"][kind]
    assert simulated["counted"] == "message"


@pytest.mark.parametrize("mode", ["run", "simulate"])
@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_no_process_outlives_the_command(shell, mode, ending):
    shell.configure(rounds=10**6, workers=3)
    command = shell.start(mode)
    wait_until(lambda: history(shell.out))
    family, workers = psutil.Process(command.process.pid).children(recursive=True), grandchildren(command)
    assert len(workers) == 3 or mode == "simulate"
    os.kill(command.process.pid, ending)
    assert command.wait() == (130 if ending == signal.SIGINT else -ending)
    assert "Traceback" not in command.output
    if ending == signal.SIGINT:
        assert not [process for process in workers if process.is_running()]
    wait_until(lambda: not any(map(is_alive, family)), seconds=20)


def grandchildren(command):
    """The fork server's children."""
    return [process for child in psutil.Process(command.process.pid).children() for process in child.children()]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_the_run_outlives_a_killed_worker_but_not_its_quorum(shell):
    shell.configure(rounds=10**6, workers=3)
    command = shell.start("run")
    wait_until(lambda: history(shell.out))
    first, second, _ = grandchildren(command)
    first.kill()
    wait_until(lambda: len(history(shell.out)[-1]["workers"]) == 2)
    second.kill()
    assert "its process was killed by signal 9" in command.fails()
    assert summary(shell.out)["status"] == "failed"


def limit_descriptors(soft, hard=None):
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]))


def test_more_workers_than_the_soft_limit_on_descriptors_allows_all_take_part(shell):
    shell.configure(rounds=1, workers=24)
    shell.start("run", prepare=partial(limit_descriptors, 40)).succeeds()
    assert len(history(shell.out)[0]["workers"]) == 24


def test_processes_that_cannot_start_end_the_run_with_the_cause(shell):
    shell.configure(rounds=1, workers=200)
    command = shell.start("run", prepare=partial(limit_descriptors, 80, 80))
    assert command.wait() == 1
    assert "Too many open files); ask for fewer with --processes" in command.output


def test_a_bad_config_is_refused_before_anything_is_written(shell):
    shell.configure(rounds=1, workers=2)
    assert "did you mean training.steps?" in shell.start("run", "training.stpes=3").fails()
    assert "worker-0 to worker-1" in shell.start("run", "detection.trusted=[oslo]").fails()
    assert "[attack]" in shell.start("serve", "attack.kind=label-flip").fails()
    assert not shell.out.exists()


def test_an_edited_task_does_not_get_the_results_of_the_old_one(shell):
    task = shell.folder / "mine.py"
    task.write_text(TOY.read_text())
    shell.configure(rounds=1, workers=1)
    shell.start("simulate", f"task={task}").succeeds()
    assert "holds 1 round already" in shell.start("simulate", f"task={task}").succeeds()
    task.write_text(TOY.read_text().replace("count=200", "count=300"))
    assert "The task has changed" in shell.start("simulate", f"task={task}").fails()
    shell.start("simulate", f"task={task}", "rounds=2").succeeds()
