"""Starts `serve` on a hub and `join` on each other host."""

from collections.abc import Sequence
from pathlib import Path

from benchmarks.rig.network import HUB_ADDRESS, Host
from benchmarks.rig.watching import FEDSIEVE, Processes
from fedsieve_server.membership import Roster
from fedsieve_server.store.folder import RunFolder


def start_fedsieve(
    processes: Processes, hub: Host, hosts: Sequence[Host], config: Path, task: object, in_turn: bool = False
) -> RunFolder:
    folder = RunFolder(config.parent / "out")
    invites = [config.parent / f"site-{site}.invite" for site in range(len(hosts))]
    for path in invites:
        with Roster(folder).inviting(path.stem, f"{HUB_ADDRESS}:7433") as invite:
            invite.write(path)
    processes.start([*hub.prefix, *FEDSIEVE, "serve", config, "--out", folder.path])
    if in_turn:
        processes.await_line("Listening")
    for host, path in zip(hosts, invites, strict=True):
        processes.start(
            [*host.prefix, *FEDSIEVE, "join", path, "--task", task, "--state", path.with_suffix("")],
            OMP_NUM_THREADS="1",
        )
    return folder
