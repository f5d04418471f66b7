"""The mean of the sites' changes to the buffers, bounded so that a minority cannot move it far.

Buffers are statistics, so they need the mean: a median would erase what few sites hold.
"""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedsieve_common.arrays import Bools, Doubles, Integers
from fedsieve_common.errors import RunError
from fedsieve_common.model.buffers import BufferChange, buffer_sizes, finite_mean
from fedsieve_common.model.replica import Replica
from fedsieve_server.detection.constants import FAR
from fedsieve_server.detection.geometry import shrinkage

_RADIUS = 1.5  # a change is clipped to this many times the median length


def average_buffers(
    replica: Replica, payloads: Mapping[str, bytes], weights: Doubles, bounded: Bools
) -> tuple[BufferChange, list[str]]:
    """The round's change, and the workers of which some part was left out.

    `payloads` are those of all valid uploads, since over the accepted ones alone one worker of three could own the
    median. `weights` are 0 for the flagged. Only `bounded` workers are clipped: none if the round is not screened.
    """
    codec, names = replica.buffer_codec, np.array(list(payloads))

    def changes() -> Iterator[BufferChange]:
        return map(codec.decode, payloads.values())

    sizes = buffer_sizes(codec.entries, "buffer"), buffer_sizes(codec.entries, "counter")
    olds: tuple[NDArray[Any], ...] = replica.buffers, replica.counters
    lengths, replacements = [], []
    for change in changes():
        lengths.append([_lengths(change[kind], sizes[kind]) for kind in range(2)])  # type: ignore[arg-type]
        replacements.append(change.replaced)
    factors, left_out = zip(
        *(_clipping(np.array([row[kind] for row in lengths]), olds[kind], bounded) for kind in range(2)), strict=True
    )
    shares = weights * ~left_out[0]
    shares = shares / (shares.sum() or 1)

    floats, counters, floored = np.zeros(len(olds[0])), np.zeros(len(olds[1])), np.zeros(len(olds[0]))
    positive = np.zeros(len(sizes[0]))
    for row, change in enumerate(changes()):
        clipped = np.repeat(factors[0][row], sizes[0]) * change.buffers
        floats += shares[row] * clipped
        counters += shares[row] * np.repeat(factors[1][row], sizes[1]) * change.counters
        floored += shares[row] * np.maximum(olds[0] + clipped, 0)
        positive += _all_positive(olds[0] + change.buffers, sizes[0])
    if bounded.any():
        # A variance, whatever its name, is positive at the honest majority. Negative values may at most halve its mean.
        guarded = np.repeat((2 * positive > len(names)) & _all_positive(olds[0], sizes[0]), sizes[0])
        with np.errstate(invalid="ignore"):
            floats = np.where(guarded & np.isfinite(olds[0]), np.maximum(floats, floored / 2 - olds[0]), floats)
    replaced, outvoted = _replacements(replacements, weights, bounded)
    ignored = (left_out[0] | left_out[1] | outvoted) & (weights > 0)
    return BufferChange(floats, np.rint(counters).astype(np.int64), replaced), names[ignored].tolist()


def _clipping(lengths: Doubles, old: NDArray[Any], bounded: Bools) -> tuple[Doubles, Bools]:
    """The factor on each worker's change to each tensor, and the workers whose changes are left out.

    A tensor that most sites change has a bound of its own. Those that few change, such as the statistics of one site's
    head, share the bound of a whole change. A worker that is far beyond that is left out altogether.
    """
    typical, wholes = np.median(lengths, axis=0), np.linalg.norm(lengths, axis=1)
    whole, common = float(np.median(wholes)), typical > 0
    rare = np.linalg.norm(lengths[:, ~common], axis=1)
    factors = np.empty_like(lengths)
    factors[:, common] = shrinkage(lengths[:, common] ** 2, (_RADIUS * typical[common]) ** 2)
    factors[:, ~common] = shrinkage(rare**2, (_RADIUS * whole) ** 2)[:, None]
    scale = max(whole, float(np.linalg.norm(old[np.isfinite(old)].astype(np.float64)))) if whole else 0
    left_out = bounded & (wholes > FAR * scale)
    factors[left_out] = 0
    factors[~bounded] = 1
    return factors, left_out


def _replacements(
    offers: Sequence[Mapping[str, NDArray[Any]]], weights: Doubles, bounded: Bools
) -> tuple[dict[str, NDArray[Any]], Bools]:
    """The new value of each buffer that enough sites give one shape, and the workers whose offer was not taken."""
    replaced, outvoted, counted = {}, np.zeros(len(offers), np.bool_), np.flatnonzero(weights).tolist()
    for name in dict.fromkeys(name for row in counted for name in offers[row]):
        rows = [row for row in counted if name in offers[row]]
        ((shape, votes),) = Counter(offers[row][name].shape for row in rows).most_common(1)
        has_support = 2 * len(rows) > len(counted) or not bounded[rows].all()
        if has_support and (2 * votes <= len(rows) or (votes < len(rows) and not bounded.any())):
            raise RunError(
                f"The sites give the buffer {name} different shapes, so it cannot be averaged. "
                f'To keep it at each site, give the Task local=["{name}"]'
            )
        agreeing = [row for row in rows if offers[row][name].shape == shape]
        if 2 * votes <= len(counted) and bounded[agreeing].all():
            agreeing = []
        outvoted[[row for row in rows if row not in agreeing]] = True
        if agreeing:
            values = [offers[row][name] for row in agreeing]
            squares = np.array([np.square(each[np.isfinite(each)], dtype=np.float64).sum() for each in values])
            factors = np.where(bounded[agreeing], shrinkage(squares, _RADIUS**2 * np.median(squares)), 1)
            with np.errstate(invalid="ignore"):
                scaled = [
                    np.where(np.isfinite(each), factor * each, each)
                    for factor, each in zip(factors, values, strict=True)
                ]
            mean = finite_mean(scaled, weights[agreeing])
            replaced[name] = mean if values[0].dtype.kind == "f" else np.rint(mean).astype(np.int64)
    return replaced, outvoted


def _lengths(values: NDArray[Any], sizes: Integers) -> Doubles:
    return np.sqrt(np.add.reduceat(np.square(values, dtype=np.float64), np.cumsum(sizes) - sizes))


def _all_positive(values: Doubles, sizes: Integers) -> Bools:
    return np.logical_and.reduceat(values > 0, np.cumsum(sizes) - sizes)
