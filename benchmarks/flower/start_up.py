"""From the command to the first finished round, with 8 torch workers on one machine."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.flower import cnn_task
from benchmarks.rig.network import lone_host
from benchmarks.rig.peers import start_flower
from benchmarks.rig.steady import write_config
from benchmarks.rig.tables import publish, seconds, times
from benchmarks.rig.watching import FEDSIEVE, Processes


def flower_start(scratch: Path) -> float:
    cnn_task.export(0, scratch)
    with lone_host() as host, Processes() as processes:
        placements = [(host, range(site, site + 1)) for site in range(cnn_task.WORKERS)]
        start_flower(processes, host, "127.0.0.1:8080", placements, scratch)
        return next(processes.rounds()).seconds


def fedsieve_start(scratch: Path, out: str) -> float:
    config = write_config(scratch, cnn_task.__file__, 1000, cnn_task.WORKERS)
    with lone_host() as host, Processes({"NUMBA_CACHE_DIR": str(scratch / "kernels")}) as processes:
        processes.start([*host.prefix, *FEDSIEVE, "run", config, "--out", scratch / out])
        return next(processes.rounds()).seconds


def main() -> None:
    with TemporaryDirectory() as name:
        scratch = Path(name)
        flower, first, later = flower_start(scratch), fedsieve_start(scratch, "first"), fedsieve_start(scratch, "later")
    rows = [
        ["Flower", seconds(flower), ""],
        ["`fedsieve run`", seconds(later), times(flower / later)],
        ["`fedsieve run`, the very first time, when kernels compile", seconds(first), times(flower / first)],
    ]
    publish("start-up", ["", "To the first finished round", "Sooner than Flower"], rows)
