"""The durable state of a run: a snapshot of the replica, and a write-ahead journal of the rounds after it."""

import asyncio
import os
import struct
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO, BinaryIO, Self

from fedsieve_common.errors import PayloadError, StoreError
from fedsieve_common.files import Blob, write_durably
from fedsieve_common.messages import ModelVersion, Step
from fedsieve_common.model.layout import Layout
from fedsieve_common.model.replica import Replica, digest_of
from fedsieve_common.wire.frames import CHUNK_BYTES
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.manifest import Manifest

_MARK = b"\xf5SIEVE1\n"
_HEADER = struct.Struct("<8sIQQ")  # mark, number of fields, bytes that follow, their digest
_NUMBERS = struct.Struct("<QQQ")
# Bounds the time that resuming takes when steps are tiny.
_MOST_STEPS_REPLAYED = 256
_FRAMING_BYTES = 58  # of any message: a TLS record, an HTTP/2 frame, gRPC's prefix and a header


class RunStore:
    """Commits rounds, each with one `fsync`, and brings a run back after a crash. It is the transports' `ModelLog`.

    `rounds.jsonl` trails the journal and is completed from it on resuming. Whatever touches the replica or the files
    goes through `in_order`; the `ModelLog`'s members are for the event loop.
    """

    _recent: RecentSteps
    _snapshot: ModelVersion
    _journal: Journal

    def __init__(
        self, folder: RunFolder, replica: Replica, frozen: Callable[[], Sequence[Blob]], manifest: Manifest, memory: int
    ) -> None:
        """Sets `replica` to the last committed round. `memory` is how many of the detector's memos are kept."""
        self.folder = folder
        self.layout = Layout(manifest.layout)
        self.frozen_digest = manifest.frozen_digest
        self.frozen_tensors = frozen
        self.snapshot_size = replica.snapshot_size  # as of the last commit, since a buffer's shape can change
        self.memos: tuple[bytes, ...] = ()
        self._thread = ThreadPoolExecutor(1, "fedsieve-rounds")
        self.line = b""
        self._replica = replica
        self._line_offset = 0
        self._unsnapshotted_bytes = 0
        segments = [self._read_segment(index) for index in range(len(folder.segments()))]
        with folder.writing():
            if done := max((checkpoint.version.round + len(commits) for checkpoint, commits, _ in segments), default=0):
                manifest.check_continues(folder, done)
                self._resume(segments, memory)
            else:
                self._begin()
            manifest.write(folder)

    @property
    def head(self) -> ModelVersion:
        return self._recent.head

    @property
    def round(self) -> int:
        return self.head.round

    @property
    def last_step_size(self) -> int:
        return sum(step.size for step in self._recent.steps[-1:])

    def steps_since(self, round_number: int, digest: int) -> Sequence[Step] | None:
        # A model just built has today's first plan, and a run from the first release began with another.
        if round_number == 0 and self._recent.base.plan != self._replica.codec.rate.first_plan:
            return None
        return self._recent.since(round_number, digest)

    def temporary_file(self) -> IO[bytes]:
        return TemporaryFile(dir=self.folder.state)

    @asynccontextmanager
    async def snapshot(self) -> AsyncIterator[tuple[ModelVersion, Iterable[bytes], int]]:
        version, file = await self.in_order(self._open_snapshot)
        with file:
            yield version, iter(partial(file.read, CHUNK_BYTES), b""), os.fstat(file.fileno()).st_size

    async def in_order[Result](self, work: Callable[[], Result]) -> Result:
        """Runs `work` on the one thread that may touch the replica, so that connections stay served meanwhile."""
        return await asyncio.wrap_future(self._thread.submit(work))

    def close(self) -> None:
        self._thread.shutdown()

    def commit(self, step: Step, line: bytes, memos: tuple[bytes, ...]) -> None:
        """Makes a round durable. The replica has taken its step already."""
        commit = Commit(step, line, memos[-1] if memos else b"")
        with self.folder.writing():
            self._journal.append(commit.to_fields())
            self.memos, self.snapshot_size = memos, self._replica.snapshot_size
            self._recent = self._recent.extended(commit.step)
            self._note(commit)
            self._write_history(self._line_offset, commit.line)
            steps = self.round - self._snapshot.round
            if self._unsnapshotted_bytes >= self.snapshot_size or steps >= _MOST_STEPS_REPLAYED:
                self._checkpoint()

    def amend(self, line: bytes) -> None:
        """Replaces the last round's line of history."""
        self.line = line
        with self.folder.writing():
            self._checkpoint()
            self._write_history(self._line_offset, line)

    def undo_uncommitted(self) -> None:
        """Undoes a step that the replica took but that was never committed."""
        if self._replica.digest() != self.head.digest or self._replica.round != self.round:
            checkpoint, commits, _ = self._read_segment(-1)
            self._replay(checkpoint, commits[: self.round - checkpoint.version.round])

    def _open_snapshot(self) -> tuple[ModelVersion, BinaryIO]:
        """The last committed model as a file, which stays readable when later snapshots replace it."""
        with self.folder.writing():
            if self._snapshot.round != self.round:
                self._checkpoint()
            return self._snapshot, self.folder.snapshot(self.round).open("rb")

    def _begin(self) -> None:
        history = self.folder.history
        if history.exists() and history.stat().st_size:
            raise StoreError(f"{self.folder.state} has lost the rounds that {history} lists; restore it from a backup")
        history.touch()
        self._recent = RecentSteps(self._replica.version(), self.snapshot_size)
        self._checkpoint(force_snapshot=True)

    def _resume(self, segments: list[tuple[Checkpoint, list[Commit], int]], memory: int) -> None:
        """Restores the replica and the history. It reads and checks everything before it writes anything."""
        checkpoint, commits, end = segments[-1]
        self._replay(checkpoint, commits)
        history = self.folder.history
        if (history.stat().st_size if history.exists() else 0) < checkpoint.line_offset:
            raise StoreError(f"{history} has lost some of its lines; restore it from a backup")
        self._recent = RecentSteps(segments[0][0].version, self.snapshot_size)
        for opening, following, _ in segments:
            if opening.version != self.head:
                self._recent = RecentSteps(opening.version, self.snapshot_size)
            for commit in following:
                self._recent = self._recent.extended(commit.step)
        self._snapshot, self._line_offset, self.line = checkpoint.version, checkpoint.line_offset, checkpoint.line
        self.memos = tuple(deque((*checkpoint.memos, *(commit.memo for commit in commits)), maxlen=memory))
        for commit in commits:
            self._note(commit)
        self._journal = Journal(self.folder.segment(checkpoint.version.round), end)
        history.touch()
        self._write_history(checkpoint.line_offset, b"".join([checkpoint.line, *(commit.line for commit in commits)]))

    def _read_segment(self, index: int) -> tuple[Checkpoint, list[Commit], int]:
        (opening, *following), end = read_records(self.folder.segments()[index])
        return Checkpoint.from_fields(opening), [Commit.from_fields(fields) for fields in following], end

    def _replay(self, checkpoint: Checkpoint, commits: list[Commit]) -> None:
        path = self.folder.snapshot(checkpoint.version.round)
        try:
            with path.open("rb") as file:
                for index, chunk in enumerate(iter(partial(file.read, CHUNK_BYTES), b"")):
                    self._replica.write_at(index * CHUNK_BYTES, chunk)
            self._replica.adopt(checkpoint.version)
            if path.stat().st_size != self._replica.snapshot_size:
                raise PayloadError("it has the wrong size")
        except (OSError, PayloadError) as error:
            raise StoreError(f"{path} is damaged ({error}); nothing was changed. Restore it from a backup") from None
        for commit in commits:
            self._replica.apply(commit.step)
        self.snapshot_size = self._replica.snapshot_size
        if commits and self._replica.digest() != commits[-1].step.digest:
            raise StoreError(f"The steps in {self.folder.state} do not lead to the model that was committed")

    def _note(self, commit: Commit) -> None:
        self._line_offset += len(self.line)
        self.line = commit.line
        self._unsnapshotted_bytes += commit.step.size

    def _write_history(self, offset: int, lines: bytes) -> None:
        with self.folder.history.open("r+b") as file:
            file.seek(offset)
            file.write(lines)
            file.truncate()

    def _checkpoint(self, force_snapshot: bool = False) -> None:
        """Starts a new segment. Until its file appears, the old snapshot and segment still hold everything."""
        head = self.head
        if self._replica.round != head.round:
            raise StoreError("A round is being undone")
        if force_snapshot or self._snapshot != head:
            write_durably(self.folder.snapshot(head.round), self._replica.sections())
        with self.folder.history.open("ab") as history:
            os.fsync(history.fileno())
        record = pack_record(Checkpoint(head, self._line_offset, self.line, self.memos).to_fields())
        write_durably(self.folder.segment(head.round), record)
        self._journal = Journal(self.folder.segment(head.round), sum(map(len, record)))
        self._snapshot, self._unsnapshotted_bytes = head, 0
        self._remove_outdated()

    def _remove_outdated(self) -> None:
        needed = [path for path in self.folder.segments() if path <= self.folder.segment(self._recent.base.round)]
        snapshots = [path for path in self.folder.snapshots() if path != self.folder.snapshot(self.round)]
        drafts = [*self.folder.state.glob(".snapshot-*.draft"), *self.folder.state.glob(".steps-*.draft")]
        for path in (*needed[:-1], *snapshots, *drafts):
            path.unlink()


@dataclass(frozen=True)
class RecentSteps:
    """The latest steps, from which a worker that is behind catches up.

    It is immutable, so connections can read it while a round is being committed.
    """

    base: ModelVersion  # the model before the first of `steps`
    snapshot_size: int
    steps: tuple[Step, ...] = ()
    size: int = 0

    @property
    def head(self) -> ModelVersion:
        return self.version_after(len(self.steps))

    def version_after(self, count: int) -> ModelVersion:
        if count == 0:
            return self.base
        step = self.steps[count - 1]
        return ModelVersion(step.round, step.digest, step.next_plan)

    def extended(self, step: Step) -> RecentSteps:
        """A copy with one more step, and as many before it as together are no larger than a snapshot."""
        size, dropped = self.size + step.size + _FRAMING_BYTES, 0
        while size > self.snapshot_size + _FRAMING_BYTES and dropped < len(self.steps):
            size -= self.steps[dropped].size + _FRAMING_BYTES
            dropped += 1
        return RecentSteps(self.version_after(dropped), self.snapshot_size, (*self.steps[dropped:], step), size)

    def since(self, round_number: int, digest: int) -> tuple[Step, ...] | None:
        """The steps that a replica lacks; None if it is too far behind, or is not a model of this run."""
        had = round_number - self.base.round
        if 0 <= had <= len(self.steps) and self.version_after(had).digest == digest:
            return self.steps[had:]
        return None


@dataclass(frozen=True)
class Checkpoint:
    """The record that opens a journal segment: all that a coordinator needs beside that round's snapshot."""

    version: ModelVersion
    line_offset: int  # where this round's line starts in the history; all before it is on disk
    line: bytes
    memos: tuple[bytes, ...]

    def to_fields(self) -> list[bytes]:
        numbers = _NUMBERS.pack(self.version.round, self.version.digest, self.line_offset)
        return [numbers, self.version.plan, self.line, *self.memos]

    @classmethod
    def from_fields(cls, fields: list[bytes]) -> Self:
        numbers, plan, line, *memos = fields
        round_number, digest, line_offset = _NUMBERS.unpack(numbers)
        return cls(ModelVersion(round_number, digest, plan), line_offset, line, tuple(memos))


@dataclass(frozen=True)
class Commit:
    """The record of one round: its broadcast, its line of history and the detector's memo."""

    step: Step
    line: bytes
    memo: bytes

    def to_fields(self) -> list[bytes]:
        step = self.step
        numbers = _NUMBERS.pack(step.round, step.digest, step.seed)
        return [numbers, step.payload, step.buffers, step.next_plan, self.line, self.memo, step.unchanged, step.plan]

    @classmethod
    def from_fields(cls, fields: list[bytes]) -> Self:
        numbers, payload, buffers, next_plan, line, memo, *since_format_2 = fields
        round_number, digest, seed = _NUMBERS.unpack(numbers)
        return cls(Step(round_number, seed, payload, buffers, next_plan, digest, *since_format_2), line, memo)


def pack_record(fields: Sequence[bytes]) -> list[bytes]:
    body = [struct.pack(f"<{len(fields)}Q", *map(len, fields)), *fields]
    checksum = digest_of([struct.pack("<I", len(fields)), *body])
    return [_HEADER.pack(_MARK, len(fields), sum(map(len, body)), checksum), *body]


def read_records(path: Path) -> tuple[list[list[bytes]], int]:
    """The whole records, and where they end. A crash can tear only the last, so any other bad one is damage."""
    data = path.read_bytes()
    records, end = [], 0
    while found := _record_at(data, end):
        fields, end = found
        records.append(fields)
    later = end
    while (later := data.find(_MARK, later + 1)) >= 0 and not _record_at(data, later):
        pass
    if later >= 0 or not records:
        raise StoreError(f"{path} is damaged at byte {end}; nothing was changed. Restore it from a backup")
    return records, end


class Journal:
    """An append-only file of checksummed records, each a list of byte strings. Its whole records end at `end`."""

    def __init__(self, path: Path, end: int) -> None:
        self._path = path
        os.truncate(path, end)

    def append(self, fields: Sequence[bytes]) -> None:
        with self._path.open("ab") as file:
            file.writelines(pack_record(fields))
            file.flush()
            os.fsync(file.fileno())


def _record_at(data: bytes, start: int) -> tuple[list[bytes], int] | None:
    first = start + _HEADER.size
    if first > len(data):
        return None
    mark, count, size, checksum = _HEADER.unpack_from(data, start)
    body = memoryview(data)[first : first + size]
    if mark != _MARK or len(body) != size or digest_of([struct.pack("<I", count), body]) != checksum:
        return None
    edges = accumulate(struct.unpack_from(f"<{count}Q", body), initial=8 * count)
    return [bytes(body[left:right]) for left, right in pairwise(edges)], first + size
