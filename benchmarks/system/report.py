"""The size of the report, and the time of the commands that read a whole history."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig.tables import publish, seconds
from benchmarks.rig.watching import command_seconds
from fedsieve_common.text import byte_size
from tests.app.report.histories import make_folder, make_history


def main() -> None:
    rows = []
    for workers, rounds in ((10, 60), (20, 2000), (1000, 20), (1000, 2000)):
        with TemporaryDirectory() as scratch:
            folder = make_folder(Path(scratch), make_history(workers, rounds))
            durations = [seconds(command_seconds(command, folder.path)) for command in ("report", "status")]
            sizes = [byte_size(path.stat().st_size) for path in (folder.history, folder.report)]
        rows.append([f"{workers:,} × {rounds:,}", *sizes, *durations])
    publish("report", ["Workers × rounds", "`rounds.jsonl`", "`report.html`", "`report`", "`status`"], rows)
