"""The user's Python files, packed so that a node of their own Ray cluster can load a task that it does not have."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

from fedsieve.run_spec import RunSpec
from fedsieve.tasks.registry import is_built_in, task_file
from fedsieve.tasks.user_files import modules_from
from fedsieve_common.errors import TaskError
from fedsieve_common.text import byte_size

MAX_SOURCE_BYTES = 50_000_000


@dataclass(frozen=True)
class Sources:
    folder: Path
    files: dict[str, bytes]  # by their paths within the folder

    @classmethod
    def of(cls, spec: RunSpec) -> Self:
        """The files that a task can import from beside its own, or beside the script or notebook that defines it."""
        file = task_file(spec.config.task)
        folder = file.parent if file else Path(sys.path[0]).absolute()
        paths = set() if is_built_in(spec.config.task) else set(_python_files(folder))
        if sum(path.stat().st_size for path in paths) > MAX_SOURCE_BYTES:
            raise TaskError(
                f"The Python files in {folder} are over {byte_size(MAX_SOURCE_BYTES)}, too much to send to Ray; "
                "give the task a folder of its own"
            )
        return cls(folder, {path.relative_to(folder).as_posix(): path.read_bytes() for path in paths})

    def unpack(self, spare: Path) -> Path:
        """Makes the files importable. A node's own equal files are preferred, so that data beside them is found."""
        folder = self.folder
        if not all(_holds(folder / name, text) for name, text in self.files.items()):
            folder = spare
            for name, text in self.files.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(text)
        if self.files:
            sys.path.insert(0, str(folder))
        return folder

    def relocated(self, spec: RunSpec, folder: Path) -> RunSpec:
        config = spec.config
        if task_file(config.task) is None:
            return spec
        task = str(folder / Path(config.task).name)
        return replace(spec, config=config.model_copy(update={"task": task}))


def _python_files(folder: Path) -> Iterator[Path]:
    yield from modules_from(folder).values()
    packages = [marker.parent.rglob("*.py") for marker in folder.glob("*/__init__.py")]
    for paths in (folder.glob("*.py"), *packages):
        yield from filter(Path.is_file, paths)


def _holds(path: Path, text: bytes) -> bool:
    return path.is_file() and path.read_bytes() == text
