"""The defaults, screening included, against unscreened float32 FedAvg at equal samples and settings."""

import os
from statistics import fmean
from typing import Any

from benchmarks.compression.runs import Run, train
from benchmarks.rig.tables import publish
from benchmarks.rig.yardstick import FEDAVG, UNSCREENED

SEEDS = (11, 12, 13)
LSTM: dict[str, Any] = {"task": "text", "workers": 6, "rounds": 50}
LSTM_STEPS = {"steps": 10, "batch_size": 16}
CASES: dict[str, dict[str, Any]] = {
    "Fashion-MNIST MLP": {"task": "fashion-mnist", "workers": 20, "rounds": 60},
    "LSTM, Adam": {**LSTM, "training": {**LSTM_STEPS, "optimizer": "adam", "lr": 0.01, "keep_optimizer": False}},
    "LSTM, SGD": {**LSTM, "training": {**LSTM_STEPS, "lr": 2.0}},
    "Fashion-MNIST CNN": {"task": "fashion-mnist-cnn", "workers": 8, "rounds": 40},
    "CIFAR-10 CNN": {"task": "cifar10", "workers": 6, "rounds": 40},
    "CIFAR-10 CNN, longer": {"task": "cifar10", "workers": 6, "rounds": 100},
}


def over_seeds(case: dict[str, Any], **changes: Any) -> list[Run]:
    return [train(**case, **changes, seed=seed, evaluate_every=10) for seed in SEEDS]


def row(name: str, dense: list[Run], compressed: list[Run]) -> list[str]:
    gaps = [ours.final - theirs.final for ours, theirs in zip(compressed, dense, strict=True)]
    return [
        name,
        *(f"{fmean(run.final for run in runs):.1f}" for runs in (dense, compressed)),
        f"{fmean(gaps):+.1f} ({min(gaps):+.1f} to {max(gaps):+.1f})",
        f"{fmean(run.ratio for run in compressed):.0f}×",
        "yes" if any(run.warned for run in compressed) else "no",
    ]


def main() -> None:
    if "FEDSIEVE_TEST_DATA" not in os.environ:
        raise SystemExit("Set FEDSIEVE_TEST_DATA to the folder that holds cifar10-subset")
    rows = []
    for name, case in CASES.items():
        if case["task"] == "cifar10":
            case = {**case, "data": {"path": f"{os.environ['FEDSIEVE_TEST_DATA']}/cifar10-subset"}}
        dense = over_seeds(case, yardstick=True, **FEDAVG)
        rows.append(row(name, dense, over_seeds(case)))
        if name == "LSTM, Adam":
            rows.append(row(f"{name}, `adaptive = false`", dense, over_seeds(case, compression={"adaptive": False})))
        if name == "CIFAR-10 CNN":
            rows.append(row(f"{name}, unscreened", dense, over_seeds(case, yardstick=True, detection=UNSCREENED)))
    publish("accuracy", ["Task", "FedAvg, %", "fedsieve, %", "Difference (seeds)", "Fewer bytes", "Warned"], rows)
