"""Error rates where sites keep their optimizers' state, and where they train for epochs on unequal data."""

from dataclasses import replace
from statistics import fmean
from typing import Any

from torch.utils.data import Subset

import fedsieve
from benchmarks.detection.estimates import estimate, seeds
from benchmarks.rig import tables
from benchmarks.rig.trials import remembered
from benchmarks.rig.yardstick import FEDAVG, as_yardstick
from fedsieve.run_spec import RunSpec
from fedsieve_common.config.loading import load_config

SIZES = (60, 100, 150, 200, 250, 300, 400, 600, 1000, 2000)
ADAM, MOMENTUM = {"optimizer": "adam", "lr": 0.002, "steps": 10}, {"momentum": 0.9, "lr": 0.02, "steps": 10}
CASES: dict[str, dict[str, Any]] = {
    "Adam": {"training": ADAM},
    "Adam, Dirichlet(1)": {"training": ADAM, "data": {"split": "dirichlet:1"}},
    "Momentum": {"training": MOMENTUM},
    "Momentum, Dirichlet(1)": {"training": MOMENTUM, "data": {"split": "dirichlet:1"}},
    "An epoch on 60 to 2,000 samples": {"training": {"epochs": 1}},
    "The same, weighted by size": {"training": {"epochs": 1}, "weighting": "samples"},
}
KINDS: dict[str, dict[str, Any]] = {
    "plain": FEDAVG,
    "calm": {},
    "attacked": {"attack": {"kind": "label-flip", "workers": 2}},
}


def trial(case: str, kind: str, seed: int) -> dict[str, float]:
    settings = {"rounds": 30, "workers": len(SIZES), "seed": seed, "evaluate_every": 30} | CASES[case] | KINDS[kind]
    config = load_config(None, {"task": "fashion-mnist"} | settings)
    task = whole = RunSpec(config).task_for(config.for_workers())
    if config.training.epochs:
        task = replace(whole, data=lambda site: Subset(whole.data(site), range(SIZES[site.index])))
    settings.pop("data", None)
    result = fedsieve.simulate(
        as_yardstick(task, seed) if kind == "plain" else task, processes=1, progress=False, **settings
    )
    named = len(result.summary["persistently_flagged"])
    return {"accuracy": 100 * result.metrics["accuracy"], "named": named} | result.summary.get("detection", {})


def main() -> None:
    rows = []
    for case in CASES:
        plain, calm, attacked = ([remembered(trial, case, kind, seed) for seed in seeds(4)] for kind in KINDS)
        change = [ours["accuracy"] - theirs["accuracy"] for ours, theirs in zip(calm, plain, strict=True)]
        rates = [estimate([each[name] for each in attacked]) for name in ("fdp", "power")]
        accuracy = f"{fmean(each['accuracy'] for each in plain):.1f}"
        rows.append([case, accuracy, estimate(change, 1, "+"), sum(each["named"] for each in calm), *rates])
    tables.publish("kept-state", ["Training", "Plain FedAvg", "Change", "Sites named", "FDR", "Power"], rows)
