"""Reading files that people type, and writing files that must survive a crash."""

import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from fedsieve_common.errors import ConfigError
from fedsieve_common.text import byte_size

type Blob = bytes | bytearray | memoryview


def read_typed_file(path: Path, kind: str, limit: int) -> str:
    try:
        if path.stat().st_size > limit:
            raise ConfigError(f"{path} is over {byte_size(limit)}, too large for a {kind} file")
        return path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"Cannot read the {kind} {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ConfigError(f"{path} is not UTF-8 text; save it as UTF-8") from None


@contextmanager
def replacing(path: Path, mode: int = 0o666, *, contested: bool = False) -> Iterator[Path]:
    """Yields an empty draft to fill. After a crash or an error, `path` is whole: either the old file or the draft.

    The next write clears away a draft that a crash left, unless other writers make the file `contested`.
    """
    draft = path.with_name(f".{path.name}{'.' + secrets.token_hex(4) if contested else ''}.draft")
    draft.unlink(missing_ok=True)
    try:
        draft.touch(mode, exist_ok=False)
        yield draft
        sync(draft, os.O_RDWR)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)
    if os.name == "posix":
        sync(path.parent, os.O_RDONLY)


def write_durably(path: Path, blobs: Iterable[Blob], mode: int = 0o666) -> None:
    with replacing(path, mode) as draft, draft.open("wb") as file:
        file.writelines(blobs)


def write_secret(path: Path, text: str) -> None:
    write_durably(path, [text.encode()], mode=0o600)


def sync(path: Path, flags: int) -> None:
    descriptor = os.open(path, flags)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
