"""What `bymi-pooled` keeps of each round, and what it reads from the rounds that it remembers."""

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

_VERSION = 2
_RETIRED = 1  # the memos of a rule with other scores, from which nothing carries over
_LARGEST_DRAW = 1e4  # a draw counts as no more in its worker's record, so that sums of squares stay exact
_HEAD = struct.Struct("<B4d")  # the version, then the scales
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
        ("unheard", "<u2"),  # rounds in which it differed since its last hearing
    ]
)


class Scales(NamedTuple):
    """What one round shows of the cohort. Each is too rough to use alone, and is averaged over the rounds."""

    spread: float  # of log distance
    noise_spread: float
    heterogeneity: float
    upper_spread: float  # of log noise, among the noisier half


def write_memo(scales: Scales, records: Records) -> bytes:
    return _HEAD.pack(_VERSION, *scales) + records.tobytes()


class History:
    """The memos of the remembered rounds. A round that was not screened has an empty one."""

    def __init__(self, memos: Sequence[bytes]) -> None:
        memos = [memo for memo in memos if memo and memo[0] != _RETIRED]
        if any(memo[0] != _VERSION or len(memo) % RECORD.itemsize != _HEAD.size % RECORD.itemsize for memo in memos):
            raise StoreError("the detector's stored history is damaged, or comes from another version of fedsieve")
        self._scales = np.array([_HEAD.unpack_from(memo)[1:] for memo in memos]).reshape(-1, len(Scales._fields))
        self._records = np.frombuffer(b"".join(memo[_HEAD.size :] for memo in memos), RECORD)

    def mean_scales(self, scales: Scales) -> Scales:
        """The mean of each scale over the past rounds and this one."""
        return Scales(*((self._scales.sum(axis=0) + scales) / (len(self._scales) + 1)).tolist())

    def latest(self, names: Sequence[str]) -> Records:
        """A new record for each of these workers, which starts as its last one."""
        records = np.zeros(len(names), RECORD)
        records["worker"] = [xxhash.xxh3_64_intdigest(name.encode()) for name in names]
        records["level"] = records["noise_level"] = records["excess"] = np.nan
        workers, newest = np.unique(self._records["worker"][::-1], return_index=True)
        _, rows, found = np.intersect1d(records["worker"], workers, assume_unique=True, return_indices=True)
        records[rows] = self._records[::-1][newest[found]]
        return records

    def pool(self, records: Records, spread: float) -> Doubles:
        """The null draws, with this round's, of the workers whose other rounds give no cause for doubt.

        A draw has no say in its own admission, which keeps an honest tail whole. But a wild one waits for its worker's
        next round, or attackers who turn at once would lift the bar over themselves.
        """
        known = np.concatenate([self._records, records])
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
        untried = (others == 0) | (np.arange(len(known)) >= len(self._records))
        wild = untried & (alone > PLAUSIBLE**2)
        return np.asarray(draws[~(padded | too_quiet | mostly_dropped | wild)], np.float64)
