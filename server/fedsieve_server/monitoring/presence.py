"""Who is connected right now, left in the run folder for `status`."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from typing import Literal

from pydantic import BaseModel, ValidationError

from fedsieve_server.store.folder import RunFolder

_REFRESH_SECONDS = 0.5


class Presence(BaseModel):
    format: Literal[1] = 1
    connected: list[str] = []
    waiting: str = ""


def read_presence(folder: RunFolder) -> Presence:
    with suppress(OSError, ValidationError):
        return Presence.model_validate_json(folder.presence.read_bytes())
    return Presence()


async def publish_presence(folder: RunFolder, current: Callable[[], Presence]) -> None:
    """Keeps the file up to date until cancelled. It is a convenience, so it is not synced, and errors are ignored."""
    written, draft = None, folder.presence.with_suffix(".draft")
    while True:
        if (presence := current()) != written:
            with suppress(OSError):
                draft.write_text(presence.model_dump_json(), encoding="utf-8")
                draft.replace(folder.presence)
                written = presence
        await asyncio.sleep(_REFRESH_SECONDS)
