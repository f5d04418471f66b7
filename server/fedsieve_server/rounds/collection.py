"""Collecting a round's uploads: hand out the jobs, validate and decode each answer, and close at the quorum."""

import logging
import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from fedsieve_common.arrays import Doubles, Floats
from fedsieve_common.codecs.interface import WeightedUpload
from fedsieve_common.codecs.subspace import FEWEST_COORDINATES
from fedsieve_common.codecs.transforms import RUN, Space
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import PayloadError, RunError
from fedsieve_common.messages import Job, Update
from fedsieve_common.model.objective import MAX_METRIC_NAME, MAX_METRICS, MOST_COST
from fedsieve_common.model.replica import Replica
from fedsieve_common.seeds import job_seed
from fedsieve_common.text import counted, name_list, printable
from fedsieve_server.rounds.participation import CohortSampler, RoundProgress, WaitNotice, decide
from fedsieve_server.store.history import RefusalRecord
from fedsieve_server.transport.interface import Refusal, Reply, Transport

log = logging.getLogger("fedsieve")

JOIN_WAIT_SECONDS = 60.0
_POLL_SECONDS = 1.0
MOST_STACKED_BYTES = 256 << 20  # of a cohort's decoded coordinates; past it, screening sees a projection of them


@dataclass(frozen=True)
class Upload:
    """A worker's valid answer to its job."""

    site: int
    job: Job
    update: Update


@dataclass(frozen=True)
class Attendance:
    """What became of the workers that a round asked."""

    valid: list[str]
    failed: list[str]
    missing: list[str]
    refusals: list[RefusalRecord]  # since the last round closed, whoever sent them


@dataclass(frozen=True)
class RoundUploads:
    """A closed round's valid uploads, in the order of their sites."""

    job: Job  # the cohort's; each worker's has a seed of its own
    by_worker: dict[str, Upload]
    coordinates: Floats  # workers × parts × decoded coordinates
    attendance: Attendance
    width: int  # of the uplink's coordinates
    narrowing: Space  # from the uplink's coordinates to `coordinates`, which are mostly the same


class Collector:
    def __init__(self, config: Config, replica: Replica, transport: Transport, clock: Callable[[], float]) -> None:
        self.notice = WaitNotice(clock)
        self._config = config
        self._replica = replica
        self._transport = transport
        self._clock = clock
        self._sampler = CohortSampler(config.seed)
        self._stack = UpdateStack()
        self._begun = False
        self._refusals: dict[tuple[str, str], RefusalRecord] = {}
        # These three are of the open round, and empty between rounds.
        self._asked: dict[str, tuple[int, Job]] = {}
        self._uploads: dict[str, Upload] = {}
        self._failures: dict[str, str] = {}

    async def sample_cohort(self, round_number: int) -> list[str]:
        """The next cohort, once a quorum is idle. At a start or a resume, the others get `join_wait` to come too."""
        config, transport = self._config, self._transport
        join_wait = JOIN_WAIT_SECONDS if config.join_wait is None else config.join_wait
        timeout, quorum_since = 0.0, None
        while True:
            await self._receive(timeout)
            idle, expected = transport.idle(), config.workers - len(transport.lost)
            if expected < config.quorum_size:
                causes = _causes(transport.lost)
                raise RunError(f"Too few workers are left for a quorum of {config.quorum_size}. {causes}")
            if len(idle) >= config.quorum_size:
                quorum_since = self._clock() if quorum_since is None else quorum_since
                if self._begun or len(idle) >= expected or self._clock() - quorum_since >= join_wait:
                    self._begun = True
                    self.notice.clear()
                    return self._sampler.pick(round_number, idle, config.cohort_size, config.quorum_size)
            self._say_who_is_absent((config.quorum_size if self._begun else expected) - len(idle))
            timeout = _POLL_SECONDS

    async def collect(self, cohort: list[str], job: Job, narrowing_seed: int = 0) -> RoundUploads:
        """Sends the job to the cohort, and to more workers if need be, and returns when the round closes."""
        transport, uploads, failures = self._transport, self._uploads, self._failures
        opened, quorum_took = self._clock(), None
        self._stack.clear(narrowing_seed)
        self._ask(cohort, job)
        while True:
            elapsed, working = self._clock() - opened, transport.working()
            if quorum_took is None and len(uploads) >= self._config.quorum_size:
                quorum_took = elapsed
            lost = {name: why for name, why in transport.lost.items() if name not in uploads}
            gone = len(lost.keys() - failures.keys())
            progress = RoundProgress(len(uploads), len(failures), len(working), gone, elapsed, quorum_took)
            decision = decide(progress, self._config)
            if decision.action == "close":
                return self._close(job, working)
            if decision.action == "fail":
                raise RunError(f"Round {job.round} cannot reach its quorum. {_causes(lost | failures)}")
            if wanted := decision.ask_more:
                spare = {name: site for name, site in transport.idle().items() if name not in self._asked}
                self._ask(self._sampler.pick(job.round, spare, wanted, wanted), job)
            if not (working := transport.working()):
                self._say_who_is_absent(wanted)
            elif elapsed > WaitNotice.REPEAT_SECONDS:
                self.notice.say(f"Round {job.round} is waiting for {name_list(sorted(working))}")
            await self._receive(min(decision.within, _POLL_SECONDS))

    def carry_over(self, attendance: Attendance) -> None:
        """Keeps the refusals of an attempt that is not recorded, for the next that is."""
        self._refusals = {(each["worker"], each["kind"]): each for each in attendance.refusals} | self._refusals

    def _ask(self, names: list[str], job: Job) -> None:
        sites = self._transport.ready()
        for name in names:
            own = replace(job, seed=job_seed(self._config.seed, job.round, sites[name]))
            self._asked[name] = sites[name], own
            self._stack.reserve(name)
            self._transport.jobs.assign(name, own, size_limit(self._replica, own))
        self._transport.push(names)

    def _close(self, job: Job, overdue: Collection[str]) -> RoundUploads:
        if overdue:
            log.warning("Round %d closed at its deadline without %s", job.round, name_list(sorted(overdue)))
        self.notice.clear()
        self._transport.jobs.end_round()
        self._sampler.note(job.round, self._uploads.keys(), overdue)
        uploads = dict(sorted(self._uploads.items(), key=lambda item: item[1].site))
        missing = [name for name in self._asked if name not in uploads and name not in self._failures]
        attendance = Attendance(list(uploads), list(self._failures), missing, list(self._refusals.values()))
        self._asked, self._uploads, self._failures, self._refusals = {}, {}, {}, {}
        return RoundUploads(
            job, uploads, self._stack.take(uploads), attendance, self._stack.width, self._stack.narrowing
        )

    async def _receive(self, timeout: float) -> None:
        await self._transport.wait(timeout)
        while self._transport.replies:
            self._take(self._transport.replies.popleft())

    def _take(self, reply: Reply) -> None:
        name, content = reply.worker, reply.content
        is_answer = name in self._asked and content.round == self._asked[name][1].round
        if isinstance(content, Update) and not is_answer:
            content = Refusal("late", f"round {content.round} was no longer open to it")
        if isinstance(content, Update):
            try:
                upload, parts = validate(self._replica, *self._asked[name], content)
                self._stack.put(name, parts)
                self._uploads[name] = upload
                return
            except PayloadError as error:
                content = Refusal("malformed", str(error))
        reason = printable(content.reason)
        if is_answer:
            self._failures[name] = reason
        if (name, content.kind) not in self._refusals:
            log.warning("Refused %s (%s): %s", name, content.kind, reason)
            self._refusals[name, content.kind] = RefusalRecord(worker=name, kind=content.kind, reason=reason, times=0)
        self._refusals[name, content.kind]["times"] += 1

    def _say_who_is_absent(self, count: int) -> None:
        absent = self._transport.absent()
        uninvited = f"{count - len(absent)} not yet invited or still busy" if count > len(absent) else ""
        whom = "; ".join(filter(None, [name_list(absent), uninvited]))
        self.notice.say(f"Waiting for {counted(count, 'more worker')}: {whom}")


def _causes(causes: dict[str, str]) -> str:
    by_cause: dict[str, list[str]] = {}
    for name, cause in causes.items():
        by_cause.setdefault(cause, []).append(name)
    return "; ".join(f"{name_list(sorted(names), 4)}: {cause}" for cause, names in list(by_cause.items())[:4])


def weighted_uploads(uploads: RoundUploads, coefficients: Doubles) -> Iterator[WeightedUpload]:
    """The payloads that count, one at a time."""
    for upload, coefficient in zip(uploads.by_worker.values(), coefficients.tolist(), strict=True):
        for part, payload in enumerate(upload.update.parts if coefficient else ()):
            yield WeightedUpload(payload, upload.job.upload_key(part), coefficient / upload.job.parts)


def parts_size_limit(replica: Replica, job: Job) -> int:
    return sum(replica.codec.uplink.size_limit(job.upload_key(part)) for part in range(job.parts))


def size_limit(replica: Replica, job: Job) -> int:
    return parts_size_limit(replica, job) + replica.buffer_codec.limit + replica.unchanged.limit


def validate(replica: Replica, site: int, job: Job, update: Update) -> tuple[Upload, list[Floats]]:
    """A worker's upload and its decoded parts, which are safe to compute with. Raises `PayloadError`."""
    if len(update.parts) != job.parts:
        raise PayloadError(f"it has {len(update.parts)} parts, not {job.parts}")
    for metrics in (update.metrics, update.returned):
        if len(metrics) > MAX_METRICS:
            raise PayloadError(f"it has over {MAX_METRICS} metrics")
        for name, value in metrics.items():
            if len(name) > MAX_METRIC_NAME or not name.isprintable() or not math.isfinite(value):
                raise PayloadError("a metric is not finite, or its name is not a short line of text")
    if update.noise_cost is not None and not abs(update.noise_cost) <= MOST_COST:
        raise PayloadError("the cost that it gives for the noise is out of range")
    replica.unchanged.decode(update.unchanged)
    if update.buffers:
        replica.buffer_codec.decode(update.buffers)  # and again when it is averaged, so that no cohort's worth is held
    parts = [replica.codec.uplink.decode(payload, job.upload_key(part)) for part, payload in enumerate(update.parts)]
    return Upload(site, job, update), parts


class UpdateStack:
    """A round's decoded updates as one array, filled as they arrive.

    Its memory serves round after round: it is the coordinator's largest, and fresh pages cost more than decoding.
    """

    def __init__(self) -> None:
        self._memory: Floats = np.empty(0, np.float32)
        self._rows = self._memory.reshape(0, 0, 0)
        self.clear()

    def clear(self, narrowing_seed: int = 0) -> None:
        self._places: dict[str, int] = {}
        self._narrowing_seed = narrowing_seed
        self.width, self.narrowing = 0, Space()

    def reserve(self, worker: str) -> None:
        self._places[worker] = len(self._places)

    def put(self, worker: str, parts: Sequence[Floats]) -> None:
        if parts and not self.width:  # the first upload settles it for the round
            self.width = len(parts[0])
            room = max(MOST_STACKED_BYTES // (4 * len(self._places) * len(parts)) // RUN * RUN, FEWEST_COORDINATES)
            self.narrowing = Space(((room, self._narrowing_seed),) if room < self.width else ())
        if self.narrowing.projections:
            parts = [self.narrowing.project_keeping_length(part) for part in parts]
        shape = len(self._places), len(parts), len(parts[0]) if parts else 0
        if self._rows.shape != shape:
            if len(self._memory) < math.prod(shape):
                self._memory, filled = np.empty(math.prod(shape), np.float32), self._rows
                if filled.shape[1:] == shape[1:]:
                    self._memory[: filled.size] = filled.reshape(-1)
            self._rows = self._memory[: math.prod(shape)].reshape(shape)
        for row, part in zip(self._rows[self._places[worker]], parts, strict=True):
            row[:] = part

    def take(self, workers: Collection[str]) -> Floats:
        """The rows of these workers, in order. They are valid until the next `put`."""
        holders = {place: worker for worker, place in self._places.items()}
        for place, worker in enumerate(workers):
            if (found := self._places[worker]) != place:
                self._rows[[place, found]] = self._rows[[found, place]]
                displaced = holders[found] = holders[place]
                self._places[worker], self._places[displaced] = place, found
        return self._rows[: len(workers)]
