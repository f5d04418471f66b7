"""The ledger as CSV: a row for each run, round and worker."""

import csv
from collections.abc import Iterator, Sequence
from pathlib import Path

from fedsieve.report.data import dense_by_worker
from fedsieve.report.page import publishing, run_names
from fedsieve_common.text import printable
from fedsieve_server.ledger import KINDS
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import RoundRecord, read_history

VERDICT_COLUMNS = ("outcome", "score", "threshold", "deviation", "reason", "refused")
COLUMNS = ("run", "round", "worker", "up", "down", *KINDS, "dense", "counted", *VERDICT_COLUMNS)

# Spreadsheets read a cell that starts with one of these, or with its full-width form, as a formula.
_FORMULA_STARTS = tuple("=+-@＝＋－＠")
_NO_TRAFFIC = dict.fromkeys(KINDS, 0)


def write_ledger(folders: Sequence[RunFolder], path: Path) -> None:
    with publishing(path) as draft, draft.open("w", encoding="utf-8", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(COLUMNS)
        for name, folder in zip(run_names(folders), folders, strict=True):
            for record in read_history(folder.history):
                writer.writerows(_rows(_inert(name), record))


def _rows(run: str, record: RoundRecord) -> Iterator[list[object]]:
    dense, refusals = dense_by_worker(record), dict[str, list[str]]()
    for refusal in record["refused"]:
        refusals.setdefault(refusal["worker"], []).append(f"{refusal['kind']}: {refusal['reason']}")
    unjudged = dict.fromkeys(refusals, "refused") | dict.fromkeys(record["missing"], "missing")
    for worker in dict.fromkeys([*record["verdicts"], *unjudged, *record["ledger"]]):
        traffic = record["ledger"].get(worker, _NO_TRAFFIC)
        up, amounts = traffic["payload_up"] + traffic["overhead_up"], [traffic[kind] for kind in KINDS]
        row = [run, record["round"], _inert(worker), up, sum(amounts) - up, *amounts, dense.get(worker, 0)]
        judged: list[object] = [unjudged.get(worker), None, None, None, None]
        if verdict := record["verdicts"].get(worker):
            numbers = verdict["score"], verdict["threshold"], verdict["deviation"]
            judged = [verdict["outcome"], *numbers, _inert(verdict["reason"])]
        yield [*row, record["counted"], *judged, _inert("; ".join(refusals.get(worker, ())))]


def _inert(text: str) -> str:
    text = text if text.isprintable() else printable(text, len(text))
    return f"'{text}" if text.lstrip().startswith(_FORMULA_STARTS) else text
