import importlib.util
import ipaddress
import json
import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest

from fedsieve_common.errors import ConfigError
from tests.support.own_model import simulate
from tests.support.toy import task

# With process ids of its own too, so that nothing of Ray outlives a test.
UNSHARE = [
    "unshare",
    *([] if os.geteuid() == 0 else ["-r"]),
    "--net",
    "--pid",
    "--fork",
    "--kill-child",
    "--mount-proc",
]
ISOLATED = [*UNSHARE, "sh", "-c", 'ip link set lo up && "$@"', "sh"]


@pytest.fixture
def play(tmp_path):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed; it has no build for Python 3.15")
    if sys.platform != "linux" or subprocess.run([*ISOLATED, "true"], capture_output=True).returncode:
        pytest.skip("Ray runs only in a network namespace, and `unshare` with `ip` cannot make one here")

    def play(scene):
        # Ray's sockets need a short path.
        with TemporaryDirectory(dir="/tmp") as scratch:
            settings = dict.fromkeys(("HOME", "TMPDIR", "RAY_TMPDIR"), scratch)
            settings |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ADDRESS": ""}
            # So that a dead node is noticed in seconds.
            settings |= {"RAY_health_check_period_ms": "500", "RAY_health_check_initial_delay_ms": "0"}
            environment = {name: value for name, value in (os.environ | settings).items() if value}
            command = [*ISOLATED, sys.executable, Path(__file__).with_name("ray_cluster.py"), scene, tmp_path]
            done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=280)
        assert done.returncode == 0, done.stdout + done.stderr
        return json.loads((tmp_path / "outcome.json").read_text()), done.stderr

    return play


def test_two_nodes_give_the_local_model_although_one_is_killed_mid_round(play, tmp_path):
    outcome, log = play("two_nodes")
    local, spread = outcome["digests"]
    assert len(local) == 12
    assert spread == local
    assert outcome["bytes"][0] == outcome["bytes"][1]
    signs = outcome["signs"]
    assert {"head-1", "doomed-1", "doomed-6", "head-12"} <= signs.keys()
    assert "doomed-7" not in signs
    assert not any(file.startswith(str(tmp_path / "project")) for file in signs.values())
    assert "was lost" in log
    assert outcome["refusal"] == {
        "message": "A Ray node cannot run the task: model() raised ImportError: no such library here",
        "still_connected": True,
    }


def test_without_a_cluster_it_starts_a_ray_on_loopback_and_stops_it(play):
    outcome, log = play("one_machine")
    local, spread = outcome["digests"]
    assert spread == local
    assert outcome["listeners"]
    addresses = [ipaddress.ip_address(address.removeprefix("::ffff:")) for address in outcome["listeners"]]
    assert all(address.is_loopback for address in addresses), addresses
    assert not outcome["still_connected"]
    assert outcome["left_behind"] == []
    assert log.count("worker-5: Traceback") == 2


def test_without_ray_the_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(ConfigError, match='"ray" extra'):
        simulate(task, engine="ray")
