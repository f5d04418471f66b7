"""The workers that are connected, as the round logic sees them."""

import asyncio
import time
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress

import grpc

from fedsieve_common.messages import Job
from fedsieve_common.text import printable
from fedsieve_server.ledger import Traffic
from fedsieve_server.rounds.coordinator import Coordinator
from fedsieve_server.rounds.fleet import Refusal, Reply
from fedsieve_server.service.accounts import Accounts
from fedsieve_server.service.roster import Roster
from fedsieve_server.service.session import Assignment, Ending, Session
from fedsieve_server.service.sockets import HAS_SOCKET_COUNTS
from fedsieve_server.store.history import Counted

STOPPING = Ending(grpc.StatusCode.UNAVAILABLE, "the coordinator is stopping")

# At the end, workers get this long to hear of it, and more to fetch the last step at this rate.
_FAREWELL_SECONDS = 10.0
_FAREWELL_BYTES_PER_SECOND = 10_000


class RemoteFleet:
    counted: Counted = "socket" if HAS_SOCKET_COUNTS else "message"

    def __init__(self, coordinator: Coordinator, roster: Roster, accounts: Accounts) -> None:
        self.sessions: dict[str, Session] = {}
        self.assignments: dict[str, Assignment] = {}  # unanswered jobs of the open round; they outlive a connection
        self.lost: dict[str, str] = {}
        self.closing = False
        self.closed = False
        self._coordinator = coordinator
        self._roster = roster
        self._accounts = accounts
        self._sites: dict[str, int] = {}
        self._replies: list[Reply] = []
        self._changed = asyncio.Event()
        self._farewell: str | None = None
        last = coordinator.tally.last
        self._not_told = set(last["workers"] if last else ())

    def add(self, session: Session, site: int) -> None:
        self.sessions[session.name], self._sites[session.name] = session, site
        self._not_told.add(session.name)
        if self._farewell is not None:
            session.finish(self._farewell)

    def remove(self, session: Session) -> None:
        if self.sessions.get(session.name) is session:
            del self.sessions[session.name]
            if session.dismissed or session.inbox.said_last_words:
                self._not_told.discard(session.name)
        self._changed.set()

    def report(self, reply: Reply | None) -> None:
        """A session has a reply, or has become ready."""
        if reply:
            name, content = reply.worker, reply.content
            self._replies.append(reply)
            session = self.sessions.get(name)
            if self._roster.is_local and session and session.inbox.said_last_words and isinstance(content, Refusal):
                self.lost[name] = printable(content.reason)
            if name in self.assignments and content.round == self.assignments[name].job.round:
                del self.assignments[name]
        self._changed.set()

    def give_up_on(self, worker: str, cause: str) -> None:
        """For a launcher, which sees its workers exit."""
        self.lost.setdefault(worker, cause)
        self._changed.set()

    def idle(self) -> Mapping[str, int]:
        return {name: self._sites[name] for name, session in self.sessions.items() if session.idle}

    def absent(self) -> list[str]:
        waited_for = [name for name in self._roster.active if name not in self.lost]
        loading = [name for name in waited_for if name in self.sessions and not self.sessions[name].caught_up]
        return [name for name in waited_for if name not in self.sessions] + [f"{name} (loading)" for name in loading]

    def working(self) -> Collection[str]:
        return self.assignments.keys() & self.sessions.keys()

    def assign(self, worker: str, job: Job, size_limit: int) -> None:
        self.assignments[worker] = Assignment(job, size_limit)
        self.sessions[worker].wake()

    async def receive(self, timeout: float) -> list[Reply]:
        if timeout and not self._changed.is_set():
            with suppress(TimeoutError):
                async with asyncio.timeout(timeout):
                    await self._changed.wait()
        self._changed.clear()
        replies, self._replies = self._replies, []
        return replies

    def broadcast(self, workers: Collection[str]) -> None:
        self.assignments.clear()
        for name in self.sessions.keys() & workers:
            self.sessions[name].bring_up_to_date()

    async def dismiss(self, error: str | None) -> None:
        self.closing = True
        if error is not None:
            self._farewell = error
            for session in self.sessions.values():
                session.finish(error)
            backlog = self._coordinator.store.backlog
            wanted = any(session.wants_model for session in self.sessions.values())
            due = backlog.snapshot_size if wanted else sum(step.size for step in backlog.steps[-1:])
            await self._until(lambda: not self._still_to_tell(), _FAREWELL_SECONDS)
            await self._until(
                lambda: not any(session.idle for session in self.sessions.values()), due / _FAREWELL_BYTES_PER_SECOND
            )
        self.closed = True
        for session in self.sessions.values():
            session.end(STOPPING)
        await self._until(lambda: self._accounts.all_closed, _FAREWELL_SECONDS)

    def meter(self) -> Mapping[str, Traffic]:
        return self._accounts.meter()

    def _still_to_tell(self) -> set[str]:
        return (self._not_told - self.lost.keys()) & self._roster.active.keys()

    async def _until(self, condition: Callable[[], bool], seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not condition() and time.monotonic() < deadline:
            await asyncio.sleep(0.02)
            self._accounts.close_drained(time.monotonic())
