"""A host: one model that plays any number of simulated workers in turn. An engine runs the hosts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from fedsieve.run_spec import RunSpec
from fedsieve_client.training import SiteState, Trainer, fatal_failure, fit
from fedsieve_common.errors import FedsieveError
from fedsieve_common.messages import Failure, Job, ModelVersion, Step, Update
from fedsieve_common.model.user_code import user_traceback
from fedsieve_common.task import Site

# A simulation may visit thousands of sites; a host keeps this many loaded.
_LOADED_SITES = 256


@dataclass(frozen=True)
class HostRequest:
    """What a host is to do, in this order. An empty request asks which model it holds."""

    frozen: bytes | None = None
    snapshot: tuple[ModelVersion, bytes] | None = None
    steps: Sequence[Step] = ()
    jobs: Sequence[tuple[int, Job]] = ()  # by site


@dataclass(frozen=True)
class HostReply:
    version: ModelVersion
    frozen_digest: int
    answers: Sequence[Update | Failure]
    tracebacks: Mapping[int, str]  # by site


class HostLost(Exception):
    """The host died, and its number is not used again."""


class Engine(Protocol):
    """The processes that do a simulation's training."""

    async def hosts(self) -> Sequence[int]:
        """The numbers of the hosts that can work now, once there is at least one."""

    async def work(self, host: int, request: HostRequest) -> HostReply:
        """Has a host carry out a request. It takes one at a time."""


class Host:
    def __init__(self, spec: RunSpec) -> None:
        torch.set_num_threads(spec.threads)
        self._config = spec.config
        settings = spec.config.for_workers()
        self._trainer = Trainer(spec.task_for(settings), settings, spec.config.device)
        self._local_updates = spec.local_updates()
        self._frozen_digest = self._trainer.binding.frozen_digest()
        self._sites: dict[int, SiteState] = {}  # the least recently used first

    @torch.enable_grad()  # a host may share its thread with a caller who turned them off
    def work(self, request: HostRequest) -> HostReply:
        binding, replica = self._trainer.binding, self._trainer.replica
        if request.frozen is not None:
            binding.load_frozen(request.frozen)
            self._frozen_digest = binding.frozen_digest()
        if request.snapshot:
            version, body = request.snapshot
            replica.write_at(0, body)
            replica.adopt(version)
        for step in request.steps:
            replica.apply(step)
        answers: list[Update | Failure] = []
        tracebacks = {}
        for index, job in request.jobs:
            try:
                answers.append(self._fit(index, job))
            except FedsieveError as error:
                answers.append(fatal_failure(error))
                if traceback := user_traceback(error):
                    tracebacks[index] = traceback
        return HostReply(replica.version(), self._frozen_digest, answers, tracebacks)

    def _fit(self, index: int, job: Job) -> Update | Failure:
        site = Site(index, self._config.workers, self._config.data.path)
        state = self._sites.pop(index, None) or self._trainer.load_site(site)
        answer, self._sites[index] = fit(self._trainer, job, state, self._local_updates[index])
        if len(self._sites) > _LOADED_SITES:
            del self._sites[next(iter(self._sites))]
        return answer
