"""Whether `fdr` does its job: the default rule with `tolerance = 0` on IID data, beside a fixed threshold."""

from dataclasses import replace

import numpy as np
from matplotlib.figure import Figure

from benchmarks.detection.estimates import estimate, seeds, standard_error
from benchmarks.detection.federation import Screener, errors
from benchmarks.detection.sites import make_federation
from benchmarks.detection.staging import Staging
from benchmarks.rig.tables import IMAGES, publish
from benchmarks.rig.trials import remembered
from fedsieve_common.config.detection import Detection
from fedsieve_server.detection.interface import Screening

LEVELS = (0.02, 0.05, 0.1, 0.2, 0.3)
FIXED = 1.5
WORKERS, ROUNDS, FEDERATIONS = 20, 100, 6
WARM_UP = round(1 / min(LEVELS))
FAINT_ATTACK = "label-flip 0.07"  # one label in each half-batch of 16


def sweep(seed: int) -> dict[str, list[float]]:
    """For each level: the share of clean rounds with a flag, then FDP and power against two faint attackers."""
    federation = make_federation(
        "fashion-mnist", "iid", workers=WORKERS, seed=seed, rounds=ROUNDS, training={"steps": 5}
    )
    staging = Staging(federation, FAINT_ATTACK, 2)
    screeners = {level: [Screener(Detection(fdr=level, tolerance=0)) for _ in range(2)] for level in LEVELS}
    outcomes: dict[str, list[tuple[float, ...]]] = {str(level): [] for level in (*LEVELS, "fixed")}
    for _ in range(ROUNDS):
        honest = np.array([federation.upload(index, parts=2) for index in range(WORKERS)])
        attacked = staging.replace_in(honest)
        pairs = {str(level): (one.screen(honest), other.screen(attacked)) for level, (one, other) in screeners.items()}
        pairs["fixed"] = tuple(map(_at_fixed, pairs[str(LEVELS[0])]))
        for level, (clean, staged) in pairs.items():
            outcomes[level].append((errors(clean, ())[0], *errors(staged, staging.byzantine)))
        federation.advance(honest.mean(axis=(0, 1)), honest)
    return {level: np.mean(rounds[WARM_UP:], axis=0).tolist() for level, rounds in outcomes.items()}


def _at_fixed(screening: Screening) -> Screening:
    verdicts = [replace(v, outcome="flagged" if (v.score or 0) > FIXED else "kept") for v in screening.verdicts]
    return replace(screening, verdicts=verdicts)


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
        axes.axhline(np.mean(columns["fixed"][index]), color="tab:orange", label=f"score above {FIXED}")
        if title != "Power":
            axes.axline((0, 0), slope=1, color="grey", linestyle=":", label="FDR = α")
        axes.set(title=title, xlabel="α", xlim=(0, 0.32), ylim=(0, 1.02) if title == "Power" else (-0.01, 0.4))
    figure.axes[0].legend(frameon=False)
    figure.savefig(IMAGES / "detection-calibration.png", dpi=110)
