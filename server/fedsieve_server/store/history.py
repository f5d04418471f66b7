"""`rounds.jsonl`: a line for each committed round."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import NotRequired, TypedDict

from fedsieve_common.errors import StoreError
from fedsieve_common.messages import RefusalKind
from fedsieve_server.detection.interface import Outcome
from fedsieve_server.ledger import Counted, Row

FORMAT = 1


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


class RoundRecord(TypedDict):
    format: int
    round: int
    workers: list[str]  # whose updates were valid
    flagged: list[str]
    metrics: dict[str, float]
    evaluated: int  # the round whose model the metrics describe
    bytes: Row
    counted: Counted
    missing: list[str]  # asked, but silent when the round closed
    refused: list[RefusalRecord]
    note: str
    compression: str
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
