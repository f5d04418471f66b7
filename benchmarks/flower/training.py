"""Time to a fixed accuracy on real training, behind links of three speeds."""

from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.flower import cnn_task
from benchmarks.rig.deploying import start_fedsieve
from benchmarks.rig.network import HUB_ADDRESS, star
from benchmarks.rig.peers import start_flower
from benchmarks.rig.steady import write_config
from benchmarks.rig.tables import contest, publish
from benchmarks.rig.watching import Processes

ACCURACY = 0.80
# With the seeds that each is run on: most where the race is close, and one where Flower takes minutes.
LINKS = {"unshaped": (None, range(11, 15)), "10 Mbit/s": (10_000_000, (11, 12)), "1 Mbit/s": (1_000_000, (11,))}


class Arrival(NamedTuple):
    rounds: float
    training: float
    total: float


def time_to_accuracy(system: str, bits_per_second: int | None, seed: int) -> Arrival:
    with (
        TemporaryDirectory() as scratch,
        star(cnn_task.WORKERS, bits_per_second) as (hub, hosts),
        Processes({"CNN_SEED": str(seed)}) as processes,
    ):
        if system == "Flower":
            cnn_task.export(seed, Path(scratch))
            placements = [(host, range(site, site + 1)) for site, host in enumerate(hosts)]
            start_flower(processes, hub, f"{HUB_ADDRESS}:8080", placements, Path(scratch))
        else:
            config = write_config(Path(scratch), cnn_task.__file__, 1000, cnn_task.WORKERS, f"seed = {seed}")
            start_fedsieve(processes, hub, hosts, config, cnn_task.__file__)
        rounds = processes.rounds()
        first = next(rounds)
        last = next(done for done in rounds if done.accuracy >= ACCURACY)
    # The first round cannot be told from the start-up, so it is charged at the mean of the others.
    return Arrival(last.number, (last.seconds - first.seconds) * last.number / (last.number - 1), last.seconds)


def main() -> None:
    rows = []
    for label, (rate, seeds) in LINKS.items():
        runs = [[time_to_accuracy(system, rate, seed) for system in ("Flower", "fedsieve")] for seed in seeds]
        print(label, *runs, sep="\n", flush=True)
        theirs, ours = (Arrival(*map(fmean, zip(*side, strict=True))) for side in zip(*runs, strict=True))
        cells = map(contest, theirs[1:], ours[1:], strict=True)
        rows.append([label, len(seeds), f"{theirs.rounds:.3g} / {ours.rounds:.3g}", *cells])
    publish("training", ["Each worker's link", "Seeds", "Rounds", "Time in rounds", "Time from the commands"], rows)
