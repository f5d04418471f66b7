"""The scheme `low-rank`: the worker trains B in H = A·B for each tensor, with A drawn from a seed.

H is the matrix of a tensor's first axis by all the others, so a vector is one column. A spans its longer side. Row i of
A holds one random sign, in column i mod rank, so its columns are orthogonal and both products cost one pass whatever
the rank. A kernel's `table` holds each matrix's rows, columns and rank in turn.
"""

import math

import numpy as np

from fedsieve_common.arrays import Floats, Integers
from fedsieve_common.codecs.budget import most_that_fit
from fedsieve_common.codecs.interface import Codec, Shapes
from fedsieve_common.codecs.jit import FLOATS, INTEGERS, REAL, SEED, const, helper, kernel, random_word
from fedsieve_common.codecs.per_worker import StructuredUplink, per_worker_codec
from fedsieve_common.config.schema import Compression


def low_rank_codec(settings: Compression, shapes: Shapes) -> Codec:
    return per_worker_codec(LowRankUplink(settings, shapes), shapes)


class LowRankUplink(StructuredUplink):
    def __init__(self, settings: Compression, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        matrices = [(math.prod(shape[:1]), math.prod(shape[1:])) for shape in shapes if math.prod(shape)]
        self._matrices = np.array(matrices, np.int64)
        self._longer, self._shorter = self._matrices.max(axis=1), self._matrices.min(axis=1)
        self._tables: dict[int, Integers] = {}

    def _ranks(self, wanted: int) -> Integers:
        """Each tensor's rank: about the same share of its directions, and at least one."""
        ranks: Integers = np.clip(self.settings.rank or self._longer * wanted // self.size, 1, self._longer)
        return ranks

    def _count(self, wanted: int) -> int:
        def total(wanted: int) -> int:
            return int((self._ranks(wanted) * self._shorter).sum())

        ranks = self._ranks(most_that_fit(total, wanted, self.size))
        count = int((ranks * self._shorter).sum())
        self._tables[count] = np.column_stack([self._matrices, ranks]).ravel()
        return count

    def _restrict(self, change: Floats, count: int, seed: int, gain: float) -> Floats:
        factor = np.zeros(count, np.float32)
        add_factor(change, self._tables[count], seed, gain, factor)
        return factor

    def _add(self, values: Floats, seed: int, target: Floats) -> None:
        add_product(values, self._tables[values.size], seed, target)


@helper
def _draw_signs(seed: int, first: int, count: int) -> Floats:
    signs = np.empty(count, np.float32)
    for i in range(count):
        signs[i] = 1 - 2 * np.int64(random_word(seed, first + i) >> np.uint64(63))
    return signs


@kernel(const(FLOATS), const(INTEGERS), SEED, REAL, FLOATS)
def add_factor(update: Floats, table: Integers, seed: int, gain: float, factor: Floats) -> None:
    """Adds the B nearest to `update`, times its column of A's weight to the power `gain`: 1 makes A·B unbiased."""
    source = target = 0
    for entry in range(0, table.size, 3):
        rows, columns, rank = table[entry], table[entry + 1], table[entry + 2]
        side = max(rows, columns)
        signs = _draw_signs(seed, source, side)
        weight, heavier = divmod(side, rank)
        light, heavy = np.float32(weight ** (gain - 1)), np.float32((weight + 1) ** (gain - 1))
        for i in range(side):
            signs[i] *= heavy if i % rank < heavier else light
        for row in range(rows):
            if rows >= columns:
                to, sign = target + row % rank * columns, signs[row]
                for i in range(columns):
                    factor[np.uint64(to + i)] += sign * update[np.uint64(source + i)]
            else:
                for first in range(0, columns, rank):
                    for i in range(min(rank, columns - first)):
                        at = np.uint64(first + i)
                        factor[np.uint64(target + row * rank + i)] += signs[at] * update[np.uint64(source) + at]
            source += columns
        target += rank * min(rows, columns)


@kernel(const(FLOATS), const(INTEGERS), SEED, FLOATS)
def add_product(factor: Floats, table: Integers, seed: int, update: Floats) -> None:
    """Adds A·B."""
    source = target = 0
    for entry in range(0, table.size, 3):
        rows, columns, rank = table[entry], table[entry + 1], table[entry + 2]
        signs = _draw_signs(seed, target, max(rows, columns))
        for row in range(rows):
            if rows >= columns:
                of, sign = source + row % rank * columns, signs[row]
                for i in range(columns):
                    update[np.uint64(target + i)] += sign * factor[np.uint64(of + i)]
            else:
                for first in range(0, columns, rank):
                    for i in range(min(rank, columns - first)):
                        at = np.uint64(first + i)
                        update[np.uint64(target) + at] += signs[at] * factor[np.uint64(source + row * rank + i)]
            target += columns
        source += rank * min(rows, columns)
