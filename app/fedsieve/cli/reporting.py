"""`fedsieve report`."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from fedsieve_common.errors import ConfigError

if TYPE_CHECKING:
    from fedsieve_server.store.folder import RunFolder

MOST_RUNS = 10  # as many as there are colours to tell apart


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
