"""`rounds.jsonl`, a line for each committed round, and its totals for `summary.json`, `status` and the metrics."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NotRequired, TypedDict

from fedsieve_common.errors import StoreError
from fedsieve_common.messages import RefusalKind
from fedsieve_server.detection.interface import Outcome
from fedsieve_server.ledger import Counted, Row, add_into, add_rows, byte_totals

FORMAT = 1
# One false flag names nobody: a worker is named for being flagged in this share of its rounds, and more than once.
PERSISTENT_SHARE = 1 / 3


class VerdictRecord(TypedDict):
    outcome: Outcome
    score: float | None
    threshold: float | None
    deviation: float | None
    reason: str
    weight: NotRequired[float]  # only if the update was kept, and counted at less than all
    credit: NotRequired[float]  # only once the worker has been heard


class RefusalRecord(TypedDict):
    worker: str
    kind: RefusalKind
    reason: str
    times: int


class RateRecord(TypedDict):
    ratio: float  # of float32's bytes to those of one upload and the broadcast, without their framing
    cost: float  # the share by which the round's compression noise raises the loss
    blur: float  # its variance, over the median weight's square
    sensitivity: float  # the cost of noise of variance 1 on every weight
    measured: bool  # or else the sensitivity is estimated from the model's shapes


class RoundRecord(TypedDict):
    format: int
    round: int
    workers: list[str]  # whose updates were valid
    flagged: list[str]
    metrics: dict[str, float]
    sites: NotRequired[dict[str, dict[str, float | None]]]  # by name, what a site's `train` returned
    evaluated: int  # the round whose model the metrics describe
    bytes: Row
    counted: Counted
    missing: list[str]  # asked, but silent when the round closed
    refused: list[RefusalRecord]
    note: str
    compression: str
    rate: NotRequired[RateRecord]  # unless the scheme adds no noise
    warning: NotRequired[str]  # only while the compression is costing accuracy
    digest: str
    seconds: dict[str, float]
    verdicts: dict[str, VerdictRecord]
    ledger: dict[str, Row]


def is_reduced(verdict: VerdictRecord) -> bool:
    """Whether the update was kept, yet counted for less. The first release gave the share in the reason alone."""
    return "weight" in verdict or verdict["outcome"] == "clipped"


def to_line(record: RoundRecord) -> bytes:
    return json.dumps(record, separators=(",", ":"), allow_nan=False).encode() + b"\n"


def read_history(path: Path) -> Iterator[RoundRecord]:
    """Yields each round's record. It leaves out an unfinished last line, so it is safe while a coordinator appends."""
    if not path.exists():
        return
    with path.open("rb") as file:
        for number, line in enumerate(file, start=1):
            if line.endswith(b"\n"):
                yield parse_line(line, number, path)
            else:
                return


def parse_line(line: bytes, number: int, path: Path) -> RoundRecord:
    try:
        record: RoundRecord = json.loads(line)
        version, round_number = record["format"], record["round"]
    except ValueError, KeyError, TypeError:
        raise StoreError(f"Line {number} of {path} is damaged; restore the file from a backup") from None
    if version != FORMAT:
        raise StoreError(f"{path} has format {version}, and this version reads {FORMAT}; upgrade fedsieve")
    if round_number != number:
        raise StoreError(f"Line {number} of {path} is of round {round_number}; restore it from a backup")
    return record


@dataclass
class WorkerTotals:
    rounds: int = 0
    flagged: int = 0
    differed: int = 0
    reduced: int = 0  # rounds in which it was kept, yet counted for less
    refused: int = 0
    missed: int = 0
    flag_reason: str = ""
    reduction_reason: str = ""
    refusal_reason: str = ""
    flagged_deviation_sum: float = 0.0
    traffic: Row = field(default_factory=add_rows)

    @property
    def persistent(self) -> bool:
        return self.flagged >= max(2, PERSISTENT_SHARE * self.rounds)

    def summary(self) -> dict[str, Any]:
        return {
            "rounds": self.rounds,
            "flagged": self.flagged,
            "deviation": self.flagged_deviation_sum / self.flagged if self.flagged_deviation_sum else None,
            "flag_reason": self.flag_reason,
            "differed": self.differed,
            "reduced": self.reduced,
            "reduction_reason": self.reduction_reason,
            "refused": self.refused,
            "refusal_reason": self.refusal_reason,
            "missed": self.missed,
            "bytes": dict(self.traffic),
        }


class RunTotals:
    def __init__(self, records: Iterable[RoundRecord] = ()) -> None:
        self.last: RoundRecord | None = None
        self.metrics: dict[str, float] = {}
        self.first_loss: float | None = None
        self.workers: dict[str, WorkerTotals] = {}
        self.bytes = byte_totals([], 0)
        self.counted: set[str] = set()
        self.notes: dict[str, int] = {}
        for record in records:
            self.add(record)

    @property
    def rounds(self) -> int:
        return self.last["round"] if self.last else 0

    def add(self, record: RoundRecord) -> None:
        self.last = record
        self.metrics = self.metrics | record["metrics"]
        if self.first_loss is None:
            self.first_loss = record["metrics"].get("loss")
        self.counted.add(record["counted"])
        if record["note"]:
            self.notes[record["note"]] = self.notes.get(record["note"], 0) + 1
        for name, verdict in record["verdicts"].items():
            worker = self._worker(name)
            worker.rounds += 1
            if verdict["outcome"] == "flagged":
                worker.flagged += 1
                worker.flag_reason = verdict["reason"]
                worker.flagged_deviation_sum += verdict["deviation"] or 0
            worker.differed += verdict["outcome"] == "differs"
            if is_reduced(verdict):
                worker.reduced += 1
                worker.reduction_reason = verdict["reason"]
        for refusal in record["refused"]:
            worker = self._worker(refusal["worker"])
            worker.refused += refusal["times"]
            worker.refusal_reason = f"{refusal['kind']}: {refusal['reason']}"
        for name in record["missing"]:
            self._worker(name).missed += 1
        self.add_traffic(record["ledger"], record["bytes"])

    def add_traffic(self, ledger: dict[str, Row], total: Row) -> None:
        for name, row in ledger.items():
            add_into(self._worker(name).traffic, row)
        self.bytes = byte_totals([self.bytes, total], self.bytes["dense"] + total["dense"])

    def summary(self) -> dict[str, Any]:
        return {
            "format": FORMAT,
            "rounds": self.rounds,
            "metrics": self.metrics,
            "bytes": self.bytes,
            "counted": " and ".join(sorted(self.counted)),
            "compression": self.last["compression"] if self.last else "",
            "rate": self.last.get("rate") if self.last else None,
            "warning": self.last.get("warning", "") if self.last else "",
            "persistently_flagged": [name for name, worker in self.workers.items() if worker.persistent],
            "notes": self.notes,
            "workers": {name: worker.summary() for name, worker in self.workers.items()},
        }

    def _worker(self, name: str) -> WorkerTotals:
        if name not in self.workers:
            self.workers[name] = WorkerTotals()
        return self.workers[name]
