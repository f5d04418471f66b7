"""Hosts as Ray actors. They come and go with the cluster's nodes, and the model does not depend on which did what."""

import asyncio
import importlib.util
import logging
import os
import pickle
import sys
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass, replace
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple, Self

from fedsieve.launch.process_pool import pickle_task
from fedsieve.run_spec import RunSpec
from fedsieve.simulation.host import Engine, Host, HostLost, HostReply, HostRequest
from fedsieve.tasks.loading import is_built_in, modules_from, task_file
from fedsieve_client.site_state import SiteFolder
from fedsieve_common.codecs.interface import warm_up
from fedsieve_common.errors import ConfigError, RunError, TaskError
from fedsieve_common.text import byte_size, counted, printable

log = logging.getLogger("fedsieve")

MAX_SOURCE_BYTES = 50_000_000
_NOTICE_SECONDS = 30.0
_CLEAN_UP_SECONDS = 5.0


@asynccontextmanager
async def ray_engine(spec: RunSpec, processes: int | None) -> AsyncIterator[Engine]:
    """An engine with a host for each CPU of the cluster, or each GPU under CUDA, unless `processes` says."""
    if importlib.util.find_spec("ray") is None:
        raise ConfigError('The Ray engine needs Ray: `pip install ray`, or the "ray" extra, on Python 3.14')
    bundle = TaskBundle(Sources.of(spec), pickle_task(spec, "Ray's nodes"))
    with _connected(spec.cores):
        import ray

        resource = "GPU" if spec.config.device.startswith("cuda") else "CPU"
        capacity = int(ray.cluster_resources().get(resource, 0))
        hosts = min(processes or capacity or spec.config.cohort_size, spec.config.cohort_size)
        nodes = sum(node["Alive"] for node in ray.nodes())
        log.info("Asking Ray for %s on %s", counted(hosts, "host"), counted(nodes, "node"))
        engine = _RayEngine(bundle, hosts, resource, spec.site_folder)
        try:
            yield engine
        finally:
            engine.close()


@contextmanager
def _connected(cores: int) -> Iterator[None]:
    """Connects to Ray, or starts one. A connection that the caller made is left as it is."""
    address = os.environ.get("RAY_ADDRESS")
    if not address and "ray" not in sys.modules:
        # Read when Ray is imported. Despite its name it holds on Linux too, where it keeps a Ray of ours on loopback.
        os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    import ray

    if ray.is_initialized():
        yield
        return
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    local: dict[str, Any] = {} if address else {"num_cpus": cores, "include_dashboard": False}
    try:
        ray.init(address or "local", logging_level=logging.WARNING, **local)
    except (ConnectionError, ValueError) as error:
        problem = f"Cannot reach Ray at {address}; is its head running?" if address else "Cannot start Ray."
        raise RunError(f"{problem} Ray says: {printable(str(error))}") from None
    try:
        yield
    finally:
        ray.shutdown()


class _RayEngine:
    def __init__(self, bundle: TaskBundle, hosts: int, resource: str, folder_of: Callable[[int], SiteFolder]) -> None:
        import ray

        self._bundle = ray.put(bundle)
        self._resource, self._folder_of = resource, folder_of
        self._class: Any = ray.remote(_HostActor)
        self._numbers = count()
        self._actors: dict[int, Any] = {}
        self._loads: dict[int, asyncio.Future[Any]] = {}
        for _ in range(hosts):
            self._add_actor()

    async def hosts(self) -> Sequence[int]:
        """The actors that have loaded. One that failed to counts too, and its first request tells why."""
        while not (loaded := [number for number, load in self._loads.items() if load.done()]):
            done, _ = await asyncio.wait(self._loads.values(), timeout=_NOTICE_SECONDS, return_when="FIRST_COMPLETED")
            if not done:
                log.warning("Waiting for Ray to find a free %s", self._resource)
        return loaded

    async def work(self, host: int, request: HostRequest) -> HostReply:
        import ray

        # A node does not share the run folder, so each site's memory travels with its job.
        memories = {site: self._folder_of(site).read(job.round) for site, job in request.jobs}
        try:
            reply: HostReply = await self._actors[host].work.remote(replace(request, memories=memories))
        except ray.exceptions.RayTaskError as error:
            sys.stderr.write(f"{error}\n")
            raise RunError(f"A Ray node cannot run the task: {error.cause}") from None
        except ray.exceptions.RayError as error:
            self._release(host)
            self._add_actor()  # it joins in whenever the cluster has room again
            raise HostLost(printable(" ".join(str(error).split()[-40:]), 300)) from None
        for site, job in request.jobs:
            if site in reply.memories:
                self._folder_of(site).write(job.round, reply.memories[site])
        return replace(reply, memories={})

    def close(self) -> None:
        import ray

        cleaning = [self._actors[number].clean_up.remote() for number, load in self._loads.items() if load.done()]
        if cleaning:
            ray.wait(cleaning, num_returns=len(cleaning), timeout=_CLEAN_UP_SECONDS)
        for number in list(self._actors):
            self._release(number)

    def _add_actor(self) -> None:
        number = next(self._numbers)
        options = self._class.options(num_cpus=1, num_gpus=int(self._resource == "GPU"), scheduling_strategy="SPREAD")
        actor = self._actors[number] = options.remote(self._bundle)
        self._loads[number] = asyncio.gather(actor.load.remote(), return_exceptions=True)

    def _release(self, number: int) -> None:
        import ray

        ray.kill(self._actors.pop(number))
        del self._loads[number]


class TaskBundle(NamedTuple):
    """What a node needs in order to load the task."""

    sources: Sources
    spec: bytes  # a Task object can be unpickled only once the sources can be imported


class _HostActor:
    """A host on a node that may lack the user's files.

    It loads in a method and not on construction, so that a task's error is told apart from the loss of a node.
    """

    def __init__(self, bundle: TaskBundle) -> None:
        self._bundle = bundle
        self._spare = TemporaryDirectory(prefix="fedsieve-task-")
        self._host: Host | None = None

    def load(self) -> None:
        self._loaded()

    def work(self, request: HostRequest) -> HostReply:
        return self._loaded().work(request)

    def clean_up(self) -> None:
        self._spare.cleanup()

    def _loaded(self) -> Host:
        if self._host is None:
            sources = self._bundle.sources
            folder = sources.unpack(Path(self._spare.name))
            spec = sources.relocated(pickle.loads(self._bundle.spec), folder)
            warm_up(spec.config.compression)
            self._host = Host(spec)
        return self._host


@dataclass(frozen=True)
class Sources:
    """The user's Python files, packed so that a node of their Ray cluster can load a task that it does not have."""

    folder: Path
    files: dict[str, bytes]  # by their paths within the folder

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        """The files that a task can import from beside its own, or beside the script or notebook that defines it."""
        file = task_file(spec.config.task)
        folder = file.parent if file else Path(sys.path[0]).absolute()
        paths = set() if is_built_in(spec.config.task) else set(_python_files(folder))
        if sum(path.stat().st_size for path in paths) > MAX_SOURCE_BYTES:
            raise TaskError(
                f"The Python files in {folder} are over {byte_size(MAX_SOURCE_BYTES)}, too much to send to Ray; "
                "give the task a folder of its own"
            )
        return cls(folder, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def unpack(self, spare: Path) -> Path:
        """Makes the files importable. A node's own equal files are preferred, so that data beside them is found."""
        folder = self.folder
        if not all(_holds(folder / name, text) for name, text in self.files.items()):
            folder = spare
            for name, text in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
        if self.files:
            sys.path.insert(0, str(folder))
        return folder

    def relocated(self, spec: RunSpec, folder: Path) -> RunSpec:
        config = spec.config
        if task_file(config.task) is None:
            return spec
        task = str(folder / Path(config.task).name)
        return replace(spec, config=config.model_copy(update={"task": task}))


def _python_files(folder: Path) -> Iterator[Path]:
    yield from modules_from(folder).values()
    packages = [marker.parent.rglob("*.py") for marker in folder.glob("*/__init__.py")]
    for paths in (folder.glob("*.py"), *packages):
        yield from filter(Path.is_file, paths)


def _holds(path: Path, text: bytes) -> bool:
    return path.is_file() and path.read_bytes() == text
