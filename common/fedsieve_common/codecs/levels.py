"""The levels of each quantizer, and the tables from which its kernel finds them."""

from functools import cache

import numpy as np

from fedsieve_common.arrays import Doubles, Floats, Integers
from fedsieve_common.codecs.jit import Entries

CELLS = 4096  # the size of the table that stands in for a search among thresholds
REACH = 5.0  # the table spans this many standard deviations either way
# A table entry is the cell's centre times its level in these units, with the code in place of the lowest byte.
PRODUCT_UNIT = 1 << 26
SUBSETS = 4  # the trellis deals its levels to this many subsets
# Slope and bend of the levels from 1 bit up, fitted for the least error on a standard Gaussian.
SCALAR_CURVES = (
    (1.596, 0.0), (1.792, 0.663), (1.963, 0.776), (2.069, 0.849),
    (2.127, 0.896), (2.153, 0.926), (2.163, 0.945), (2.165, 0.958),
)  # fmt: skip
TRELLIS_CURVES = (
    (1.297, 1.05), (1.535, 0.959), (1.686, 0.946), (1.771, 0.952),
    (1.86, 0.96), (1.901, 0.964), (1.92, 0.974),
)  # fmt: skip
_CENTRES = (np.arange(CELLS) + 0.5 - CELLS / 2) * (2 * REACH / CELLS)


@cache
def levels(bits: int, trellis: bool) -> Floats:
    """The values that codes stand for. Every operation is correctly rounded, so all machines get the same bits."""
    slope, bend = (TRELLIS_CURVES if trellis else SCALAR_CURVES)[bits - 1]
    count = 2 ** (bits + trellis)
    even = (2 * np.arange(count) + 1 - count) / count
    return np.asarray(slope * even / np.sqrt(np.sqrt(1 - bend * (even * even))), np.float32)


@cache
def scalar_table(bits: int) -> Entries:
    """For each cell, the entry of the nearest level."""
    choices = levels(bits, False)
    codes = _nearest(choices)
    return _entries(_CENTRES * choices[codes], codes)


@cache
def trellis_tables(bits: int) -> tuple[Floats, Entries]:
    """For each cell and subset: the squared error of the nearest level, and its entry."""
    choices = levels(bits, True)
    members = np.stack([_nearest(choices[subset::SUBSETS]) for subset in range(SUBSETS)], axis=1)
    chosen, centres = choices[SUBSETS * members + np.arange(SUBSETS)], _CENTRES[:, None]
    return np.square(centres - chosen).astype(np.float32).ravel(), _entries(centres * chosen, 2 * members).ravel()


def _nearest(choices: Floats) -> Integers:
    return np.searchsorted((choices[1:] + choices[:-1]) / 2, _CENTRES)


def _entries(products: Doubles, codes: Integers) -> Entries:
    return ((products * PRODUCT_UNIT).astype(np.int32) & ~0xFF | codes).astype(np.int32)
