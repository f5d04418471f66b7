"""What `bymi-pooled` keeps of each round, and what it reads from the rounds that it remembers."""

import math
import struct
from collections.abc import Sequence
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


def split_ages(memos: Sequence[bytes]) -> list[int]:
    """How many rounds ago each remembered split round was, the newest first."""
    return [age for age, memo in enumerate(reversed(memos), 1) if memo[:2] == bytes([_VERSION, True])]


class History:
    """The memos of the last `splits` split rounds, and of those between. An unscreened round has an empty one."""

    def __init__(self, memos: Sequence[bytes], splits: int | None = None) -> None:
        ages = split_ages(memos)
        memos = memos[-ages[splits - 1] :] if splits and len(ages) >= splits else memos
        memos = [memo for memo in memos if memo and memo[0] >= _VERSION]
        if any(memo[0] != _VERSION or len(memo) % RECORD.itemsize != _HEAD.size % RECORD.itemsize for memo in memos):
            raise StoreError("the detector's stored history is damaged, or comes from another version of fedsieve")
        scales = np.frombuffer(b"".join(memo[2 : _HEAD.size] for memo in memos)).reshape(-1, len(Scales._fields))
        self._spreads = scales[:, 0]
        self._scales = scales[[bool(memo[1]) for memo in memos]]
        self._memos = memos
        self._split = _records([memo for memo in memos if memo[1]])

    def mean_scales(self, scales: Scales) -> Scales:
        """The mean of each scale over the past split rounds and this one."""
        return Scales(*((self._scales.sum(axis=0) + scales) / (len(self._scales) + 1)).tolist())

    def split_scales(self) -> Scales:
        """What stands in for the halves in a whole round. The ratio of distance to noise drifts, so it is recent."""
        scales = Scales(*self._scales.mean(axis=0).tolist())
        return scales._replace(excess=Scales(*self._scales[-_RECENT_SPLITS:].mean(axis=0).tolist()).excess)

    def recent_spread(self, spread: float, workers: int) -> float:
        """The mean of `spread` over the rounds, or over the latest few if more: it grows as coordinates get fewer."""
        spreads = np.append(self._spreads, spread)
        return float(max(spreads.mean(), spreads[-math.ceil(_SPREAD_DRAWS / workers) :].mean()))

    def knows_noise_of(self, names: Sequence[str]) -> bool:
        return bool(np.isin(_hashes(names), self._split["worker"]).all())

    def latest(self, names: Sequence[str]) -> Records:
        """A new record for each of these workers, which starts as its last one."""
        records = np.zeros(len(names), RECORD)
        records["worker"] = _hashes(names)
        records["level"] = records["noise_level"] = records["excess"] = np.nan
        known = _records(self._memos[-1:])
        if np.array_equal(known["worker"], records["worker"]):
            return known.copy()
        known = _records(self._memos)[::-1]
        workers, newest = np.unique(known["worker"], return_index=True)
        _, rows, found = np.intersect1d(records["worker"], workers, assume_unique=True, return_indices=True)
        records[rows] = known[newest[found]]
        return records

    def pool(self, records: Records, spread: float) -> Doubles:
        """The null draws, with those in `records`, of the workers whose other rounds give no cause for doubt.

        A draw has no say in its own admission, which keeps an honest tail whole. But a wild one waits for its worker's
        next round, or attackers who turn at once would lift the bar over themselves.
        """
        known = np.concatenate([self._split, records])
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
        untried = (others == 0) | (np.arange(len(known)) >= len(self._split))
        wild = untried & (alone > PLAUSIBLE**2)
        return np.asarray(draws[~(padded | too_quiet | mostly_dropped | wild)], np.float64)


def _records(memos: Sequence[bytes]) -> Records:
    return np.frombuffer(b"".join(memo[_HEAD.size :] for memo in memos), RECORD)


def _hashes(names: Sequence[str]) -> NDArray[np.uint64]:
    return np.array([xxhash.xxh3_64_intdigest(name.encode()) for name in names], np.uint64)
