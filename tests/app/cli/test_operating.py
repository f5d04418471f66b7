"""`serve`, `invite`, `revoke`, `join` and `status`, as an operator types them."""

import json
import socket
import stat
import subprocess
import sys

import pytest

from tests.support.processes import TOY, free_port, history, summary, wait_until
from tests.support.relay import Relay


def test_from_nothing_to_a_finished_run(shell):
    shell.configure(rounds=3, workers=2)
    coordinator = shell.start("serve", "network.metrics=127.0.0.1:0")
    coordinator.says("Waiting for 2 more workers: 2 not yet invited")
    invites = [shell("invite", name, "--out", shell.out).succeeds().splitlines()[-1] for name in ("Zürich", "oslo")]
    first = shell.join(invites[0])
    coordinator.says("Waiting for 1 more worker: oslo")
    assert "SERVING" in shell("health", "--out", shell.out).succeeds()
    wait_until(lambda: "Connected (1): Zürich\nNot connected (1): oslo" in shell("status", shell.out).succeeds())
    second = shell.join(invites[1])
    for command in (coordinator, first, second):
        command.succeeds()

    assert [record["workers"] for record in history(shell.out)] == [["Zürich", "oslo"]] * 3
    assert "not screening" in coordinator.output.lower()
    assert json.loads(shell("status", shell.out, "--json").succeeds())["status"] == "finished"
    assert "does not answer" in shell("health", "--out", shell.out).fails()
    for path in (*shell.out.glob("invites/*"), shell.out / "state/identity.pem", shell.out / "state/roster.json"):
        assert stat.S_IMODE(path.stat().st_mode) == 0o600
    credential = json.loads((shell.out / "invites/oslo.invite").read_text())["credential"].encode()
    files = [path for path in shell.folder.rglob("*") if path.is_file()]
    assert [path.name for path in files if credential in path.read_bytes()] == ["oslo.invite"]


def test_invites_that_cannot_work_are_refused_with_the_mend(shell):
    def refusal(*arguments):
        return shell(*arguments, "--out", shell.out).fails()

    shell.configure(rounds=1, workers=1)
    assert "give --address" in refusal("invite", "early")
    shell.start("serve").says("Listening")
    assert "cannot name a worker" in refusal("invite", "../../etc/passwd")
    shell.invite("only")
    assert "revoke it first" in refusal("invite", "ONLY")
    assert "workers = 1" in refusal("invite", "extra")
    assert "holds no invite" in refusal("revoke", "nobody")
    shell("revoke", "only", "--out", shell.out).succeeds()
    assert "revoked" in shell.join(shell.out / "invites/only.invite").fails()
    shell.join(shell.invite("only")).succeeds()


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere the ledger counts messages")
def test_the_ledger_agrees_with_a_counting_relay(shell):
    shell.configure(rounds=30, workers=3)
    with Relay(shell.address) as one, Relay(shell.address) as two, Relay(shell.address) as three:
        relays = {"one": one, "two": two, "three": three}
        coordinator = shell.start("serve")
        coordinator.says("Listening")
        workers = [shell.join(shell.invite(name, relay.address)) for name, relay in relays.items()]
        for command in (coordinator, *workers):
            command.succeeds()
    totals = summary(shell.out)
    assert totals["counted"] == "socket"
    for name, relay in relays.items():
        row = totals["workers"][name]["bytes"]
        assert row["payload_up"] + row["overhead_up"] == pytest.approx(relay.up, rel=0.005)
        assert row["payload_down"] + row["model_down"] + row["overhead_down"] == pytest.approx(relay.down, rel=0.005)
    for direction in ("up", "down"):
        assert sum(record["bytes"][direction] for record in history(shell.out)) == totals["bytes"][direction]


@pytest.mark.parametrize("scheme", ["subspace", "sketch"])
def test_a_worker_on_a_plainer_cpu_stays_identical(shell, scheme):
    shell.configure(rounds=10, workers=2, extra=f'compression.scheme = "{scheme}"\nserver.optimizer = "adam"')
    coordinator = shell.start("serve", "join_wait=600")
    shell.join(shell.invite("modern"))
    plain = ["env", "ATEN_CPU_CAPABILITY=default", "NUMBA_CPU_NAME=generic", sys.executable, "-m", "fedsieve"]
    saved = shell.folder / "plain.safetensors"
    arguments = ["join", shell.invite("plain"), "--task", TOY, "--save", saved]
    log = subprocess.run([*plain, *arguments], check=True, capture_output=True, text=True).stderr
    coordinator.succeeds()
    assert "resynchronising" not in log
    assert saved.read_bytes() == (shell.out / "model.safetensors").read_bytes()
    assert all("plain" in record["workers"] for record in history(shell.out))


def test_a_worker_that_starts_first_retries_and_says_so(shell):
    shell.configure(rounds=1, workers=1)
    worker = shell.join(shell.invite("early"))
    worker.says("Cannot reach")
    shell.start("serve").succeeds()
    worker.succeeds()


def test_a_name_that_does_not_resolve_is_retried_until_patience_ends(shell):
    # A label this long is refused by the resolver itself, so no query leaves the machine.
    invite = shell.invite("early", f"{'x' * 70}.invalid:7433")
    output = shell.join(invite, "--patience", 2).fails()
    assert "retrying" in output
    assert "Gave up" in output


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="no IPv6 loopback")
@pytest.mark.parametrize("advertised", ["[::1]", "localhost"])
def test_the_advertised_address_may_differ_from_the_listening_one(shell, advertised):
    shell.configure(rounds=1, workers=1)
    port = shell.address.split(":")[1]
    coordinator = shell.start("serve", f"network.listen=[::]:{port}", f"network.advertise={advertised}:{port}")
    coordinator.says("Listening")
    invite = shell("invite", "site", "--out", shell.out).succeeds().splitlines()[-1]
    assert f"Joined {advertised}:{port}" in shell.join(invite).succeeds()


def test_a_remote_worker_goes_through_its_proxy(shell):
    shell.configure(rounds=1, workers=1)
    shell.start("serve").says("Listening")
    with Relay(shell.address, as_proxy=True) as proxy:
        environment = {"http_proxy": f"http://{proxy.address}"}
        shell.join(shell.invite("remote", "coordinator.invalid:7433"), environment=environment).succeeds()
    assert proxy.requests[0].startswith("CONNECT coordinator.invalid:7433")


def test_a_local_worker_ignores_the_proxy(shell):
    shell.configure(rounds=1, workers=2)
    shell.start("run", environment={"http_proxy": f"http://127.0.0.1:{free_port()}"}).succeeds()


def test_training_for_many_pings_keeps_the_connection(shell):
    shell.configure(rounds=1, workers=1, extra="network.keepalive = 3", task="slow")
    coordinator = shell.start("serve", "training.steps=600")
    output = shell.join(shell.invite("slow"), "--keepalive", 3, task="slow").succeeds()
    coordinator.succeeds()
    assert "Lost" not in output
    assert history(shell.out)[0]["seconds"]["collect"] > 12


def test_a_data_loader_with_processes_works_beside_an_open_channel(shell):
    shell.configure(rounds=4, workers=1)
    coordinator = shell.start("serve")
    assert "Lost" not in shell.join(shell.invite("loader"), task="forking").succeeds()
    coordinator.succeeds()
