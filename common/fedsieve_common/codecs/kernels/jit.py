"""How kernels are compiled: on first use, once, and into Numba's cache."""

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
    """An input. Writable arrays convert to it, so that both kinds share one compilation."""
    return array_type.copy(readonly=True)


class Kernel[**P, R]:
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
    return lambda function: Kernel(function, signature)


def helper[**P, R](function: Callable[P, R]) -> Callable[P, R]:
    """A function for kernels to call."""
    return register_jitable(forceinline=True, error_model="numpy")(function)
