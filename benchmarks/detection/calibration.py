"""Whether `fdr` does its job: on noise of many shapes, and in training on IID data with `tolerance = 0`."""

from collections.abc import Callable

import numpy as np
from matplotlib.figure import Figure

from benchmarks.detection.estimates import estimate, seeds, standard_error
from benchmarks.detection.federation import Screener, errors
from benchmarks.detection.sites import make_federation
from benchmarks.detection.staging import Staging
from benchmarks.rig.tables import IMAGES, publish, publish_columns
from benchmarks.rig.trials import remembered
from fedsieve_common.arrays import Floats
from fedsieve_common.config.schema import Detection

LEVELS = (0.02, 0.05, 0.1, 0.2, 0.3)
WORKERS, ROUNDS, FEDERATIONS = 20, 100, 6
WARM_UP = round(1 / min(LEVELS))
FAINT_ATTACK = "label-flip 0.07"  # one label in each half-batch of 16

SHAPE_LEVELS = (0.02, 0.1, 0.3)
ROUNDS_BY_WORKERS = {4: 200, 20: 200, 200: 50}
# Each has a number of dimensions, and scales standard normal halves.
SHAPES: dict[str, tuple[int, Callable[[np.random.Generator, Floats], Floats]]] = {
    **{f"{size:,} dimensions": (size, lambda _, halves: halves) for size in (2, 10, 1000, 100_000)},
    "One direction 30× the rest": (1000, lambda _, halves: halves * np.r_[30, np.ones(999)].astype(np.float32)),
    "Variances falling as 1/k^1.5": (1000, lambda _, halves: halves / np.arange(1, 1001, dtype=np.float32) ** 0.75),
    "Heavy tails (multivariate t₃)": (
        1000,
        lambda generator, halves: halves / np.sqrt(generator.chisquare(3, (len(halves), 2, 1)) / 3).astype(np.float32),
    ),
}


def alarms(shape: str, workers: int, seed: int) -> list[float]:
    """For each level, the share of rounds with a flag, from the first round on."""
    size, scale = SHAPES[shape]
    generator, screeners = np.random.default_rng(seed), [Screener(Detection(fdr=level)) for level in SHAPE_LEVELS]
    common = 0.3 * generator.standard_normal(size, np.float32)
    rounds = []
    for _ in range(ROUNDS_BY_WORKERS[workers]):
        updates = scale(generator, generator.standard_normal((workers, 2, size), np.float32)) + common
        sent = {2: updates, 1: updates.mean(axis=1, keepdims=True)}
        rounds.append([errors(screener.screen(sent[screener.parts(workers)]), ())[0] for screener in screeners])
    return list(np.mean(rounds, axis=0).tolist())


def shapes() -> None:
    def cell(shape: str, workers: int) -> str:
        rates = np.mean([remembered(alarms, shape, workers, seed) for seed in seeds(3)], axis=0)
        return " / ".join(f"{rate:.3f}" for rate in rates)

    columns = {f"{workers} workers": {shape: cell(shape, workers) for shape in SHAPES} for workers in ROUNDS_BY_WORKERS}
    publish_columns("noise-shapes", columns)


def sweep(seed: int) -> dict[str, list[float]]:
    """For each level: the share of clean rounds with a flag, then FDP and power against two faint attackers."""
    federation = make_federation(
        "fashion-mnist", "iid", workers=WORKERS, seed=seed, rounds=ROUNDS, training={"steps": 5}
    )
    staging = Staging(federation, FAINT_ATTACK, 2)
    screeners = {level: [Screener(Detection(fdr=level, tolerance=0)) for _ in range(2)] for level in LEVELS}
    outcomes: dict[str, list[tuple[float, ...]]] = {str(level): [] for level in LEVELS}
    for _ in range(ROUNDS):
        parts = screeners[LEVELS[0]][0].parts(WORKERS)
        honest = np.array([federation.upload(index, parts) for index in range(WORKERS)])
        attacked = staging.replace_in(honest)
        for level, (clean, staged) in screeners.items():
            faint = errors(staged.screen(attacked), staging.byzantine)
            outcomes[str(level)].append((errors(clean.screen(honest), ())[0], *faint[:2]))
        federation.advance(honest)
    return {level: np.mean(rounds[WARM_UP:], axis=0).tolist() for level, rounds in outcomes.items()}


def main() -> None:
    trials = [remembered(sweep, seed) for seed in seeds(FEDERATIONS)]
    columns = {level: list(zip(*(trial[level] for trial in trials), strict=True)) for level in trials[0]}
    titles = ["FDR, no attackers", "FDR, 2 faint attackers", "Power"]
    publish("calibration", ["α", *titles], [[level, *map(estimate, values)] for level, values in columns.items()])
    figure = Figure(figsize=(9, 3), layout="constrained")
    for index, (axes, title) in enumerate(zip(figure.subplots(1, 3), titles, strict=True)):
        values = [columns[str(level)][index] for level in LEVELS]
        means, bars = np.mean(values, axis=1), list(map(standard_error, values))
        axes.errorbar(LEVELS, means, bars, marker="o", capsize=3, label="bymi-pooled")
        if title != "Power":
            axes.axline((0, 0), slope=1, color="grey", linestyle=":", label="FDR = α")
        axes.set(title=title, xlabel="α", xlim=(0, 0.32), ylim=(0, 1.02) if title == "Power" else (-0.01, 0.4))
    figure.axes[0].legend(frameon=False)
    figure.savefig(IMAGES / "detection-calibration.png", dpi=110)
