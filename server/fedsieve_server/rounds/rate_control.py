"""Steers the compression ratio by what its noise costs in loss. docs/compression.md has the reasoning.

    cost = sensitivity × noise          blur = noise / a typical weight's square

The noise, a variance on each weight, follows from the step and the plan. The sensitivity is measured every few rounds.
All that is remembered is the last round's record, so a resumed run takes the same path.
"""

import math
from collections.abc import Sequence
from statistics import median_high
from typing import NamedTuple, Self

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Distortion, Rate, Shapes, model_size
from fedsieve_common.config.schema import Training
from fedsieve_server.detection.geometry import median
from fedsieve_server.store.history import RateRecord

FREE_COST = 0.003  # the share by which one round's noise may raise the loss
# A model that has learnt little is insensitive, but keeps the noise, and pays for it later. So that is bounded too.
FREE_BLUR = 0.06
_HARMFUL = 2.5  # times what is free: a rate that steering cannot lower gets a warning
_RUINOUS = 5.0  # times what is free: the round is played again at a lower ratio
_SAMPLED_WEIGHTS = 2048
_MOST_RISE = 4.1  # of the ratio, from one round to the next, unless the plans lie further apart
_STEPS_BETWEEN_MEASURES = 50  # a measure takes as long as one or two training steps
_NEWEST = 0.5  # the weight of a measure in the running sensitivity
# Without a measure: noise of variance v moves the outputs of a layer of fan-in f by f × v of their own variance.
_COST_OF_DISTURBANCE = 0.3
_LEAST_SENSITIVITY = 1e-4  # as a share of that estimate; it keeps the noise of a measure finite


class StepEnergy(NamedTuple):
    """Squared lengths, without the rounding of the uploads, and as the server optimizer will magnify them."""

    step: float
    uploads: float  # the sum over the step's terms, each of which is rounded on its own

    @classmethod
    def of(cls, aggregate: float, terms: float, distortion: Distortion, gain: float) -> Self:
        """From the squared lengths of a decoded aggregate and of its terms, which are rounded under `distortion`."""
        uploads = terms / (1 + distortion.upload_error)
        return cls(max(aggregate - distortion.upload_error * uploads, 0) * gain**2, uploads * gain**2)

    def noise(self, distortion: Distortion) -> float:
        """The squared length of the noise that a plan adds to such a step."""
        rounded = (self.step + distortion.upload_error * self.uploads) * (1 + distortion.step_error)
        return rounded / distortion.share - self.step


class RateControl:
    """Says when to measure, and picks each round's plan. It keeps no state of its own."""

    def __init__(self, rate: Rate, shapes: Shapes, weights: Floats, training: Training) -> None:
        """`weights` are the replica's, which it reads in each round. Now they are those that the run began with."""
        self._rate, self._weights = rate, weights
        # A weight that starts at zero has no size of its own to compare the noise with.
        places = np.random.default_rng(0).integers(weights.size, size=_SAMPLED_WEIGHTS)
        self._sampled = np.unique(places[weights[places] != 0])
        self._size = model_size(shapes)
        mean_fan_in = sum(math.prod(shape) * math.prod(shape[1:]) for shape in shapes) / self._size
        self._unmeasured = RateRecord(
            ratio=1, cost=0, blur=0, sensitivity=_COST_OF_DISTURBANCE * mean_fan_in, measured=False
        )
        self._interval = 3 if training.epochs else -(-_STEPS_BETWEEN_MEASURES // training.steps)
        self._choices = {plan: each for plan in rate.plans if (each := rate.distortion(plan))}

    def trial_noise(self, round_number: int, plan: bytes, last: RateRecord | None) -> float:
        """The variance at which to measure in this round, or 0 for no measure.

        It is the most that seems free, or the last round's if that was more. Early rounds change the model the most.
        """
        is_due = round_number % self._interval == 0 or round_number.bit_count() == 1
        if not (is_due and self._rate.distortion(plan)):
            return 0.0
        last = last or self._unmeasured
        return float(np.float32(min(max(FREE_COST, last["cost"]) / last["sensitivity"], 1e30)))

    def steer(
        self, plan: bytes, energy: StepEnergy, measured: float | None, last: RateRecord | None, ratio: float
    ) -> tuple[bytes, RateRecord]:
        """The next plan, and this round's record. `measured` is the sensitivity, if this round has measured it."""
        distortion, last = self._rate.distortion(plan), last or self._unmeasured
        assert distortion
        sensitivity, is_measured = last["sensitivity"], last["measured"] or measured is not None
        if measured is not None:
            # The first measure replaces the estimate, unless chance has made it negative.
            sensitivity += (_NEWEST if last["measured"] or measured <= 0 else 1) * (max(measured, 0) - sensitivity)
            sensitivity = _short(max(sensitivity, _LEAST_SENSITIVITY * self._unmeasured["sensitivity"]))

        # The blur is against the weights as two such steps will leave them, since large steps overwrite the noise.
        typical = median(np.square(self._weights[self._sampled], dtype=np.float64)) if len(self._sampled) else 0

        def record(of: Distortion) -> RateRecord:
            noise = energy.noise(of) / self._size
            cost, blur = sensitivity * noise, noise / (typical + 4 * energy.step / self._size) if typical else 0
            return RateRecord(ratio=ratio, cost=cost, blur=blur, sensitivity=sensitivity, measured=is_measured)

        next_up = min((each.ratio for each in self._choices.values() if each.ratio > distortion.ratio), default=0)
        allowed = [
            each for each, its in self._choices.items() if its.ratio <= max(_MOST_RISE * distortion.ratio, next_up)
        ]
        free = (each for each in allowed if _excess(record(self._choices[each])) <= 1)
        found = record(distortion)
        found["ratio"], found["cost"], found["blur"] = map(_short, (ratio, found["cost"], found["blur"]))
        return next(free, allowed[-1] if allowed else self._rate.first_plan), found

    def needs_retry(self, plan: bytes, next_plan: bytes, record: RateRecord | None) -> bool:
        """Whether the round's noise would do lasting harm, which `next_plan` avoids. Round 1's plan is only a guess."""
        return bool(self._choices and record and _excess(record) > _RUINOUS and next_plan != plan)

    def warning(self, plan: bytes, next_plan: bytes, record: RateRecord | None) -> str:
        """Why the rate is costing accuracy, if steering will not mend that."""
        if record is None or _excess(record) <= _HARMFUL or (self._choices and next_plan != plan):
            return ""
        return 'at this rate the noise costs accuracy; leave compression.ratio at "auto", or lower it or training.lr'


def agreed_cost(costs: Sequence[float | None]) -> float | None:
    """The sites' median, which a minority cannot move out of the others' range. None unless most have measured.

    A site without a measure counts as above all the rest, so that a minority of the cohort is one of those counted.
    """
    middle = median_high(math.inf if cost is None else cost for cost in costs) if costs else math.inf
    return middle if middle < math.inf else None


def _excess(record: RateRecord) -> float:
    """How many times what is free the noise is."""
    return max(record["cost"] / FREE_COST, record["blur"] / FREE_BLUR)


def _short(value: float) -> float:
    return float(f"{value:.4g}")
