"""Resuming, inviting, joining and catching up as a user types them, on small runs and large ones."""

import subprocess
import sys
import time
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig.steady import NOISE_TASK, Workload, write_config
from benchmarks.rig.tables import publish_columns, seconds
from benchmarks.rig.timing import seconds_a_call
from benchmarks.rig.watching import FEDSIEVE, Processes, command_seconds
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import read_history

ADDRESS = "127.0.0.1:17434"
# With the rounds that each has behind it. Just under 256 is the worst case for resuming and for catching up.
RUNS = [(Workload(3, 70_000, 2), 30), (Workload(3, 7_000_000, 2), 250), (Workload(300, 70_000, 2), 60)]


def measure(workload: Workload, rounds: int, scratch: Path) -> dict[str, float]:
    folder, cells = RunFolder(scratch / "out"), {}
    extra = f'quorum = 1\njoin_wait = 0\nnetwork.listen = "{ADDRESS}"\nnetwork.advertise = "{ADDRESS}"'
    config = write_config(scratch, NOISE_TASK, 10**6, workload.workers, extra)
    with Processes(workload.environment) as processes:
        processes.start([*FEDSIEVE, "simulate", config, "--out", folder.path])
        next(done for done in processes.rounds() if done.number == rounds)
    with Processes(workload.environment) as processes:
        processes.start([*FEDSIEVE, "serve", config, "--out", folder.path])
        processes.await_line("Listening")
        cells["`serve`, resuming after a kill"] = time.perf_counter() - processes.began
        cells["`invite`"] = command_seconds("invite", "late", "--out", folder.path)
        start, played = time.perf_counter(), sum(1 for _ in read_history(folder.history))
        processes.start([*FEDSIEVE, "join", folder.invites / "late.invite", "--task", NOISE_TASK])
        next(done for done in processes.rounds() if done.number > played)
        cells["`join`, catching up and playing a round"] = time.perf_counter() - start
    return cells


def main() -> None:
    columns = {}
    for workload, rounds in RUNS:
        with TemporaryDirectory() as scratch:
            cells = measure(workload, rounds, Path(scratch))
        columns[f"{workload}, {rounds} rounds"] = {name: seconds(time) for name, time in cells.items()}
    torch = seconds_a_call(partial(subprocess.run, [sys.executable, "-c", "import os, torch; os._exit(0)"], check=True))
    helping = seconds_a_call(partial(command_seconds, "--help"))
    note = f"Importing torch alone takes {seconds(torch)}, and `fedsieve --help` {seconds(helping)}."
    publish_columns("commands", columns, note)
