"""The ByMI paper's design: one round of 149 workers' gradients, of a logistic model on 20 features of Fashion-MNIST."""

from functools import cache

import numpy as np

from benchmarks.detection.estimates import estimate, seeds
from benchmarks.detection.federation import Screener, errors
from benchmarks.rig.tables import publish
from benchmarks.rig.trials import remembered
from fedsieve.tasks.fashion_mnist import load
from fedsieve_common.arrays import Doubles, Integers
from fedsieve_common.config.schema import Detection
from fedsieve_common.registry import DETECTORS

WORKERS, SAMPLES, BYZANTINE, FEATURES, CLASSES, FEDERATIONS = 149, 400, 14, 20, 10, 30
ATTACKS = ("shifted-inputs", "random-gradient", "ipm")
_MASTER_STEPS = 100


@cache
def _components() -> tuple[Doubles, Integers]:
    """Standardised principal components."""
    images, labels = load(None, True)
    pixels = np.array(images, np.float32).reshape(len(labels), -1)
    pixels -= pixels.mean(axis=0)
    features = pixels @ np.linalg.eigh((pixels.T @ pixels).astype(np.float64)).eigenvectors[:, -FEATURES:].astype("f")
    return (features / features.std(axis=0)).astype(np.float64), np.asarray(labels, np.int64)


def _gradient(weights: Doubles, features: Doubles, labels: Integers) -> Doubles:
    """Over the last axis of `labels`, for any axes before it."""
    inputs = np.concatenate([features, np.ones((*labels.shape, 1))], axis=-1)
    odds = np.exp(inputs @ weights)
    residuals = odds / odds.sum(axis=-1, keepdims=True) - np.eye(CLASSES)[labels]
    return inputs.swapaxes(-1, -2) @ residuals / labels.shape[-1]


def _halves(attack: str, seed: int) -> Doubles:
    """The first rows are the attackers'. The model is one that a further, trusted site has fitted to its own data."""
    generator = np.random.default_rng(seed)
    all_features, all_labels = _components()
    rows = generator.permutation(len(all_labels)).reshape(WORKERS + 1, 2, SAMPLES // 2)
    weights = np.zeros((FEATURES + 1, CLASSES))
    for _ in range(_MASTER_STEPS):
        weights -= 0.1 * _gradient(weights, all_features[rows[0].ravel()], all_labels[rows[0].ravel()])
    features, labels = all_features[rows[1:]], all_labels[rows[1:]]
    if attack == "shifted-inputs":
        own = features[:BYZANTINE]
        own[:] = 0.7 * own + generator.standard_normal(FEATURES) + 0.2 * generator.standard_normal(own.shape)
    halves = _gradient(weights, features, labels).reshape(WORKERS, 2, -1)
    whole = halves.mean(axis=1)
    if attack == "random-gradient":
        direction = generator.standard_normal(whole.shape[1])
        shift = 0.8 * np.sqrt(SAMPLES) * direction / np.linalg.norm(direction)
        noise = 0.7 * generator.standard_normal(halves[:BYZANTINE].shape) / np.sqrt(SAMPLES / 2)
        halves[:BYZANTINE] = whole.mean(axis=0) + whole.std(axis=0) * (shift + noise)
    if attack == "ipm":
        halves[:BYZANTINE] = -0.2 * whole[BYZANTINE:].mean(axis=0)
    return halves


def one_round(attack: str, seed: int) -> dict[str, list[float]]:
    """For each rule: FDP, power, and its squared error over that of the mean of a single honest worker."""
    halves = _halves(attack, seed).astype(np.float32)
    honest = halves[BYZANTINE:].mean(axis=1)
    results = {}
    for method in DETECTORS:
        screening = Screener(Detection.model_validate({"method": method, "assumed_share": 0.1})).screen(halves)
        error = np.sum((screening.aggregate - honest.mean(axis=0)) ** 2) / honest.var(axis=0).sum()
        results[method] = [*errors(screening, range(BYZANTINE))[:2], float(error)]
    return results


def main() -> None:
    trials = {attack: [remembered(one_round, attack, seed) for seed in seeds(FEDERATIONS)] for attack in ATTACKS}
    rows = []
    for method in DETECTORS:
        measured = [list(zip(*(trial[method] for trial in trials[attack]), strict=True)) for attack in ATTACKS]
        names_anyone = any(any(fdp) or any(power) for fdp, power, _ in measured)
        cells = [f"{estimate(fdp)} / {estimate(power)}" if names_anyone else "" for fdp, power, _ in measured]
        rows.append([method, *cells, f"{max(np.mean(error) for *_, error in measured):.4f}"])
    publish("bymi-paper", ["Rule", *ATTACKS, "Error"], rows)
