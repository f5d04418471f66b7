"""Keeps finished trials on disk, so that a stopped study resumes. Any edit to the code starts it afresh."""

import gc
import hashlib
import json
from collections.abc import Callable
from functools import cache
from typing import Any

from benchmarks.rig.watching import ROOT
from fedsieve_common.files import write_durably

_CODE = ("app", "benchmarks", "client", "common", "server")


@cache
def _code_digest() -> str:
    files = sorted(file for folder in _CODE for file in (ROOT / folder).rglob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()[:12]


def remembered(trial: Callable[..., Any], *arguments: Any) -> Any:
    """The trial's result, as JSON gives it back."""
    name = hashlib.sha256(repr((trial.__module__, trial.__name__, arguments)).encode()).hexdigest()[:16]
    path = ROOT / "runs/benchmarks" / _code_digest() / f"{name}.json"
    if not path.exists():
        print(trial.__name__, *arguments, flush=True)
        text = json.dumps(trial(*arguments))
        gc.collect()  # a trainer and its cache of data refer to each other
        path.parent.mkdir(parents=True, exist_ok=True)
        write_durably(path, [text.encode()])
    return json.loads(path.read_text())
