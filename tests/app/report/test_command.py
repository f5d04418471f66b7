import csv
import json
import subprocess
import sys
from pathlib import Path

import pytest

from fedsieve.cli.operating import report
from fedsieve.report.page import publishing
from fedsieve_common.errors import FedsieveError
from fedsieve_server.ledger import KINDS
from tests.app.report.histories import make_folder, make_history, make_record


def rows_of(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def test_a_real_runs_ledger_adds_up_to_its_summary(tmp_path):
    def fedsieve(*arguments):
        command = [sys.executable, "-X", "importtime", "-m", "fedsieve", *arguments]
        return subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True).stderr

    (tmp_path / "small.toml").write_text('task = "digits"\nrounds = 3\nworkers = 4\n')
    fedsieve("simulate", "small.toml", "--out", "run", "--processes", "1")
    (tmp_path / "run/report.html").unlink()
    imported = {line.split("|")[-1].strip() for line in fedsieve("report", "run", "--csv", "ledger.csv").splitlines()}
    assert "jinja2" in imported and not imported & {"torch", "numba", "matplotlib"}
    assert (tmp_path / "run/report.html").exists()
    rows, totals = rows_of(tmp_path / "ledger.csv"), json.loads((tmp_path / "run/summary.json").read_text())["bytes"]
    assert len(rows) == 3 * 4
    for column in ("up", "down", "dense", *KINDS):
        assert sum(int(row[column]) for row in rows) == totals[column]


def test_no_text_in_the_csv_is_a_formula_and_a_correction_stays_a_number(tmp_path):
    names = ["=1+1", "+1", "-1", "@SUM(A1)", " =1", "\t=1", "a\r\n=1", "＝1", 'é,";=1']
    refused = [{"worker": "late", "kind": "error", "reason": "\n=1", "times": 1}]
    record = make_record(1, names, refused=refused, missing=["silent"])
    record["ledger"]["+1"]["overhead_down"] = -5
    record["verdicts"]["+1"]["reason"] = "=2"
    report([make_folder(tmp_path / "=run", [record]).path], csv=tmp_path / "ledger.csv")
    rows = rows_of(tmp_path / "ledger.csv")
    inert = ["'=1+1", "'+1", "'-1", "'@SUM(A1)", "' =1", "\\t=1", "a\\r\\n=1", "'＝1", 'é,";=1', "late", "silent"]
    assert [row["worker"] for row in rows] == inert
    assert (rows[1]["run"], rows[1]["reason"], rows[1]["overhead_down"]) == ("'=run", "'=2", "-5")
    assert [(row["outcome"], row["refused"]) for row in rows[-2:]] == [("refused", "error: \\n=1"), ("missing", "")]


def test_a_comparison_leaves_each_runs_own_report_alone(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = [make_folder(Path(name), make_history(workers=2, rounds=2)) for name in "ab"]
    report([folder.path for folder in folders], csv=Path("both.csv"))
    assert Path("comparison.html").exists() and not folders[0].report.exists()
    assert [row["run"] for row in rows_of(Path("both.csv"))] == list("aaaabbbb")


@pytest.mark.parametrize(
    ("runs", "options", "message"),
    [
        (["nowhere"], {}, "not a run folder"),
        (["run"], {"out": "run"}, "is a folder"),
        (["run"], {"out": "absent/page.html"}, "no folder absent"),
        (["run"], {"csv": "run/rounds.jsonl"}, "part of the run"),
        (["run"], {"out": "run/state/run.json"}, "part of the run"),
        (["run"], {"csv": "run/report.html"}, "where the report goes"),
        ([str(number) for number in range(11)], {}, "up to 10 runs"),
    ],
)
def test_bad_arguments_are_named_and_destroy_nothing(tmp_path, monkeypatch, runs, options, message):
    monkeypatch.chdir(tmp_path)
    folder = make_folder(Path("run"), make_history(workers=2, rounds=2))
    before = folder.history.read_bytes()
    with pytest.raises(FedsieveError, match=message):
        report([Path(run) for run in runs], **{key: Path(value) for key, value in options.items()})
    assert folder.history.read_bytes() == before


@pytest.mark.parametrize("rounds", ["9-3", "first", "1-2-3"])
def test_rounds_that_are_no_range_are_refused(tmp_path, rounds):
    with pytest.raises(FedsieveError, match="as in 1200-1250"):
        report([make_folder(tmp_path / "run", []).path], rounds=rounds)


def test_reports_written_at_once_do_not_get_in_each_others_way(tmp_path):
    folder = make_folder(tmp_path / "run", make_history(workers=2, rounds=2))
    with publishing(folder.report) as draft:
        draft.write_text("the coordinator's")
        report([folder.path])
        assert "<html" in folder.report.read_text()
    assert folder.report.read_text() == "the coordinator's"
    assert not list(folder.path.glob(".*"))


def test_a_damaged_history_keeps_the_old_report(tmp_path):
    folder = make_folder(tmp_path / "run", make_history(workers=2, rounds=2))
    report([folder.path])
    before = folder.report.read_bytes()
    folder.history.write_bytes(folder.history.read_bytes() + b"nonsense\n")
    with pytest.raises(FedsieveError, match="Line 3"):
        report([folder.path])
    assert folder.report.read_bytes() == before
