"""The `fedsieve` command. Each command imports what it needs when it runs, so that `--help` is quick."""

import io
import signal
import sys

import typer

from fedsieve.cli import authoring, operating, training
from fedsieve_common.errors import FedsieveError, TaskError

app = typer.Typer(
    help="Federated learning for PyTorch over slow links, with workers that cannot all be trusted.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for command in (
    training.demo,
    authoring.init,
    authoring.check,
    training.run,
    training.simulate,
    authoring.compare,
    operating.serve,
    operating.invite,
    operating.revoke,
    operating.join,
    operating.status,
    operating.health,
    operating.report,
):
    app.command()(command)


def main() -> None:
    # A shell starts background jobs with Ctrl-C ignored, and `kill` or `docker stop` should be as gentle as it is.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a worker's name need not fit the terminal's encoding
    try:
        app(prog_name="fedsieve")
    except FedsieveError as error:
        if isinstance(error, TaskError):
            from fedsieve_common.model.user_code import user_traceback

            sys.stderr.write(user_traceback(error))
        sys.exit(f"Error: {error}")
