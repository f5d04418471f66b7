"""Makes each round's line of history: its verdicts, its bytes and where its time went."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from fedsieve_server.detection.interface import Verdict
from fedsieve_server.ledger import Counted, Ledger, Traffic, add_rows, byte_totals
from fedsieve_server.rounds.collection import Attendance
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import FORMAT, RateRecord, RoundRecord, RunTotals, VerdictRecord, read_history


class RoundResult(NamedTuple):
    round: int
    digest: int
    step_size: int
    verdicts: Sequence[Verdict]
    note: str
    metrics: dict[str, float]
    returned: Mapping[str, Mapping[str, float]]  # by each site's `train`


class Recorder:
    def __init__(self, folder: RunFolder, dense_bytes: int, sites_evaluate: bool, clock: Callable[[], float]) -> None:
        self.totals = RunTotals(read_history(folder.history))
        self.final_metrics: dict[str, float] = {}
        self._dense_bytes = dense_bytes
        self._sites_evaluate = sites_evaluate
        self._clock = clock
        self._ledger = Ledger()
        self._lap_start = clock()
        self._seconds: dict[str, float] = {}

    def lap(self, phase: str) -> None:
        """Notes how long a phase took. A record cannot time its own commit, so each holds that of the round before."""
        now = self._clock()
        self._seconds[phase] = round(self._seconds.get(phase, 0) + now - self._lap_start, 5)
        self._lap_start = now

    def record(
        self,
        result: RoundResult,
        attendance: Attendance,
        compression: tuple[str, RateRecord | None, str],
        meter: Mapping[str, Traffic],
        counted: Counted,
    ) -> RoundRecord:
        """A round's line of history. `compression` is the rate's description, its record and its warning."""
        names, (description, rate, warning) = attendance.valid, compression
        ledger = self._ledger.book(meter, dict.fromkeys(names + attendance.failed, result.step_size))
        verdicts = dict(zip(names, map(_as_record, result.verdicts), strict=True))
        record = RoundRecord(
            format=FORMAT,
            round=result.round,
            workers=names,
            flagged=[name for name in names if verdicts[name]["outcome"] == "flagged"],
            metrics=result.metrics,
            evaluated=result.round - 1 if self._sites_evaluate else result.round,
            bytes=byte_totals(ledger.values(), 2 * self._dense_bytes * len(names)),
            counted=counted,
            missing=attendance.missing,
            refused=attendance.refusals,
            note=result.note,
            compression=description,
            digest=f"{result.digest:016x}",
            seconds=dict(self._seconds),
            verdicts=verdicts,
            ledger=ledger,
        )
        self._seconds = {}
        if sites := {
            name: {key: _short(value) for key, value in each.items()} for name, each in result.returned.items() if each
        }:
            record["sites"] = sites
        if rate:
            record["rate"] = rate
        if warning:
            record["warning"] = warning
        return record

    def closing_record(self, meter: Mapping[str, Traffic]) -> RoundRecord | None:
        """The last round's record again, with all that was said after its commit; None if nothing was."""
        record, closing = self.totals.last, self._ledger.settle(meter)
        if record is None or not (closing or self.final_metrics):
            return None
        self.totals.add_traffic(closing, byte_totals(closing.values(), dense=0))
        for name, row in closing.items():
            record["ledger"][name] = add_rows(record["ledger"].get(name, {}), row)
        record["bytes"] = byte_totals(record["ledger"].values(), record["bytes"]["dense"])
        if self.final_metrics:
            self.totals.metrics = record["metrics"] = record["metrics"] | self.final_metrics
            record["evaluated"] = record["round"]
        return record


def _as_record(verdict: Verdict) -> VerdictRecord:
    record = VerdictRecord(
        outcome=verdict.outcome,
        score=_short(verdict.score),
        threshold=_short(verdict.threshold),
        deviation=_short(verdict.deviation),
        reason=verdict.reason,
    )
    if verdict.outcome != "flagged" and verdict.weight < 1:
        record["weight"] = round(verdict.weight, 4)
    if verdict.credit is not None:
        record["credit"] = round(verdict.credit, 2)
    return record


def _short(value: float | None) -> float | None:
    return None if value is None else float(f"{value:.5g}")
