"""Messages as protobuf frames, with bodies cut into chunks."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise

from google.protobuf.message import DecodeError
from pydantic import BaseModel

from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.errors import PayloadError
from fedsieve_common.files import Blob
from fedsieve_common.messages import Failure, Job, ModelVersion, Step, Update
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
        return str(self.header.WhichOneof("header"))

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
    header = pb.Job(
        round=job.round, round_seed=job.key.seed, worker_seed=job.seed, parts=job.parts, evaluate=job.evaluate
    )
    return Message(pb.Frame(job=header))


def read_job(header: pb.Job, plan: bytes) -> Job:
    return Job(header.round, RoundKey(header.round_seed, plan), header.worker_seed, header.parts, header.evaluate)


def answer_message(answer: Update | Failure) -> Message:
    if isinstance(answer, Failure):
        return Message(pb.Frame(failure=pb.Failure(cause=answer.cause, fatal=answer.fatal)))
    header = pb.Update(
        round=answer.round,
        part_sizes=map(len, answer.parts),
        metrics=answer.metrics,
        unchanged=answer.unchanged,
        samples=answer.samples,
        returned=answer.returned,
    )
    return with_body(pb.Frame(update=header), [*answer.parts, answer.buffers])


def read_update(header: pb.Update, body: bytes) -> Update:
    if len(header.part_sizes) > 2:
        raise PayloadError(f"it has {len(header.part_sizes)} parts")
    ends = list(accumulate(header.part_sizes, initial=0))
    if ends[-1] > len(body):
        raise PayloadError(f"its parts claim {ends[-1]} bytes of a body of {len(body)}")
    parts = tuple(body[start:end] for start, end in pairwise(ends))
    return Update(
        header.round,
        parts,
        body[ends[-1] :],
        dict(header.metrics),
        header.unchanged,
        header.samples,
        dict(header.returned),
    )


def step_message(step: Step) -> Message:
    header = pb.Step(
        round=step.round,
        round_seed=step.seed,
        buffers_size=len(step.buffers),
        next_plan=step.next_plan,
        digest=step.digest,
        unchanged=step.unchanged,
    )
    return with_body(pb.Frame(step=header), [step.payload, step.buffers])


def read_step(header: pb.Step, body: bytes) -> Step:
    split = len(body) - header.buffers_size
    return Step(
        header.round, header.round_seed, body[:split], body[split:], header.next_plan, header.digest, header.unchanged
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
