"""Nobody, invited or not, can stall a round or exhaust the coordinator."""

import asyncio
import sys
from contextlib import suppress
from dataclasses import replace

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from fedsieve_common.wire.address import Address
from fedsieve_common.wire.channel import open_channel
from fedsieve_common.wire.frames import CHUNK_BYTES, answer_message
from fedsieve_proto import fedsieve_pb2 as pb
from fedsieve_server.transport import grpc_server, sockets
from tests.support import toy
from tests.support.stage import ScriptedWorker, asynchronous, staged, until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="only Linux gives a socket's byte counts")


@asynchronous
async def test_a_flood_ends_the_stream_and_reconnecting_does_not_help(tmp_path):
    async with staged(tmp_path, workers=2, rounds=10**6, network={"message_rate": 0.1}) as stage:
        stage.join_honest(1)
        scripted = await stage.scripted("flood")
        with suppress(grpc.aio.AioRpcError, asyncio.InvalidStateError):
            for _ in range(100_000):
                await scripted.call.write(pb.Frame(update=pb.Update(round=10**9), body=bytes(1000)).SerializeToString())
        await until(lambda: "flood" not in stage.transport.sessions)
        again = ScriptedWorker(scripted.invite)
        assert await again.call.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
        await again.channel.close()
        await until(lambda: stage.round >= 5)
    assert 0 < stage.coordinator.totals.workers["flood"].refused < 30


@asynchronous
async def test_a_trickle_costs_one_deadline(tmp_path):
    task = replace(toy.task, model=lambda: toy.mlp(30_000))
    settings = {"deadline": 2, "compression": {"scheme": "none"}, "training": {"lr": 1e-4}}
    async with staged(tmp_path, task, workers=2, rounds=3, **settings) as stage:
        stage.join_honest(1)
        scripted = await stage.scripted("trickle")
        await scripted.call.write(next(answer_message(await scripted.next_update()).frames()))
        stage.spawn(scripted.behave())
        records = await stage.finished()
    assert [record["missing"] for record in records] == [["trickle"], [], []]


@asynchronous
async def test_nothing_queues_for_a_worker_that_never_reads(tmp_path):
    task = replace(toy.task, model=lambda: toy.mlp(500_000), test_data=None)
    async with staged(tmp_path, task, workers=2, rounds=10**6, join_wait=0, training={"lr": 1e-5}) as stage:
        await stage.scripted("deaf", digest=1)  # so that it is sent the whole model
        stage.join_honest(1)
        await until(lambda: stage.round >= 3)
        handed_over = stage.transport.sessions["deaf"].traffic.model_down
    assert CHUNK_BYTES <= handed_over < stage.replica.snapshot_size / 2
    assert stage.coordinator.totals.workers["deaf"].missed == 0


@linux_only
@asynchronous
async def test_silent_strangers_are_cut_and_keep_no_worker_out(tmp_path, monkeypatch):
    monkeypatch.setattr(grpc_server, "SPARE_CONNECTIONS", 40)
    async with staged(tmp_path, workers=2) as stage:
        strangers = [await asyncio.open_connection(*Address.parse(stage.address)) for _ in range(200)]

        def still_open():
            return sum(not reader.at_eof() and not reader.exception() for reader, _ in strangers)

        await until(lambda: still_open() <= 42, seconds=20)
        assert still_open() > 0
        monkeypatch.setattr(sockets, "UNAUTHENTICATED_SECONDS", 2)
        stage.join_honest(2)
        await until(lambda: still_open() == 0, seconds=20)
        assert len((await stage.finished())[-1]["workers"]) == 2
        for _, writer in strangers:
            writer.close()


@linux_only
@asynchronous
async def test_anyone_may_check_health_but_a_talkative_stranger_is_cut(tmp_path):
    async with staged(tmp_path, workers=1) as stage:
        certificate = stage.transport.roster.identity().certificate
        async with open_channel(stage.address, certificate) as channel:
            health = health_pb2_grpc.HealthStub(channel)
            watch = health.Watch(health_pb2.HealthCheckRequest())
            assert (await watch.read()).status == health_pb2.HealthCheckResponse.SERVING
            with suppress(grpc.aio.AioRpcError):
                await health.Check(health_pb2.HealthCheckRequest(service="x" * 100_000))
            assert await asyncio.wait_for(watch.code(), 20) == grpc.StatusCode.UNAVAILABLE
