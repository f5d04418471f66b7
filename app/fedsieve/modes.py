"""`run`, `simulate` and `serve`. Each calls `run_federation`, and they differ only in the transport that they pass."""

from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from fedsieve.launch.process_pool import ProcessPool
from fedsieve.run_spec import RunSpec
from fedsieve_common.errors import ConfigError
from fedsieve_server.store.folder import RunFolder

# The rest is imported late, so that the fork server imports torch at the same time as this process.
if TYPE_CHECKING:
    from fedsieve_server.rounds.coordinator import Coordinator

# A launcher sees its workers exit, so it need not guess when to stop waiting for them.
_LOCAL_JOIN_WAIT_SECONDS = 86_400.0


def run_locally(spec: RunSpec, folder: RunFolder, processes: int | None, progress: bool) -> Coordinator:
    spec.check_names()
    config, network = spec.config, spec.config.network
    metrics = network.metrics if "metrics" in network.model_fields_set else "off"
    local = {
        "network": network.model_copy(update={"listen": "127.0.0.1:0", "advertise": None, "metrics": metrics}),
        "join_wait": _LOCAL_JOIN_WAIT_SECONDS if config.join_wait is None else config.join_wait,
    }
    spec = replace(spec, config=config.model_copy(update=local), site_states=folder.site_states.absolute())
    with folder.held(), ProcessPool(spec, min(processes or config.workers, config.workers)) as pool:
        from fedsieve.launch.transports import local_transport
        from fedsieve.runner import run_federation

        return run_federation(spec, folder, partial(local_transport, spec, pool), progress)


def simulate_run(spec: RunSpec, folder: RunFolder, engine: str, processes: int | None, progress: bool) -> Coordinator:
    spec.check_names()
    if engine not in ("local", "ray"):
        raise ConfigError(f'The engine is "local" or "ray", not {engine!r}')
    spec = replace(spec, site_states=folder.site_states.absolute())
    hosts = min(processes or spec.cores, spec.config.cohort_size)
    with folder.held(), ProcessPool(spec, hosts) if engine == "local" and hosts > 1 else nullcontext() as pool:
        from fedsieve.runner import run_federation
        from fedsieve.simulation.local_engine import inline_engine, process_engine
        from fedsieve.simulation.ray_engine import ray_engine
        from fedsieve.simulation.transport import simulated_transport

        local = partial(process_engine, spec, pool) if pool else partial(inline_engine, spec)
        open_engine = partial(ray_engine, spec, processes) if engine == "ray" else local
        return run_federation(spec, folder, partial(simulated_transport, spec, open_engine), progress)


def serve_run(spec: RunSpec, folder: RunFolder) -> Coordinator:
    if spec.config.attack:
        raise ConfigError("[attack] stages workers for `run` and `simulate`; remove it, since `serve` starts none")
    with folder.held():
        from fedsieve_server.membership import announce_early

        announce_early(spec.config, folder)

        from fedsieve.launch.transports import invited_transport
        from fedsieve.runner import run_federation

        return run_federation(spec, folder, invited_transport, progress=True, reopen=True)
