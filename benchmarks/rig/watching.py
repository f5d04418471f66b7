"""Starts a federation's processes, and reads their clocks and memory as rounds finish."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, Self

import psutil

FEDSIEVE = [sys.executable, "-m", "fedsieve"]
ROOT = Path(__file__).parents[2]

_ROUND_LINE = re.compile(r"Round (\d+)/\d+:(?: accuracy ([\d.]+)%)?")


def command_seconds(*arguments: object) -> float:
    start = time.perf_counter()
    subprocess.run([*FEDSIEVE, *map(str, arguments)], check=True, capture_output=True)
    return time.perf_counter() - start


class Round(NamedTuple):
    number: int
    seconds: float  # since the first process was started
    accuracy: float


class Processes:
    """The first process started is the coordinator, whose log announces the rounds."""

    def __init__(self, environment: Mapping[str, str] | None = None) -> None:
        self._environment = {**os.environ, "PYTHONPATH": str(ROOT), **(environment or {})}
        self._started: list[subprocess.Popen[str]] = []
        self._log: list[str] = []
        self.began = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self._family():
            with suppress(psutil.NoSuchProcess):
                process.kill()
        for started in self._started:
            started.communicate()

    @property
    def coordinator(self) -> psutil.Process:
        return psutil.Process(self._started[0].pid)

    def start(self, command: Sequence[object], **environment: str) -> None:
        self.began = self.began or time.perf_counter()
        output = subprocess.DEVNULL if self._started else subprocess.PIPE
        self._started.append(
            subprocess.Popen(
                list(map(str, command)),
                stdout=output,
                stderr=subprocess.STDOUT,
                text=True,
                env=self._environment | environment,
            )
        )

    def lines(self) -> Iterator[str]:
        assert self._started[0].stdout
        for line in self._started[0].stdout:
            self._log.append(line)
            yield line
        if self._started[0].wait():
            raise RuntimeError("The coordinator failed:\n" + "".join(self._log[-20:]))

    def await_line(self, text: str) -> None:
        next(line for line in self.lines() if text in line)

    def rounds(self) -> Iterator[Round]:
        for line in self.lines():
            if match := _ROUND_LINE.search(line):
                yield Round(int(match[1]), time.perf_counter() - self.began, float(match[2] or "nan") / 100)

    def cpu_seconds(self) -> float:
        """User and system time of every process and thread."""
        return sum(sum(process.cpu_times()[:2]) for process in self._family())

    def memory(self) -> tuple[int, int]:
        """Of every process: with each shared page counted once (PSS), and once a process (RSS)."""
        readings = [process.memory_full_info() for process in self._family()]
        return sum(reading.pss for reading in readings), sum(reading.rss for reading in readings)

    def coordinator_peak(self) -> int:
        status = Path(f"/proc/{self._started[0].pid}/status").read_text()
        return 1024 * int(status.partition("VmHWM:")[2].split()[0])

    def _family(self) -> list[psutil.Process]:
        parents = [psutil.Process(started.pid) for started in self._started if started.poll() is None]
        return [member for parent in parents for member in (parent, *parent.children(recursive=True))]
