"""From a TOML file and `--set` overrides to a `Config`, or to lines that name each bad key and its mend."""

import re
import reprlib
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any, get_args

from pydantic import BaseModel, ValidationError
from pydantic_core import ErrorDetails

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import ConfigError
from fedsieve_common.files import read_typed_file
from fedsieve_common.text import printable

type Table = dict[str, Any]

MAX_CONFIG_BYTES = 4 << 20
_PATH_KEYS = ("start_from", "data.path")
_EXAMPLES = {"task": 'task = "task.py:task"', "rounds": "rounds = 100", "workers": "workers = 8"}
_OTHER_NAMES = {
    "learning_rate": "lr",
    "alpha": "fdr",
    "clients": "workers",
    "num_clients": "workers",
    "num_workers": "workers",
    "num_rounds": "rounds",
    "local_epochs": "epochs",
    "local_steps": "steps",
}
_SYNTAX_HINTS = [
    (r"Cannot (overwrite|declare)", "A key or a [table] may be written only once."),
    (r"[\xa0\u2000-\u200f\u202f\u3000\ufeff]", "That line has an invisible character or a no-break space; retype it."),
    (r"[“”‘’„]", 'Text goes in straight quotes ("iid"), not curly ones.'),
    (r'^[^#\n]*"[^"\n]*\\', "A path with backslashes goes in single quotes ('C:\\data')."),
    (r"^\s*```", "Remove the ``` lines around the settings."),
    (r"=\s*(True|False)\b", "Write true and false in lower case."),
    (r"^\s*[\w.-]+\s*:", "A setting is written key = value."),
]
_GENERAL_HINT = 'Text goes in straight quotes ("iid"), and a decimal takes a point and a leading digit (0.05).'


def load_config(path: Path | None, *overrides: Mapping[str, Any]) -> Config:
    """Reads and validates a config. Relative paths start beside it, or here if they come from `overrides`."""
    table = _anchor_paths(_read_toml(path), path.absolute().parent) if path else {}
    for override in overrides:
        if _round_lengths(override):
            for key in _round_lengths(table):
                table["training"] = {name: value for name, value in table["training"].items() if name != key}
        table = _merge(table, _anchor_paths(override, Path.cwd()))
    if len(_round_lengths(table)) > 1:
        raise ConfigError("training.epochs takes the place of training.steps; remove one of them")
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
        for key in reversed(dotted.strip().split(".", -1 if dotted.strip().startswith("params.") else 1)):
            value = {key: value}
        table = _merge(table, value)
    return table


def _round_lengths(table: Mapping[str, Any]) -> set[str]:
    """Which of `training.steps` and `training.epochs` a table sets. An override of one replaces the other."""
    training = table.get("training")
    return {key for key in ("steps", "epochs") if isinstance(training, Mapping) and training.get(key) is not None}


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


def explain(error: ValidationError, schema: type[BaseModel]) -> list[str]:
    keys = list(_dotted_keys(schema))
    return [printable(_explain_one(problem, keys)) for problem in error.errors()[:20]]


def explain_syntax(error: tomllib.TOMLDecodeError, text: str) -> str:
    """The parser's words, the line that they are about, and its likely fault."""
    place, lines = re.search(r"at line (\d+)", str(error)), text.rstrip().split("\n")
    line = lines[min(int(place[1]), len(lines)) - 1] if place else lines[-1]
    hint = next((hint for sign, hint in _SYNTAX_HINTS if re.search(sign, f"{line}\n{error}")), _GENERAL_HINT)
    return f"{error}\n  {printable(line.strip(' '), 200)}\n{hint}"


def _explain_one(problem: ErrorDetails, keys: list[str]) -> str:
    key = ".".join(str(part) for part in problem["loc"])
    value = problem["input"]
    message = problem["msg"].removeprefix("Value error, ").removeprefix("Input ")
    match problem["type"]:
        case "extra_forbidden":
            return f"{key} is not a setting; {_suggest_key(key, keys)}"
        case "missing":
            return f"{key} is missing; add a line such as {_EXAMPLES.get(key, f'{key} = ...')}"
        case "model_type":
            return f"{key} should be a table: write [{key}] on a line, and its settings below it"
        case "literal_error":
            choices = problem["ctx"]["expected"].replace(" or ", ", ").replace("'", "").split(", ")
            for choice in get_close_matches(str(value).lower(), choices, n=1):
                message += f"; did you mean {choice!r}?"
    if not key:
        return message
    return f"{key}: {message}" if isinstance(value, dict) else f"{key} = {reprlib.repr(value)}: {message}"


def _suggest_key(key: str, keys: list[str]) -> str:
    section, _, leaf = key.lower().replace("-", "_").rpartition(".")
    leaf = _OTHER_NAMES.get(leaf, leaf)
    siblings = {known.rpartition(".")[2]: known for known in keys if known.rpartition(".")[0] == section}
    # Where two tables share a name, the first declared wins: `lr` means training.lr sooner than server.lr.
    anywhere = {known.rpartition(".")[2]: known for known in reversed(keys)}
    if leaf in anywhere and leaf not in siblings:
        table = anywhere[leaf].rpartition(".")[0]
        return f"{leaf} belongs " + (f"under [{table}], as {anywhere[leaf]}" if table else "above the first [table]")
    for candidates in (siblings, anywhere):
        for match in get_close_matches(leaf, candidates, n=1):
            return f"did you mean {candidates[match]}?"
    return "choose from " + ", ".join(siblings)


def _dotted_keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        yield prefix + name
        for option in (field.annotation, *get_args(field.annotation)):
            if isinstance(option, type) and issubclass(option, BaseModel):
                yield from _dotted_keys(option, f"{prefix}{name}.")
