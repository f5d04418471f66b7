"""Decides who gets a session, and ends those of revoked workers."""

import logging
import time
from dataclasses import dataclass
from typing import Any, NoReturn

import grpc

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import StoreError
from fedsieve_common.text import printable
from fedsieve_common.wire.options import INSTANCE_KEY
from fedsieve_server.service.accounts import Accounts, Connection
from fedsieve_server.service.allowance import CONNECTION_COST, Allowance
from fedsieve_server.service.remote_fleet import STOPPING, RemoteFleet
from fedsieve_server.service.roster import Member, Roster, fingerprint
from fedsieve_server.service.session import Ending, Session
from fedsieve_server.service.sockets import HAS_SOCKET_COUNTS, SocketTable
from fedsieve_server.service.supply import Supply

log = logging.getLogger("fedsieve")

Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode

# Anyone can cause a refusal, so each kind is logged at most this often.
_REFUSAL_LOG_SECONDS = 10.0


@dataclass
class Gate:
    config: Config
    roster: Roster
    fleet: RemoteFleet
    supply: Supply
    sockets: SocketTable
    accounts: Accounts

    def __post_init__(self) -> None:
        self._allowances: dict[str, Allowance] = {}
        self._holders: dict[Session, tuple[str, str]] = {}  # the credential's hash, and the instance
        self._logged: dict[str, float] = {}

    async def federate(self, _requests: object, context: Context) -> None:
        if self.fleet.closed:
            await context.abort(*STOPPING)
        metadata = {key: str(value) for key, value in context.invocation_metadata() or ()}
        credential = fingerprint(metadata.get("authorization", "").removeprefix("Bearer "))
        instance = metadata.get(INSTANCE_KEY, "")
        member = await self._identify(credential, context)
        name = member.name
        earlier = self.fleet.sessions.get(name)
        if earlier and not (instance and self._holders[earlier] == (credential, instance)):
            await self._refuse(
                context, Code.ALREADY_EXISTS, f"{name} is connected already; an invite is for one worker"
            )
        allowance = self._allowances.setdefault(name, Allowance(self.config.network.message_rate, time.monotonic()))
        if not allowance.spend(CONNECTION_COST, time.monotonic()):
            await self._refuse(context, Code.RESOURCE_EXHAUSTED, f"{name} connects or sends too often")
        link = self.sockets.claim(context.peer(), time.monotonic()) if HAS_SOCKET_COUNTS else None
        if HAS_SOCKET_COUNTS and link is None:
            await self._refuse(context, Code.UNAVAILABLE, f"the stream of {name} needs a connection of its own")
        if earlier:
            earlier.end(Ending(Code.ABORTED, "it has connected again"))
        session = Session(name, context, self.supply, allowance, self.fleet.assignments, self.fleet.report)
        connection = Connection(name, session.traffic, link)
        self._holders[session] = credential, instance
        self.accounts.open(connection)
        self.fleet.add(session, member.site)
        log.log(logging.DEBUG if self.roster.is_local else logging.INFO, "%s joined", name)
        ending = None
        try:
            ending = await session.run()
        finally:
            connection.ended = time.monotonic()
            del self._holders[session]
            self.fleet.remove(session)
            if not self.fleet.closing:
                log.info("%s left%s", name, f": {printable(ending.reason)}" if ending else "")
        if ending:
            await context.abort(*ending)

    def enforce_roster(self) -> None:
        try:
            if not self.roster.refresh():
                return
        except StoreError as error:
            self._log_rarely(f"{error}; the roster last read stays in force")
            return
        for session, (credential, _) in self._holders.items():
            member = self.roster.members.get(credential)
            if member is None or member.revoked:
                session.end(Ending(Code.PERMISSION_DENIED, f"the invite of {session.name} was revoked"))

    async def _identify(self, credential: str, context: Context) -> Member:
        self.enforce_roster()
        member = self.roster.members.get(credential)
        if member is None:
            await self._refuse(context, Code.UNAUTHENTICATED, "the credential is unknown")
        if member.revoked:
            await self._refuse(context, Code.PERMISSION_DENIED, f"the invite of {member.name} was revoked")
        if member.site >= self.config.workers:
            reason = f"{member.name} is invited to site {member.site}, but the run has workers = {self.config.workers}"
            await self._refuse(context, Code.PERMISSION_DENIED, reason)
        return member

    async def _refuse(self, context: Context, code: grpc.StatusCode, reason: str) -> NoReturn:
        self._log_rarely(f"Refused a connection: {reason}")
        await context.abort(code, reason)

    def _log_rarely(self, line: str) -> None:
        now = time.monotonic()
        if line not in self._logged or now - self._logged[line] >= _REFUSAL_LOG_SECONDS:
            self._logged[line] = now
            log.warning("%s", line)
