"""What a run was started with, so that it is not resumed with something else."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import BaseModel, ValidationError

from fedsieve_common.config.schema import USUAL_RATIO, Config
from fedsieve_common.errors import ConfigError, StoreError
from fedsieve_common.files import write_durably
from fedsieve_common.model.layout import Entry, Layout
from fedsieve_server.store.folder import RunFolder

# These say how long and where a run goes on, or whom the operator vouches for; no stored state depends on them.
_MAY_CHANGE = (
    "rounds",
    "quorum",
    "deadline",
    "join_wait",
    "evaluate_every",
    "device",
    "start_from",
    "network",
    "data.path",
    "detection.trusted",
)


class Manifest(BaseModel):
    """The config, the model's layout and the task's digest."""

    format: Literal[1, 2] = 2  # of the whole folder
    config: dict[str, Any]
    layout: list[Entry]
    frozen_digest: int
    task_digest: str | None  # of the task's file, or of its code if it was given as an object

    @classmethod
    def of(cls, config: Config, task_digest: str | None, layout: Layout, frozen_digest: int) -> Self:
        # Without its folder, so that a project can move together with its run.
        settings = config.model_dump(mode="json") | {"task": Path(config.task).name}
        return cls(config=settings, layout=list(layout.entries), frozen_digest=frozen_digest, task_digest=task_digest)

    @classmethod
    def read(cls, folder: RunFolder) -> Self:
        try:
            return cls.model_validate_json(folder.manifest.read_bytes())
        except OSError as error:
            raise StoreError(f"Cannot read {folder.manifest}: {error.strerror}") from None
        except ValidationError:
            raise StoreError(f"{folder.manifest} is damaged, or from a later version of fedsieve") from None

    def write(self, folder: RunFolder) -> None:
        write_durably(folder.manifest, [self.model_dump_json().encode()])

    def check_continues(self, folder: RunFolder, rounds_done: int) -> None:
        """Raises `ConfigError` unless this manifest may resume the run in `folder`."""
        stored = Manifest.read(folder)
        way_out = "choose another --out, with start_from if you want to begin at this run's model"
        # Through the schema, so that a setting newer than the folder has its default.
        before = dict(_flattened(Config.model_validate(stored.config).model_dump(mode="json")))
        now = dict(_flattened(self.config))
        # Format 1 had no "auto", and wrote its default as a number.
        if stored.format == 1 and (before["compression.ratio"], now["compression.ratio"]) == (USUAL_RATIO, "auto"):
            before["compression.ratio"] = "auto"
        changes = [
            f"{key} was {json.dumps(before.get(key))} and is now {json.dumps(now.get(key))}"
            for key in sorted(before.keys() | now.keys())
            if before.get(key) != now.get(key) and key not in _MAY_CHANGE and key.split(".")[0] not in _MAY_CHANGE
        ]
        if changes:
            raise ConfigError(f"{folder.path} holds a run in which {'; '.join(changes)}. Put that back, or {way_out}")
        difference = Layout(self.layout).first_difference(Layout(stored.layout))
        if difference is None and self.frozen_digest != stored.frozen_digest:
            difference = (
                "its frozen tensors hold other values, and the folder has no copy of the run's own. Either model() "
                f"loads other weights now, or another CPU or torch draws them and {folder.model.name} must be restored"
            )
        if difference:
            raise ConfigError(f"The model is not the one in {folder.path}: {difference}. Put it back, or {way_out}")
        # A task may be mended in order to go on. With no round to play, its old results would pass for new ones.
        if stored.task_digest not in (None, self.task_digest) and rounds_done >= self.config["rounds"]:
            raise ConfigError(f"The task has changed since {folder.path} was trained. Raise `rounds`, or {way_out}")


def _flattened(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, Mapping):
            yield from _flattened(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value
