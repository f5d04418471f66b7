"""Commands that run a whole federation from this machine, and the options that other commands share with them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

if TYPE_CHECKING:
    from fedsieve.run_spec import RunSpec
    from fedsieve_server.store.folder import RunFolder

_DEMO_CONFIG = Path(__file__).parent / "demo.toml"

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


def demo(
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="The run folder. Default: a new one in runs/.")
    ] = None,
    overrides: Overrides = None,
) -> None:
    """A complete federation on this machine, with two hostile workers and no download."""
    run(_DEMO_CONFIG, out or Path("runs", time.strftime("demo-%Y%m%d-%H%M%S")), overrides)


def run(
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    processes: Annotated[int | None, typer.Option(min=1, help="Let the workers share this many processes.")] = None,
) -> None:
    """A coordinator and one process a worker, over gRPC, on this machine."""
    spec = load_spec(config, overrides)
    with run_folder(out, config.stem) as folder:
        from fedsieve.modes import run_locally

        run_locally(spec, folder, processes, progress=True)


def simulate(
    config: ConfigFile,
    out: Out = None,
    overrides: Overrides = None,
    engine: Annotated[Literal["local", "ray"], typer.Option(help="Where the workers train.")] = "local",
    processes: Annotated[int | None, typer.Option(min=1, help="Training processes. Default: one a core.")] = None,
) -> None:
    """The same rounds and bytes without sockets."""
    spec = load_spec(config, overrides)
    with run_folder(out, config.stem) as folder:
        from fedsieve.modes import simulate_run

        simulate_run(spec, folder, engine, processes, progress=True)
