"""The coordinator's container: puts each worker's invite in that worker's volume, and runs `fedsieve serve`."""

import os
import sys
from pathlib import Path

from compose_settings import CONFIG, HOST, PORT, RUN, finished_mark, invite_file, overrides, read_config

from fedsieve import cli
from fedsieve.summary import read_summary
from fedsieve_common.errors import FedsieveError
from fedsieve_common.wire.invite import Invite
from fedsieve_server.membership import Roster
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.manifest import Manifest

config = read_config()
folder = RunFolder(Path("/runs", RUN))
volumes = [Path(f"/invites/worker-{site + 1}") for site in range(config.workers)]


def deliver_invites() -> None:
    """Copies each invite to its volume. A worker is invited only once, so a restart does not undo a revocation."""
    if folder.manifest.exists() and (before := Manifest.read(folder).config["workers"]) != config.workers:
        sys.exit(f"Error: {folder.path} holds a run of {before} workers; set WORKERS={before}, or choose another RUN")
    if not os.path.ismount(volumes[-1]):
        sys.exit(f"Error: the Compose file has no {volumes[-1].name}; for WORKERS={config.workers}, use `make up`")
    mark_if_finished()
    roster = Roster(folder)
    known = {member.name for member in roster.members.values()}
    for site, volume in enumerate(volumes):
        original = folder.invites / f"{volume.name}.invite"
        if volume.name not in known:
            with roster.inviting(volume.name, f"{HOST}:{PORT}", site) as invite:
                folder.invites.mkdir(mode=0o700, exist_ok=True)
                invite.write(original)
        if original.exists():
            Invite.read(original).write(invite_file(volume))


def mark_if_finished() -> None:
    finished = read_summary(folder).get("rounds", 0) >= config.rounds
    for volume in volumes:
        invite_file(volume).parent.mkdir(parents=True, exist_ok=True)
        if finished:
            finished_mark(volume, config).touch()
        else:
            finished_mark(volume, config).unlink(missing_ok=True)


try:
    deliver_invites()
except FedsieveError as error:
    sys.exit(f"Error: {error}")
sys.argv = ["fedsieve", "serve", str(CONFIG), "--out", str(folder.path), *(f"--set={each}" for each in overrides())]
try:
    cli.main()
finally:
    mark_if_finished()
