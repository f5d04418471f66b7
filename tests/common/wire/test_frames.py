import io
import random
from dataclasses import replace

import pytest

from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.messages import Job, Step, Update
from fedsieve_common.seeds import job_seed, round_seed
from fedsieve_common.wire.frames import (
    CHUNK_BYTES,
    GRPC_PREFIX_BYTES,
    answer_message,
    check_chunk,
    parse_frame,
    read_job,
    read_step,
    step_message,
)
from fedsieve_server.transport.interface import OpenJob, OpenJobs
from fedsieve_server.transport.session import FrameReader

SIZES = [0, 1, 127, 128, CHUNK_BYTES - 1, CHUNK_BYTES, CHUNK_BYTES + 1, 2 * CHUNK_BYTES, 2 * CHUNK_BYTES + 77]


def cut_up(size, pieces):
    generator = random.Random(size)
    data, cuts = generator.randbytes(size), sorted(generator.randint(0, size) for _ in range(pieces - 1))
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, size], strict=True)]


@pytest.mark.parametrize("size", SIZES)
def test_an_update_survives_framing(size):
    first, second, buffers, unchanged = cut_up(size, 4)
    update, jobs = Update(7, (first, second), buffers, {"loss": 0.5}, unchanged, noise_cost=0.0), OpenJobs()
    jobs.current["site"] = OpenJob(Job(7, RoundKey(0), 0, 2), size, sent=True)
    reader = FrameReader("site", jobs, io.BytesIO)
    arrivals = [reader.feed(raw) for raw in answer_message(update).frames()]
    *early, last = (arrival.content for arrival in arrivals)
    assert not any(early)
    assert replace(last, parts=tuple(last.parts)) == update
    assert isinstance(last.parts, tuple) == (size <= CHUNK_BYTES)  # a longer body waits on disk
    assert sum(arrival.payload_bytes for arrival in arrivals) == size


@pytest.mark.parametrize("size", SIZES)
def test_a_step_survives_framing_and_its_overhead_is_known_beforehand(size):
    payload, buffers, unchanged = cut_up(size, 3)
    step = Step(3, round_seed(5, 3), payload, buffers, b"next", 12345, unchanged, b"plan")
    job = Job(4, RoundKey(round_seed(5, 4), b"next"), job_seed(5, 4, 9), 2, True, 0.25)
    message = step_message(step, job)
    raws = list(message.frames())
    frames, body = [parse_frame(raw) for raw in raws], b""
    for frame in frames:
        body += check_chunk(frame, size - len(body))
    assert read_step(frames[0].step, body, 5) == step
    assert read_job(frames[0], b"next", 5, 9) == job
    assert sum(GRPC_PREFIX_BYTES + len(raw) for raw in raws) == size + message.overhead()
