"""Error rates when the default rule steers a run on small sites until long after the model has settled."""

from collections import Counter
from statistics import fmean

import fedsieve
from benchmarks.detection.estimates import estimate, seeds
from benchmarks.rig.tables import publish
from benchmarks.rig.trials import remembered
from fedsieve.summary import detection_rates
from fedsieve_server.store.history import PERSISTENT_SHARE

WORKERS, ROUNDS, LAST_ROUNDS, FEDERATIONS = 8, 200, 50, 4
CELLS = [("iid", 0), ("iid", 2), ("dirichlet:1", 0), ("dirichlet:1", 2)]


def settle(split: str, attackers: int, seed: int) -> dict[str, float]:
    settings = {"data": {"split": split}, "attack": {"kind": "label-flip", "workers": attackers}, "seed": seed}
    result = fedsieve.simulate("digits", workers=WORKERS, rounds=ROUNDS, processes=1, progress=False, **settings)
    byzantine, last = result.summary["byzantine"], result.history[-LAST_ROUNDS:]
    flags = Counter(name for record in last for name in record["flagged"] if name not in byzantine)
    return {
        **result.summary["detection"],
        "late": detection_rates(last, byzantine)["fdp"],
        "accuracy": 100 * result.metrics["accuracy"],
        "hounded": sum(count >= PERSISTENT_SHARE * LAST_ROUNDS for count in flags.values()),
    }


def main() -> None:
    rows = []
    for split, attackers in CELLS:
        trials = [remembered(settle, split, attackers, seed) for seed in seeds(FEDERATIONS)]
        values = {name: [trial[name] for trial in trials] for name in trials[0]}
        rates = [estimate(values["fdp"]), estimate(values["late"]), estimate(values["power"]) if attackers else ""]
        hounded = f"{sum(values['hounded'])} of {(WORKERS - attackers) * FEDERATIONS}"
        rows.append([split, attackers, *rates, f"{fmean(values['accuracy']):.1f}", hounded])
    header = ["Split", "Label flippers", "FDR", f"FDR, last {LAST_ROUNDS} rounds", "Power", "Accuracy, %"]
    publish("long-runs", [*header, "Honest, yet named"], rows)
