"""What a process of fedsieve's own asks of the system so that torch runs at its best. None of it changes a result."""

import ctypes
import gc
import os
import platform
import struct
import sys
from collections.abc import Iterator
from contextlib import contextmanager

# Just under the most that glibc will serve from its heap.
_HEAP_BLOCK_BYTES = 31 << 20
# Python has no wrapper for sched_setattr(2), and glibc only since 2.41.
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}
_SCHED_ATTR = struct.Struct("IIQiIQQQ")  # size, policy, flags, nice, priority, runtime, deadline, period
_RESET_ON_FORK = 1
_LONGEST_SLICE_NANOSECONDS = 100_000_000


@contextmanager
def importing() -> Iterator[None]:
    """Modules are never garbage, so collections neither run while they load nor visit them afterwards."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def reuse_freed_memory() -> None:
    """Stops glibc from handing a batch's activations back to the kernel, only to fault them in for the next.

    It keeps up to twice the largest block that was ever freed; see M_MMAP_THRESHOLD in mallopt(3).
    """
    bytes(_HEAP_BLOCK_BYTES)


def take_long_turns() -> None:
    """Asks for long time slices for this thread, which Linux grants from 6.12 on. Its share of a core stays the same.

    Workers that outnumber the cores otherwise evict each other from the caches at every step.
    """
    if sys.platform == "linux" and platform.machine() in _SCHED_SETATTR and os.sched_getscheduler(0) == os.SCHED_OTHER:
        # gRPC's threads must not inherit them: it is a short slice that gets a waking thread in at once.
        fields = os.SCHED_OTHER, _RESET_ON_FORK, os.nice(0), 0, _LONGEST_SLICE_NANOSECONDS, 0, 0
        ctypes.CDLL(None).syscall(_SCHED_SETATTR[platform.machine()], 0, _SCHED_ATTR.pack(_SCHED_ATTR.size, *fields), 0)
