"""Keeps a run's report up to date while the run goes on."""

import copy
import logging
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

from fedsieve.report.data import ReportData
from fedsieve.report.page import write_page
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import parse_line

log = logging.getLogger("fedsieve")

CORE_SHARE = 0.015
LEAST_PAUSE_SECONDS = 5.0
_SLICE_SECONDS = 0.05


@contextmanager
def refreshing_report(folder: RunFolder) -> Iterator[None]:
    """Writes the report now and then, and once more on leaving. A failure to write it is only logged."""
    refresher = _Refresher(folder)
    thread = threading.Thread(target=refresher.run, name="fedsieve-report", daemon=True)
    thread.start()
    try:
        yield
    finally:
        refresher.leaving.set()
        thread.join()
        refresher.refresh()


class _Refresher:
    """Reads each line of the history once, except the last, which the coordinator may still amend."""

    def __init__(self, folder: RunFolder) -> None:
        self.leaving = threading.Event()
        self._folder = folder
        self._complaint = ""
        self._rested_at = 0.0
        self._start_over()

    def run(self) -> None:
        shown = None
        while not self._rest(LEAST_PAUSE_SECONDS):
            if (size := self._history_size()) != shown:
                shown = size
                self.refresh()

    def refresh(self) -> None:
        try:
            write_page([(self._folder, self._caught_up())], self._folder.report)
        except Exception as error:
            self._start_over()
            if str(error) != self._complaint:
                self._complaint = str(error)
                log.warning("The report was not written: %s", error)

    def _start_over(self) -> None:
        self._settled, self._offset, self._rounds = ReportData(), 0, 0

    def _caught_up(self) -> ReportData:
        path, latest, latest_size = self._folder.history, None, 0
        # No further than the history goes now, or a run that outpaces this thread would never get a page.
        if not (end := self._history_size()):
            return self._settled
        with path.open("rb") as file:
            file.seek(self._offset)
            for line in file:
                if not line.endswith(b"\n") or self._offset + latest_size >= end:
                    break
                if latest:
                    self._settled.add(latest)
                    self._offset += latest_size
                    self._rounds += 1
                latest, latest_size = parse_line(line, self._rounds + 1, path), len(line)
                if time.thread_time() - self._rested_at > _SLICE_SECONDS:
                    self._rest()
        data = copy.deepcopy(self._settled)
        if latest:
            data.add(latest)
        return data

    def _history_size(self) -> int:
        try:
            return self._folder.history.stat().st_size
        except OSError:
            return 0

    def _rest(self, least: float = 0.0) -> bool:
        """Sleeps long enough to keep within the share of a core. Returns True, and at once, when the run has ended."""
        worked, self._rested_at = time.thread_time() - self._rested_at, time.thread_time()
        return self.leaving.wait(max(least, worked / CORE_SHARE))
