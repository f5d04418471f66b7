"""Finds the source files that a round calls into, and those among them that are handed an update or return one."""

import dataclasses
import threading
from collections import defaultdict
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import fedsieve
from fedsieve_common.messages import Step, Update
from fedsieve_proto import fedsieve_pb2 as pb

ROOT = Path(fedsieve.__file__).parents[2]
SOURCES = tuple(f"{ROOT / folder}/" for folder in ("app", "client", "common", "server"))


def leaves(value):
    yield value
    if isinstance(value, pb.Frame):
        yield value.body
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        yield from leaves([getattr(value, field.name, None) for field in dataclasses.fields(value)])
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves(item)


class Trace:
    """Of everything between two commits. A compiled kernel counts for the file that defines it."""

    def __init__(self, round_number, least_coordinates):
        self.called = set()
        self._round, self._least = round_number, least_coordinates
        self._commits = 0
        self._with_numbers, self._bytes, self._payloads = set(), defaultdict(set), set()

    @property
    def crossed(self):
        """The files that handle the update's numbers or its payload, or the step's, in whatever container."""
        holders = {file for file, seen in self._bytes.items() if any(p in b for b in seen for p in self._payloads)}
        return holders | self._with_numbers

    def __call__(self, frame, event, result):
        code = frame.f_code
        if event not in ("call", "return") or not code.co_filename.startswith(SOURCES):
            return
        self._commits += event == "return" and code.co_qualname == "RunStore.commit"
        # The report's thread wakes by the clock, and is no part of a round.
        if self._commits != self._round or threading.current_thread().name == "fedsieve-report":
            return
        defining = frame.f_locals["self"]._function.__code__ if code.co_qualname == "Kernel.__call__" else code
        file = str(Path(defining.co_filename).relative_to(ROOT))
        self.called |= {file, str(Path(code.co_filename).relative_to(ROOT))}
        arguments = [value for name, value in frame.f_locals.items() if name != "self"] if event == "call" else result
        for leaf in leaves(arguments):
            if isinstance(leaf, np.ndarray) and leaf.dtype == np.float32 and leaf.size >= self._least:
                self._with_numbers.add(file)
            elif isinstance(leaf, bytes | memoryview):
                self._bytes[file].add(bytes(leaf))
            elif isinstance(leaf, Update | Step):
                self._payloads.update(leaf.parts if isinstance(leaf, Update) else [leaf.payload])


@contextmanager
def tracing(round_number, least_coordinates=1000):
    trace = Trace(round_number, least_coordinates)
    threading.setprofile_all_threads(trace)
    try:
        yield trace
    finally:
        threading.setprofile_all_threads(None)
