"""From `task = "..."` to a `Task`."""

import importlib
import importlib.util
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from fedsieve.tasks.user_files import import_file
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.task import Task

# Each is a function of the run's settings and the data path.
BUILT_IN = {
    "digits": "fedsieve.tasks.digits:build",
    "fashion-mnist": "fedsieve.tasks.fashion_mnist:build_mlp",
    "fashion-mnist-cnn": "fedsieve.tasks.fashion_mnist:build_cnn",
    "cifar10": "fedsieve.tasks.cifar10:build",
    "heart": "fedsieve.tasks.heart:build",
    "tcga-brca": "fedsieve.tasks.tcga_brca:build",
    "text": "fedsieve.tasks.text:build",
}


def find_task(source: str | Task, data_path: Path | None) -> Callable[[WorkerSettings], Task]:
    """A function from the run's settings to the task. A user's is loaded at once; a built-in one needs the seed."""
    if is_built_in(source):
        module, _, function = BUILT_IN[source].partition(":")
        build: Callable[[WorkerSettings, Path | None], Task] = getattr(importlib.import_module(module), function)
        return lambda settings: build(settings, data_path)
    task = source if isinstance(source, Task) else _load(source)
    return lambda _settings: task


def is_built_in(source: str | Task) -> TypeGuard[str]:
    return isinstance(source, str) and source in BUILT_IN


def task_file(source: str) -> Path | None:
    place, _ = _split(source)
    return Path(place).absolute() if place.endswith(".py") else None


def _split(source: str) -> tuple[str, str]:
    place, colon, name = source.rpartition(":")
    return (place, name) if colon and name.isidentifier() else (source, "task")


def _load(source: str) -> Task:
    place, name = _split(source)
    file = task_file(source)
    module = import_file(file) if file else _import_module(place)
    task = getattr(module, name, None)
    if not isinstance(task, Task):
        found = [key for key, value in vars(module).items() if isinstance(value, Task)]
        mend = f"did you mean {place}:{found[0]}?" if found else f"add `{name} = fedsieve.Task(model=..., data=...)`"
        raise TaskError(f"{place} has no Task called {name}; {mend}")
    return task


def _import_module(name: str) -> ModuleType:
    from fedsieve_common.model.user_code import user_code

    top = name.partition(".")[0]
    if not top.isidentifier() or importlib.util.find_spec(top) is None:
        guesses = "".join(f' Did you mean "{guess}"?' for guess in get_close_matches(name.lower(), BUILT_IN, n=1))
        raise TaskError(
            f'task = "{name}" is not a file such as "task.py:task", an installed module, '
            f"or one of {', '.join(BUILT_IN)}.{guesses}"
        )
    with user_code(f"Importing {name}"):
        return importlib.import_module(name)
