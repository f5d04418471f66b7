"""Memory and use of the cores when the local engine simulates 2,000 workers, 50 a round."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig.steady import write_config
from benchmarks.rig.tables import megabytes, publish, seconds
from benchmarks.rig.watching import FEDSIEVE, Processes

WORKERS, PER_ROUND, ROUNDS = 2000, 50, 40


def measure(hosts: int) -> list[object]:
    with TemporaryDirectory() as scratch, Processes() as processes:
        config = write_config(Path(scratch), "fashion-mnist", 10**6, WORKERS, f"per_round = {PER_ROUND}")
        processes.start([*FEDSIEVE, "simulate", config, "--out", scratch, "--processes", hosts])
        clocks, memory = [], []
        for done in processes.rounds():
            clocks.append((done.seconds, processes.cpu_seconds()))
            if done.number % 4 == 0:
                memory.append(processes.memory())
            if done.number == ROUNDS:
                break
    wall, cpu = (last - first for first, last in zip(clocks[0], clocks[-1], strict=True))
    peaks = map(max, zip(*memory, strict=True))
    return [hosts, seconds(wall / (ROUNDS - 1)), f"{cpu / wall:.2f}", *map(megabytes, peaks)]


def main() -> None:
    header = ["Hosts", "A round", "Cores busy", "Memory, shared pages once (PSS)", "Memory, summed by process (RSS)"]
    publish("hosts", header, map(measure, (1, 2, 16)))
