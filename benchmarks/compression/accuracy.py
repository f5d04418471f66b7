"""The defaults against plain FedAvg: real processes from a cold start, with the bytes counted at the sockets."""

import os
from collections.abc import Iterable
from itertools import filterfalse
from pathlib import Path
from statistics import fmean
from tempfile import TemporaryDirectory
from typing import Any

import fedsieve
from benchmarks.compression.models import TASKS
from benchmarks.rig.tables import publish, times
from benchmarks.rig.trials import remembered
from benchmarks.rig.yardstick import FEDAVG, as_yardstick
from fedsieve.tasks.loading import find_task
from fedsieve_common.config.schema import Config

SEEDS = (11, 12, 13)
ADAM = {"steps": 10, "batch_size": 16, "optimizer": "adam"}
CASES: dict[str, dict[str, Any]] = {
    "Fashion-MNIST MLP of 1.07M": {"task": "wide-mlp", "workers": 6, "rounds": 50},
    "Fashion-MNIST CNN of 1.02M, with BatchNorm and dropout": {"task": "wide-cnn", "workers": 6, "rounds": 50},
    "CIFAR-10 CNN": {"task": "cifar10", "workers": 6, "rounds": 40},
    "LSTM, Adam": {"task": "text", "workers": 6, "rounds": 50, "training": ADAM | {"lr": 0.01}},
    "Transformer, Adam": {"task": "transformer", "workers": 6, "rounds": 40, "training": ADAM | {"lr": 0.003}},
    "DP-SGD": {"task": "dp-sgd", "workers": 6, "rounds": 30, "training": {"steps": 10, "batch_size": 64, "lr": 0.5}},
    "Recommender, Adam": {
        "task": "recommender",
        "workers": 6,
        "rounds": 50,
        "training": {"batch_size": 128, "optimizer": "adam", "lr": 0.03},
    },
    "Heart disease": {"task": "heart", "workers": 4, "rounds": 100},
    "Breast cancer": {"task": "tcga-brca", "workers": 6, "rounds": 100, "training": {"lr": 0.5}},
}
FOLDERS = {"cifar10": "cifar10-subset", "heart": "real-sites/heart", "tcga-brca": "real-sites/tcga-brca"}


def task_of(case: str, arm: str, seed: int) -> fedsieve.Task:
    config = Config.model_validate(CASES[case] | {"seed": seed})
    name, settings = config.task, config.for_workers()
    path = Path(os.environ["FEDSIEVE_TEST_DATA"], FOLDERS[name]) if name in FOLDERS else None
    task = TASKS[name](settings, path) if name in TASKS else find_task(name, path)(settings)
    return as_yardstick(task, seed) if arm != "defaults" and task.test_data else task


def trial(case: str, arm: str, seed: int) -> dict[str, float]:
    """The arms are the `defaults`, and plain FedAvg with its optimizer's state `kept` or `fresh`."""
    settings = CASES[case] | {"seed": seed, "evaluate_every": 1000}
    if arm != "defaults":
        settings |= FEDAVG | {"training": settings.get("training", {}) | {"keep_optimizer": arm == "kept"}}
    with TemporaryDirectory() as scratch:
        file = Path(scratch, "task.py")
        file.write_text(f"from {__name__} import task_of\ntask = task_of{case, arm, seed}\n", encoding="utf-8")
        result = fedsieve.run(**settings | {"task": str(file)}, processes=1, progress=False)
    totals = result.summary["bytes"]
    score = result.metrics.get("accuracy") or result.metrics["concordance"]
    return {"score": 100 * score, "moved": totals["up"] + totals["down"], "dense": totals["dense"]}


def _uses_adam(case: str) -> bool:
    return CASES[case].get("training", {}).get("optimizer") == "adam"


def row(case: str) -> list[str]:
    arms = ("defaults", "kept", "fresh") if _uses_adam(case) else ("defaults", "kept")
    ours, *plain = ([remembered(trial, case, arm, seed) for seed in SEEDS] for arm in arms)

    def mean(runs: list[dict[str, float]], key: str) -> float:
        return fmean(run[key] for run in runs)

    best = max(plain, key=lambda runs: mean(runs, "score"))
    gaps = [one["score"] - other["score"] for one, other in zip(ours, best, strict=True)]
    cells = [
        case,
        " / ".join(f"{mean(runs, 'score'):.1f}" for runs in plain),
        f"{mean(ours, 'score'):.1f}",
        f"{fmean(gaps):+.1f} ({min(gaps):+.1f} to {max(gaps):+.1f})",
        times(mean(best, "moved") / mean(ours, "moved")),
        times(mean(ours, "dense") / mean(ours, "moved")),
    ]
    print(cells, flush=True)
    return cells


def _publish(name: str, cases: Iterable[str]) -> None:
    if "FEDSIEVE_TEST_DATA" not in os.environ:
        raise SystemExit("Set FEDSIEVE_TEST_DATA to the folder that holds cifar10-subset and real-sites")
    header = ["Task", "FedAvg, %", "fedsieve, %", "Difference (seeds)", "Fewer bytes", "Than FedAvg's payload alone"]
    publish(name, header, [row(case) for case in cases])


def under_sgd() -> None:
    _publish("accuracy", filterfalse(_uses_adam, CASES))


def under_adam() -> None:
    _publish("accuracy-adam", filter(_uses_adam, CASES))
