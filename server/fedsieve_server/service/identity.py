"""The coordinator's key and certificate, and the address that invites carry."""

import datetime
import socket
from typing import Literal, NamedTuple, Self

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from pydantic import BaseModel, ValidationError

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import StoreError
from fedsieve_common.files import write_durably, write_secret
from fedsieve_common.wire.address import Address
from fedsieve_common.wire.options import COORDINATOR_NAME
from fedsieve_server.store.folder import RunFolder


class Identity(NamedTuple):
    key: bytes
    certificate: bytes


class Announcement(BaseModel):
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
    """Lets `invite` work while a first `serve` is still loading its model."""
    port = Address.parse(config.network.listen).port
    if port and not folder.announcement.exists():
        announce(config, folder, port)


def load_identity(folder: RunFolder) -> Identity:
    """Makes one on first use. The caller holds the roster's lock."""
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
