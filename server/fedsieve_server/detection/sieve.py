"""From a test's flags to the round's result: drop, clip and average."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Doubles
from fedsieve_common.verdict import Verdict
from fedsieve_server.detection import reasons
from fedsieve_server.detection.geometry import combine, median, shrinkage
from fedsieve_server.detection.interface import Cohort, Screening

RADIUS = 1.5  # times the median distance of the workers that are kept
TRUSTED_RADIUS = 3.0


@dataclass(frozen=True)
class Findings:
    """What a test made of each worker."""

    scores: Doubles
    threshold: float | None
    charges: Sequence[str]  # why the worker is flagged; empty if it is not
    distances: Doubles | None  # squared, from a robust centre, in units of the sampling noise; None for no clipping


def sieve(cohort: Cohort, findings: Findings, memo: bytes = b"") -> Screening:
    """Flags on half the cohort or more contradict the honest majority that they rest on, and are not acted upon."""
    flagged = np.array([bool(charge) for charge in findings.charges]) & ~cohort.trusted
    note = ""
    if 2 * flagged.sum() >= len(flagged):
        note = "the test flagged half of the workers or more, so its flags were ignored"
        flagged[:] = False
    distances, scales = findings.distances, np.ones(len(flagged))
    if distances is not None:
        radii = np.where(cohort.trusted, TRUSTED_RADIUS, RADIUS)
        scales = shrinkage(distances, radii**2 * median(distances[~flagged]))
    coefficients = np.where(flagged, 0, cohort.weights * scales)
    coefficients /= coefficients.sum()
    verdicts = []
    for row, charge in enumerate(findings.charges):
        deviation = None if distances is None else math.sqrt(distances[row])
        numbers = float(findings.scores[row]), findings.threshold, deviation
        if flagged[row]:
            verdicts.append(Verdict("flagged", *numbers, charge, weight=0.0))
        elif distances is not None and scales[row] < 1:
            why = reasons.distant(math.sqrt(distances[row] / median(distances[~flagged])))
            verdicts.append(Verdict("clipped", *numbers, reasons.reduced(scales[row], why), float(scales[row])))
        else:
            verdicts.append(
                Verdict("kept", *numbers, f"trusted, although {charge}" if charge and cohort.trusted[row] else "")
            )
    return Screening(verdicts, combine(cohort.updates, coefficients), coefficients, memo, note)
