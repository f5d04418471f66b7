"""A host: one model that plays any number of simulated workers in turn. An engine runs the hosts."""

import asyncio
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Protocol

import torch

from fedsieve.run_spec import RunSpec
from fedsieve_client.site_state import SiteState, SiteStore
from fedsieve_client.training import Trainer, fatal_failure, fit_from_store
from fedsieve_common.errors import FedsieveError
from fedsieve_common.messages import Failure, Job, ModelVersion, Step, Update
from fedsieve_common.model.user_code import user_traceback

# A simulation may visit thousands of sites; a host keeps this many loaded.
_LOADED_SITES = 256


@dataclass(frozen=True)
class HostRequest:
    """What a host is to do, in this order. An empty request asks which model it holds."""

    frozen: bytes | None = None
    snapshot: tuple[ModelVersion, bytes] | None = None
    steps: Sequence[Step] = ()
    jobs: Sequence[tuple[int, Job]] = ()  # by site
    memories: Mapping[int, bytes | None] | None = None  # by site, for a host that cannot read the sites' folders


@dataclass(frozen=True)
class HostReply:
    version: ModelVersion
    frozen_digest: int
    answers: Sequence[Update | Failure]
    tracebacks: Mapping[int, str]  # by site
    memories: Mapping[int, bytes] = field(default_factory=dict)  # the new ones, if the request carried them


class HostLost(Exception):
    """The host died, and its number is not used again."""


class Engine(Protocol):
    """The processes that do a simulation's training."""

    async def hosts(self) -> Sequence[int]:
        """The numbers of the hosts that can work now, once there is at least one."""

    async def work(self, host: int, request: HostRequest) -> HostReply:
        """Has a host carry out a request. It takes one at a time."""


@dataclass
class _CarriedMemory:
    """A site's store that is a request and its reply."""

    before: bytes | None
    after: bytes | None = None

    def read(self, before_round: int) -> bytes | None:
        return self.before

    def write(self, round_number: int, encoded: bytes) -> None:
        self.after = encoded


class Host:
    def __init__(self, spec: RunSpec) -> None:
        torch.set_num_threads(spec.threads)
        self._spec = spec
        settings = spec.config.for_workers()
        self._trainer = Trainer(spec.task_for(settings), settings, spec.config.device)
        self._local_updates = spec.local_updates()
        self._frozen_digest = self._trainer.binding.frozen_digest()
        self._sites: dict[int, SiteState] = {}  # the least recently used first
        self._folder_of = lru_cache(_LOADED_SITES)(spec.site_folder)

    @torch.enable_grad()  # a host may share its thread with a caller who turned them off
    def work(self, request: HostRequest) -> HostReply:
        binding, replica = self._trainer.binding, self._trainer.replica
        if request.frozen is not None:
            self._trainer.load_frozen(request.frozen)
            self._frozen_digest = binding.frozen_digest()
        if request.snapshot:
            version, body = request.snapshot
            replica.write_at(0, body)
            replica.adopt(version)
        for step in request.steps:
            replica.apply(step)
        answers: list[Update | Failure] = []
        tracebacks = {}
        carried = {index: _CarriedMemory(encoded) for index, encoded in (request.memories or {}).items()}
        for index, job in request.jobs:
            try:
                answers.append(self._fit(index, job, carried.get(index) or self._folder_of(index)))
            except FedsieveError as error:
                answers.append(fatal_failure(error))
                if traceback := user_traceback(error):
                    tracebacks[index] = traceback
        memories = {index: each.after for index, each in carried.items() if each.after is not None}
        return HostReply(replica.version(), self._frozen_digest, answers, tracebacks, memories)

    def _fit(self, index: int, job: Job, store: SiteStore) -> Update | Failure:
        state = self._sites.pop(index, None) or self._trainer.load_site(index, self._spec.config.data.path)
        answer, self._sites[index] = fit_from_store(self._trainer, job, state, store, self._local_updates[index])
        if len(self._sites) > _LOADED_SITES:
            del self._sites[next(iter(self._sites))]
        return answer


class InlineEngine:
    """The engine of one host, in the calling process."""

    def __init__(self, host: Host) -> None:
        self._host = host

    async def hosts(self) -> Sequence[int]:
        await asyncio.sleep(0)  # `work` never yields, and Ctrl-C arrives as a cancellation
        return [0]

    async def work(self, host: int, request: HostRequest) -> HostReply:
        return self._host.work(request)
