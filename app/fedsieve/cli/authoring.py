"""Commands for bringing a model of one's own."""

import os
import shlex
import time
from pathlib import Path
from typing import Annotated

import typer

from fedsieve.cli.training import ConfigFile, Overrides, load_spec
from fedsieve_common.errors import ConfigError, TaskError

_STARTER = Path(__file__).parents[1] / "authoring/starter"


def init(folder: Annotated[Path, typer.Argument(metavar="DIR", help="Made if it is not there.")] = Path()) -> None:
    """Write a task file and a config to start from."""
    task, config = folder / "task.py", folder / "fedsieve.toml"
    for path in (task, config):
        if os.path.lexists(path):
            raise ConfigError(f"{path} exists, and init never overwrites; choose another folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (task, config):
            with path.open("xb") as file:
                file.write((_STARTER / path.name).read_bytes())
    except OSError as error:
        raise ConfigError(f"Cannot write to {folder}: {error.strerror}") from None
    typer.echo(f"Wrote {task} and {config}. They run as they are:")
    for command in ("check", "run"):
        typer.echo(f"  fedsieve {command} {shlex.quote(str(config))}")


def check(
    config: Annotated[Path, typer.Argument(metavar="CONFIG", help="A TOML file of settings, or only a task file.")],
    overrides: Overrides = None,
    site: Annotated[int, typer.Option(min=0, help="The site whose data is tried.")] = 0,
    data: Annotated[
        Path | None, typer.Option(help="Becomes site.path. The coordinator's test data is then left alone.")
    ] = None,
) -> None:
    """A dry run: the model, the data, one site's round and its bytes."""
    from fedsieve.run_spec import RunSpec
    from fedsieve.tasks.loading import task_file
    from fedsieve_common.config.loading import load_config, parse_overrides

    if data is not None and not data.exists():
        raise ConfigError(f"--data {data} does not exist")
    # A site has the task file and an invite, but may never see the config. Three workers make it train halves.
    bare = {"task": str(config), "rounds": 1, "workers": max(3, site + 1)} if task_file(str(config)) else {}
    own = {"data": {"path": data}} if data else {}
    settings = load_config(None if bare else config, bare, parse_overrides(overrides or ()), own)
    if site >= settings.workers:
        raise ConfigError(f"--site {site}: the sites of this config are 0 to {settings.workers - 1}")

    from fedsieve.authoring.checking import check_task

    warnings = 0
    for heading, line, is_warning in check_task(RunSpec(settings), site, as_coordinator=data is None):
        typer.echo(f"{heading:<10}{line}")
        warnings += is_warning
    typer.echo("The task runs, but see each WARNING above." if warnings else "The task is ready.")


def compare(
    config: ConfigFile,
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Holds the runs; the same one resumes. Default: a new one.")
    ] = None,
    overrides: Overrides = None,
    seeds: Annotated[int, typer.Option(min=1, max=100, help="Repeat both runs with this many seeds.")] = 1,
    processes: Annotated[int | None, typer.Option(min=1, help="Training processes. Default: one a core.")] = None,
) -> None:
    """What compression costs on this task: simulates it with and without."""
    from fedsieve.authoring.comparing import comparison_text, paired_runs

    spec = load_spec(config, overrides)
    runs = paired_runs(spec.config, seeds)
    out = out or Path("runs", time.strftime("compare-%Y%m%d-%H%M%S"))
    task = spec.task_for(spec.config.for_workers())
    if not (task.test_data or task.validation_data or task.evaluate):
        raise TaskError("There is no metric to compare: give the task test_data, validation_data or evaluate")

    from fedsieve.api import simulate

    summaries: dict[str, list[dict[str, object]]] = {name: [] for name in runs}
    folders = []
    for pair in zip(*runs.values(), strict=True):
        for name, settings in zip(runs, pair, strict=True):
            folders.append(str(out / (name if seeds == 1 else f"{name}-seed-{settings.seed}")))
            typer.echo(f"Simulating {folders[-1]}", err=True)
            result = simulate(settings.model_dump(exclude_unset=True), out=folders[-1], processes=processes)
            summaries[name].append(result.summary)
    typer.echo(f"\n{comparison_text(summaries)}\nTo see the curves together: fedsieve report {shlex.join(folders[:2])}")
