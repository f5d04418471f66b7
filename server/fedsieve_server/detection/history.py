"""What `bymi-pooled` keeps of each round, and what it reads from the rounds that it remembers."""

import math
import struct
from collections.abc import Sequence
from functools import cached_property, lru_cache
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedsieve_common.arrays import Doubles
from fedsieve_common.errors import StoreError
from fedsieve_server.detection.constants import PLAUSIBLE

type Records = NDArray[Any]

CLEARED, DROPPED, HARMFUL = 1, -1, -2  # a worker's standing after a round; the last is dropped too

TWIN, COPY = 1, 2  # how like another's a worker's halves were; a copy is a twin too, but not the first of its set

_VERSION = 3  # nothing carries over from the memos of earlier ones
_RECENT_SPLITS = 3
_SPREAD_DRAWS = 60  # distances, which give a spread to within a tenth
_LARGEST_DRAW = 1e4  # a draw counts as no more in its worker's record, so that sums of squares stay exact
_HEAD = struct.Struct("<BB6d")  # the version, whether the round was split, and the scales
RECORD = np.dtype(
    [
        ("worker", "<u8"),  # a hash of its name
        # This round's draw from the null. The first part is stored without its spread, which later rounds know better.
        ("null_level", "<f4"),
        ("null_other", "<f4"),
        ("level", "<f4"),  # a running mean of log(distance / typical), or NaN if it is new
        ("noise_level", "<f4"),  # the same for its sampling noise
        ("excess", "<f4"),  # and for log(distance / typical noise)
        ("lag", "<f4"),  # a running mean, from 0, of how far it pulls against the others, in standard deviations
        ("trained", "?"),  # whether it has sent anything but zeros
        ("credit", "<f4"),  # a running mean of its hearings' t-statistics
        ("standing", "i1"),
        ("likeness", "u1"),  # in its last split round
        ("unheard", "<u2"),  # rounds in which it differed since its last hearing
        ("undecided", "u1"),  # rounds in a row, up to 2, in which the pool was too small to judge it
        # Its three strict scores and its three lenient ones: in its last split round, and the lower of its last two.
        ("split_scores", "<f2", (2, 3)),
        ("repeated_scores", "<f2", (2, 3)),
    ]
)


class Scales(NamedTuple):
    """What one round shows of the cohort. Each is too rough to use alone, and is averaged over the rounds."""

    spread: float  # of log distance
    noise_spread: float
    heterogeneity: float
    upper_spread: float  # of log noise, among the noisier half
    excess: float  # log(typical distance / typical noise)
    cosine_ratio: float  # log(the noises' spread of cosines / the means')


def write_memo(scales: Scales, records: Records, is_split: bool) -> bytes:
    return _HEAD.pack(_VERSION, is_split, *scales) + records.tobytes()


def record_split_scores(records: Records, scores: Doubles) -> None:
    """Takes note of a split round's scores, which are workers × 2 × 3."""
    scores = np.clip(scores, -_LARGEST_DRAW, _LARGEST_DRAW)
    records["repeated_scores"] = np.minimum(records["split_scores"], scores)
    records["split_scores"] = scores


class History:
    """What the memos of past rounds show, oldest first. An unscreened round has an empty one.

    Attributes:
        split_count: How many of them are of split rounds.
    """

    def __init__(self, memos: Sequence[bytes], splits: int | None = None) -> None:
        """The null and the scales are those of the last `splits` split rounds."""
        self._memos, self._last = memos, _records(memos[-1:])
        self._splits = _split_rounds(tuple(filter(_is_split, memos))[-(splits or 0) :])
        self.split_count = len(self._splits.scales)

    @property
    def rounds_since_split(self) -> int:
        return next((age for age, memo in enumerate(reversed(self._memos)) if _is_split(memo)), len(self._memos))

    @property
    def wants_draws(self) -> bool:
        """Whether the pool was too small to judge some worker, in both of the last two rounds."""
        return bool((self._last["undecided"] > 1).any())

    def mean_scales(self, scales: Scales) -> Scales:
        """The mean of each scale over the past split rounds and this one."""
        return Scales(*((self._splits.scales.sum(axis=0) + scales) / (self.split_count + 1)).tolist())

    def split_scales(self) -> Scales:
        """What stands in for the halves in a whole round."""
        return self._splits.usual_scales

    def recent_spread(self, spread: float, workers: int) -> float:
        """The mean of `spread` over the rounds, or over the latest few if more: it grows as coordinates get fewer."""
        spreads = np.append(_scales(self._memos[-_SPREAD_DRAWS:])[:, 0], spread)
        return float(max(spreads.mean(), spreads[-math.ceil(_SPREAD_DRAWS / workers) :].mean()))

    def knows_noise_of(self, names: Sequence[str]) -> bool:
        return self._splits.workers.issuperset(_hashes(names).tolist())

    def latest(self, names: Sequence[str]) -> Records:
        """A new record for each of these workers, which starts as its last one."""
        if np.array_equal(self._last["worker"], hashes := _hashes(names)):
            return self._last.copy()
        records = np.zeros(len(names), RECORD)
        records["worker"] = hashes
        records["level"] = records["noise_level"] = records["excess"] = np.nan
        records["split_scores"] = records["repeated_scores"] = -np.inf
        known = _records(self._memos)[::-1]
        workers, newest = np.unique(known["worker"], return_index=True)
        _, rows, found = np.intersect1d(hashes, workers, assume_unique=True, return_indices=True)
        records[rows] = known[newest[found]]
        return records

    def pool(self, records: Records, spread: float) -> Doubles:
        """The null draws of the past split rounds, and of this one, whose `records` are given."""
        return _admitted_draws(self._splits.records, records, spread)

    def past_pool(self) -> Doubles:
        """The null draws for a whole round."""
        return self._splits.pool


class _SplitRounds:
    """The memos of split rounds, and what follows from them alone. It serves until the next split round."""

    def __init__(self, memos: Sequence[bytes]) -> None:
        self.records, self.scales = _records(memos), _scales(memos)

    @cached_property
    def workers(self) -> set[int]:
        return set(self.records["worker"].tolist())

    @cached_property
    def usual_scales(self) -> Scales:
        """The ratio of distance to noise drifts, so that one is recent."""
        scales = Scales(*self.scales.mean(axis=0).tolist())
        return scales._replace(excess=Scales(*self.scales[-_RECENT_SPLITS:].mean(axis=0).tolist()).excess)

    @cached_property
    def pool(self) -> Doubles:
        usual = self.usual_scales
        return _admitted_draws(self.records, self.records[:0], min(usual.spread, usual.noise_spread))


_split_rounds = lru_cache(1)(_SplitRounds)
_is_split = methodcaller("startswith", bytes([_VERSION, True]))


def _admitted_draws(past: Records, new: Records, spread: float) -> Doubles:
    """The null draws of the workers whose other rounds give no cause for doubt.

    A draw has no say in its own admission, which keeps an honest tail whole. But a wild one waits for its worker's next
    round, or attackers who turn at once would lift the bar over themselves.
    """
    known = np.concatenate([past, new])
    workers = np.unique(known["worker"], return_inverse=True)[1]
    others = np.bincount(workers)[workers] - 1

    def elsewhere(values: NDArray[Any]) -> Doubles:
        """For each draw, the mean over its worker's other rounds."""
        return np.asarray((np.bincount(workers, values)[workers] - values) / np.maximum(others, 1), np.float64)

    alone = known["null_level"].astype(np.float64) / spread
    draws = np.maximum(known["null_other"], alone)
    padded = elsewhere(np.clip(draws, 0, _LARGEST_DRAW) ** 2) > PLAUSIBLE**2
    too_quiet = elsewhere(alone) < -PLAUSIBLE
    mostly_dropped = elsewhere(1.0 * (known["standing"] < 0)) > 1 / 2
    untried = (others == 0) | (np.arange(len(known)) >= len(past))
    wild = untried & (alone > PLAUSIBLE**2)
    return np.asarray(draws[~(padded | too_quiet | mostly_dropped | wild)], np.float64)


def _readable(memos: Sequence[bytes]) -> list[bytes]:
    """Leaves out the empty memos and those of earlier versions."""
    memos = [memo for memo in memos if memo and memo[0] >= _VERSION]
    if any(memo[0] != _VERSION or (len(memo) - _HEAD.size) % RECORD.itemsize for memo in memos):
        raise StoreError("the detector's stored history is damaged, or comes from another version of fedsieve")
    return memos


def _scales(memos: Sequence[bytes]) -> Doubles:
    heads = b"".join([memo[2 : _HEAD.size] for memo in _readable(memos)])
    return np.frombuffer(heads).reshape(-1, len(Scales._fields))


def _records(memos: Sequence[bytes]) -> Records:
    return np.frombuffer(b"".join([memo[_HEAD.size :] for memo in _readable(memos)]), RECORD)


def _hashes(names: Sequence[str]) -> NDArray[np.uint64]:
    return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)
