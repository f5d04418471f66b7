"""Waits for workers, hands out a round's jobs and gathers the valid answers."""

import logging
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from fedsieve_common.arrays import Floats
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import PayloadError, RunError
from fedsieve_common.messages import Job, Update
from fedsieve_common.model.replica import Replica
from fedsieve_common.seeds import job_seed
from fedsieve_common.text import counted, name_list, printable
from fedsieve_server.rounds.cohort import Selection
from fedsieve_server.rounds.fleet import Fleet, Refusal, Reply
from fedsieve_server.rounds.quorum import Standing, decide
from fedsieve_server.rounds.stacking import UpdateStack
from fedsieve_server.rounds.validation import Upload, size_limit, validate
from fedsieve_server.rounds.waiting import WaitNotice
from fedsieve_server.store.history import RefusalRecord

log = logging.getLogger("fedsieve")

JOIN_WAIT_SECONDS = 60.0
_GLANCE_SECONDS = 1.0


@dataclass
class Harvest:
    job: Job  # the cohort's; each worker's has a seed of its own
    asked: dict[str, tuple[int, Job]] = field(default_factory=dict)
    uploads: dict[str, Upload] = field(default_factory=dict)
    updates: Floats = field(init=False)  # a row for each of `uploads`, once the round has closed
    failures: dict[str, str] = field(default_factory=dict)
    refusals: list[RefusalRecord] = field(default_factory=list)

    @property
    def missing(self) -> list[str]:
        return list(filter(self.awaits, self.asked))

    def awaits(self, name: str) -> bool:
        return name in self.asked and name not in self.uploads and name not in self.failures


class Collector:
    def __init__(self, config: Config, replica: Replica, fleet: Fleet, clock: Callable[[], float]) -> None:
        self.notice = WaitNotice(clock)
        self._config = config
        self._replica = replica
        self._fleet = fleet
        self._clock = clock
        self._selection = Selection(config.seed)
        self._refusals: dict[tuple[str, str], RefusalRecord] = {}
        self._stack = UpdateStack()
        self._begun = False

    async def muster(self, round_number: int) -> list[str]:
        """The next cohort, once a quorum is idle. At a start or a resume, the others get `join_wait` to come too."""
        config, fleet = self._config, self._fleet
        join_wait = JOIN_WAIT_SECONDS if config.join_wait is None else config.join_wait
        timeout, quorum_since = 0.0, None
        while True:
            for reply in await fleet.receive(timeout):
                self._take(reply, None)
            idle, expected = fleet.idle(), config.workers - len(fleet.lost)
            if expected < config.quorum_size:
                raise RunError(
                    f"Too few workers are left for a quorum of {config.quorum_size}. " + _causes(dict(fleet.lost))
                )
            if len(idle) >= config.quorum_size:
                quorum_since = self._clock() if quorum_since is None else quorum_since
                if self._begun or len(idle) >= expected or self._clock() - quorum_since >= join_wait:
                    self._begun = True
                    self.notice.clear()
                    return self._selection.pick(round_number, idle, config.cohort_size, config.quorum_size)
            self._say_who_is_absent((config.quorum_size if self._begun else expected) - len(idle))
            timeout = _GLANCE_SECONDS

    async def collect(self, cohort: list[str], job: Job) -> Harvest:
        harvest, fleet = Harvest(job), self._fleet
        opened, quorum_took = self._clock(), None
        self._stack.clear()
        self._ask(harvest, cohort)
        while True:
            elapsed, working = self._clock() - opened, fleet.working()
            if quorum_took is None and len(harvest.uploads) >= self._config.quorum_size:
                quorum_took = elapsed
            lost = {name: why for name, why in fleet.lost.items() if name not in harvest.uploads}
            gone = len(lost.keys() - harvest.failures.keys())
            standing = Standing(len(harvest.uploads), len(harvest.failures), len(working), gone, elapsed, quorum_took)
            decision = decide(standing, self._config)
            if decision.action == "close":
                break
            if decision.action == "fail":
                raise RunError(f"Round {job.round} cannot reach its quorum. " + _causes(lost | harvest.failures))
            if decision.draft:
                spare = {name: site for name, site in fleet.idle().items() if name not in harvest.asked}
                self._ask(harvest, self._selection.pick(job.round, spare, decision.draft, decision.draft))
            if not fleet.working():
                self._say_who_is_absent(decision.draft)
            elif elapsed > WaitNotice.REPEAT_SECONDS:
                self.notice.say(f"Round {job.round} is waiting for {name_list(sorted(fleet.working()))}")
            for reply in await fleet.receive(min(decision.within, _GLANCE_SECONDS)):
                self._take(reply, harvest)
        if working:
            log.warning("Round %d closed at its deadline without %s", job.round, name_list(sorted(working)))
        self.notice.clear()
        self._selection.note(job.round, harvest.uploads, working)
        harvest.uploads = dict(sorted(harvest.uploads.items(), key=lambda item: item[1].site))
        harvest.updates = self._stack.take(harvest.uploads)
        harvest.refusals, self._refusals = list(self._refusals.values()), {}
        return harvest

    def _ask(self, harvest: Harvest, names: list[str]) -> None:
        idle = self._fleet.idle()
        for name, site in [(name, idle[name]) for name in names]:
            job = replace(harvest.job, seed=job_seed(self._config.seed, harvest.job.round, site))
            harvest.asked[name] = site, job
            self._stack.reserve(name)
            self._fleet.assign(name, job, size_limit(self._replica, job))

    def _take(self, reply: Reply, harvest: Harvest | None) -> None:
        name, content = reply.worker, reply.content
        answers = harvest is not None and content.round == harvest.job.round and harvest.awaits(name)
        if isinstance(content, Update):
            if harvest is None or not answers:
                content = Refusal("late", f"round {content.round} was no longer open to it")
            else:
                try:
                    harvest.uploads[name], parts = validate(self._replica, *harvest.asked[name], content)
                    self._stack.put(name, parts)
                    return
                except PayloadError as error:
                    content = Refusal("malformed", str(error))
        reason = printable(content.reason)
        if harvest is not None and answers:
            harvest.failures[name] = reason
        if (name, content.kind) not in self._refusals:
            log.warning("Refused %s (%s): %s", name, content.kind, reason)
            self._refusals[name, content.kind] = RefusalRecord(worker=name, kind=content.kind, reason=reason, times=0)
        self._refusals[name, content.kind]["times"] += 1

    def _say_who_is_absent(self, count: int) -> None:
        absent = self._fleet.absent()
        uninvited = f"{count - len(absent)} not yet invited or still busy" if count > len(absent) else ""
        whom = "; ".join(filter(None, [name_list(absent), uninvited]))
        self.notice.say(f"Waiting for {counted(count, 'more worker')}: {whom}")


def _causes(causes: dict[str, str]) -> str:
    by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{name_list(sorted(names), 4)}: {cause}" for cause, names in list(by_cause.items())[:4])
