"""All that belongs to one site and outlives a round, and the files in which it outlives a process."""

import hashlib
import hmac
import io
import logging
import os
import pickle
import re
import secrets
import struct
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache, partial
from itertools import chain
from pathlib import Path
from typing import Any, ClassVar, Protocol

import cloudpickle
import torch
from torch import Tensor, nn

from fedsieve_client.optimizers import KeptStates
from fedsieve_common.errors import StoreError, TaskError
from fedsieve_common.files import sync, write_durably
from fedsieve_common.model.batches import Position
from fedsieve_common.model.binding import raw_bytes
from fedsieve_common.model.replica import digest_of
from fedsieve_common.model.samples import Samples
from fedsieve_common.model.user_code import user_code
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site
from fedsieve_common.wire.invite import Invite

log = logging.getLogger("fedsieve.worker")

_MARK, _FORMAT = b"FSVSITE", 2
_HEADER = struct.Struct("<7sB8sQ")  # the mark, the format, the tag of the run and site, and the digest of the rest
_SECRET_BYTES = 32


@dataclass
class SiteMemory:
    """What training leaves at a site. It is stored after each round."""

    local: dict[str, Tensor] = field(default_factory=dict)  # the tensors of `Task.local`
    loose: dict[str, Any] = field(default_factory=dict)  # the module's state outside its `state_dict`
    kept: KeptStates = field(default_factory=KeptStates)
    position: Position = (0, 0)  # in a stream
    own: dict[Any, Any] = field(default_factory=dict)  # the contents of `site.state`


@dataclass(frozen=True)
class SiteState:
    """One site, its loaded data and its memory. Its owner is the worker, or the simulation's host that plays it."""

    site: Site
    samples: Samples
    secret: bytes = b""  # of a site that has joined from a machine of its own
    held_out: Samples | None = None  # loaded when the site is first asked to evaluate
    first_memory: bytes = b""  # as `data(site)` left it, encoded
    memory: SiteMemory = field(default_factory=SiteMemory)


def site_seed(secret: bytes, seed: int, *labels: int | str) -> int:
    """A seed that follows from the run's, or with a `secret`, one of 256 bits that only the site can work out."""
    if not secret:
        return derive_seed(seed, *labels)
    return int.from_bytes(hmac.digest(secret, repr((seed, *labels)).encode(), "sha256"))


def encode_memory(memory: SiteMemory, model: nn.Module, site: Site) -> bytes:
    """Two pickles: the local tensors, and the rest. Whatever refers to the model or the site will do so again."""
    if not (memory.local or memory.loose or memory.kept or any(memory.position) or memory.own):
        return b""
    file = io.BytesIO()
    pickler = _Pickler(file, protocol=5)
    pickler.dump(memory.local)
    if memory.own:
        pickler.names = {id(thing): name for name, thing in _live_objects(model, site).items()}
    try:
        pickler.dump((memory.loose, memory.kept, memory.position, memory.own))
    except (TypeError, RuntimeError, pickle.PicklingError) as error:
        raise TaskError(
            f"site.state holds something that cannot be stored ({error}); keep it outside site.state"
        ) from None
    return file.getvalue()


def decode_memory(encoded: bytes, model: nn.Module, site: Site) -> SiteMemory:
    if not encoded:
        return SiteMemory()
    unpickler = _Unpickler(io.BytesIO(encoded))
    unpickler.live = cache(partial(_live_objects, model, site))
    with user_code("Reading the site's stored state"):
        return SiteMemory(unpickler.load(), *unpickler.load())


def decode_local(encoded: bytes) -> dict[str, Tensor]:
    return dict(pickle.loads(encoded)) if encoded else {}


class SiteStore(Protocol):
    def read(self, before_round: int) -> bytes | None:
        """The memory after the last round in which the site trained before this one, if there was any."""

    def write(self, round_number: int, encoded: bytes) -> None: ...


class SiteFolder:
    """A site's memory on disk, a file a round.

    A round is written before its update is sent, and may yet be lost in a crash and played again. So the file that it
    started from is kept beside it, and a kill at any moment leads to the undisturbed result.
    """

    _syncer = ThreadPoolExecutor(1, "fedsieve-site-state")
    _syncing: ClassVar[Future[None] | None] = None

    def __init__(self, path: Path, tag: bytes = b"") -> None:
        """`tag` tells this run and site from others, where people choose the folder."""
        self.path = path
        self._tag = tag[:8].ljust(8)

    def read(self, before_round: int) -> bytes | None:
        with self._errors():
            rounds = self._rounds()
            earlier = [number for number in reversed(rounds) if number < before_round]
            if rounds and not earlier:
                log.warning("The run has gone back to before all the state in %s; using the oldest", self.path)
            for number in earlier or rounds:
                if number == 0:
                    return None
                if (encoded := self._checked(self._file(number))) is not None:
                    return encoded
                log.warning("%s is damaged; going on from the round before", self._file(number))
            if rounds:
                raise StoreError(f"The state in {self.path} is damaged; restore it, or delete it to start afresh")
            return None

    def write(self, round_number: int, encoded: bytes) -> None:
        with self._errors():
            if not (rounds := self._rounds()):
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                self._file(0).touch()  # stands for the memory before any round
            draft = self.path / "round.draft"
            with draft.open("wb") as file:
                file.writelines([_HEADER.pack(_MARK, _FORMAT, self._tag, digest_of([encoded])), encoded])
            draft.replace(self._file(round_number))
            for number in rounds:
                if number > round_number:
                    self._file(number).unlink()
        # Syncing overlaps with what comes next. Until it is done, the older files stay.
        outdated = [self._file(number) for number in rounds if number < round_number][:-1]
        self.wait_for_disk()
        SiteFolder._syncing = self._syncer.submit(_sync_and_prune, self._file(round_number), outdated)

    @classmethod
    def wait_for_disk(cls) -> None:
        if cls._syncing:
            cls._syncing.result()

    def secret(self) -> bytes:
        """The site's secret, from which all its randomness follows. It is made on first use."""
        path = self.path / "secret"
        with self._errors():
            if not path.exists():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                write_durably(path, [secrets.token_bytes(_SECRET_BYTES)], mode=0o600)
            secret = path.read_bytes()
        if len(secret) != _SECRET_BYTES:
            raise StoreError(f"{path} is damaged; restore it, or delete it to draw a new one")
        return secret

    def _checked(self, path: Path) -> bytes | None:
        with path.open("rb", buffering=0) as file:
            header, encoded = file.read(_HEADER.size), file.read()
        if len(header) < _HEADER.size or not header.startswith(_MARK):
            return None
        _, version, tag, digest = _HEADER.unpack(header)
        if version != _FORMAT:
            raise StoreError(
                f"{path} has format {version}, and this version reads {_FORMAT}; use the version that wrote it"
            )
        if tag != self._tag:
            raise StoreError(f"{self.path} holds the state of another run or site; choose another --state")
        return encoded if digest_of([encoded]) == digest else None

    def _rounds(self) -> list[int]:
        names = os.listdir(self.path) if self.path.is_dir() else ()  # noqa: PTH208 (no Path for each)
        return sorted(int(found[1]) for name in names if (found := re.fullmatch(r"round-(\d{8})\.state", name)))

    def _file(self, round_number: int) -> Path:
        return self.path / f"round-{round_number:08}.state"

    @contextmanager
    def _errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise StoreError(f"Cannot keep the site's state in {self.path}: {error.strerror}") from None


def joined_site_folder(invite: Invite, path: Path | None) -> SiteFolder:
    """The folder of `join --state`. By default each run and site has its own, which outlasts a new credential."""
    tag = hashlib.sha256(f"{''.join(invite.trust_root.split())}/{invite.site}".encode()).digest()
    home = Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"))  # noqa: PTH111 (never raises)
    return SiteFolder(path or home / "fedsieve" / tag[:8].hex(), tag)


def _sync_and_prune(path: Path, outdated: Sequence[Path]) -> None:
    with suppress(OSError):  # a later round has replaced it, or the folder is gone
        sync(path, os.O_RDWR)
        for old in outdated:
            old.unlink(missing_ok=True)


def _live_objects(model: nn.Module, site: Site) -> dict[str, object]:
    tensors = {f"tensor {name}": each for name, each in chain(model.named_parameters(), model.named_buffers())}
    return {"site": site, **tensors, **{f"module {name}": module for name, module in model.named_modules()}}


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    names: Mapping[int, str] = {}

    def persistent_id(self, thing: object) -> str | None:
        return self.names.get(id(thing))

    def reducer_override(self, thing: Any) -> Any:
        """A plain tensor goes as its bytes, which is several times as fast as torch's own way."""
        is_plain = (
            type(thing) is Tensor and thing.layout == torch.strided and not (thing.requires_grad or thing.is_quantized)
        )
        if is_plain and thing.is_contiguous() and thing.numel():
            return _tensor, (pickle.PickleBuffer(raw_bytes(thing)), thing.dtype, tuple(thing.shape), str(thing.device))
        return super().reducer_override(thing)


class _Unpickler(pickle.Unpickler):
    live: Callable[[], Mapping[str, object]]

    def persistent_load(self, name: str) -> object:
        return self.live()[name]


def _tensor(raw: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> Tensor:
    """Stored states name this function, so it keeps its name and its place."""
    return torch.frombuffer(raw, dtype=dtype).view(shape).to(device, copy=True)
