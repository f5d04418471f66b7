"""`fedsieve simulate` beside Flower's simulation on Ray."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig.network import lone_host
from benchmarks.rig.peers import QUIET, peer_command
from benchmarks.rig.steady import NOISE_TASK, Workload, write_config
from benchmarks.rig.tables import contest, publish
from benchmarks.rig.watching import FEDSIEVE, Processes

# With the rounds that each is timed over.
ROWS = [(Workload(5, 70_000, 2), 30), (Workload(5, 7_000_000, 2), 6), (Workload(300, 70_000, 2), 3)]


def start_and_round(system: str, workload: Workload, rounds: int) -> tuple[float, float]:
    with TemporaryDirectory() as scratch, lone_host() as host, Processes(workload.environment) as processes:
        if system == "Flower":
            command = peer_command(host, "flower_federation", "--simulate", workload.workers)
            processes.start(command, **QUIET, RAY_TMPDIR=scratch)
        else:
            config = write_config(Path(scratch), NOISE_TASK, 10**6, workload.workers)
            processes.start([*host.prefix, *FEDSIEVE, "simulate", config, "--out", scratch])
        first, second, *_, last = (done for _, done in zip(range(2 + rounds), processes.rounds(), strict=False))
    return first.seconds, (last.seconds - second.seconds) / rounds


def main() -> None:
    rows = []
    for workload, rounds in ROWS:
        theirs, ours = (start_and_round(system, workload, rounds) for system in ("Flower", "fedsieve"))
        rows.append([workload, *map(contest, theirs, ours, strict=True)])
    publish("simulate", ["", "To the first finished round", "A round"], rows)
