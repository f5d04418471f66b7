"""Commands for a federation on separate hosts, and for looking at a run."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsieve.cli.training import ConfigFile, Out, Overrides, load_spec, run_folder
from fedsieve_common.errors import ConfigError

if TYPE_CHECKING:
    from fedsieve_server.store.folder import RunFolder

MOST_RUNS = 10  # as many as there are colours to tell apart

Name = Annotated[str, typer.Argument(metavar="NAME", help="The worker's name.")]
Folder = Annotated[Path, typer.Option(metavar="DIR", help="The coordinator's run folder.")]
AddressOption = Annotated[
    str | None, typer.Option("--address", metavar="HOST:PORT", help="Where this worker reaches the coordinator.")
]


def serve(config: ConfigFile, out: Out = None, overrides: Overrides = None) -> None:
    """The coordinator alone."""
    spec = load_spec(config, overrides)
    with run_folder(out, config.stem) as folder:
        from fedsieve.modes import serve_run

        serve_run(spec, folder)


def invite(
    name: Name,
    out: Folder,
    address: AddressOption = None,
    site: Annotated[int | None, typer.Option(min=0, help="Its site index. Default: the lowest free one.")] = None,
    file: Annotated[Path | None, typer.Option(help="Where to write it. Default: DIR/invites/NAME.invite.")] = None,
) -> None:
    """Write the one file that a worker needs, and print its path."""
    from fedsieve_server.membership import Roster
    from fedsieve_server.store.folder import RunFolder

    folder = RunFolder(out)
    with Roster(folder).inviting(name, _checked(address), site) as invitation:
        path = file or folder.invites / f"{invitation.name}.invite"
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            invitation.write(path)
        except OSError as error:
            raise ConfigError(f"Cannot write {path}: {error.strerror}") from None
    typer.echo(
        f"Invited {invitation.name} to site {invitation.site} at {invitation.address}. Keep it secret:", err=True
    )
    typer.echo(path)


def revoke(name: Name, out: Folder) -> None:
    """Withdraw an invite. A connected worker is cut off within a second."""
    from fedsieve_server.membership import Roster
    from fedsieve_server.store.folder import RunFolder

    Roster(RunFolder(out)).revoke(name)
    typer.echo(f"Revoked {name}")


def join(
    invite: Annotated[Path, typer.Argument(metavar="INVITE", help="The file from `fedsieve invite`.")],
    task: Annotated[str, typer.Option(help="task.py:task, a module, or the name of a built-in task.")],
    data: Annotated[Path | None, typer.Option(help="Becomes site.path.")] = None,
    device: Annotated[str, typer.Option(help="Where to train, such as cuda.")] = "cpu",
    save: Annotated[Path | None, typer.Option(help="Write the final model here, as safetensors.")] = None,
    state: Annotated[
        Path | None,
        typer.Option(metavar="DIR", help="Keeps the site's state and secret. Default: under ~/.local/state/fedsieve."),
    ] = None,
    address: AddressOption = None,
    patience: Annotated[float, typer.Option(min=0, help="Seconds to keep trying an absent coordinator.")] = 3600,
    keepalive: Annotated[float, typer.Option(min=1, max=86_400, help="Seconds between pings on a silent link.")] = 30,
    attack: Annotated[
        str | None, typer.Option(metavar="KIND", help="For drills: stage this worker as Byzantine.")
    ] = None,
) -> None:
    """Take part in a federation as one worker."""
    import asyncio

    from fedsieve_common.wire.invite import Invite

    invitation = Invite.read(invite)
    invitation = invitation.model_copy(update={"address": _checked(address) or invitation.address})
    if data is not None and not data.exists():
        raise ConfigError(f"--data {data} does not exist")

    from fedsieve.display.progress import logging_lines
    from fedsieve.tasks.loading import find_task
    from fedsieve_client.connection import run_worker
    from fedsieve_client.site_state import joined_site_folder
    from fedsieve_client.worker import Worker

    store = joined_site_folder(invitation, state)
    worker = Worker(find_task(task, data), invitation.site, store, store.secret(), data, device, save)
    if attack:
        from fedsieve.attacks.staging import stage_attack_named

        worker.local_update = stage_attack_named(attack)
    # Not `asyncio.run`, which holds Ctrl-C back until training has ended.
    with logging_lines():
        asyncio.new_event_loop().run_until_complete(run_worker(worker, invitation, patience, keepalive))


def status(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="A run folder.")],
    as_json: Annotated[bool, typer.Option("--json", help="Print it for a program.")] = False,
) -> None:
    """Where a run stands, and who is connected."""
    import json

    from fedsieve.display.status import gather_status, status_text
    from fedsieve_server.store.folder import RunFolder

    state = gather_status(RunFolder(folder))
    typer.echo(json.dumps(state, indent=2) if as_json else status_text(state))


def health(out: Folder) -> None:
    """Exit with 0 if the folder's coordinator answers gRPC's health check."""
    from fedsieve_server.monitoring.health import check_health
    from fedsieve_server.store.folder import RunFolder

    check_health(RunFolder(out))
    typer.echo("SERVING")


def _checked(address: str | None) -> str | None:
    from fedsieve_common.wire.address import Address

    try:
        return address and str(Address.parse(address))
    except ValueError as error:
        raise ConfigError(f"--address {address!r} {error}") from None


def report(
    runs: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders; several are compared.")],
    out: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Default: DIR/report.html, or comparison.html for several.")
    ] = None,
    csv: Annotated[Path | None, typer.Option(metavar="FILE", help="Also export the ledger as CSV.")] = None,
    rounds: Annotated[
        str | None, typer.Option(metavar="FIRST-LAST", help="Narrow the map to these rounds, to see each of them.")
    ] = None,
) -> None:
    """Rebuild a run's report, or compare several runs in one."""
    from fedsieve.report.ledger_csv import write_ledger
    from fedsieve.report.page import write_report
    from fedsieve_server.store.folder import RunFolder

    folders = list({path.resolve(): RunFolder(path) for path in runs}.values())
    if len(folders) > MOST_RUNS:
        raise ConfigError(f"A report compares up to {MOST_RUNS} runs, not {len(folders)}")
    for folder in folders:
        if not folder.history.is_file():
            folder.require()
    page = out or (folders[0].report if len(folders) == 1 else Path("comparison.html"))
    _check_target("--out", page, folders)
    if csv:
        _check_target("--csv", csv, folders)
        if csv.resolve() == page.resolve():
            raise ConfigError(f"--csv {csv} is where the report goes; choose another name")
    write_report(folders, page, _parse_rounds(rounds) if rounds else None)
    typer.echo(page)
    if csv:
        write_ledger(folders, csv)
        typer.echo(csv)


def _parse_rounds(text: str) -> range:
    ends = re.fullmatch(r"(\d{1,9})(?:[-:](\d{1,9}))?", text.replace(" ", ""))
    rounds = range(int(ends[1]), int(ends[2] or ends[1]) + 1) if ends else None
    if not rounds:
        raise ConfigError(f"--rounds {text!r} should be a round, or a first and a last one, as in 1200-1250")
    return rounds


def _check_target(option: str, path: Path, folders: Sequence[RunFolder]) -> None:
    if path.is_symlink() or (path.exists() and not path.is_file()):
        raise ConfigError(f"{option} {path} is a folder, a link or a device; give the name of a plain file")
    if not path.parent.is_dir():
        raise ConfigError(f"{option} {path}: there is no folder {path.parent}")
    for folder in folders:
        for kept in (folder.model, folder.history, folder.summary, folder.state, folder.invites):
            if path.resolve().is_relative_to(kept.resolve()):
                raise ConfigError(f"{option} {path} is a part of the run; choose another name")
