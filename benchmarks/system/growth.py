"""What ten times the workers, the parameters, the tensors or the rounds costs."""

from benchmarks.rig.steady import Workload, fedsieve_cost
from benchmarks.rig.tables import megabytes, publish, seconds, times

PAIRS = {
    "Workers, 20 → 200 (300k parameters)": [(Workload(workers, 300_000, 4), 10) for workers in (20, 200)],
    "Workers, 150 → 1,500 (30k parameters)": [(Workload(workers, 30_000, 2), 10) for workers in (150, 1500)],
    "Parameters, 2M → 20M (4 workers)": [(Workload(4, size, 4), 10) for size in (2_000_000, 20_000_000)],
    "Tensors of 250 values, 400 → 4,000 (4 workers)": [(Workload(4, 250 * n, 4, n), 30) for n in (400, 4000)],
    "Rounds, 500 → 5,000 (4 workers, 100k parameters)": [(Workload(4, 100_000, 4), rounds) for rounds in (500, 5000)],
}


def main() -> None:
    rows = []
    for label, pair in PAIRS.items():
        (small, small_rounds), (large, large_rounds) = ((fedsieve_cost(work, rounds), rounds) for work, rounds in pair)
        before, after = small.wall * small_rounds, large.wall * large_rounds
        time = f"{seconds(before)} → {seconds(after)} ({times(after / before)})"
        sizes = [(small.peak, large.peak), (small.memory, large.memory)]
        rows.append([label, large_rounds, time, *(" → ".join(map(megabytes, pair)) for pair in sizes)])
    publish("growth", ["Ten times the", "Rounds", "Time", "Coordinator's peak", "All processes"], rows)
