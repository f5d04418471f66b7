"""A round's decoded updates as one array, filled as they arrive."""

from collections.abc import Sequence

import numpy as np

from fedsieve_common.arrays import Floats


class UpdateStack:
    """Its memory serves round after round: it is the coordinator's largest, and fresh pages cost more than decoding."""

    def __init__(self) -> None:
        self._rows: Floats = np.empty((0, 0, 0), np.float32)
        self._places: dict[int, int] = {}

    def clear(self) -> None:
        self._places = {}

    def reserve(self, site: int) -> None:
        self._places[site] = len(self._places)

    def put(self, site: int, parts: Sequence[Floats]) -> None:
        shape = len(parts), len(parts[0]) if parts else 0
        if self._rows.shape[1:] != shape:
            self._rows = np.empty((len(self._places), *shape), np.float32)
        elif len(self._rows) < len(self._places):
            self._rows, filled = np.empty((len(self._places), *shape), np.float32), self._rows
            self._rows[: len(filled)] = filled
        for row, part in zip(self._rows[self._places[site]], parts, strict=True):
            row[:] = part

    def take(self, sites: Sequence[int]) -> Floats:
        """Sites × parts × coordinates, valid until the next `put`. Rows move only where a site was silent or late."""
        holders = {place: site for site, place in self._places.items()}
        for place, site in enumerate(sites):
            if (found := self._places[site]) != place:
                self._rows[[place, found]] = self._rows[[found, place]]
                displaced = holders[found] = holders[place]
                self._places[site], self._places[displaced] = place, found
        return self._rows[: len(sites)]
