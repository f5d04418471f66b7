"""`bymi-pooled`: who differs, whether that does harm, and how much of each update counts. See docs/detection.md."""

import math
from collections.abc import Sequence

import numpy as np

from fedsieve_common.arrays import Bools
from fedsieve_common.verdict import Outcome, Verdict
from fedsieve_server.detection import reasons
from fedsieve_server.detection.base import FEWEST_WORKERS, RobustRule
from fedsieve_server.detection.constants import TELLING
from fedsieve_server.detection.evidence import Evidence
from fedsieve_server.detection.examination import examine
from fedsieve_server.detection.geometry import combine, lowest
from fedsieve_server.detection.hearing import Vouched, hear
from fedsieve_server.detection.interface import Cohort, Screening
from fedsieve_server.detection.memos import CLEARED, DROPPED, HARMFUL, Past, write_memo
from fedsieve_server.detection.pool import discoveries, null_quantiles


class Pooled(RobustRule):
    @property
    def memory(self) -> int:
        """Thrice the rounds that the pool needs to give a lone worker's p-value, and as many at any higher rate."""
        return math.ceil(3 / min(self.settings.fdr, 0.1))

    def hears(self, workers: int) -> bool:
        return workers >= FEWEST_WORKERS

    def judge(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        evidence = examine(cohort.updates, cohort.names, self.settings, Past(memos[-self.memory :]))
        clipping = evidence.shares(cohort.trusted).min(axis=0)
        vouched: dict[int, Vouched] = {}
        cleared = np.zeros(len(clipping), bool)
        test = _Test(cohort, evidence, self.settings.fdr, cleared)
        if cohort.reference and (evidence.suspect | test.flagged).any():
            vouched = hear(cohort, cohort.reference, evidence, test.flagged, clipping)
            cleared[list(vouched)] = True
            test = _Test(cohort, evidence, self.settings.fdr, cleared)
        # A site near the bar passes it in some rounds only, and must not have to earn its clearing anew each time.
        still_cleared = (evidence.records["standing"] == CLEARED) & (evidence.records["credit"] > -TELLING)
        fates = [test.flagged & evidence.harmful, test.flagged, cleared | still_cleared]
        evidence.records["standing"] = np.select(fates, [HARMFUL, DROPPED, CLEARED])

        shares = np.where(test.flagged | cleared, 0, clipping)
        coefficients = cohort.weights * shares / (cohort.weights @ shares)
        aggregate, remainder = combine(cohort.updates, coefficients), None
        if vouched:
            weights = (cohort.weights / (cohort.weights @ (shares + cleared))).astype(np.float32)
            remainder = np.sum([weights[row] * part.deviation for row, part in vouched.items()], axis=0)
            aggregate += remainder
            shares[list(vouched)] = [part.share for part in vouched.values()]
        verdicts = test.verdicts(shares.tolist())
        return Screening(
            verdicts, aggregate, coefficients, write_memo(evidence.scales, evidence.records), "", remainder
        )


class _Test:
    """The one step that drops workers: Benjamini-Hochberg on the lenient scores."""

    def __init__(self, cohort: Cohort, evidence: Evidence, fdr: float, cleared: Bools) -> None:
        self._cohort, self._evidence, self._cleared, exempt = cohort, evidence, cleared, cohort.trusted | cleared
        self._lenient = evidence.lenient(cohort.reference is not None)
        self._scores = self._lenient.highest
        if (untrained := evidence.idle | evidence.torn).any() and len(evidence.pool) > 1:
            # No worker that trains does either, so both are less likely than any bar asks.
            beyond_all = null_quantiles(evidence.pool, np.array([fdr / len(exempt) / 2]))[0] + 1
            self._scores = np.where(untrained, np.maximum(self._scores, beyond_all), self._scores)
        scores = np.where(exempt, -np.inf, self._scores)
        # Half of the rate is kept in hand, since the centre is estimated and the pool's rounds are not quite alike.
        above, self._threshold = discoveries(scores, evidence.pool, fdr / 2)
        # The scores rest on an honest majority.
        self.flagged = above & lowest(-scores, (len(scores) - 1) // 2)

    def verdicts(self, shares: Sequence[float]) -> list[Verdict]:
        cohort, evidence, cleared, verdicts = self._cohort, self._evidence, self._cleared, []
        kinds = np.where(self.flagged | cleared, self._lenient.kind, evidence.strict.kind)
        deviations, harmful = evidence.deviation, evidence.harmful
        limits = evidence.shares(cohort.trusted).argmin(axis=0)
        for row, share in enumerate(shares):
            outcome: Outcome = "kept"
            reason = ""
            if self.flagged[row]:
                why = reasons.finding(evidence, row, kinds[row])
                outcome, reason = "flagged", reasons.dropped(why, harmful[row], cohort.reference is not None)
            elif cleared[row]:
                outcome, reason = "differs", reasons.cleared(reasons.finding(evidence, row, kinds[row]), share)
            elif share < 1:
                outcome, reason = "clipped", reasons.reduced(share, reasons.clipping(evidence, row, limits[row]))
            elif evidence.named[row]:
                why = reasons.finding(evidence, row, kinds[row])
                outcome, reason = "differs", reasons.tolerated(why, cohort.trusted[row])
            numbers = float(self._scores[row]), self._threshold, float(deviations[row])
            verdicts.append(Verdict(outcome, *numbers, reason, share, float(evidence.records["credit"][row]) or None))
        return verdicts
