"""Starts the peers' processes, with their usage reports off and no route out."""

import json
import os
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.rig.network import Host, lone_host
from benchmarks.rig.watching import ROOT, Processes

QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_LOG_LEVEL": "ERROR",
    "RAY_USAGE_STATS_ENABLED": "0",
}


def peer_command(host: Host, module: str, *arguments: object) -> list[str]:
    python = os.environ.get("PEER_PYTHON", ROOT / ".venv-peers/bin/python")
    return list(map(str, [*host.prefix, python, "-m", f"benchmarks.peers.{module}", *arguments]))


def ask_peer(module: str, *arguments: object) -> Any:
    """What the module prints, as JSON."""
    with lone_host() as host:
        return json.loads(subprocess.check_output(peer_command(host, module, *arguments), env=os.environ | QUIET))


def start_flower(
    processes: Processes, hub: Host, address: str, placements: Sequence[tuple[Host, range]], folder: Path | None = None
) -> None:
    """Each placement is a process and the sites that it plays."""
    common = ["flower_federation", "--address", address, *(["--folder", folder] if folder else [])]
    processes.start(peer_command(hub, *common, "--serve", sum(len(sites) for _, sites in placements)), **QUIET)
    for host, sites in placements:
        processes.start(peer_command(host, *common, "--sites", *sites), **QUIET, OMP_NUM_THREADS="1")
