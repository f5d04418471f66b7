"""A round's decoded updates as one array, filled as they arrive."""

from collections.abc import Collection, Sequence

import numpy as np

from fedsieve_common.arrays import Floats


class UpdateStack:
    """Its memory serves round after round: it is the coordinator's largest, and fresh pages cost more than decoding."""

    def __init__(self) -> None:
        self._rows: Floats = np.empty((0, 0, 0), np.float32)
        self._places: dict[str, int] = {}

    def clear(self) -> None:
        self._places = {}

    def reserve(self, worker: str) -> None:
        self._places[worker] = len(self._places)

    def put(self, worker: str, parts: Sequence[Floats]) -> None:
        shape = len(parts), len(parts[0]) if parts else 0
        if self._rows.shape[1:] != shape:
            self._rows = np.empty((len(self._places), *shape), np.float32)
        elif len(self._rows) < len(self._places):
            self._rows, filled = np.empty((len(self._places), *shape), np.float32), self._rows
            self._rows[: len(filled)] = filled
        for row, part in zip(self._rows[self._places[worker]], parts, strict=True):
            row[:] = part

    def take(self, workers: Collection[str]) -> Floats:
        """Workers × parts × coordinates, valid until the next `put`. Rows move only where one was silent or late."""
        holders = {place: worker for worker, place in self._places.items()}
        for place, worker in enumerate(workers):
            if (found := self._places[worker]) != place:
                self._rows[[place, found]] = self._rows[[found, place]]
                displaced = holders[found] = holders[place]
                self._places[worker], self._places[displaced] = place, found
        return self._rows[: len(workers)]
