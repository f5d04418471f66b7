"""Means over independent federations, with their standard errors."""

from collections.abc import Sequence

import numpy as np

FIRST_SEED = 1000  # the rule's constants were set on lower seeds


def seeds(count: int) -> range:
    return range(FIRST_SEED, FIRST_SEED + count)


def standard_error(values: Sequence[float]) -> float:
    return float(np.std(values, ddof=1) / np.sqrt(len(values)))


def estimate(values: Sequence[float], digits: int = 2, sign: str = "") -> str:
    """The mean over independent federations, and its standard error."""
    mean = round(float(np.mean(values)), digits) + 0.0
    return f"{mean:{sign}.{digits}f} ± {standard_error(values):.{digits}f}".replace("-", "−")
