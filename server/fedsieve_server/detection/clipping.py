"""From a test's flags to the round's result: drop, clip and average."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Doubles
from fedsieve_server.detection import reasons
from fedsieve_server.detection.geometry import combine, median, shrinkage
from fedsieve_server.detection.interface import Cohort, Screening, Verdict

RADIUS = 1.5  # times the median distance of the workers that are kept
TRUSTED_RADIUS = 3.0


@dataclass(frozen=True)
class Flags:
    """A test's scores and flags."""

    scores: Doubles
    threshold: float | None
    flag_reasons: Sequence[str]  # why the worker is flagged; empty if it is not
    distances: Doubles | None  # squared, from a robust centre, in units of the sampling noise; None for no clipping


def drop_and_clip(cohort: Cohort, result: Flags, memo: bytes = b"") -> Screening:
    """Drops the flagged workers, clips far ones and averages.

    Flags on half the cohort or more contradict the honest majority that they rest on, and are not acted upon.
    """
    flagged = np.array([bool(reason) for reason in result.flag_reasons]) & ~cohort.trusted
    note = ""
    if 2 * flagged.sum() >= len(flagged):
        note = "the test flagged half of the workers or more, so its flags were ignored"
        flagged[:] = False
    distances, scales = result.distances, np.ones(len(flagged))
    if distances is not None:
        radii = np.where(cohort.trusted, TRUSTED_RADIUS, RADIUS)
        scales = shrinkage(distances, radii**2 * median(distances[~flagged]))
    coefficients = np.where(flagged, 0, cohort.weights * scales)
    coefficients /= coefficients.sum()
    verdicts = []
    for row, reason in enumerate(result.flag_reasons):
        deviation = None if distances is None else math.sqrt(distances[row])
        numbers = float(result.scores[row]), result.threshold, deviation
        if flagged[row]:
            verdicts.append(Verdict("flagged", *numbers, reason, weight=0.0))
        elif distances is not None and scales[row] < 1:
            why = reasons.distant(math.sqrt(distances[row] / median(distances[~flagged])))
            verdicts.append(Verdict("clipped", *numbers, reasons.reduced(scales[row], why), float(scales[row])))
        else:
            verdicts.append(
                Verdict("kept", *numbers, f"trusted, although {reason}" if reason and cohort.trusted[row] else "")
            )
    return Screening(verdicts, combine(cohort.updates, coefficients), coefficients, memo, note)
