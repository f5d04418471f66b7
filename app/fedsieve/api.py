"""`fedsieve.run` and `fedsieve.simulate`: the commands of the same names, from Python."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from shutil import rmtree
from tempfile import mkdtemp
from typing import TYPE_CHECKING, Any

from fedsieve.modes import run_locally, simulate_run
from fedsieve.run_spec import RunSpec
from fedsieve.summary import read_summary
from fedsieve.tasks.loading import forget_files, is_built_in, task_file
from fedsieve_common.config.loading import load_config
from fedsieve_common.config.schema import TASK_OBJECT
from fedsieve_common.errors import ConfigError
from fedsieve_common.task import Task
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import RoundRecord, read_history

if TYPE_CHECKING:
    from torch import Tensor, nn

    from fedsieve_server.rounds.coordinator import Coordinator

type Source = Task | str | PathLike[str] | Mapping[str, Any] | None


@dataclass(frozen=True)
class Result:
    """What `run` and `simulate` return.

    Attributes:
        model: The task's module with the final weights, in evaluation mode.
        history: The lines of `rounds.jsonl`.
        summary: The contents of `summary.json`.
        metrics: The last metrics.
        out: The run folder, if one was named.
        local: By worker, that site's tensors of `Task.local`, to load into `model` with `strict=False`.
    """

    model: nn.Module = field(repr=False)
    history: list[RoundRecord] = field(repr=False)
    summary: dict[str, Any] = field(repr=False)
    metrics: dict[str, float]
    out: Path | None
    local: dict[str, dict[str, Tensor]] = field(default_factory=dict, repr=False)


def run(
    config: Source = None,
    *,
    out: str | PathLike[str] | None = None,
    processes: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Runs a federation on this machine: a coordinator here and one process a worker, over gRPC and TLS.

    Args:
        config: A `Task`, a task file, a built-in task's name, a config file or a dict of settings.
        out: The run folder; the same one resumes. Without one, a run that finishes leaves nothing on disk.
        processes: Lets the workers share this many processes.
        progress: With False, only warnings are logged.
        settings: Any setting, on top of `config`, such as `rounds=10` or `training={"lr": 0.1}`.
    """
    spec = _make_spec(config, settings, processes)
    return _result_of(lambda folder: run_locally(spec, folder, processes, progress), out)


def simulate(
    config: Source = None,
    *,
    out: str | PathLike[str] | None = None,
    engine: str = "local",
    processes: int | None = None,
    progress: bool = True,
    **settings: Any,
) -> Result:
    """Trains the same model as `run`, without sockets. Its other arguments are those of `run`.

    Args:
        engine: `"local"` for processes on this machine, or `"ray"`.
        processes: How many processes train; by default one a core. With 1, it all happens in this process.
    """
    spec = _make_spec(config, settings, processes)
    return _result_of(lambda folder: simulate_run(spec, folder, engine, processes, progress), out)


def _make_spec(source: Source, settings: dict[str, Any], processes: int | None) -> RunSpec:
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
        return RunSpec(load_config(path, base, settings))
    return RunSpec(load_config(path, base, settings, {"task": TASK_OBJECT}), task)


def _result_of(mode: Callable[[RunFolder], Coordinator], out: str | PathLike[str] | None) -> Result:
    with _temporary_folder() if out is None else nullcontext(RunFolder(Path(out).expanduser())) as folder:
        model = mode(folder).model.module.eval()
        summary = read_summary(folder)
        history = list(read_history(folder.history))
        from safetensors.torch import load

        local = {path.stem: load(path.read_bytes()) for path in sorted(folder.local.glob("*.safetensors"))}
        return Result(model, history, summary, summary["metrics"], None if out is None else folder.path, local)


@contextmanager
def _temporary_folder() -> Iterator[RunFolder]:
    """A run folder that is deleted afterwards, unless the run fails and it holds the only copy of some training."""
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
