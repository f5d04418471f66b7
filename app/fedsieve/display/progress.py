"""A live display on a terminal, and plain lines elsewhere."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn
from rich.table import Column

from fedsieve.display.wording import metrics_text, saving_text
from fedsieve_common.config.schema import Config
from fedsieve_common.text import byte_size, name_list
from fedsieve_server.store.history import RoundRecord, RunTotals, is_reduced

log = logging.getLogger("fedsieve")

_MOST_NEWS = 12  # sentences about workers in one round; the rest wait for the next

type Show = Callable[[RoundRecord, RunTotals], None]


class _LineHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time: a live display swaps `sys.stderr` in order to print above itself.
        print(self.format(record), file=sys.stderr, flush=True)


@contextmanager
def logging_lines() -> Iterator[None]:
    handler = _LineHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
    level, propagate = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagate


@contextmanager
def showing_progress(config: Config, enabled: bool) -> Iterator[Show | None]:
    if not enabled:
        yield None
        return
    bar = Progress(
        TextColumn("Round"),
        MofNCompleteColumn(),
        BarColumn(bar_width=12),
        TimeElapsedColumn(),
        TextColumn("{task.description}", markup=False, table_column=Column(overflow="fold")),
        console=Console(stderr=True),
        disable=not sys.stderr.isatty(),
        refresh_per_second=4,
    )
    bar_task = bar.add_task("starting", total=config.rounds)
    said: set[str] = set()  # of the last round
    told: dict[str, str] = {}

    def show(record: RoundRecord, totals: RunTotals) -> None:
        warning = f"WARNING: {record['warning']}" if "warning" in record else ""
        # A steered rate changes in most rounds, so it is described once.
        for text in (notes := (record["note"], "" if said else record["compression"], warning)):
            if text and text not in said:
                log.info("Round %d: %s", record["round"], text)
        said.clear()
        said.update(notes)
        for line in islice(_news(record, told), _MOST_NEWS):
            log.info("Round %d: %s", record["round"], line)
        if bar.disable:
            log.info("Round %d/%d: %s", record["round"], config.rounds, _round_text(record, record["metrics"], totals))
        else:
            bar.update(bar_task, completed=record["round"], description=_round_text(record, totals.metrics, totals))

    with logging_lines(), _running(bar):
        yield show


@contextmanager
def _running(bar: Progress) -> Iterator[None]:
    if bar.disable:
        yield
        return
    with bar:
        yield


def _news(record: RoundRecord, told: dict[str, str]) -> Iterator[str]:
    """A sentence for each worker that is newly dropped or counted for less. `told` keeps what was last said."""
    for name, verdict in record["verdicts"].items():
        fate = "was dropped" if verdict["outcome"] == "flagged" else "was kept" if is_reduced(verdict) else ""
        if not fate:
            told.pop(name, None)
        elif told.get(name) != fate:
            told[name] = fate
            yield f"{name} {fate}: {verdict['reason']}."


def _round_text(record: RoundRecord, metrics: dict[str, float], totals: RunTotals) -> str:
    reduced = [
        f"{name} at {verdict['weight']:.0%}" for name, verdict in record["verdicts"].items() if "weight" in verdict
    ]
    parts = [
        metrics_text(metrics),
        f"{len(record['workers'])} answered",
        f"dropped {name_list(record['flagged'], 4)}" if record["flagged"] else "",
        f"counted {name_list(reduced, 4)}" if reduced else "",
        f"{byte_size(totals.bytes['up'] + totals.bytes['down'])} so far ({saving_text(totals.bytes)})",
    ]
    return "; ".join(filter(None, parts))
