"""`bymi-pooled`: who differs, whether that does harm, and how much of each update counts. See docs/detection.md."""

import math
import zlib
from collections.abc import Sequence

import numpy as np

from fedsieve_common.arrays import Bools
from fedsieve_server.detection import reasons
from fedsieve_server.detection.constants import TELLING
from fedsieve_server.detection.evidence import Evidence, benjamini_hochberg, examine, null_quantiles
from fedsieve_server.detection.geometry import Halves, combine, lowest
from fedsieve_server.detection.hearing import ExplainedDeviation, hear
from fedsieve_server.detection.history import CLEARED, DROPPED, HARMFUL, History, record_split_scores, write_memo
from fedsieve_server.detection.interface import FEWEST_WORKERS, AggregationRule, Cohort, Outcome, Screening, Verdict

_FIRST_SPLITS = 3
_SPLIT_EVERY = 12  # rounds, on average


class BymiPooled(AggregationRule):
    """ByMI with a null that is pooled over rounds, allowances for uneven sites, and hearings on trusted samples."""

    @property
    def memory(self) -> int:
        return self._pooled_splits * _SPLIT_EVERY

    def splits(self, names: Sequence[str], memos: Sequence[bytes]) -> bool:
        """Halves cost time and accuracy, and are needed only to renew the null and to know each worker's noise.

        While neither is wanting, the last memo decides: it is the same on a replay, and no worker sees it.
        """
        history = self._history(memos)
        if history.split_count < _FIRST_SPLITS or history.wants_draws or not history.knows_noise_of(names):
            return True
        return zlib.crc32(memos[-1]) % _SPLIT_EVERY == 0 or history.rounds_since_split + 1 >= 2 * _SPLIT_EVERY

    def screens_whole(self, memos: Sequence[bytes]) -> bool:
        return self._history(memos).split_count > 0

    def hears(self, workers: int) -> bool:
        return workers >= FEWEST_WORKERS

    def aggregate(self, cohort: Cohort, memos: Sequence[bytes]) -> Screening:
        evidence = examine(Halves.of(cohort.updates), cohort.names, self.settings, self._history(memos))
        clipping = evidence.shares(cohort.trusted).min(axis=0)
        explained: dict[int, ExplainedDeviation] = {}
        cleared = np.zeros(len(clipping), bool)
        test = _DropTest(cohort, evidence, self.settings.fdr, cleared)
        if cohort.reference and (evidence.suspect | test.flagged).any():
            explained = hear(cohort, cohort.reference, evidence, test.flagged, clipping)
            cleared[list(explained)] = True
            test = _DropTest(cohort, evidence, self.settings.fdr, cleared)
        # A site near the bar passes it in some rounds only, and must not have to earn its clearing anew each time.
        still_cleared = (evidence.records["standing"] == CLEARED) & (evidence.records["credit"] > -TELLING)
        fates = [test.flagged & evidence.harmful, test.flagged, cleared | still_cleared]
        evidence.records["standing"] = np.select(fates, [HARMFUL, DROPPED, CLEARED])

        shares = np.where(test.flagged | cleared, 0, clipping)
        coefficients = cohort.weights * shares / (cohort.weights @ shares)
        aggregate, remainder = combine(cohort.updates, coefficients), None
        if explained:
            weights = (cohort.weights / (cohort.weights @ (shares + cleared))).astype(np.float32)
            remainder = np.sum([weights[row] * part.deviation for row, part in explained.items()], axis=0)
            aggregate += remainder
            shares[list(explained)] = [part.share for part in explained.values()]
        verdicts = test.verdicts(shares.tolist())
        evidence.records["undecided"] = np.minimum(evidence.records["undecided"] + 1, 2) * test.undecided
        if is_split := cohort.updates.shape[1] == 2:
            record_split_scores(evidence.records, np.stack([evidence.strict.columns, test.lenient.columns], axis=1))
        memo = write_memo(evidence.scales, evidence.records, is_split)
        return Screening(verdicts, aggregate, coefficients, memo, "", remainder)

    @property
    def _pooled_splits(self) -> int:
        """Three times the split rounds that the pool needs for a lone worker's p-value, and at least 30."""
        return math.ceil(3 / min(self.settings.fdr, 0.1))

    def _history(self, memos: Sequence[bytes]) -> History:
        return History(memos[-self.memory :], self._pooled_splits)


class _DropTest:
    """The one step that drops workers: Benjamini-Hochberg on the lenient scores."""

    def __init__(self, cohort: Cohort, evidence: Evidence, fdr: float, cleared: Bools) -> None:
        self._cohort, self._evidence, self._cleared, exempt = cohort, evidence, cleared, cohort.trusted | cleared
        self.lenient = evidence.lenient(cohort.reference is not None)
        self._scores = self.lenient.highest
        if (untrained := evidence.idle | evidence.cancelling).any() and len(evidence.pool) > 1:
            # No worker that trains does either, so both are less likely than any bar asks.
            beyond_all = null_quantiles(evidence.pool, np.array([fdr / len(exempt) / 2]))[0] + 1
            self._scores = np.where(untrained, np.maximum(self._scores, beyond_all), self._scores)
        scores = np.where(exempt, -np.inf, self._scores)
        # Half of the rate is kept in hand, since the centre is estimated and the pool's rounds are not quite alike.
        above, self._threshold = benjamini_hochberg(scores, evidence.pool, fdr / 2)
        # The scores rest on an honest majority.
        self.flagged = above & lowest(-scores, (len(scores) - 1) // 2)
        # Above the second highest draw, a worker is spared only while the pool is too small to show its tail.
        runner_up = np.sort(evidence.pool)[-2] if len(evidence.pool) > 1 else np.inf
        unnamed = np.where(evidence.named | exempt, -np.inf, evidence.strict.highest)
        self.undecided = ~above & (np.maximum(scores, unnamed) > runner_up)

    def verdicts(self, shares: Sequence[float]) -> list[Verdict]:
        cohort, evidence, cleared, verdicts = self._cohort, self._evidence, self._cleared, []
        kinds = np.where(self.flagged | cleared, self.lenient.kind, evidence.strict.kind)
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
