"""The simulated fleet, on engines whose hosts fail on cue."""

import os
from contextlib import asynccontextmanager
from dataclasses import replace
from itertools import count

import pytest

from fedsieve.simulation import local_engine
from fedsieve.simulation.host import Host, HostLost
from fedsieve_common.errors import RunError
from tests.support.own_model import same_weights, simulate
from tests.support.toy import task


class Fragile:
    """Three hosts; one is replaced by a fresh one whenever `dies(number of the order, order)`."""

    def __init__(self, spec, dies):
        self.spec, self.dies, self.orders = spec, dies, count(1)
        self.alive = {number: Host(spec) for number in range(3)}

    async def hosts(self):
        return list(self.alive)

    async def work(self, host, order):
        if self.dies(next(self.orders), order):
            self.alive[max(self.alive) + 1] = Host(self.spec)
            del self.alive[host]
            raise HostLost("on cue")
        return self.alive[host].work(order)


def use_fragile_hosts(monkeypatch, dies):
    inline_engine = local_engine.inline_engine

    @asynccontextmanager
    async def engine(spec):
        async with inline_engine(spec):
            yield Fragile(spec, dies)

    monkeypatch.setattr(local_engine, "inline_engine", engine)


@pytest.mark.parametrize("compression", [{}, {"scheme": "none"}])
def test_lost_hosts_change_neither_the_model_nor_the_bytes(monkeypatch, compression):
    settings = {"rounds": 8, "workers": 20, "per_round": 5, "compression": compression, "server": {"optimizer": "adam"}}
    steady = simulate(task, **settings)
    use_fragile_hosts(monkeypatch, lambda number, order: number % 6 == 1)
    shaken = simulate(task, **settings)
    assert same_weights(shaken.model, steady.model)
    assert shaken.summary["bytes"] == steady.summary["bytes"]


def test_a_task_that_kills_every_host_ends_the_run(monkeypatch):
    use_fragile_hosts(monkeypatch, lambda number, order: bool(order.jobs))
    with pytest.raises(RunError, match=r"Hosts keep dying.*on cue"):
        simulate(task)


def test_a_local_process_that_dies_ends_the_run_with_its_exit_code(tmp_path):
    dying = replace(task, schedule=lambda round, rounds: os._exit(7) if round == 3 else 1)
    with pytest.raises(RunError, match=r"exited with 7.*round 2 is in"):
        simulate(dying, processes=2, out=tmp_path)
