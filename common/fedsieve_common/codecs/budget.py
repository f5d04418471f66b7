"""The bytes that a compression ratio allows, and how many values and bits fit in them."""

from bisect import bisect_right
from collections.abc import Callable

from fedsieve_common.config.schema import USUAL_RATIO

_FLOOR_BYTES = 544  # below this a message costs little more than its framing, and too few coordinates are left


def byte_budget(size: int, ratio: float) -> float:
    """The bytes that one direction may carry for `size` parameters. A ratio above the usual one lowers the floor."""
    return max(4 * size / ratio, _FLOOR_BYTES * min(1, USUAL_RATIO / ratio))


def most_that_fit(length: Callable[[int], int], budget: float, ceiling: int) -> int:
    """The largest count up to `ceiling` whose `length` is within `budget`, or is the least there is."""
    return bisect_right(range(1, ceiling + 1), max(budget, length(1)), key=length)


def bits_to_fill(budget: float, size: int, least: int) -> int:
    """The bits for each value: `least`, or more once all fit. Dropping a few values beats wasting most of a bit."""
    return min(max(int(8 * budget / max(size, 1) + 0.05), least), 8)
