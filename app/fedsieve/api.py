"""`fedsieve.run` and `fedsieve.simulate`: the commands of the same names, from Python."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from fedsieve.blueprint import Blueprint
from fedsieve.modes import run_locally, simulate_run
from fedsieve.summary import read_summary
from fedsieve.tasks.registry import is_built_in, task_file
from fedsieve.tasks.user_files import forget_files
from fedsieve_common.config.loading import load_config
from fedsieve_common.errors import ConfigError
from fedsieve_common.task import Task
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import RoundRecord, read_history

if TYPE_CHECKING:
    from torch import nn

    from fedsieve_server.rounds.coordinator import Coordinator

type Source = Task | str | PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Result:
    model: nn.Module = field(repr=False)
    history: list[RoundRecord] = field(repr=False)  # the lines of rounds.jsonl
    summary: dict[str, Any] = field(repr=False)
    metrics: dict[str, float]
    out: Path | None


def run(
    config: Source = None,
    *,
    out: str | PathLike[str] | None = None,
    processes: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """A coordinator here and one process a worker, over gRPC and TLS on loopback.

    `config` is a `Task`, a task file, a built-in task's name, a config file or a dict of settings. Keywords such as
    `rounds=10` or `training={"lr": 0.1}` go on top of it. The same `out` resumes a run; without one, a run that
    finishes leaves nothing on disk.
    """
    blueprint = _blueprint(config, settings, processes)
    return _carry_out(lambda folder: run_locally(blueprint, folder, processes, progress), out)


def simulate(
    config: Source = None,
    *,
    out: str | PathLike[str] | None = None,
    engine: str = "local",
    processes: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """The same model as `run`, without sockets. With `processes=1` it all happens in this process."""
    blueprint = _blueprint(config, settings, processes)
    return _carry_out(lambda folder: simulate_run(blueprint, folder, engine, processes, progress), out)


def _blueprint(source: Source, settings: dict[str, Any], processes: int | None) -> Blueprint:
    if processes is not None and processes < 1:
        raise ConfigError(f"processes = {processes}: should be at least 1")
    forget_files()  # a notebook may have edited the task since its last run
    path: Path | None = None
    base: Mapping[str, Any] = {}
    if isinstance(source, Task):
        base = {"task": source}
    elif isinstance(source, str | PathLike):
        text = fspath(source)
        path, base = (None, {"task": text}) if is_built_in(text) or task_file(text) else (Path(text).expanduser(), {})
    elif isinstance(source, Mapping):
        base = source
    elif source is not None:
        raise ConfigError(
            f"The first argument is a fedsieve.Task, a config file or a dict, not {type(source).__name__}"
        )
    task = settings.get("task", base.get("task"))
    if not isinstance(task, Task):
        return Blueprint(load_config(path, base, settings))
    return Blueprint(load_config(path, base, settings, {"task": "<Task object>"}), task)


def _carry_out(mode: Callable[[RunFolder], Coordinator], out: str | PathLike[str] | None) -> Result:
    with _passing_folder() if out is None else nullcontext(RunFolder(Path(out).expanduser())) as folder:
        model = mode(folder).model.module.eval()
        summary = read_summary(folder)
        history = list(read_history(folder.history))
        return Result(model, history, summary, summary["metrics"], None if out is None else folder.path)


@contextmanager
def _passing_folder() -> Iterator[RunFolder]:
    """Outlives the call only if that returns nothing and the folder holds the sole copy of some training."""
    folder = RunFolder(Path(mkdtemp(prefix="fedsieve-")))
    try:
        yield folder
    except BaseException as error:
        if folder.model.exists():
            error.add_note(f"The rounds so far are kept; to resume, pass out={str(folder.path)!r}")
        else:
            rmtree(folder.path)
        raise
    rmtree(folder.path)
