"""Holds docs/architecture.md and CONTRIBUTING.md to the code."""

import re
from dataclasses import replace

import fedsieve
from tests.support import toy
from tests.support.stage import asynchronous, staged
from tests.support.tracing import ROOT, SOURCES, tracing


@asynchronous
async def test_an_update_crosses_the_fifteen_files_that_the_page_walks_through(tmp_path):
    task = replace(toy.task, model=lambda: toy.mlp(2000))
    with tracing(round_number=2) as trace:
        async with staged(tmp_path, task, workers=4, rounds=4, detection={"reference_samples": 0}) as stage:
            stage.join_honest(4)
            await stage.finished()
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    assert trace.crossed == set(re.findall(r"(?m)^\| \d+ \| \[.*?\]\(\.\./(.*?)\)", page))
    assert len(trace.crossed) <= 15


def test_a_simulated_round_calls_into_at_most_forty_files():
    with tracing(round_number=3) as trace:
        fedsieve.simulate("digits", rounds=5, workers=10, processes=1, progress=False)
    assert "server/fedsieve_server/rounds/round.py" in trace.called
    assert len(trace.called) <= 40, sorted(trace.called)


def test_the_tests_mirror_the_source_folders():
    for top in (source.rstrip("/").rpartition("/")[2] for source in SOURCES):
        packages = {path.parent.name for path in ROOT.glob(f"{top}/*/*/__init__.py")}
        assert {path.parent.name for path in ROOT.glob(f"tests/{top}/*/test_*.py")} == packages
