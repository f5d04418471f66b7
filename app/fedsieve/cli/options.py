"""Arguments that several commands take."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from fedsieve.run_spec import RunSpec
    from fedsieve_server.store.folder import RunFolder

ConfigFile = Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file of settings.")]
Overrides = Annotated[
    list[str] | None, typer.Option("--set", metavar="KEY=VALUE", help="Override a setting, as in training.lr=0.1.")
]
Out = Annotated[
    Path | None, typer.Option(metavar="DIR", help="The run folder; the same one resumes. Default: runs/<config name>.")
]


def load_spec(config: Path, overrides: list[str] | None) -> RunSpec:
    from fedsieve.run_spec import RunSpec
    from fedsieve_common.config.loading import load_config, parse_overrides

    return RunSpec(load_config(config, parse_overrides(overrides or ())))


@contextmanager
def run_folder(out: Path | None, name: str) -> Iterator[RunFolder]:
    """The folder for a run, whose summary is printed once it has finished."""
    from fedsieve.display.wording import summary_text
    from fedsieve.summary import read_summary
    from fedsieve_server.store.folder import RunFolder

    folder = RunFolder(out or Path("runs", name))
    try:
        yield folder
    except KeyboardInterrupt:
        typer.echo(f"Interrupted. To resume, repeat the command with --out {folder.path}", err=True)
        raise typer.Exit(130) from None
    typer.echo(f"\n{summary_text(read_summary(folder))}\nThe model, the history and the report are in {folder.path}")
