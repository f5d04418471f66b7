"""The defaults against plain FedAvg: real processes from a cold start, with the bytes counted at the sockets."""

import os
from statistics import fmean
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


def trial(case: str, arm: str, seed: int) -> dict[str, float]:
    """The arms are the `defaults`, and plain FedAvg with its optimizer's state `kept` or `fresh`."""
    settings = CASES[case] | {"seed": seed, "evaluate_every": 1000}
    if folder := FOLDERS.get(settings["task"]):
        settings["data"] = {"path": f"{os.environ['FEDSIEVE_TEST_DATA']}/{folder}"}
    config = Config.model_validate(settings)
    name, path, for_workers = settings.pop("task"), config.data.path, config.for_workers()
    task = TASKS[name](for_workers, path) if name in TASKS else find_task(name, path)(for_workers)
    if arm != "defaults":
        task = as_yardstick(task, seed) if task.test_data else task
        settings |= FEDAVG | {"training": settings.get("training", {}) | {"keep_optimizer": arm == "kept"}}
    result = fedsieve.run(task, processes=1, progress=False, **settings)
    totals = result.summary["bytes"]
    score = result.metrics.get("accuracy") or result.metrics["concordance"]
    return {"score": 100 * score, "moved": totals["up"] + totals["down"], "dense": totals["dense"]}


def row(case: str) -> list[str]:
    has_state = CASES[case].get("training", {}).get("optimizer") == "adam"
    arms = ("defaults", "kept", "fresh") if has_state else ("defaults", "kept")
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


def main() -> None:
    if "FEDSIEVE_TEST_DATA" not in os.environ:
        raise SystemExit("Set FEDSIEVE_TEST_DATA to the folder that holds cifar10-subset and real-sites")
    header = ["Task", "FedAvg, %", "fedsieve, %", "Difference (seeds)", "Fewer bytes", "Than FedAvg's payload alone"]
    publish("accuracy", header, [row(case) for case in CASES])
