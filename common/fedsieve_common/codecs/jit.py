"""What every Numba kernel needs: argument types, compilation on first use, and the seeded random generator.

No kernel checks bounds, so callers check sizes. None uses fast-math, so all CPUs agree to the bit.
"""

from collections.abc import Callable
from functools import cached_property
from typing import Any, cast

import numba
import numpy as np
from numba import types
from numba.extending import register_jitable
from numpy.typing import NDArray

type Entries = NDArray[np.int32]
type Words = NDArray[np.uint64]

INT: Any = types.int64
REAL: Any = types.float64
SEED: Any = types.uint64
FLOATS: Any = types.Array(types.float32, 1, "C")
DOUBLES: Any = types.Array(types.float64, 1, "C")
OCTETS: Any = types.Array(types.uint8, 1, "C")
INTEGERS: Any = types.Array(types.int64, 1, "C")
ENTRIES: Any = types.Array(types.int32, 1, "C")
WORDS: Any = types.Array(types.uint64, 1, "C")


def const(array_type: Any) -> Any:
    """The read-only form of an array type. Writable arrays convert to it, so both share one compilation."""
    return array_type.copy(readonly=True)


class Kernel[**P, R]:
    """A function that Numba compiles, or loads from its cache, when it is first called."""

    def __init__(self, function: Callable[P, R], signature: tuple[Any, ...]) -> None:
        self._function = function
        self._signature = signature

    @cached_property
    def _compiled(self) -> Callable[P, R]:
        compiler: Any = numba.njit(self._signature, cache=True, nogil=True, error_model="numpy")
        return cast(Callable[P, R], compiler(self._function))

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._compiled(*args, **kwargs)


def kernel[**P, R](*signature: Any) -> Callable[[Callable[P, R]], Kernel[P, R]]:
    """Makes a function a `Kernel` with these argument types."""
    return lambda function: Kernel(function, signature)


def helper[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """Lets kernels call a function, which is inlined."""
    return register_jitable(forceinline=True, error_model="numpy")(function)


_SPLITMIX_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_SPLITMIX_FIRST = np.uint64(0xBF58476D1CE4E5B9)
_SPLITMIX_SECOND = np.uint64(0x94D049BB133111EB)


@helper
def random_word(seed: int, index: int) -> np.uint64:
    """Output number `index`, from 0, of SplitMix64 started at `seed`. It is behind every sign, shift and mask."""
    z = np.uint64(seed) + np.uint64(index + 1) * _SPLITMIX_GAMMA
    z = (z ^ (z >> np.uint64(30))) * _SPLITMIX_FIRST
    z = (z ^ (z >> np.uint64(27))) * _SPLITMIX_SECOND
    return z ^ (z >> np.uint64(31))
