"""From `task = "..."` to a `Task`: a built-in one, an installed module's, or one in the user's file."""

import importlib
import importlib.util
import sys
from collections.abc import Callable
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.task import Task

# Each is a function of the run's settings and the data path.
BUILT_IN = {
    "digits": "fedsieve.tasks.classification:build_digits",
    "fashion-mnist": "fedsieve.tasks.fashion_mnist:build_mlp",
    "fashion-mnist-cnn": "fedsieve.tasks.fashion_mnist:build_cnn",
    "cifar10": "fedsieve.tasks.cifar10:build",
    "heart": "fedsieve.tasks.heart:build",
    "tcga-brca": "fedsieve.tasks.tcga_brca:build",
    "text": "fedsieve.tasks.text:build",
}
_loaded: dict[Path, ModuleType] = {}
_imported_before: dict[Path, set[str]] = {}  # for each task folder, the modules that no task brought in
_added_to_path: set[str] = set()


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


def import_file(path: Path) -> ModuleType:
    from fedsieve_common.model.user_code import user_code

    if path in _loaded:
        return _loaded[path]
    if not path.is_file():
        raise TaskError(f"There is no task file at {path}")
    folder = path.parent
    _imported_before.setdefault(folder, set(sys.modules))
    # Under its own name where that is free, so that its neighbours and a DataLoader's processes can import it.
    free = path.stem.isidentifier() and path.stem not in sys.modules and _found_at(path.stem) in (None, str(path))
    if str(folder) not in sys.path:
        sys.path.insert(0, str(folder))  # as when it is run as a script
        _added_to_path.add(str(folder))
    importlib.invalidate_caches()
    spec = importlib.util.spec_from_file_location(path.stem if free else f"_fedsieve_task_{len(_loaded)}", path)
    assert spec
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    with user_code(f"Loading {path.name}"):
        # From the source, since cached bytecode misses an edit of the same length within the same second.
        exec(compile(path.read_bytes(), path, "exec", dont_inherit=True), vars(module))
    _loaded[path] = module
    return module


def forget_files() -> None:
    """Unloads the task files, so that the next run in this process sees their edits."""
    for folder, before in _imported_before.items():
        for name in modules_from(folder).keys() - before:
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if entry not in _added_to_path]
    for record in (_loaded, _imported_before, _added_to_path):
        record.clear()


def modules_from(folder: Path) -> dict[str, Path]:
    """The imported modules whose names start at this folder; those of a virtual environment inside it do not."""
    found = {}
    for name, module in list(sys.modules.items()):
        file = getattr(module, "__dict__", {}).get("__file__")
        stem = str(folder.joinpath(*name.split("."))) if isinstance(file, str) and file.startswith(str(folder)) else ""
        if stem and file in (f"{stem}.py", str(Path(stem, "__init__.py"))):
            found[name] = Path(file)
    return found


def _found_at(name: str) -> str | None:
    spec = importlib.util.find_spec(name)
    return spec.origin if spec else None
