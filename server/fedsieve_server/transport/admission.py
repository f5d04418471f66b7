"""Admission control: which gRPC streams are let in, and how much a worker may send unasked."""

import logging
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import grpc

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import StoreError
from fedsieve_common.wire.channel import INSTANCE_KEY
from fedsieve_server.membership import Member, Roster, fingerprint

log = logging.getLogger("fedsieve")

Code = grpc.StatusCode

# Costs, in messages. A connection may start a download, and so may a report of a replica gone wrong.
CONNECTION_COST = READY_COST = 5
_BURST_SECONDS = 10
_LEAST_BURST = 2 * (CONNECTION_COST + READY_COST)
# Anyone can cause a refusal, so each kind is logged at most this often.
_REFUSAL_LOG_SECONDS = 10.0


class Refused(Exception):
    """A stream is not let in. The arguments are its gRPC status code and the reason."""


class TokenBucket:
    """A rate limit of `rate` messages a second, in bursts."""

    def __init__(self, rate: float) -> None:
        self._rate = rate
        self._capacity = self._tokens = max(rate * _BURST_SECONDS, _LEAST_BURST)
        self._time = time.monotonic()

    def spend(self, cost: float) -> bool:
        now = time.monotonic()
        self._tokens = min(self._capacity, self._tokens + (now - self._time) * self._rate)
        self._time = now
        if self._tokens < cost:
            return False
        self._tokens -= cost
        return True


@dataclass(frozen=True)
class Admission:
    """A stream that was let in."""

    member: Member
    credential: str  # its hash
    instance: str
    peer: str  # the connection's address, as gRPC gives it
    rate_limit: TokenBucket  # the member's, so that reconnecting does not refill it


class AdmissionControl:
    """Lets in one stream for each invited worker, by what gRPC says of the call and nothing else."""

    def __init__(self, config: Config, roster: Roster) -> None:
        self._config = config
        self._roster = roster
        self._admitted: dict[str, Admission] = {}
        self._peers: set[str] = set()
        self._rate_limits: dict[str, TokenBucket] = {}
        self._logged: dict[str, float] = {}

    def admit(self, metadata: Mapping[str, str], peer: str) -> Admission:
        """Raises `Refused`. A worker may replace its own earlier stream, which the caller then ends."""
        credential = fingerprint(metadata.get("authorization", "").removeprefix("Bearer "))
        instance, member = metadata.get(INSTANCE_KEY, ""), self._identify(credential)
        name, earlier = member.name, self._admitted.get(member.name)
        if earlier and not (instance and (earlier.credential, earlier.instance) == (credential, instance)):
            self._refuse(Code.ALREADY_EXISTS, f"{name} is connected already; an invite is for one worker")
        rate_limit = self._rate_limits.setdefault(name, TokenBucket(self._config.network.message_rate))
        if not rate_limit.spend(CONNECTION_COST):
            self._refuse(Code.RESOURCE_EXHAUSTED, f"{name} connects or sends too often")
        if peer in self._peers:
            self._refuse(Code.UNAVAILABLE, f"the stream of {name} needs a connection of its own")
        self._peers.add(peer)
        self._admitted[name] = Admission(member, credential, instance, peer, rate_limit)
        return self._admitted[name]

    def release(self, admission: Admission) -> None:
        self._peers.remove(admission.peer)
        if self._admitted.get(admission.member.name) is admission:
            del self._admitted[admission.member.name]

    def revoked(self) -> list[str]:
        """Reads the roster again, and names the admitted workers whose invites no longer hold."""
        self._refresh()
        members = self._roster.members
        return [
            name
            for name, admission in self._admitted.items()
            if admission.credential not in members or members[admission.credential].revoked
        ]

    def _identify(self, credential: str) -> Member:
        self._refresh()
        member, workers = self._roster.members.get(credential), self._config.workers
        if member is None:
            self._refuse(Code.UNAUTHENTICATED, "the credential is unknown")
        if member.revoked:
            self._refuse(Code.PERMISSION_DENIED, f"the invite of {member.name} was revoked")
        if member.site >= workers:
            reason = f"{member.name} is invited to site {member.site}, but the run has workers = {workers}"
            self._refuse(Code.PERMISSION_DENIED, reason)
        return member

    def _refresh(self) -> None:
        try:
            self._roster.refresh()
        except StoreError as error:
            self._log_rarely(f"{error}; the roster last read stays in force")

    def _refuse(self, code: grpc.StatusCode, reason: str) -> NoReturn:
        self._log_rarely(f"Refused a connection: {reason}")
        raise Refused(code, reason)

    def _log_rarely(self, line: str) -> None:
        now = time.monotonic()
        if line not in self._logged or now - self._logged[line] >= _REFUSAL_LOG_SECONDS:
            self._logged[line] = now
            log.warning("%s", line)
