"""One HTML file that holds its own data, style and script."""

import base64
import gzip
import hashlib
import json
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, StrictUndefined, Template

from fedsieve.report.data import ReportData
from fedsieve.summary import read_summary
from fedsieve_common.errors import StoreError
from fedsieve_common.files import replacing
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import read_history
from fedsieve_server.store.manifest import Manifest

_SCRIPTS = ("dom", "formats", "chart", "learning", "map", "screening", "traffic", "workers", "overview", "main")
_FROM_SUMMARY = ("status", "error", "planned_rounds", "byzantine", "detection")


def write_report(folders: Sequence[RunFolder], path: Path, mapped: range | None = None) -> None:
    """Writes the page of one run, or one that compares several."""
    write_page([(folder, ReportData(read_history(folder.history), mapped)) for folder in folders], path)


def write_page(runs: Sequence[tuple[RunFolder, ReportData]], path: Path) -> None:
    names = run_names([folder for folder, _ in runs])
    described = [
        {"name": name, **_context(run), **digest.export()} for name, (run, digest) in zip(names, runs, strict=True)
    ]
    data = {"written": time.strftime("%Y-%m-%d %H:%M:%S %Z"), "runs": described}
    # As base64, no text from a worker can end the element that holds it.
    packed = gzip.compress(json.dumps(data, separators=(",", ":")).encode(), compresslevel=6)
    script = "\n".join(_asset(f"{name}.js") for name in _SCRIPTS)
    page = _template().render(
        title=", ".join(names),
        data=base64.b64encode(packed).decode(),
        style=_asset("page.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    with publishing(path) as draft:
        draft.write_bytes(page.encode(errors="replace"))


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Yields a draft that then replaces `path`. A coordinator and `report` commands may write it at once."""
    try:
        with replacing(path, contested=True) as draft:
            yield draft
    except OSError as error:
        raise StoreError(f"Cannot write {path}: {error.strerror or error}") from None


def run_names(folders: Sequence[RunFolder]) -> list[str]:
    """As much of the end of each path as tells the runs apart."""
    paths = [folder.path.resolve() for folder in folders]
    shared = os.path.commonpath([path.parent for path in paths])
    return [path.relative_to(shared).as_posix() for path in paths]


def _context(folder: RunFolder) -> dict[str, Any]:
    """A run's settings and outcome, which its history lacks. A copied folder may have neither file."""
    summary = read_summary(folder)
    settings = Manifest.read(folder).config if folder.manifest.exists() else {}
    # A report gets passed around, and addresses, waits and local paths say nothing about the training.
    settings = {key: value for key, value in settings.items() if key not in ("network", "join_wait", "start_from")}
    settings.get("data", {}).pop("path", None)
    return {"settings": settings, **{key: summary.get(key) for key in _FROM_SUMMARY}}


@cache
def _template() -> Template:
    return Environment(autoescape=True, undefined=StrictUndefined).from_string(_asset("page.html"))


@cache
def _asset(name: str) -> str:
    return (files("fedsieve.report") / "assets" / name).read_text(encoding="utf-8")
