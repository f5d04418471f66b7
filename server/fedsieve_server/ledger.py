"""Bytes by worker, round, direction and kind."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Literal, Self

KINDS = ("payload_up", "overhead_up", "payload_down", "model_down", "overhead_down")

type Counted = Literal["socket", "message"]  # what a transport's byte counts are of
type Row = dict[str, int]


@dataclass
class Traffic:
    """Running totals for one worker. `up` and `down` are all that crossed; the rest say how much of it was what."""

    up: int = 0
    down: int = 0
    payload_up: int = 0
    payload_down: int = 0
    model_down: int = 0

    def __add__(self, other: Self) -> Traffic:
        return Traffic(*(mine + theirs for mine, theirs in zip(vars(self).values(), vars(other).values(), strict=True)))

    def note_sent(self, kind: str, total: int, body: int) -> None:
        """Counts `total` bytes sent of a message of this kind, of which `body` were its body."""
        self.down += total
        self.payload_down += body if kind == "step" else 0
        self.model_down += body if kind in ("snapshot", "frozen") else 0

    def by_kind(self, promised: int) -> tuple[int, ...]:
        overhead_down = self.down - self.payload_down - self.model_down
        return self.payload_up, self.up - self.payload_up, self.payload_down + promised, self.model_down, overhead_down


class Ledger:
    """Cuts running totals into rounds."""

    def __init__(self) -> None:
        self._booked: dict[str, tuple[int, ...]] = {}

    def book(self, meter: Mapping[str, Traffic], promised: Mapping[str, int]) -> dict[str, Row]:
        """Each worker's bytes since the last call.

        A round is committed before its broadcast is sent, so that payload is booked as `promised`. Bytes in flight can
        make a total look smaller than what is booked; later rounds absorb the difference.
        """
        return self._advance(meter, promised, exact=False)

    def settle(self, meter: Mapping[str, Traffic]) -> dict[str, Row]:
        """The rows that make the booked totals equal the meter's, once every connection has closed."""
        return self._advance(meter, {}, exact=True)

    def _advance(self, meter: Mapping[str, Traffic], promised: Mapping[str, int], exact: bool) -> dict[str, Row]:
        rows = {}
        for name, traffic in meter.items():
            before = self._booked.get(name, (0,) * len(KINDS))
            after = traffic.by_kind(promised.get(name, 0))
            after = after if exact else tuple(map(max, before, after, strict=True))
            if after != before:
                rows[name] = {kind: new - old for kind, old, new in zip(KINDS, before, after, strict=True)}
                self._booked[name] = after
        return rows


def add_into(total: Row, row: Mapping[str, int]) -> None:
    for kind in KINDS:
        total[kind] += row.get(kind, 0)


def add_rows(*rows: Mapping[str, int]) -> Row:
    total = dict.fromkeys(KINDS, 0)
    for row in rows:
        add_into(total, row)
    return total


def byte_totals(rows: Iterable[Mapping[str, int]], dense: int) -> Row:
    total = add_rows(*rows)
    up = total["payload_up"] + total["overhead_up"]
    return {"up": up, "down": sum(total.values()) - up, "dense": dense, **total}
