"""One run of the stock Compose file, with faults in the middle of it."""

import json
from types import SimpleNamespace

import pytest
from safetensors.numpy import load_file

from tests.docker.stack import Stack, docker

pytestmark = pytest.mark.compose

ROUNDS = 150
EVERYONE = set(range(1, 9))
KILLED, CUT_OFF, CRASHED, SLOWED = 1, 2, 3, 6
ATTACKERS = {"worker-7", "worker-8"}
READ_INVITES = "find / -name '*.invite' -exec cat {} + 2>/dev/null; true"


@pytest.fixture(scope="module")
def run(image, tmp_path_factory):
    """With a quorum of 7 and one worker killed, each further fault halts the rounds until it is mended."""
    seen = SimpleNamespace()
    with Stack(SETTINGS=f"rounds={ROUNDS} quorum=7 join_wait=600", PATIENCE="300") as stack:
        stack.compose("up", "--detach", "--no-build")
        stack.await_round(EVERYONE)
        # A tenth of a core, so that a fast machine cannot finish the run between two faults.
        docker("update", "--cpu-quota=10000", stack.worker(SLOWED))
        docker("kill", stack.worker(KILLED))
        stack.await_round(EVERYONE - {KILLED})

        docker("network", "disconnect", stack.network, stack.worker(CUT_OFF))
        stack.until(lambda: "Lost coordinator" in docker("logs", stack.worker(CUT_OFF)), "the link to be missed")
        look_around(stack, seen)
        docker("network", "connect", stack.network, stack.worker(CUT_OFF))
        stack.await_round(EVERYONE - {KILLED})

        # Not `docker kill`, after which Docker applies no restart policy.
        docker("exec", stack.worker(CRASHED), "sh", "-c", "kill -9 $(cat /proc/1/task/1/children)", check=False)
        stack.until(lambda: docker("logs", stack.worker(CRASHED)).count("Joined") >= 2, "the restart policy")
        stack.await_round(EVERYONE - {KILLED})

        docker("restart", "--time=0", stack.coordinator)
        seen.before_restart = stack.history()
        docker("update", "--cpu-quota=-1", stack.worker(SLOWED))
        docker("start", stack.worker(KILLED))
        docker("wait", *stack.inspect(), timeout=300)
        seen.ended = stack.inspect()
        seen.logs = stack.compose("logs")
        seen.folder = stack.copy_results(tmp_path_factory.mktemp("compose") / "run")
        seen.stack = stack
        yield seen


def look_around(stack, seen):
    connected = {number: stack.worker(number) for number in EVERYONE - {KILLED, CUT_OFF}}

    def healthy():
        seen.running = stack.inspect()
        states = [seen.running[name]["State"]["Health"]["Status"] for name in (stack.coordinator, *connected.values())]
        return set(states) == {"healthy"}

    stack.until(healthy, "the health checks")
    check = seen.running[stack.worker(CUT_OFF)]["Config"]["Healthcheck"]["Test"][1:]
    seen.check_when_cut_off = docker("exec", stack.worker(CUT_OFF), "sh", "-c", '"$@"; echo $?', "-", *check)
    seen.invites = {number: docker("exec", name, "sh", "-c", READ_INVITES) for number, name in connected.items()}
    seen.sockets = docker("exec", stack.coordinator, "cat", "/proc/net/tcp", "/proc/net/tcp6")
    seen.state = docker("exec", stack.worker(4), "find", "/state", "-name", "secret")
    seen.status = docker("exec", stack.worker(4), "cat", "/proc/self/status")


def history_of(run):
    return [json.loads(line) for line in (run.folder / "rounds.jsonl").read_text().splitlines()]


def test_the_run_ends_by_itself_at_normal_accuracy(run):
    assert [container["State"]["ExitCode"] for container in run.ended.values()] == [0] * 9
    summary = json.loads((run.folder / "summary.json").read_text())
    assert summary["status"] == "finished"
    assert summary["metrics"]["accuracy"] > 0.92  # about 0.96, give or take what the sites' secrets draw
    assert summary["counted"] == "socket"
    assert load_file(run.folder / "model.safetensors")
    assert (run.folder / "report.html").stat().st_size > 10_000


def test_the_attackers_are_named_though_the_coordinator_was_never_told(run):
    summary = json.loads((run.folder / "summary.json").read_text())
    assert set(summary["persistently_flagged"]) == ATTACKERS
    assert "byzantine" not in summary
    assert "attack" not in json.dumps(run.ended[run.stack.coordinator]["Config"]["Env"]).lower()


def test_no_round_is_lost_or_repeated_and_everyone_returns(run):
    history = history_of(run)
    assert [record["round"] for record in history] == list(range(1, ROUNDS + 1))
    assert 0 < len(run.before_restart) < ROUNDS
    assert history[: len(run.before_restart)] == run.before_restart
    assert "Resuming" in run.logs
    assert len(history[-1]["workers"]) == len(EVERYONE)
    assert run.ended[run.stack.worker(CRASHED)]["RestartCount"] == 1
    assert run.ended[run.stack.worker(CUT_OFF)]["RestartCount"] == 0


def test_a_worker_that_is_cut_off_fails_its_health_check(run):
    assert run.check_when_cut_off.strip() == "1"


def test_each_worker_can_read_its_own_credential_and_no_other(run):
    invites = {number: json.loads(everything_found) for number, everything_found in run.invites.items()}
    for number, invite in invites.items():
        assert (invite["name"], invite["site"]) == (f"worker-{number}", number - 1)
        assert invite["credential"] not in run.logs + json.dumps(run.ended)
    assert len({invite["credential"] for invite in invites.values()}) == len(invites)
    for number in EVERYONE:
        mounts = {mount["Name"]: mount["RW"] for mount in run.ended[run.stack.worker(number)]["Mounts"]}
        assert mounts == {f"{run.stack.name}_invite-{number}": False, f"{run.stack.name}_state-{number}": True}


def test_a_worker_keeps_its_secret_in_its_volume(run):
    assert len(run.state.splitlines()) == 1


def test_the_coordinator_offers_the_network_nothing_but_grpc(run):
    listening = [row[1].split(":") for row in map(str.split, run.sockets.splitlines()) if row[3] == "0A"]
    assert {int(port, 16) for host, port in listening if not host.endswith("7F")} == {7433}


def test_containers_are_unprivileged(run):
    status = dict(line.split(":\t", 1) for line in run.status.splitlines() if ":\t" in line)
    assert set(status["Uid"].split()) == {"10001"}
    assert int(status["CapBnd"], 16) == 0
    assert status["NoNewPrivs"] == "1"
    for container in run.ended.values():
        assert container["HostConfig"]["ReadonlyRootfs"]
        assert container["HostConfig"]["CapDrop"] == ["ALL"]
        assert container["Config"]["User"] == "10001"


def test_up_on_a_finished_run_ends_too_and_changes_no_model(run, tmp_path):
    run.stack.compose("up", "--no-build", timeout=120)
    docker("wait", *run.ended, timeout=120)
    assert {container["State"]["ExitCode"] for container in run.stack.inspect().values()} == {0}
    again = run.stack.copy_results(tmp_path / "again")
    assert (again / "model.safetensors").read_bytes() == (run.folder / "model.safetensors").read_bytes()
