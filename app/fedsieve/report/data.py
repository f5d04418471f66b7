"""All that the page shows of one run, in a size that does not grow with its rounds."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Self

from fedsieve.report.spans import Spans
from fedsieve.report.verdict_map import VerdictMap
from fedsieve_server.ledger import KINDS, add_rows
from fedsieve_server.store.history import RoundRecord, RunTotals

MOST_POINTS = 1000
MOST_BARS = 128
MOST_METRICS = 12


class ReportData:
    def __init__(self, records: Iterable[RoundRecord] = (), mapped: range | None = None) -> None:
        """Adds up these records. With `mapped`, the map of verdicts spends its whole budget on those rounds."""
        self._mapped = mapped
        self._totals = RunTotals()
        self._timeline = Timeline()
        self._map = VerdictMap()
        self._dense: Counter[str] = Counter()
        for record in records:
            self.add(record)

    def add(self, record: RoundRecord) -> None:
        self._totals.add(record)
        self._timeline.add(record)
        if self._mapped is None or record["round"] in self._mapped:
            self._map.add(record)
        self._dense.update(dense_by_worker(record))

    def export(self) -> dict[str, Any]:
        summary = self._totals.summary()
        for name in summary["workers"]:
            self._map.row(name)  # a worker can move bytes and never be asked
        workers = [{"name": name, "dense": self._dense[name], **summary["workers"][name]} for name in self._map.rows]
        return summary | {"workers": workers, "timeline": self._timeline.export(), "map": self._map.export()}


def dense_by_worker(record: RoundRecord) -> dict[str, int]:
    """What float32 FedAvg would have moved: the model both ways, for each worker that answered."""
    return dict.fromkeys(record["workers"], record["bytes"]["dense"] // max(1, len(record["workers"])))


@dataclass(frozen=True)
class Reading:
    """Metrics of the model after `round`, and the bytes that it took to get there."""

    round: int
    moved: int
    metrics: dict[str, float]

    def merged(self, later: Self) -> Self:
        return later


@dataclass(frozen=True)
class Costs:
    seconds: dict[str, float]
    bytes: dict[str, int]

    def merged(self, later: Costs) -> Costs:
        seconds = self.seconds | {phase: self.seconds.get(phase, 0) + time for phase, time in later.seconds.items()}
        return Costs(seconds, add_rows(self.bytes, later.bytes))


@dataclass(frozen=True)
class Rates:
    """Sums over a span's rounds that have a rate."""

    rounds: int
    inverse_ratio: float
    cost: float
    measured: bool

    def merged(self, later: Rates) -> Rates:
        sums = self.rounds + later.rounds, self.inverse_ratio + later.inverse_ratio, self.cost + later.cost
        return Rates(*sums, self.measured or later.measured)


class Timeline:
    """Metrics, bytes, compression and time, round by round."""

    def __init__(self) -> None:
        self._readings: Spans[Reading] = Spans()
        self._costs: Spans[Costs] = Spans()
        self._rates: Spans[Rates] = Spans()
        self._moved = 0

    def add(self, record: RoundRecord) -> None:
        before = self._moved
        self._moved += record["bytes"]["up"] + record["bytes"]["down"]
        if record["metrics"]:
            evaluated = record["evaluated"]
            moved = self._moved if evaluated == record["round"] else before
            self._readings.add(Reading(evaluated, moved, record["metrics"]), MOST_POINTS)
        seconds = dict(record["seconds"])
        # A record holds the commit time of the round before it.
        if (commit := seconds.pop("commit", 0)) and self._costs.items:
            self._costs.items[-1] = self._costs.items[-1].merged(Costs({"commit": commit}, {}))
        self._costs.add(Costs(seconds, record["bytes"]), MOST_BARS)
        rate = record.get("rate")
        rates = Rates(1, 1 / rate["ratio"], rate["cost"], rate["measured"]) if rate else Rates(0, 0, 0, False)
        self._rates.add(rates, MOST_BARS)

    def export(self) -> dict[str, Any]:
        readings, costs = self._readings.items, self._costs.items
        names = {name for reading in readings for name in reading.metrics}
        names_shown = sorted(names, key=lambda name: (name not in ("accuracy", "loss"), name))[:MOST_METRICS]
        phases = dict.fromkeys(phase for span in costs for phase in span.seconds)
        return {
            "metrics": [{"name": name, "points": _points(readings, name)} for name in names_shown],
            "ends": self._costs.ends,
            "rates": [
                (end, span.rounds / span.inverse_ratio, span.cost / span.rounds, span.measured)
                for end, span in zip(self._rates.ends, self._rates.items, strict=True)
                if span.rounds
            ],
            "seconds": {phase: [round(span.seconds.get(phase, 0), 5) for span in costs] for phase in phases},
            "bytes": {kind: [span.bytes[kind] for span in costs] for kind in KINDS},
        }


def _points(readings: list[Reading], name: str) -> list[tuple[int, int, float]]:
    return [(at.round, at.moved, float(f"{at.metrics[name]:.5g}")) for at in readings if name in at.metrics]
