"""From a TOML file and `--set` overrides to a `Config`."""

import tomllib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from fedsieve_common.config.explaining import explain, explain_syntax
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import ConfigError
from fedsieve_common.files import read_typed_file

type Table = dict[str, Any]

MAX_CONFIG_BYTES = 4 << 20
_PATH_KEYS = ("start_from", "data.path")


def load_config(path: Path | None, *overrides: Mapping[str, Any]) -> Config:
    """Reads and validates a config. Relative paths start beside it, or here if they come from `overrides`."""
    table = _anchor_paths(_read_toml(path), path.absolute().parent) if path else {}
    for override in overrides:
        table = _merge(table, _anchor_paths(override, Path.cwd()))
    try:
        return Config.model_validate(table)
    except ValidationError as error:
        problems = "\n".join(f"  {problem}" for problem in explain(error, Config))
        raise ConfigError(f"{path or 'The config'} is not valid:\n{problems}") from None


def parse_overrides(assignments: Iterable[str]) -> Table:
    """Reads `section.key=value`. A value that is not TOML is a string, so the shell needs no inner quotes."""
    table: Table = {}
    for assignment in assignments:
        dotted, equals, text = assignment.partition("=")
        if not equals or not dotted.strip():
            raise ConfigError(f"--set {assignment!r} should look like section.key=value, as in training.lr=0.1")
        value: Any
        try:
            value = tomllib.loads(f"value = {text}")["value"]
        except tomllib.TOMLDecodeError, RecursionError:
            value = text.strip()
            if value.startswith("[") and value.endswith("]"):
                value = [item.strip() for item in value[1:-1].split(",")]
        if dotted.strip() in _PATH_KEYS and not isinstance(value, str):
            value = text.strip()  # a folder may be called 2024
        for key in reversed(dotted.strip().split(".", 1)):
            value = {key: value}
        table = _merge(table, value)
    return table


def _read_toml(path: Path) -> Table:
    text = read_typed_file(path, "config", MAX_CONFIG_BYTES)
    try:
        return tomllib.loads(text)
    except RecursionError:
        raise ConfigError(f"{path} nests too deeply to be a config") from None
    except tomllib.TOMLDecodeError as error:
        raise ConfigError(f"{path} is not valid TOML: {explain_syntax(error, text)}") from None


def _merge(base: Mapping[str, Any], overrides: Mapping[str, Any]) -> Table:
    merged = dict(base)
    for key, value in overrides.items():
        both_tables = isinstance(value, Mapping) and isinstance(base.get(key), Mapping)
        merged[key] = _merge(base[key], value) if both_tables else value
    return merged


def _anchor_paths(table: Mapping[str, Any], folder: Path) -> Table:
    def anchored(key: str, path: object) -> object:
        if path == "":
            raise ConfigError(f"{key} is empty; give a path, or remove it")
        try:
            return str(folder / Path(path).expanduser()) if isinstance(path, str | Path) else path
        except RuntimeError, ValueError:
            raise ConfigError(f"{key} = {path!r} starts at the home folder of an unknown user") from None

    result = dict(table)
    task = table.get("task")
    if isinstance(task, str | Path) and (str(task).endswith(".py") or ".py:" in str(task)):
        result["task"] = anchored("task", task)
    if "start_from" in table:
        result["start_from"] = anchored("start_from", table["start_from"])
    if isinstance(table.get("data"), Mapping) and "path" in table["data"]:
        result["data"] = {**table["data"], "path": anchored("data.path", table["data"]["path"])}
    return result
