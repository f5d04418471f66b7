"""The time that each detection rule takes, beside Flower's rule of that name, or else its Multi-Krum."""

import os
from functools import partial
from statistics import median

import numpy as np

import fedsieve
from benchmarks.rig.peers import ask_peer
from benchmarks.rig.steady import NOISE_TASK, Workload
from benchmarks.rig.tables import beside, publish_columns, seconds
from benchmarks.rig.timing import seconds_a_call
from fedsieve_common.registry import DETECTORS

SIZES = [Workload(13, 30_000, 1), Workload(35, 2_300_000, 1), Workload(450, 45_000, 1)]
ROUNDS = 4


def in_a_run(workload: Workload, method: str, scheme: str) -> float:
    """As the run's own history has it, without the first round."""
    settings = {"detection": {"method": method}, "compression": {"scheme": scheme}, "workers": workload.workers}
    history = fedsieve.simulate(NOISE_TASK, rounds=ROUNDS, processes=1, progress=False, **settings).history
    return median(record["seconds"]["screen"] for record in history[1:])


def column(workload: Workload) -> dict[str, str]:
    os.environ.update(workload.environment)
    theirs = ask_peer("flower_rules", workload.workers, workload.parameters)
    cells = {"Flower's Multi-Krum": seconds(theirs["multi-krum"])}
    for method in DETECTORS:
        cells[f"`{method}`"] = beside(in_a_run(workload, method, "subspace"), theirs.get(method, theirs["multi-krum"]))
    for method in theirs:
        cells[f"`{method}`, uncompressed"] = beside(in_a_run(workload, method, "none"), theirs[method])
    halves = np.random.default_rng(0).standard_normal((2, workload.workers, workload.parameters), np.float32)
    halves[:, ::5] += 1
    calls = {"Detector().screen": partial(fedsieve.Detector().screen, *halves)}
    for variant in ("geom", "filter", "filter+"):
        calls[f'bymi(variant="{variant}")'] = partial(fedsieve.bymi, *halves, variant=variant)
    for name, call in calls.items():
        cells[f"`{name}`, uncompressed"] = beside(seconds_a_call(call), theirs["multi-krum"])
    return cells


def main() -> None:
    publish_columns("rules", {str(workload): column(workload) for workload in SIZES})
