"""What the rounds need of a transport, and what a transport may read of the model."""

from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import IO, Protocol

from fedsieve_common.files import Blob
from fedsieve_common.messages import Job, ModelVersion, RefusalKind, Step, Update
from fedsieve_common.model.layout import Layout
from fedsieve_server.ledger import Counted, Traffic


class ModelLog(Protocol):
    """The committed model, read-only: its recent steps, and a snapshot for a replica that they cannot serve."""

    layout: Layout
    frozen_digest: int
    frozen_tensors: Callable[[], Sequence[Blob]]
    snapshot_size: int

    @property
    def head(self) -> ModelVersion: ...

    @property
    def last_step_size(self) -> int: ...

    def steps_since(self, round_number: int, digest: int) -> Sequence[Step] | None:
        """The steps that a replica lacks, or None if it needs a snapshot."""

    def temporary_file(self) -> IO[bytes]:
        """A file without a name on the run's disk, since the system's temporary folder is often in memory."""

    def snapshot(self) -> AbstractAsyncContextManager[tuple[ModelVersion, Iterable[bytes], int]]:
        """The latest model in chunks, which stay readable while later rounds are committed, and its size."""


@dataclass(frozen=True)
class Refusal:
    """Why a worker's message was not accepted."""

    kind: RefusalKind
    reason: str
    round: int | None = None  # set if the message was the worker's answer to that round's job


@dataclass(frozen=True)
class Reply:
    worker: str
    content: Update | Refusal


@dataclass
class OpenJob:
    job: Job
    size_limit: int  # of the answer, in bytes
    sent: bool = False  # on the worker's present connection


class OpenJobs:
    """The one record of which worker owes an answer to which job.

    A job of the open round outlives a connection, and is sent again. When its round ends, a job that was sent stays
    until it is answered or its connection ends, so that a slow worker is not given another meanwhile.
    """

    def __init__(self) -> None:
        self.current: dict[str, OpenJob] = {}
        self._overdue: dict[str, OpenJob] = {}

    def get(self, worker: str) -> OpenJob | None:
        return self.current.get(worker) or self._overdue.get(worker)

    def awaited(self, worker: str) -> OpenJob | None:
        """The job that the worker has been sent and has not answered."""
        open_job = self.get(worker)
        return open_job if open_job and open_job.sent else None

    def assign(self, worker: str, job: Job, size_limit: int) -> None:
        self.current[worker] = OpenJob(job, size_limit)

    def close(self, worker: str) -> None:
        """Notes that the worker has answered."""
        self.current.pop(worker, None)
        self._overdue.pop(worker, None)

    def reset(self, worker: str) -> None:
        """Notes that the worker has lost or ignored whatever job it was sent."""
        self._overdue.pop(worker, None)
        if worker in self.current:
            self.current[worker].sent = False

    def end_round(self) -> None:
        self._overdue |= {worker: open_job for worker, open_job in self.current.items() if open_job.sent}
        self.current = {}


class Transport(ABC):
    """Carries jobs and the model's log to workers, real or simulated, and their replies back.

    Attributes:
        counted: What the totals of `traffic` are of.
        jobs: The rounds assign them; the transport sends them, and closes those that are answered.
        replies: What has arrived and is yet to be taken.
        lost: The workers that are known never to come back, and why.
    """

    counted: Counted

    def __init__(self) -> None:
        self.jobs = OpenJobs()
        self.replies: deque[Reply] = deque()
        self.lost: dict[str, str] = {}

    def idle(self) -> dict[str, int]:
        """The workers that can take a job now, and their site indices."""
        return {name: site for name, site in self.ready().items() if not self.jobs.get(name)}

    def working(self) -> set[str]:
        """The connected workers whose answer to the open round is still to come."""
        return self.jobs.current.keys() & self.connected()

    @abstractmethod
    def connected(self) -> Collection[str]: ...

    @abstractmethod
    def ready(self) -> Mapping[str, int]:
        """The connected workers that have loaded the task and the model, and their site indices."""

    @abstractmethod
    def absent(self) -> list[str]:
        """The workers that are invited but not ready."""

    @abstractmethod
    def push(self, workers: Collection[str]) -> None:
        """Sends each of these workers the steps that it lacks, and then its open job if it has one."""

    @abstractmethod
    async def wait(self, timeout: float) -> None:
        """Returns when there are replies, when a worker comes or goes, or after `timeout` seconds."""

    @abstractmethod
    async def close(self, error: str | None) -> None:
        """Ends every connection. `error` is "" after success, and None if workers should wait for a resumed run."""

    @abstractmethod
    def traffic(self) -> Mapping[str, Traffic]:
        """A copy of each worker's running totals."""
