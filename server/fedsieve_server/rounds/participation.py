"""Who takes part in a round: the sampling of its cohort, when it closes, and the notice of whom it waits for."""

import logging
import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Literal, NamedTuple

from fedsieve_common.config.schema import Config
from fedsieve_common.seeds import derive_seed

log = logging.getLogger("fedsieve")


# With no deadline set, stragglers get twice as long again as the quorum took, and at least this.
LEAST_GRACE_SECONDS = 30.0


# Stand-ins for refused workers are tried up to this many cohorts' worth.
_MOST_COHORTS_REFUSED = 5
_LONGEST_BACKOFF = 64  # in rounds


class CohortSampler:
    """Samples workers by seed. One that keeps missing deadlines sits out, so it cannot slow every round."""

    def __init__(self, seed: int) -> None:
        self._seed = seed
        self._misses: dict[str, int] = {}
        self._excluded_until: dict[str, int] = {}

    def pick(self, round_number: int, idle: Mapping[str, int], wanted: int, needed: int) -> list[str]:
        """Up to `wanted` of the idle workers. Those that are sitting out are taken only to reach `needed`."""
        names = list(idle)
        if len(names) > needed:
            names.sort(key=lambda name: derive_seed(self._seed, "cohort", round_number, idle[name]))
        excluded = [name for name in names if self._excluded_until.get(name, 0) > round_number]
        chosen = [name for name in names if self._excluded_until.get(name, 0) <= round_number][:wanted]
        return sorted(chosen + excluded[: max(0, needed - len(chosen))], key=idle.__getitem__)

    def note(self, round_number: int, punctual: Collection[str], overdue: Collection[str]) -> None:
        for name in punctual:
            self._misses.pop(name, None)
        for name in overdue:
            misses = self._misses[name] = self._misses.get(name, 0) + 1
            if misses > 1:
                self._excluded_until[name] = round_number + min(2**misses, _LONGEST_BACKOFF)


@dataclass(frozen=True)
class RoundProgress:
    """The counts of an open round's workers, and its times in seconds."""

    valid: int
    refused: int
    working: int
    lost: int  # will never answer, and are in none of the counts above
    elapsed: float
    quorum_took: float | None


class Decision(NamedTuple):
    action: Literal["close", "wait", "fail"]
    within: float = math.inf  # seconds until the decision may change with no further message
    ask_more: int = 0  # how many more workers to ask


def decide(progress: RoundProgress, config: Config) -> Decision:
    """Whether an open round closes, waits or fails: a pure function of the answers so far and the time."""
    quorum = config.quorum_size
    if progress.quorum_took is not None:
        deadline = config.deadline or progress.quorum_took + max(LEAST_GRACE_SECONDS, 2 * progress.quorum_took)
        if progress.working == 0 or progress.elapsed >= deadline:
            return Decision("close")
        return Decision("wait", deadline - progress.elapsed)
    if progress.refused + progress.lost > config.workers - quorum:
        return Decision("fail")
    if progress.refused > _MOST_COHORTS_REFUSED * config.cohort_size:
        return Decision("fail")
    # Past the deadline, those still working are no longer counted on: one more cohort may be asked beside them.
    overdue = config.deadline is not None and progress.elapsed >= config.deadline
    wanted = quorum + (config.cohort_size if overdue else 0)
    within = math.inf if overdue or config.deadline is None else config.deadline - progress.elapsed
    return Decision("wait", within, max(0, wanted - progress.valid - progress.working))


class WaitNotice:
    """Logs what the coordinator is waiting for, often enough that it never looks frozen."""

    REPEAT_SECONDS = 30.0
    # A shorter wait is not worth a line, and a crowd that joins should not make a line each.
    QUIET_SECONDS = 2.0

    def __init__(self, clock: Callable[[], float]) -> None:
        self.text = ""
        self._clock = clock
        self._logged = ""
        self._since = 0.0

    def say(self, text: str) -> None:
        if not self.text:
            self._since = self._clock()
        self.text = text
        if self._clock() - self._since >= (self.REPEAT_SECONDS if text == self._logged else self.QUIET_SECONDS):
            log.info("%s", text)
            self._logged, self._since = text, self._clock()

    def clear(self) -> None:
        self.text = self._logged = ""
