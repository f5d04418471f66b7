"""Who belongs to a federation: the coordinator's certificate and address, and the roster of invited workers."""

import datetime
import hashlib
import re
import secrets
import socket
import unicodedata
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from typing import Literal, NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from filelock import FileLock
from pydantic import BaseModel, ValidationError

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import ConfigError, StoreError
from fedsieve_common.files import write_durably, write_secret
from fedsieve_common.text import name_list, printable
from fedsieve_common.wire.address import Address
from fedsieve_common.wire.channel import COORDINATOR_NAME
from fedsieve_common.wire.invite import Invite
from fedsieve_server.store.folder import RunFolder


class Member(BaseModel):
    name: str
    site: int
    revoked: bool = False


class _Stored(BaseModel):
    format: Literal[1] = 1
    members: dict[str, Member] = {}  # by the hash of the credential


def fingerprint(credential: str) -> str:
    return hashlib.sha256(credential.encode()).hexdigest()


class Roster:
    """The invited workers, each by a hash of its credential.

    `invite` and `revoke` change the file while a coordinator runs, and `refresh` takes that up.
    """

    def __init__(self, folder: RunFolder) -> None:
        self._folder = folder
        self._version: tuple[int, int, int] | None = None
        self.is_local = False
        self.members: dict[str, Member] = {}
        self.refresh()

    @property
    def active(self) -> dict[str, int]:
        members = sorted(self.members.values(), key=lambda member: member.site)
        return {member.name: member.site for member in members if not member.revoked}

    def refresh(self) -> bool:
        path = self._folder.roster
        if self.is_local or not path.exists():
            return False
        try:
            status = path.stat()
            version = status.st_ino, status.st_mtime_ns, status.st_size
            if version == self._version:
                return False
            self.members = _Stored.model_validate_json(path.read_bytes()).members
        except OSError as error:
            raise StoreError(f"Cannot read {path}: {error.strerror}") from None
        except ValidationError:
            raise StoreError(f"{path} is damaged; restore it, or delete it and invite everyone anew") from None
        self._version = version
        return True

    def identity(self) -> Identity:
        with self._lock():
            return load_identity(self._folder)

    @contextmanager
    def inviting(self, name: str, address: str | None = None, site: int | None = None) -> Iterator[Invite]:
        """Yields an invite, which counts once the block has delivered it. A name gets its old site if it can."""
        name = unicodedata.normalize("NFC", name)
        if not re.fullmatch(r"\w[\w.-]{0,62}", name):
            raise ConfigError(
                f'"{printable(name, 80)}" cannot name a worker: '
                "use up to 63 letters, digits, dots, hyphens and underscores, and start with a letter or digit"
            )
        announced = Announcement.read(self._folder)
        address = address or (announced.address if announced else None)
        if address is None:
            raise ConfigError(f"No coordinator has served {self._folder.path} yet; start it, or give --address")
        self._folder.create()
        with self._editing():
            # Without regard to case, because invites are files and some disks ignore it.
            if any(other.casefold() == name.casefold() for other in self.active):
                raise ConfigError(f"{name} is already invited; to replace its credential, revoke it first")
            site = self._free_site(name, site, announced.workers if announced else None)
            yield self._issue(name, site, address, load_identity(self._folder))

    def invite_locally(self, sites: Mapping[str, int], address: str) -> list[Invite]:
        """Invites for workers that this process launches. Their credentials never touch the disk."""
        if self.active:
            raise ConfigError(f"{self._folder.path} has invited {name_list(list(self.active))}; resume it with `serve`")
        identity = self.identity()
        self.is_local = True
        return [self._issue(name, site, address, identity) for name, site in sites.items()]

    def revoke(self, name: str) -> None:
        name = unicodedata.normalize("NFC", name)
        self._folder.require()
        with self._editing():
            if name not in self.active:
                raise ConfigError(f"{printable(name)} holds no invite; these do: {name_list(list(self.active), 20)}")
            for member in self.members.values():
                member.revoked |= member.name == name

    def _free_site(self, name: str, wanted: int | None, workers: int | None) -> int:
        holders = {site: holder for holder, site in self.active.items()}
        if wanted is None:
            earlier = [member.site for member in self.members.values() if member.name == name][-1:]
            wanted = next(site for sites in (earlier, count()) for site in sites if site not in holders)
        if wanted in holders:
            raise ConfigError(f"Site {wanted} belongs to {holders[wanted]}; revoke that worker first")
        if workers is not None and wanted >= workers:
            raise ConfigError(f"The run has workers = {workers}, so there is no site {wanted}; revoke a worker first")
        return wanted

    def _issue(self, name: str, site: int, address: str, identity: Identity) -> Invite:
        credential = secrets.token_urlsafe(32)
        self.members[fingerprint(credential)] = Member(name=name, site=site)
        trust_root = identity.certificate.decode()
        return Invite(name=name, site=site, address=address, trust_root=trust_root, credential=credential)

    def _lock(self) -> FileLock:
        return FileLock(self._folder.roster.with_suffix(".lock"), timeout=60)

    @contextmanager
    def _editing(self) -> Iterator[None]:
        with self._folder.writing(), self._lock():
            self._version = None
            self.refresh()
            yield
            write_secret(self._folder.roster, _Stored(members=self.members).model_dump_json())


class Identity(NamedTuple):
    key: bytes
    certificate: bytes


class Announcement(BaseModel):
    """The address that new invites carry, and the one at which a health check finds the coordinator."""

    format: Literal[1] = 1
    address: str
    local_address: str
    workers: int

    @classmethod
    def read(cls, folder: RunFolder) -> Self | None:
        if not folder.announcement.exists():
            return None
        try:
            return cls.model_validate_json(folder.announcement.read_bytes())
        except OSError, ValidationError:
            raise StoreError(f"Cannot read {folder.announcement}; `fedsieve serve` writes it anew") from None


def announce(config: Config, folder: RunFolder, port: int) -> str:
    """Records the address that new invites carry, and returns it."""
    listen = Address.parse(config.network.listen)
    public, local = (socket.gethostname(), "127.0.0.1") if listen.is_wildcard else (listen.host, listen.host)
    address = config.network.advertise or str(Address(public, port))
    announcement = Announcement(address=address, local_address=str(Address(local, port)), workers=config.workers)
    with folder.writing():
        write_durably(folder.announcement, [announcement.model_dump_json().encode()])
    return address


def announce_early(config: Config, folder: RunFolder) -> None:
    """Records the address before listening, so that `invite` works while a first `serve` loads its model."""
    port = Address.parse(config.network.listen).port
    if port and not folder.announcement.exists():
        announce(config, folder, port)


def load_identity(folder: RunFolder) -> Identity:
    """The coordinator's key and certificate, made on first use. The caller holds the roster's lock."""
    with folder.writing():
        if not folder.identity.exists():
            write_secret(folder.identity, b"".join(_new_identity()).decode())
        pem = folder.identity.read_bytes()
    try:
        serialization.load_pem_private_key(pem, password=None)
        return Identity(pem, x509.load_pem_x509_certificate(pem).public_bytes(serialization.Encoding.PEM))
    except ValueError:
        raise StoreError(f"{folder.identity} is damaged; restore it, or delete it and invite everyone anew") from None


def _new_identity() -> Identity:
    key = ec.generate_private_key(ec.SECP256R1())
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, COORDINATOR_NAME)])
    # Workers pin this very certificate, so dates would protect nothing and would trip on a wrong clock.
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number())
        .not_valid_before(datetime.datetime(1970, 1, 1))
        .not_valid_after(datetime.datetime(2200, 1, 1))
        .add_extension(x509.SubjectAlternativeName([x509.DNSName(COORDINATOR_NAME)]), critical=False)
        .sign(key, hashes.SHA256())
    )
    pem, plain = serialization.Encoding.PEM, serialization.NoEncryption()
    return Identity(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, plain), certificate.public_bytes(pem))
