"""What each constant of the default rule trades off, on seeds that the other studies do not use."""

import sys
from contextlib import ExitStack
from statistics import fmean
from unittest.mock import patch

import numpy as np

from benchmarks.detection.federation import Screener, errors
from benchmarks.detection.rates import WARM_UP
from benchmarks.detection.small_sites import KINDS, SmallFederation
from benchmarks.detection.staging import flags
from benchmarks.rig.tables import publish
from benchmarks.rig.trials import remembered
from fedsieve_common.config.schema import Detection
from fedsieve_server.detection import constants
from fedsieve_server.store.history import PERSISTENT_SHARE

ROUNDS, SEEDS, EVEN = 40, range(10), "even digits"
UNEVEN_KINDS = [name for name in KINDS if name != EVEN]
OTHER_VALUES = {
    "UNEVEN": (0.05, 1.0),
    "FAR": (10.0, 40.0),
    "APART": (1.5, 4.0),
    "PLAUSIBLE": (2.0, 4.0),
    "TELLING": (1.0, 3.0),
    "NEWEST": (0.1, 0.6),
}


def run(kind: str, flipped_share: float, seed: int, change: tuple[str, float] | None) -> list[float]:
    """Whether an honest site was dropped persistently, and the power. Even sites go without trusted samples."""
    federation, screener, screenings = SmallFederation(kind, seed), Screener(Detection()), []
    count = round(federation.workers / 5) if flipped_share else 0
    flippers = np.random.default_rng(seed).permutation(federation.workers) < count
    with ExitStack() as changed:
        for name, module in list(sys.modules.items()):
            if change and name.startswith(constants.__package__) and hasattr(module, change[0]):
                changed.enter_context(patch.object(module, *change))
        for _ in range(ROUNDS):
            updates = federation.updates(flippers, flipped_share)
            screenings.append(screener.screen(updates, None if kind == EVEN else federation))
            federation.advance(screenings[-1].aggregate)
    hounded = (flags(screenings)[:, ~flippers].mean(axis=0) >= PERSISTENT_SHARE).any()
    return [float(hounded), fmean(errors(each, np.flatnonzero(flippers))[1] for each in screenings[WARM_UP:])]


def _row(change: tuple[str, float] | None) -> list[object]:
    def trials(kinds: list[str], flipped_share: float) -> list[list[float]]:
        return [remembered(run, kind, flipped_share, seed, change) for kind in kinds for seed in SEEDS]

    calm = trials(list(KINDS), 0)
    powers = (fmean(power for _, power in runs) for runs in (trials(UNEVEN_KINDS, 1), trials([EVEN], 1 / 8)))
    label = f"`{change[0]}` = {change[1]:g}" if change else "None"
    return [label, f"{sum(hounded for hounded, _ in calm):.0f} of {len(calm)}", *(f"{power:.2f}" for power in powers)]


def main() -> None:
    changes = [None, *((name, value) for name, values in OTHER_VALUES.items() for value in values)]
    header = ["Change", "Honest federations that lose a site", "Power, uneven sites", "Power, even sites"]
    publish("constants", header, map(_row, changes))
