"""An invited worker sends 100,000 mutated and out-of-order messages to a real coordinator."""

import asyncio
import random
import resource
import signal
import struct
from contextlib import suppress
from dataclasses import replace

import grpc
import psutil
from safetensors.torch import load_file

from fedsieve_client.worker import Disconnected
from fedsieve_common.wire.frames import answer_message, parse_frame, read_job
from fedsieve_common.wire.invite import Invite
from fedsieve_proto import fedsieve_pb2 as pb
from tests.support.processes import history, summary
from tests.support.stage import ScriptedWorker, asynchronous

MESSAGES = 100_000
BURST = 1000
MEMORY_ALLOWED = 1 << 30
ODD_NUMBERS = (0, 1, 2, 3, 255, 2**20, 2**31, 2**32 - 1)
ODD_FLOATS = (float("nan"), float("inf"), -3e38, 1e-45, 0.0, 1e14)


def cap_memory():
    cap = psutil.Process().memory_info().data + MEMORY_ALLOWED
    resource.setrlimit(resource.RLIMIT_DATA, (cap, cap))


def mutant(generator, update, ready):
    """A well-formed answer to the open job, spoilt as bytes, spoilt as fields, or swapped for another message."""
    frame = parse_frame(next(answer_message(update).frames()))
    raw, body, odd = bytearray(frame.SerializeToString()), bytearray(frame.body), generator.choice(ODD_NUMBERS)
    match generator.randrange(14):
        case 0 | 1:
            for _ in range(generator.randint(1, 8)):
                raw[generator.randrange(generator.choice((16, len(raw))))] = generator.randrange(256)
            return bytes(raw)
        case 2:
            return bytes(raw[: generator.randrange(len(raw))]) + generator.randbytes(generator.randrange(9))
        case 3 | 4:
            struct.pack_into(
                "<f", body, generator.choice((0, sum(map(len, update.parts[:-1])))), generator.choice(ODD_FLOATS)
            )
            frame.body = bytes(body)
        case 5:
            frame.body = generator.randbytes(len(body))
        case 6:
            frame.update.part_sizes[:] = generator.choices((*ODD_NUMBERS, 2**64 - 1), k=generator.randrange(4))
        case 7:
            frame.remaining = odd
        case 8:
            frame.update.round = generator.choice((odd, update.round - 1, update.round + 1))
        case 9:
            frame.ClearField("update")
        case 10:
            getattr(frame, generator.choice(("welcome", "snapshot", "job", "step", "finish", "failure"))).SetInParent()
        case 12:
            frame.update.unchanged_size, frame.body = (
                9,
                frame.body + generator.choice((b"\0", b"\1")) + generator.randbytes(8),
            )
        case 13:
            frame.update.noise_cost = generator.choice(ODD_FLOATS)
        case 11 if generator.random() < 0.05:
            frame = pb.Frame(ready=ready if generator.random() < 0.7 else pb.Ready(round=odd))
    return frame.SerializeToString()


async def fuzz_one_connection(invite, generator, budget):
    """Single mutants keep in step with the rounds and so reach the decoder; a burst overruns into later rounds."""
    scripted, honest, sent = ScriptedWorker(invite), {}, 0
    with suppress(Disconnected, grpc.aio.AioRpcError, asyncio.InvalidStateError, TimeoutError):
        await scripted.get_ready()
        while sent < budget and not (frame := await asyncio.wait_for(scripted.stream.read(), 10)).HasField("mismatch"):
            if frame.HasField("job"):
                # Any codes under a finite scale decode, so one honest update serves for every round of its kind.
                job = read_job(frame, b"", 0, 0)
                honest[job.parts] = honest.get(job.parts) or scripted.answer(frame)
                update = replace(honest[job.parts], round=job.round, unchanged=b"")
                for _ in range(BURST if generator.random() < 0.1 else 1):
                    await scripted.call.write(mutant(generator, update, scripted.ready))
                    sent += 1
                await scripted.send(update)  # in case no mutant counted as the answer
    await scripted.channel.close()
    return sent


@asynchronous
async def test_no_crash_no_hang_and_no_weight_that_is_not_finite(shell):
    extra = "deadline = 2\nnetwork.message_rate = 1e9\nevaluate_every = 1000000\nquorum = 3\ncompression.ratio = 256"
    shell.configure(rounds=10**6, workers=4, extra=extra)
    for site in range(3):
        shell.join(shell.invite(f"honest-{site}"))
    invite = Invite.read(shell.invite("fuzzer"))
    coordinator = shell.start("serve", prepare=cap_memory)
    coordinator.says("Listening")
    generator, sent = random.Random(7), 0
    while sent < MESSAGES:
        assert coordinator.process.exitcode is None, coordinator.output[-3000:]
        sent += await fuzz_one_connection(invite, generator, MESSAGES - sent)
    psutil.Process(coordinator.process.pid).send_signal(signal.SIGINT)
    assert coordinator.wait() == 130

    assert "Traceback" not in coordinator.output
    assert "stream broke" not in coordinator.output
    assert all(tensor.isfinite().all() for tensor in load_file(shell.out / "model.safetensors").values())
    records = history(shell.out)
    assert {refusal["worker"] for record in records for refusal in record["refused"]} == {"fuzzer"}
    assert summary(shell.out)["workers"]["fuzzer"]["refused"] > MESSAGES / 2
    assert any("fuzzer" in record["workers"] for record in records)
    assert any("finite" in refusal["reason"] for record in records for refusal in record["refused"])
