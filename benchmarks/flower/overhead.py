"""The systems' own cost a round."""

import numpy as np

from benchmarks.rig.network import lone_host
from benchmarks.rig.peers import start_flower
from benchmarks.rig.steady import Cost, Workload, fedsieve_cost, steady_cost
from benchmarks.rig.tables import megabytes, publish, seconds, times
from benchmarks.rig.watching import Processes

TURNS = 3
# With the rounds that Flower and fedsieve are timed over.
ROWS = {
    "8 × 100k": (Workload(8, 100_000, processes=8), 300, 600),
    "100 × 1M": (Workload(100, 1_000_000, processes=4), 6, 30),
    "8 × 11M": (Workload(8, 11_000_000, processes=8), 4, 30),
}


def flower_cost(workload: Workload, rounds: int) -> Cost:
    with lone_host() as host, Processes(workload.environment) as processes:
        sites = [range(start, workload.workers, workload.processes) for start in range(workload.processes)]
        start_flower(processes, host, "127.0.0.1:8080", [(host, share) for share in sites])
        return steady_cost(processes, host, rounds)


def main() -> None:
    rows = []
    for label, (workload, flower_rounds, our_rounds) in ROWS.items():
        # In turns, since a host's speed drifts by more than the gaps that matter.
        pairs = [(flower_cost(workload, flower_rounds), fedsieve_cost(workload, our_rounds)) for _ in range(TURNS)]
        print(label, *(f"{flower.cpu / own.cpu:.1f}×" for flower, own in pairs), flush=True)
        theirs, ours = np.mean(pairs, axis=0)[:, :4].tolist()
        for system, cost in (("Flower", theirs), ("fedsieve", ours)):
            rows.append([label, system, *map(seconds, cost[:2]), *map(megabytes, cost[2:])])
        rows.append([label, "**ratio**", *(f"**{times(a / b)}**" for a, b in zip(theirs, ours, strict=True))])
    header = ["Workers × parameters", "", "Time a round", "CPU a round", "Coordinator's peak", "Bytes a round"]
    publish("overhead", header, rows)
