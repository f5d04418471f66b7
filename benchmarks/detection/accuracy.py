"""What attacks cost in accuracy when each rule steers the training, and what becomes of an unusual honest site."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from benchmarks.detection.estimates import estimate, seeds
from benchmarks.detection.federation import Federation, Screener
from benchmarks.detection.sites import RARE_CLASSES, make_federation
from benchmarks.detection.staging import Staging
from benchmarks.rig.tables import publish, publish_columns
from benchmarks.rig.trials import remembered
from fedsieve.attacks.poisoned_data import BACKDOOR_LABEL, with_trigger
from fedsieve.attacks.registry import TACTICS
from fedsieve_common.config.detection import Detection
from fedsieve_common.errors import PayloadError

WORKERS, BYZANTINE, ROUNDS, FEDERATIONS = 20, 4, 30, 3
TRAINING = {"steps": 10, "lr": 0.1, "schedule": "linear"}
SPLITS = ("iid", "dirichlet:0.5")
ATTACKS = (*TACTICS, "stealth 0.6", "ipm disguised")
BASELINES = ("median", "trimmed-mean", "geometric-median", "multi-krum")
BASELINE_ATTACKS = ("label-flip", "backdoor", "ipm", "stealth")
RUINED = {"accuracy": 10.0, "backdoor": 0.0}  # a model that has diverged guesses one class


def train(split: str, attack: str, method: str, seed: int) -> dict[str, float]:
    """`method` may also be "alone", the honest workers' plain FedAvg, or "halves", the plain mean of their halves."""
    federation = make_federation("fashion-mnist", split, workers=WORKERS, seed=seed, rounds=ROUNDS, training=TRAINING)
    staging = Staging(federation, attack, 0 if attack == "none" else BYZANTINE)
    screener = Screener(Detection.model_validate({"method": "none" if method in ("alone", "halves") else method}))
    present = [index for index in range(WORKERS) if method != "alone" or index not in staging.byzantine]
    try:
        _play(federation, staging, screener, present, 2 if method == "halves" else screener.rule.parts(WORKERS))
    except PayloadError:
        return RUINED
    images, labels = _test_set(federation)
    triggered = _predict(federation, with_trigger(images[labels != BACKDOOR_LABEL]))
    return {
        "accuracy": _percent(_predict(federation, images) == labels),
        "backdoor": _percent(triggered == BACKDOOR_LABEL),
    }


def train_with_one_skewed(setting: str, seed: int) -> list[float]:
    """The share of rounds in which the site is flagged, and the accuracy on its classes and on all."""
    workers = 8
    federation = make_federation("fashion-mnist", "one-skewed", workers=workers, seed=seed, rounds=2 * ROUNDS)
    key, _, value = setting.partition(" = ")
    settings = Detection.model_validate({key: value} if key in ("method", "tolerance") else {})
    screener = Screener(settings, trusted=[0] if key == "trusted" else [])
    flags = _play(federation, Staging(federation, "none", 0), screener, range(workers), parts=2)
    images, labels = _test_set(federation)
    right = _predict(federation, images) == labels
    return [100 * float(np.mean(flags, axis=0)[0]), _percent(right[np.isin(labels, RARE_CLASSES)]), _percent(right)]


def _play(
    federation: Federation, staging: Staging, screener: Screener, present: Sequence[int], parts: int
) -> list[list[bool]]:
    """Who was flagged in each round."""
    flags, config = [], federation.config
    for _ in range(config.rounds):
        updates = np.array([staging.upload(index, parts) for index in present])
        screening = screener.screen(updates, config.training.pace(federation.round, config.rounds))
        flags.append([verdict.outcome == "flagged" for verdict in screening.verdicts])
        federation.advance(screening.aggregate, updates[np.logical_not(flags[-1])])
    return flags


def _test_set(federation: Federation) -> tuple[Tensor, Tensor]:
    assert federation.trainer.task.test_data
    return federation.trainer.task.test_data().tensors


@torch.no_grad()
def _predict(federation: Federation, images: Tensor) -> Tensor:
    federation.trainer.binding.load()
    return federation.trainer.model(images).argmax(1)


def _percent(hits: Tensor) -> float:
    return 100 * float(hits.float().mean())


def _measured(split: str, attack: str, method: str, metric: str = "accuracy") -> list[float]:
    return [remembered(train, split, attack, method, seed)[metric] for seed in seeds(FEDERATIONS)]


def _gain(split: str, attack: str, method: str) -> str:
    """Against the same federations' honest workers alone or, without attackers, their averaged halves."""
    yardstick = _measured(split, "none", "halves") if attack == "none" else _measured(split, "scale", "alone")
    return estimate(np.subtract(_measured(split, attack, method), yardstick).tolist(), 1, "+")


def main() -> None:
    columns = {
        f"{split}, {rule}": {attack: _gain(split, attack, method) for attack in ATTACKS}
        for method, rule in (("bymi-pooled", "default"), ("none", "plain mean"))
        for split in SPLITS
    }
    alone = [f"{estimate(_measured(split, 'scale', 'alone'), 1)}% ({split})" for split in SPLITS]
    calm = [f"{_gain(split, 'none', 'bymi-pooled')} ({split})" for split in (*SPLITS, "classes:2")]
    note = (
        f"Alone, the honest workers reach {' and '.join(alone)}. Without attackers, dropping and clipping\n"
        f"change the accuracy of the averaged halves by {', '.join(calm)}."
    )
    publish_columns("attacks", columns, note)


def baselines() -> None:
    publish(
        "baselines",
        ["Split", "Rule", *BASELINE_ATTACKS, "Backdoor success, %"],
        [
            [split, method, *(_gain(split, attack, method) for attack in BASELINE_ATTACKS), estimate(success, 0)]
            for split in SPLITS
            for method in ("bymi-pooled", "none", *BASELINES)
            for success in [_measured(split, "backdoor", method, "backdoor")]
        ],
    )


def skewed() -> None:
    rows = []
    for setting in ("default", "trusted", "tolerance = 100", "method = none"):
        trials = [remembered(train_with_one_skewed, setting, seed) for seed in seeds(FEDERATIONS)]
        rows.append([setting, *(estimate(column, 0) for column in zip(*trials, strict=True))])
    publish("skewed", ["Setting", "Rounds flagged, %", "Accuracy on its classes, %", "On all, %"], rows)
