"""Commands that run a whole federation from this machine."""

import time
from pathlib import Path
from typing import Annotated, Literal

import typer

from fedsieve.cli.options import ConfigFile, Out, Overrides, load_spec, run_folder

_DEMO_CONFIG = Path(__file__).parent / "demo.toml"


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
