"""The seconds that Flower's aggregation rules take on dense updates, a fifth of which they prepare to distrust."""

import json
import sys

import numpy as np
from flwr.server.strategy.aggregate import aggregate, aggregate_krum, aggregate_median, aggregate_trimmed_avg

from benchmarks.rig.timing import seconds_a_call

if __name__ == "__main__":
    workers, parameters = map(int, sys.argv[1:])
    updates = np.random.default_rng(0).standard_normal((workers, parameters), np.float32)
    results = [(np.split(update, 10), 1) for update in updates]
    rules = {
        "none": lambda: aggregate(results),
        "median": lambda: aggregate_median(results),
        "trimmed-mean": lambda: aggregate_trimmed_avg(results, 0.2),
        "krum": lambda: aggregate_krum(results, workers // 5, 0),
        "multi-krum": lambda: aggregate_krum(results, workers // 5, workers - workers // 5),
    }
    print(json.dumps({name: seconds_a_call(rule) for name, rule in rules.items()}))
