"""Shared with the peers' processes, so it imports nothing of fedsieve."""

import time
from collections.abc import Callable
from statistics import median

_TOO_LONG_TO_REPEAT = 3.0


def seconds_a_call(action: Callable[[], object], budget: float = 0.3) -> float:
    """The median of as many calls as fit in `budget` seconds, and of three at least, after one to warm up."""

    def timed() -> float:
        start = time.perf_counter()
        action()
        return time.perf_counter() - start

    durations = [timed()]
    while len(durations) < 4 or sum(durations[1:]) < budget:
        durations.append(timed())
        if durations[-1] > _TOO_LONG_TO_REPEAT:
            return min(durations)
    return median(durations[1:])
