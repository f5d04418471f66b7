import random
from dataclasses import dataclass

import pytest

from fedsieve.report import data as report_data
from fedsieve.report import verdict_map
from fedsieve.report.data import ReportData
from fedsieve.report.spans import Spans
from fedsieve_server.ledger import KINDS
from tests.app.report.histories import make_history, make_record, names_of


@dataclass
class Covered:
    rounds: list

    def merged(self, later):
        return Covered(self.rounds + later.rounds)


@pytest.mark.parametrize("seed", range(5))
def test_spans_cover_each_round_once_whatever_the_limit_does(seed):
    draw, spans = random.Random(seed), Spans()
    for number in range(1, 300):
        most = draw.randrange(3, 40)
        spans.add(Covered([number]), most)
        assert len(spans.items) <= most
        bounds = zip([0, *spans.ends], spans.ends, strict=False)
        assert [span.rounds for span in spans.items] == [list(range(start + 1, end + 1)) for start, end in bounds]


def test_a_long_run_is_thinned_but_its_totals_are_exact(monkeypatch):
    monkeypatch.setattr(report_data, "MOST_POINTS", 16)
    monkeypatch.setattr(report_data, "MOST_BARS", 16)
    monkeypatch.setattr(verdict_map, "MOST_SCORES", 200)
    history = list(make_history(workers=20, rounds=101))
    run = ReportData(history).export()
    assert len(run["timeline"]["ends"]) <= 16 and len(run["map"]["ends"]) <= 10
    for kind in KINDS:
        assert sum(run["timeline"]["bytes"][kind]) == sum(record["bytes"][kind] for record in history)
    assert sum(run["map"]["planes"]["flagged"]) == 2 * 99
    assert sum(worker["dense"] for worker in run["workers"]) == run["bytes"]["dense"]
    assert [exact["round"] for exact in run["map"]["exact"]] == run["map"]["ends"]
    assert run["timeline"]["metrics"][0]["points"][-1][:2] == (101, run["bytes"]["up"] + run["bytes"]["down"])


def test_a_late_joiner_has_an_empty_row_until_it_comes():
    run = ReportData([make_record(1, ["a"]), make_record(2, ["b"], missing=["a"])]).export()
    assert [worker["name"] for worker in run["workers"]] == ["a", "b"]
    assert run["map"]["planes"]["kept"] == [1, 0, 0, 1]
    assert run["map"]["planes"]["missing"] == [0, 1, 0, 0]


def test_commit_time_goes_to_the_round_that_was_committed():
    run = ReportData(make_history(workers=2, rounds=3)).export()
    assert run["timeline"]["seconds"]["commit"] == [0.03, 0.03, 0]


def test_metrics_from_the_sites_belong_to_the_round_before():
    history = [make_record(number, names_of(2), evaluated=number - 1) for number in (1, 2)]
    points = ReportData(history).export()["timeline"]["metrics"][0]["points"]
    assert [point[:2] for point in points] == [(0, 0), (1, history[0]["bytes"]["up"] + history[0]["bytes"]["down"])]


def test_an_attacker_stands_out_on_the_map_although_every_other_score_is_zero():
    record = make_record(1, ["a", "b", "c"])
    for name, score in (("a", 100.0), ("b", 0.0), ("c", 0.0)):
        record["verdicts"][name]["score"] = score
    run = ReportData([record]).export()
    assert run["map"]["planes"]["heat"] == [run["map"]["heatSteps"], 0, 0]
