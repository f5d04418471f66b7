"""What attacks cost in accuracy when each rule steers the training, and what becomes of an unusual honest site."""

from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from benchmarks.detection.estimates import estimate, seeds
from benchmarks.detection.federation import Federation, Screener, errors
from benchmarks.detection.sites import RARE_CLASSES, make_federation
from benchmarks.detection.staging import Staging, flags, steer
from benchmarks.rig.tables import publish, publish_columns
from benchmarks.rig.trials import remembered
from benchmarks.rig.yardstick import untrusted_test_samples
from fedsieve.attacks.data_poisoning import BACKDOOR_LABEL, with_trigger
from fedsieve_common.config.schema import Detection
from fedsieve_common.errors import PayloadError
from fedsieve_common.registry import ATTACKS

WORKERS, BYZANTINE, ROUNDS, FEDERATIONS = 20, 4, 30, 3
TRAINING = {"steps": 10, "lr": 0.1, "schedule": "linear"}
SPLITS = ("iid", "dirichlet:0.5")
ATTACKS = (*ATTACKS, "stealth 0.6", "stealth 2", "ipm disguised")
BASELINES = ("median", "trimmed-mean", "geometric-median", "multi-krum")
BASELINE_ATTACKS = ("label-flip", "backdoor", "ipm", "stealth")
RUINED = {"accuracy": 10.0, "backdoor": 0.0}  # a model that has diverged guesses one class


def train(split: str, attack: str, method: str, seed: int) -> dict[str, float]:
    """`method` may also be "alone", the honest workers' plain FedAvg, or "halves", the plain mean of their halves."""
    federation = make_federation("fashion-mnist", split, workers=WORKERS, seed=seed, rounds=ROUNDS, training=TRAINING)
    staging = Staging(federation, attack, 0 if attack == "none" else BYZANTINE)
    screener = Screener(Detection.model_validate({"method": "none" if method in ("alone", "halves") else method}))
    try:
        steer(federation, staging, screener, honest_only=method == "alone", parts=2 if method == "halves" else None)
    except PayloadError:
        return RUINED
    return _accuracy_and_backdoor(federation)


def train_with_backdoor(attack: str, setting: str, seed: int) -> list[float]:
    """With 2 attackers of 10 on even data: the backdoor's success, the accuracy, and the share of attackers dropped."""
    federation = _federation_with(setting, "iid", seed, ROUNDS)
    staging = Staging(federation, attack, 2)
    screenings = steer(federation, staging, Screener(federation.config.detection))
    result = _accuracy_and_backdoor(federation)
    return [result["backdoor"], result["accuracy"], 100 * fmean(errors(s, staging.byzantine)[1] for s in screenings)]


def train_with_one_skewed(setting: str, seed: int) -> list[float]:
    """The share of rounds that drop the site, and anyone, and the accuracy on its classes and on all."""
    federation = _federation_with(setting, "one-skewed", seed, 2 * ROUNDS)
    screener = Screener(federation.config.detection, trusted=[0] if setting == "trusted" else [])
    dropped = flags(steer(federation, Staging(federation, "none", 0), screener))
    images, labels = _test_set(federation)
    right = _predict(federation, images) == labels
    rates = [100 * float(np.mean(rounds)) for rounds in (dropped[:, 0], dropped.any(axis=1))]
    return [*rates, _percent(right[np.isin(labels, RARE_CLASSES)]), _percent(right)]


def _federation_with(setting: str, split: str, seed: int, rounds: int) -> Federation:
    key, _, value = setting.partition(" = ")
    detection = {key: value} if value else {}
    return make_federation("fashion-mnist", split, workers=10, seed=seed, rounds=rounds, detection=detection)


def _accuracy_and_backdoor(federation: Federation) -> dict[str, float]:
    images, labels = _test_set(federation)
    triggered = _predict(federation, with_trigger(images[labels != BACKDOOR_LABEL]))
    return {
        "accuracy": _percent(_predict(federation, images) == labels),
        "backdoor": _percent(triggered == BACKDOOR_LABEL),
    }


def _test_set(federation: Federation) -> tuple[Tensor, Tensor]:
    """Without the samples that the default rule trusts, whichever rule steered."""
    samples = untrusted_test_samples(federation.trainer.task, federation.config.seed)
    images, labels = next(samples.batches([np.arange(len(samples))], torch.device("cpu")))
    return images, labels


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


def backdoors() -> None:
    rows = []
    for attack in ("backdoor", "diligent-backdoor"):
        for setting in ("default", "reference_samples = 0", "method = none"):
            trials = [remembered(train_with_backdoor, attack, setting, seed) for seed in seeds(FEDERATIONS)]
            rows.append([attack, setting, *(estimate(column, 1) for column in zip(*trials, strict=True))])
    publish("backdoors", ["Attack", "Setting", "Success, %", "Accuracy, %", "Attackers dropped, %"], rows)


def skewed() -> None:
    rows = []
    for setting in ("default", "reference_samples = 0", "trusted", "tolerance = 100", "method = none"):
        trials = [remembered(train_with_one_skewed, setting, seed) for seed in seeds(FEDERATIONS)]
        rows.append([setting, *(estimate(column, 1) for column in zip(*trials, strict=True))])
    header = ["Setting", "Rounds that drop it, %", "That drop anyone, %", "Accuracy on its classes, %", "On all, %"]
    publish("skewed", header, rows)
