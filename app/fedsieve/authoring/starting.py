"""`fedsieve init`: a task file and a config to start from."""

import os
from pathlib import Path

from fedsieve_common.errors import ConfigError

_STARTER = Path(__file__).parent / "starter"


def write_starter(folder: Path) -> tuple[Path, Path]:
    """Writes a task file and a config, and returns their paths. If either exists, neither is written."""
    task, config = folder / "task.py", folder / "fedsieve.toml"
    for path in (task, config):
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists, and init never overwrites; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (task, config):
            with path.open("xb") as file:
                file.write((_STARTER / path.name).read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}") from None
    return task, config
