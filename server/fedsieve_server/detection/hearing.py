"""The second question of `bymi-pooled`: does a site that differs do harm, on the coordinator's trusted samples?"""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_server.detection.constants import NEWEST, PLAUSIBLE, TELLING
from fedsieve_server.detection.evidence import Evidence
from fedsieve_server.detection.geometry import combine, inner_products, median, squares, whole_updates
from fedsieve_server.detection.history import CLEARED, HARMFUL
from fedsieve_server.detection.interface import Cohort, Reference

_WORKERS_PER_HEARING = 4  # which keeps hearings a small part of a round's work
_RESOLUTION = 1e-6  # of float32 inner products
_UNDEFINED_LOSS = 2 * PLAUSIBLE / NEWEST  # as a t-statistic: enough to decide at once


@dataclass(frozen=True)
class ExplainedDeviation:
    """The part of a far site's deviation that the trusted samples explain, which is all that counts of it."""

    deviation: Floats
    share: float  # of its length


def hear(
    cohort: Cohort, reference: Reference, evidence: Evidence, flagged: Bools, clipping: Doubles
) -> dict[int, ExplainedDeviation]:
    """Updates the credits in `evidence.records`, and returns, by row, those of the `flagged` that stay."""
    records, shares = evidence.records, cohort.weights / cohort.weights.sum()
    coefficients = cohort.weights * clipping * ~flagged
    coefficients /= coefficients.sum()
    step = combine(cohort.updates, coefficients)
    test = _LossTest(reference, step, cohort.updates)
    # A dropped site no longer harms the model, which is no sign that it has mended.
    held = records["standing"] == HARMFUL
    explained: dict[int, ExplainedDeviation] = {}

    def deviation(row: int) -> Floats:
        return np.asarray((cohort.updates[row].mean(axis=0) - step) / np.float32(1 - coefficients[row]), np.float32)

    def credit_after(row: int, gain: float) -> float:
        if not (held[row] and records["credit"][row] < gain < PLAUSIBLE):
            records["credit"][row] += NEWEST * (gain - records["credit"][row])
        records["unheard"][row] = 0
        return float(records["credit"][row])

    def admit(row: int, part: ExplainedDeviation) -> None:
        explained[row] = part
        test.include(np.float32(shares[row]) * part.deviation)

    # A cleared site is heard every round on just what would count of it, so that it cannot spend its credit on harm.
    cleared = flagged & (records["standing"] == CLEARED)
    for row in np.flatnonzero(cleared).tolist():
        part = test.explained(deviation(row), shares[row])
        if credit_after(row, test.gain(part.deviation, shares[row], included=0)) > -TELLING:
            admit(row, part)
    for row in _schedule(evidence, flagged, waiting=~cleared & ~cohort.trusted, held=held):
        if credit_after(row, test.gain(deviation(row), shares[row], coefficients[row])) > PLAUSIBLE and flagged[row]:
            admit(row, test.explained(deviation(row), shares[row]))
    return explained


def _schedule(evidence: Evidence, flagged: Bools, waiting: Bools, held: Bools) -> list[int]:
    """The workers to hear: as many as fit of those whose verdict depends on it, and one more. Longest wait first."""
    waiting = waiting & (evidence.suspect | flagged)
    unheard = evidence.records["unheard"]
    unheard[waiting] += 1
    urgent = waiting & (flagged | evidence.apart | evidence.lagging | evidence.outlying) & ~held
    order = np.lexsort((-evidence.strict.highest, -unheard.astype(np.int64)))
    room = math.ceil(len(order) / _WORKERS_PER_HEARING)
    return [*order[urgent[order]][:room].tolist(), *order[(waiting & ~urgent)[order]][:1].tolist()]


class _LossTest:
    """Tests deviations by the trusted loss after a step. Each far site that stays joins the step."""

    def __init__(self, reference: Reference, step: Floats, updates: Floats) -> None:
        self._reference, self._updates = reference, updates
        self._direction = step / np.float32(math.sqrt(squares(step[None])[0]) or 1)
        self._step = step
        self._losses: Doubles | None = None
        self._span: tuple[Floats, Doubles] | None = None  # the gradients, and the inverse of their Gram matrix

    @cached_property
    def _typical_square(self) -> float:
        """The median squared length of the cohort's updates."""
        return median(squares(whole_updates(self._updates)))

    def include(self, change: Floats) -> None:
        self._step, self._losses = self._step + change, None

    def gain(self, deviation: Floats, share: float, included: float) -> float:
        """The t-statistic of how much the loss falls with `deviation`, of which the step holds `included` already."""
        # More of the same earns nothing.
        own = deviation - max(float(deviation @ self._direction), 0) * self._direction
        if self._losses is None:
            self._losses = self._reference.losses(self._step)
        change = -included if included else share
        losses = self._reference.losses(self._step + np.float32(change) * own)
        # A group on which the task's loss is undefined, as Cox's may be without a death, says nothing.
        defined = np.isfinite(self._losses)
        if not np.isfinite(losses[defined]).all():
            return -math.copysign(_UNDEFINED_LOSS, change)
        gains = math.copysign(1, change) * (self._losses[defined] - losses[defined])
        spread = float(gains.std(ddof=1)) if len(gains) > 1 else 0.0
        return float(gains.mean() * math.sqrt(len(gains)) / spread) if spread else 0.0

    def explained(self, deviation: Floats, share: float) -> ExplainedDeviation:
        """The projection of `deviation` onto the trusted gradients, cut to move the model no more than an update."""
        if self._span is None:
            gradients = np.nan_to_num(self._reference.gradients(self._step), copy=False, posinf=0, neginf=0)
            self._span = (
                gradients,
                np.linalg.pinv(inner_products(gradients, gradients), rtol=_RESOLUTION, hermitian=True),
            )
        gradients, inverse = self._span
        part = (inverse @ inner_products(gradients, deviation)).astype(np.float32) @ gradients
        length, whole = squares(np.stack([part, deviation]))
        if not length:
            return ExplainedDeviation(part, 0.0)
        scale = min(1, math.sqrt(self._typical_square / length) / share)
        return ExplainedDeviation(np.float32(scale) * part, min(1, scale * math.sqrt(length / whole)))
