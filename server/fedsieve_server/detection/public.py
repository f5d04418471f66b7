"""Screening for a training loop of your own: `fedsieve.bymi` and `fedsieve.Detector`."""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, get_args

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from fedsieve_common.arrays import Doubles, Floats, Integers
from fedsieve_common.config.loading import explain
from fedsieve_common.config.schema import Detection
from fedsieve_common.errors import ConfigError, PayloadError
from fedsieve_server.detection.interface import Cohort, Verdict
from fedsieve_server.detection.pooled import BymiPooled
from fedsieve_server.detection.published import Variant, bymi_scores, bymi_threshold, fewest_workers

_LARGEST = 1e15


@dataclass(frozen=True)
class BymiResult:
    """What `bymi` returns.

    Attributes:
        flagged: The flagged rows, ascending.
        scores: Each row's score.
        threshold: The least score that is flagged, or None if no threshold meets the false discovery rate.
    """

    flagged: Integers
    scores: Doubles
    threshold: float | None


@dataclass(frozen=True)
class DetectorResult:
    """What `Detector.screen` returns.

    Attributes:
        flagged: The dropped rows, ascending.
        verdicts: A `Verdict` for each row.
        aggregate: The update after dropping, clipping and averaging, shaped like one row.
        note: Why the round was not screened, if it was not.
    """

    flagged: Integers
    verdicts: Sequence[Verdict]
    aggregate: Floats
    note: str


def bymi(
    first: Any,
    second: Any,
    fdr: float = 0.1,
    center: Any = None,
    omega: Any = None,
    *,
    variant: Variant = "filter",
    assumed_share: float = 0.2,
) -> BymiResult:
    """ByMI as published: one round's test, with no history.

    Args:
        first: Row j is worker j's update from the first half of its samples. An array or a tensor.
        second: The same from the second half.
        fdr: The target false discovery rate. It takes at least 1 / `fdr` workers.
        center: The honest mean; `variant` estimates it if it is left out.
        omega: The matrix of the score, or its diagonal; `variant` estimates it if it is left out.
        variant: `"geom"`, `"filter"` or `"filter+"`.
        assumed_share: The Byzantine share that the filters prepare for.
    """
    settings = _settings(fdr=fdr, assumed_share=assumed_share)
    if variant not in get_args(Variant):
        raise ConfigError(f"variant = {variant!r} should be one of {', '.join(get_args(Variant))}")
    first, second, shape = _halves(first, second)
    workers, size = first.shape
    if workers < (fewest := fewest_workers(settings.fdr)):
        raise ConfigError(
            f"The published test cannot flag anyone among fewer than 1 / fdr = {fewest} workers, "
            f"and there are {workers}; use fedsieve.Detector, or raise fdr"
        )
    if center is not None:
        center = _shaped(center, "center", [shape, (size,)]).reshape(size)
    if omega is not None:
        omega = _shaped(omega, "omega", [shape, (size,), (size, size)])
        omega = omega.reshape(size) if omega.size == size else omega
    scores = bymi_scores(first, second, variant, settings.assumed_share, center, omega)
    threshold = bymi_threshold(scores, settings.fdr)
    return BymiResult(np.flatnonzero(scores >= (np.inf if threshold is None else threshold)), scores, threshold)


class Detector:
    """The default rule, `bymi-pooled`. It learns the honest noise as it goes, so keep one and call it once a round."""

    def __init__(self, fdr: float = 0.1, tolerance: float = 1.0) -> None:
        self._rule = BymiPooled(_settings(fdr=fdr, tolerance=tolerance))
        self._memos: deque[bytes] = deque(maxlen=self._rule.memory)

    def screen(
        self,
        first: Any,
        second: Any,
        *,
        weights: Any = None,
        trusted: Sequence[int] = (),
        names: Sequence[object] | None = None,
    ) -> DetectorResult:
        """Screens one round. `first` and `second` have a row a worker, as for `bymi`.

        Args:
            weights: Each row's weight in the average.
            trusted: Rows that are never dropped.
            names: What each row is known by from round to round, if the workers change.
        """
        first, second, shape = _halves(first, second)
        rows = np.arange(len(first))
        weights = np.ones(len(rows)) if weights is None else _shaped(weights, "weights", [rows.shape])
        if not (weights > 0).all():
            raise ConfigError("weights should all be above 0")
        if any(isinstance(row, bool | np.bool_) or row not in rows for row in trusted):
            raise ConfigError(f"trusted should list row indices from 0 to {len(rows) - 1}")
        known_as = list(map(str, rows if names is None else names))
        if not len(known_as) == len(set(known_as)) == len(rows):
            raise ConfigError(f"names should hold {len(rows)} different names, one a row")
        cohort = Cohort(np.stack([first, second], axis=1), weights, np.isin(rows, list(trusted)), known_as)
        screening = self._rule.screen(cohort, list(self._memos))
        self._memos.append(screening.memo)
        flagged = np.flatnonzero([verdict.outcome == "flagged" for verdict in screening.verdicts])
        return DetectorResult(flagged, screening.verdicts, screening.aggregate.reshape(shape), screening.note)


def _settings(**values: float) -> Detection:
    try:
        return Detection.model_validate(values)
    except ValidationError as error:
        raise ConfigError("; ".join(explain(error, Detection))) from None


def _array(values: Any, name: str) -> NDArray[Any]:
    if hasattr(values, "detach"):
        values = values.detach().cpu()
        # NumPy has no bfloat16.
        values = values.float() if values.is_floating_point() and values.element_size() < 4 else values
    elif isinstance(values, list | tuple) and any(hasattr(row, "detach") for row in values):
        values = [_array(row, name) for row in values]
    try:
        array = np.asarray(values)
    except ValueError:
        raise PayloadError(f"the rows of {name} differ in shape") from None
    if array.dtype.kind not in "fiu":
        raise PayloadError(f"{name} should be an array or tensor of real numbers, not of {array.dtype}")
    return array


def _shaped(values: Any, name: str, shapes: Sequence[tuple[int, ...]]) -> Doubles:
    array = _array(values, name).astype(np.float64)
    if array.shape not in shapes:
        raise PayloadError(f"{name} has shape {array.shape}, not {' or '.join(map(str, dict.fromkeys(shapes)))}")
    if not np.isfinite(array).all():
        raise PayloadError(f"{name} is not finite")
    return array


def _halves(first: Any, second: Any) -> tuple[Floats, Floats, tuple[int, ...]]:
    """The two arrays as workers × coordinates, and the shape of one row."""
    arrays = {"first": _array(first, "first"), "second": _array(second, "second")}
    shape, other = (array.shape for array in arrays.values())
    if shape != other or len(shape) < 2 or 0 in shape:
        raise PayloadError(f"first and second should have one shape, workers × values, not {shape} and {other}")
    flat = [array.reshape(shape[0], -1) for array in arrays.values()]
    for name, rows in zip(arrays, flat, strict=True):
        sound = (rows.min(axis=1).astype(float) >= -_LARGEST) & (rows.max(axis=1).astype(float) <= _LARGEST)
        if not sound.all():
            raise PayloadError(
                f"rows {np.flatnonzero(~sound)[:10].tolist()} of {name} are not finite, or exceed {_LARGEST:.0e}; "
                f"leave those workers out"
            )
    return np.ascontiguousarray(flat[0], np.float32), np.ascontiguousarray(flat[1], np.float32), shape[1:]
