from dataclasses import replace

import numpy as np
import pytest
import torch

import fedsieve
from fedsieve_server.detection.baselines import TrimmedMean
from fedsieve_server.rounds import collection
from fedsieve_server.rounds.collection import UpdateStack
from tests.support import toy


def test_rows_come_out_in_order_whoever_is_silent_or_stands_in():
    generator, stack = np.random.default_rng(0), UpdateStack()
    for _ in range(300):
        shape, sent = (generator.integers(3), generator.choice([3, 3, 3, 5])), {}
        asked = generator.permutation(list("abcdefghijklmnopqrst"))[: generator.integers(1, 20)]
        stack.clear()
        for draft in np.array_split(asked, generator.integers(1, 4)):
            for name in sorted(draft):
                stack.reserve(name)
            for name in draft:
                if not sent or generator.random() < 0.7:
                    sent[name] = generator.standard_normal(shape, np.float32)
                    stack.put(name, list(sent[name]))
        taken = stack.take(sorted(sent))
        assert [row.tolist() for row in taken] == [sent[name].tolist() for name in sorted(sent)]


def test_the_stack_stays_within_its_cap_whatever_the_width(monkeypatch):
    monkeypatch.setattr(collection, "MOST_STACKED_BYTES", 1 << 20)
    stack, names = UpdateStack(), list("abcdefghij")
    for width in (5000, 13_000, 14_000, 500_000):
        stack.clear(narrowing_seed=1)
        for name in names:
            stack.reserve(name)
        parts = np.random.default_rng(0).standard_normal((2, width), np.float32)
        for name in names:
            stack.put(name, list(parts))
        rows = stack.take(names)
        assert rows.nbytes <= 1 << 20
        assert bool(stack.narrowing.projections) == (width > 13_000)
        np.testing.assert_allclose(np.linalg.norm(rows[3], axis=1), np.linalg.norm(parts, axis=1), rtol=1e-4)


@pytest.mark.parametrize("compression", [{"scheme": "none"}, {"ratio": 4}, {"scheme": "sketch", "ratio": 4}])
def test_a_cohort_past_the_cap_gives_the_same_model(monkeypatch, compression):
    task = replace(toy.task, model=lambda: toy.mlp(1000))
    settings = {"workers": 5, "compression": compression, "processes": 1, "progress": False}
    held = fedsieve.simulate(task, rounds=1, detection={"method": "none"}, **settings).model
    monkeypatch.setattr(collection, "MOST_STACKED_BYTES", 1 << 16)
    narrowed = fedsieve.simulate(task, rounds=1, detection={"method": "none"}, **settings).model
    torch.testing.assert_close(narrowed.state_dict(), held.state_dict(), atol=2e-3, rtol=0)
    attacked = fedsieve.simulate(task, rounds=8, attack={"kind": "label-flip"}, **settings)
    assert attacked.summary["persistently_flagged"] == attacked.summary["byzantine"]
    assert attacked.metrics["accuracy"] > 0.9


@pytest.mark.parametrize("method", ["median", "trimmed-mean"])
def test_a_rule_that_goes_by_coordinate_gives_the_same_bits_past_the_cap(monkeypatch, method):
    task = replace(toy.task, model=lambda: toy.mlp(1000))
    settings = {"workers": 5, "rounds": 2, "detection": {"method": method}, "compression": {"ratio": 4}}
    held = fedsieve.simulate(task, processes=1, progress=False, **settings).model
    monkeypatch.setattr(collection, "MOST_STACKED_BYTES", 1 << 16)
    sizes, aggregate = [], TrimmedMean.aggregate

    def watched(rule, cohort, memos):
        sizes.append(cohort.updates.nbytes)
        return aggregate(rule, cohort, memos)

    monkeypatch.setattr(TrimmedMean, "aggregate", watched)
    in_blocks = fedsieve.simulate(task, processes=1, progress=False, **settings).model
    torch.testing.assert_close(in_blocks.state_dict(), held.state_dict(), atol=0, rtol=0)
    assert len(sizes) > 2
    assert max(sizes) <= 1 << 16
