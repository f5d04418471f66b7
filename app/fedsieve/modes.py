"""`run`, `simulate` and `serve`: one round logic, with three kinds of fleet."""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, ExitStack, asynccontextmanager
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fedsieve.blueprint import Blueprint
from fedsieve.launch.nursery import Nursery
from fedsieve.launch.tuning import importing
from fedsieve_common.errors import ConfigError
from fedsieve_server.store.folder import RunFolder

# The rest is imported late, so that a nursery imports torch at the same time as this process.
if TYPE_CHECKING:
    from fedsieve.simulation.engine import Engine
    from fedsieve_server.rounds.coordinator import Coordinator
    from fedsieve_server.rounds.fleet import Fleet

# A launcher sees its workers exit, so it need not guess when to stop waiting for them.
_LOCAL_JOIN_WAIT_SECONDS = 86_400.0


def run_locally(blueprint: Blueprint, folder: RunFolder, processes: int | None, progress: bool) -> Coordinator:
    blueprint.check_names()
    config, network = blueprint.config, blueprint.config.network
    metrics = network.metrics if "metrics" in network.model_fields_set else "off"
    local = {
        "network": network.model_copy(update={"listen": "127.0.0.1:0", "advertise": None, "metrics": metrics}),
        "join_wait": _LOCAL_JOIN_WAIT_SECONDS if config.join_wait is None else config.join_wait,
    }
    blueprint = replace(blueprint, config=config.model_copy(update=local))
    processes = min(processes or config.workers, config.workers)
    with folder.held(), Nursery(blueprint) as nursery:
        from fedsieve.conducting import conduct
        from fedsieve.launch.fleets import local_fleet

        fleet = partial(local_fleet, blueprint, nursery, processes)
        return conduct(blueprint, folder, fleet, progress, reopen=False)


def simulate_run(
    blueprint: Blueprint, folder: RunFolder, engine: str, processes: int | None, progress: bool
) -> Coordinator:
    blueprint.check_names()
    if engine not in ("local", "ray"):
        raise ConfigError(f'The engine is "local" or "ray", not {engine!r}')
    hosts = min(processes or blueprint.cores, blueprint.config.cohort_size)
    with folder.held(), ExitStack() as stack:
        nursery = stack.enter_context(Nursery(blueprint)) if engine == "local" and hosts > 1 else None
        from fedsieve.conducting import conduct
        from fedsieve.simulation.local_engine import inline_engine, process_engine

        open_engine = (
            partial(process_engine, blueprint, nursery, hosts) if nursery else partial(inline_engine, blueprint)
        )
        if engine == "ray":
            from fedsieve.simulation.ray_engine import ray_engine

            open_engine = partial(ray_engine, blueprint, processes)
        return conduct(blueprint, folder, partial(_simulated_fleet, blueprint, open_engine), progress, reopen=False)


def serve_run(blueprint: Blueprint, folder: RunFolder) -> Coordinator:
    if blueprint.config.attack:
        raise ConfigError("[attack] stages workers for `run` and `simulate`; remove it, since `serve` starts none")
    with folder.held():
        from fedsieve_server.service.identity import announce_early

        announce_early(blueprint.config, folder)
        with importing():
            from fedsieve.conducting import conduct
            from fedsieve.launch.fleets import invited_fleet

        return conduct(blueprint, folder, invited_fleet, progress=True, reopen=True)


@asynccontextmanager
async def _simulated_fleet(
    blueprint: Blueprint, open_engine: Callable[[], AbstractAsyncContextManager[Engine]], coordinator: Coordinator
) -> AsyncIterator[Fleet]:
    from fedsieve.simulation.fleet import SimulatedFleet

    async with open_engine() as engine:
        fleet = SimulatedFleet(blueprint, coordinator, engine)
        await fleet.start()
        yield fleet
