"""Writes up each round: verdicts, bytes and where the time went."""

from collections.abc import Callable, Mapping

from fedsieve_common.messages import Step
from fedsieve_common.verdict import Verdict
from fedsieve_server.detection.interface import Screening
from fedsieve_server.ledger import Ledger, Traffic, add_rows, totals
from fedsieve_server.rounds.collector import Harvest
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import FORMAT, Counted, RoundRecord, VerdictRecord, read_history
from fedsieve_server.store.tally import Tally


class Recorder:
    def __init__(self, folder: RunFolder, dense_bytes: int, sites_evaluate: bool, clock: Callable[[], float]) -> None:
        self.tally = Tally(read_history(folder.history))
        self.final_metrics: dict[str, float] = {}
        self._dense_bytes = dense_bytes
        self._sites_evaluate = sites_evaluate
        self._clock = clock
        self._ledger = Ledger()
        self._lap_start = clock()
        self._seconds: dict[str, float] = {}

    def lap(self, phase: str) -> None:
        """A record cannot time its own commit, so each holds that of the round before."""
        now = self._clock()
        self._seconds[phase] = round(now - self._lap_start, 5)
        self._lap_start = now

    def record(
        self,
        harvest: Harvest,
        screening: Screening,
        step: Step,
        metrics: dict[str, float],
        compression: str,
        meter: Mapping[str, Traffic],
        counted: Counted,
    ) -> RoundRecord:
        names = list(harvest.uploads)
        answered = [*names, *harvest.failures]
        ledger = self._ledger.book(meter, dict.fromkeys(answered, step.size))
        verdicts = dict(zip(names, map(_as_record, screening.verdicts), strict=True))
        return RoundRecord(
            format=FORMAT,
            round=step.round,
            workers=names,
            flagged=[name for name in names if verdicts[name]["outcome"] == "flagged"],
            metrics=metrics,
            evaluated=step.round - 1 if self._sites_evaluate else step.round,
            bytes=totals(ledger.values(), 2 * self._dense_bytes * len(names)),
            counted=counted,
            missing=harvest.missing,
            refused=harvest.refusals,
            note=screening.note,
            compression=compression,
            digest=f"{step.digest:016x}",
            seconds=dict(self._seconds),
            verdicts=verdicts,
            ledger=ledger,
        )

    def closing_record(self, meter: Mapping[str, Traffic]) -> RoundRecord | None:
        """The last round's record again, with all that was said after its commit; None if nothing was."""
        record, closing = self.tally.last, self._ledger.settle(meter)
        if record is None or not (closing or self.final_metrics):
            return None
        self.tally.add_traffic(closing, totals(closing.values(), dense=0))
        for name, row in closing.items():
            record["ledger"][name] = add_rows(record["ledger"].get(name, {}), row)
        record["bytes"] = totals(record["ledger"].values(), record["bytes"]["dense"])
        if self.final_metrics:
            self.tally.metrics = record["metrics"] = self.final_metrics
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
