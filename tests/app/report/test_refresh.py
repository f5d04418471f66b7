import base64
import gzip
import json
import re
import time

import pytest

from fedsieve.report import refresh
from fedsieve.report.page import write_report
from fedsieve.report.refresh import refreshing_report
from fedsieve_server.store.history import to_line
from tests.app.report.histories import append, make_folder, make_history


def shown(path):
    packed = re.search(r'id="data"[^>]*>([^<]*)', path.read_text())[1]
    return json.loads(gzip.decompress(base64.b64decode(packed)))["runs"][0]


def await_rounds(folder, rounds):
    deadline = time.monotonic() + 30
    while not (folder.report.exists() and shown(folder.report)["rounds"] == rounds):
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_it_follows_a_run_through_a_torn_line_and_an_amended_one(tmp_path, monkeypatch):
    monkeypatch.setattr(refresh, "LEAST_PAUSE_SECONDS", 0.01)
    monkeypatch.setattr(refresh, "CORE_SHARE", 1)
    history = list(make_history(workers=5, rounds=9))
    folder = make_folder(tmp_path / "run", history[:3])
    with refreshing_report(folder):
        await_rounds(folder, 3)
        with folder.history.open("ab") as file:
            file.write(to_line(history[3]) + to_line(history[4])[:50])
            file.flush()
            await_rounds(folder, 4)
            file.write(to_line(history[4])[50:])
        append(folder, history[5:])
        await_rounds(folder, 9)
        with folder.history.open("r+b") as file:
            file.seek(-len(to_line(history[8])), 2)
            file.write(to_line(history[8] | {"metrics": {"accuracy": 0.25}}))
            file.truncate()
    write_report([folder], tmp_path / "rebuilt.html")
    assert shown(folder.report) == shown(tmp_path / "rebuilt.html")
    assert shown(folder.report)["metrics"]["accuracy"] == 0.25


def test_it_rests_in_proportion_to_its_work(tmp_path):
    folder = make_folder(tmp_path / "run", make_history(workers=100, rounds=100))
    refresher, rests = refresh._Refresher(folder), []
    refresher.leaving.wait = lambda seconds: rests.append(seconds) or folder.report.exists()
    refresher._rested_at = started = time.thread_time()
    refresher.run()
    assert shown(folder.report)["rounds"] == 100
    assert time.thread_time() - started < 0.02 * sum(rests)


def test_a_run_that_fails_before_its_first_round_gets_a_report(tmp_path):
    folder = make_folder(tmp_path / "run", [], status="failed", error="no data")
    folder.history.unlink()
    with pytest.raises(ZeroDivisionError), refreshing_report(folder):
        _ = 1 / 0
    assert (shown(folder.report)["rounds"], shown(folder.report)["error"]) == (0, "no data")


def test_a_report_that_cannot_be_written_breaks_nothing(tmp_path, caplog):
    folder = make_folder(tmp_path / "run", make_history(workers=2, rounds=2))
    folder.report.mkdir()
    with refreshing_report(folder):
        pass
    assert "The report was not written" in caplog.text
