"""Messages as protobuf frames, with bodies cut into chunks."""

import weakref
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import IO, Any

from google.protobuf.message import DecodeError
from pydantic import BaseModel

from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.errors import PayloadError
from fedsieve_common.files import Blob
from fedsieve_common.messages import Failure, Job, ModelVersion, Step, Update
from fedsieve_common.seeds import job_seed, round_seed
from fedsieve_proto import fedsieve_pb2 as pb

CHUNK_BYTES = 1 << 20
# Room enough to refuse an unchunked update by name. gRPC itself ends the stream of a larger frame.
MAX_FRAME_BYTES = 4 << 20
GRPC_PREFIX_BYTES = 5


@dataclass(frozen=True)
class Message:
    """A header and a body of `size` bytes, which may come lazily and in pieces of any length."""

    header: pb.Frame
    body: Iterable[Blob] = ()
    size: int = 0

    @property
    def kind(self) -> str:
        return str(self.header.WhichOneof("header") or "job")

    def frames(self) -> Iterator[bytes]:
        frame = pb.Frame()
        frame.CopyFrom(self.header)
        remaining = self.size
        for chunk in _chunks(self.body) if remaining else [b""]:
            remaining -= len(chunk)
            frame.body, frame.remaining = chunk, remaining
            yield frame.SerializeToString()
            frame = pb.Frame()

    def overhead(self) -> int:
        """Bytes beyond the body that its frames take as gRPC messages, found without reading the body."""
        total = self.header.ByteSize()
        for start in range(0, max(self.size, 1), CHUNK_BYTES):
            chunk = min(CHUNK_BYTES, self.size - start)
            lengths = (chunk, self.size - start - chunk)
            total += GRPC_PREFIX_BYTES + sum(pb.Frame(remaining=length).ByteSize() for length in lengths)
        return total


class SpooledBody:
    """A long body in a temporary file, so that a cohort's uploads are never all in memory."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        weakref.finalize(self, self._file.close)
        self._size = 0

    def append(self, chunk: bytes) -> None:
        self._size += self._file.write(chunk)

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, span: slice) -> bytes:
        start, end, _ = span.indices(self._size)
        self._file.seek(start)
        return self._file.read(end - start)


@dataclass(frozen=True)
class _SpooledParts(Sequence[bytes]):
    """An update's parts, each read when it is asked for."""

    body: SpooledBody
    spans: list[slice]

    def __len__(self) -> int:
        return len(self.spans)

    def __getitem__(self, index: Any) -> Any:
        return self.body[self.spans[index]]


def with_body(header: pb.Frame, pieces: Sequence[Blob]) -> Message:
    return Message(header, pieces, sum(map(len, pieces)))


def parse_frame(raw: bytes) -> pb.Frame:
    try:
        return pb.Frame.FromString(raw)
    except DecodeError, UnicodeDecodeError:
        raise PayloadError("a frame is not valid protobuf") from None


def check_chunk(frame: pb.Frame, expected: int) -> bytes:
    """The chunk in `frame`, when `expected` bytes of the body are still to come."""
    chunk = frame.body
    if len(chunk) != min(expected, CHUNK_BYTES) or frame.remaining != expected - len(chunk):
        raise PayloadError(f"a chunk has {len(chunk)} bytes and announces {frame.remaining} more, of {expected} due")
    return chunk


def welcome_message(settings: BaseModel) -> Message:
    return with_body(pb.Frame(welcome=pb.Welcome()), [settings.model_dump_json().encode()])


def job_message(job: Job) -> Message:
    return Message(pb.Frame(job=_job_header(job, job.round)))


def job_overhead(job: Job) -> int:
    """The bytes that a job adds to the frame of a step."""
    return pb.Frame(job=_job_header(job, 0)).ByteSize()


def _job_header(job: Job, round_number: int) -> pb.Job:
    plan = job.key.plan if job.is_retry else b""
    return pb.Job(round=round_number, parts=job.parts, evaluate=job.evaluate, trial_noise=job.trial_noise, plan=plan)


def read_job(frame: pb.Frame, plan: bytes, seed: int, site: int) -> Job:
    """The job in a frame. Its seeds follow from the run's `seed`, so they do not travel."""
    header, number = frame.job, frame.job.round or frame.step.round + 1
    key = RoundKey(round_seed(seed, number), header.plan or plan)
    return Job(
        number, key, job_seed(seed, number, site), header.parts, header.evaluate, header.trial_noise, bool(header.plan)
    )


def answer_message(answer: Update | Failure) -> Message:
    if isinstance(answer, Failure):
        return Message(pb.Frame(failure=pb.Failure(cause=answer.cause, fatal=answer.fatal)))
    header = pb.Update(
        round=answer.round,
        part_sizes=map(len, answer.parts),
        metrics=answer.metrics,
        samples=answer.samples,
        returned=answer.returned,
        unchanged_size=len(answer.unchanged),
        noise_cost=answer.noise_cost,
    )
    return with_body(pb.Frame(update=header), [*answer.parts, answer.unchanged, answer.buffers])


def read_update(header: pb.Update, body: bytes | SpooledBody) -> Update:
    if len(header.part_sizes) > 2:
        raise PayloadError(f"it has {len(header.part_sizes)} parts")
    ends = list(accumulate([*header.part_sizes, header.unchanged_size], initial=0))
    if ends[-1] > len(body):
        raise PayloadError(f"its parts claim {ends[-1]} bytes of a body of {len(body)}")
    *parts, unchanged = (slice(*edges) for edges in pairwise(ends))
    return Update(
        header.round,
        _SpooledParts(body, parts) if isinstance(body, SpooledBody) else tuple(body[span] for span in parts),
        body[ends[-1] :],
        dict(header.metrics),
        body[unchanged],
        header.samples,
        dict(header.returned),
        header.noise_cost if header.HasField("noise_cost") else None,
    )


def step_message(step: Step, next_job: Job | None = None) -> Message:
    header = pb.Step(
        round=step.round,
        buffers_size=len(step.buffers),
        next_plan=step.next_plan,
        digest=step.digest,
        unchanged_size=len(step.unchanged),
        plan=step.plan,
    )
    frame = pb.Frame(step=header, job=_job_header(next_job, 0) if next_job else None)
    return with_body(frame, [step.payload, step.unchanged, step.buffers])


def read_step(header: pb.Step, body: bytes, seed: int) -> Step:
    end = len(body) - header.buffers_size
    start = end - header.unchanged_size
    key = round_seed(seed, header.round)
    return Step(
        header.round, key, body[:start], body[end:], header.next_plan, header.digest, body[start:end], header.plan
    )


def snapshot_message(version: ModelVersion, body: Iterable[Blob], size: int) -> Message:
    return Message(
        pb.Frame(snapshot=pb.Snapshot(round=version.round, digest=version.digest, plan=version.plan)), body, size
    )


def _chunks(pieces: Iterable[Blob]) -> Iterator[bytes]:
    held: list[memoryview] = []
    room = CHUNK_BYTES
    for piece in pieces:
        view = memoryview(piece)
        while len(view) >= room:
            yield b"".join([*held, view[:room]])
            held, view, room = [], view[room:], CHUNK_BYTES
        held.append(view)
        room -= len(view)
    if room < CHUNK_BYTES:
        yield b"".join(held)
