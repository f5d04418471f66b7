"""Into a seeded subspace and back. The width is a multiple of 64, or else the whole vector."""

from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.kernels.fold import RUN, fold


@dataclass(frozen=True)
class Space:
    """The model's own space, after each of these projections in turn: a width and a seed."""

    projections: tuple[tuple[int, int], ...] = ()

    def project(self, vector: Floats) -> Floats:
        for width, seed in self.projections:
            vector = project(vector, width, seed)
        return vector

    def add_expansion(self, coordinates: Floats, target: Floats, scale: float) -> None:
        vector = np.float32(scale) * coordinates
        lengths = [target.size, *(width for width, _ in self.projections)]
        for length, (_, seed) in reversed(list(zip(lengths, self.projections, strict=False))):
            expanded = np.zeros(length, np.float32)
            add_expansion(vector, seed, expanded)
            vector = expanded
        target += vector


def project(vector: Floats, width: int, seed: int) -> Floats:
    folded = np.zeros(_whole_runs(width), np.float32)
    fold(vector, seed, folded, False)
    return folded[:width]


def add_expansion(coordinates: Floats, seed: int, target: Floats) -> None:
    """Adds an unbiased estimate of the vector that was projected."""
    spare = _whole_runs(coordinates.size) - coordinates.size
    fold(np.pad(coordinates, (0, spare)) if spare else coordinates, seed, target, True)


def _whole_runs(width: int) -> int:
    return max(1, -(-width // RUN)) * RUN
