"""Which tensors a model has, and what becomes of each in a federation."""

import json
import math
from collections.abc import Sequence
from functools import cached_property
from itertools import zip_longest
from typing import Literal, NamedTuple, Self

import xxhash

type Role = Literal["trained", "frozen", "buffer", "counter", "local"]


class Entry(NamedTuple):
    names: tuple[str, ...]  # more than one for tied weights
    shape: tuple[int, ...]
    dtype: str
    role: Role

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def __str__(self) -> str:
        return f"{' = '.join(self.names)} {list(self.shape)} ({self.dtype}, {self.role})"


class Layout:
    """A model's distinct tensors in `state_dict` order. `shapes` and `size` describe the trained ones."""

    def __init__(self, entries: Sequence[Entry]) -> None:
        self.entries = tuple(entry for entry in entries if entry.size)
        # With the empty ones, which training may give a shape.
        self.buffers = tuple(entry for entry in entries if entry.role in ("buffer", "counter"))
        self.shapes = [entry.shape for entry in self.having("trained")]
        self.size = self.count("trained")

    def having(self, role: Role) -> list[Entry]:
        return [entry for entry in self.entries if entry.role == role]

    def count(self, role: Role) -> int:
        return sum(entry.size for entry in self.having(role))

    @cached_property
    def dense_bytes(self) -> int:
        """What float32 FedAvg sends one way, if it too leaves frozen tensors at home."""
        return 4 * (self.size + self.count("buffer") + self.count("counter"))

    @cached_property
    def digest(self) -> int:
        return xxhash.xxh3_64_intdigest(self.to_json().encode())

    def to_json(self) -> str:
        return json.dumps(self.entries, separators=(",", ":"), ensure_ascii=False)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls([Entry(tuple(names), tuple(shape), dtype, role) for names, shape, dtype, role in json.loads(text)])

    def first_difference(self, expected: Layout) -> str | None:
        for found, wanted in zip_longest(self.entries, expected.entries):
            if found != wanted:
                return f"it has {found or 'no more tensors'} where the run has {wanted or 'no more tensors'}"
        return None
