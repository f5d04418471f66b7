"""What every rule must do."""

import math

import numpy as np
import pytest

from fedsieve_common.config.schema import Detection
from fedsieve_common.errors import ConfigError
from fedsieve_common.registry import DETECTORS
from fedsieve_server.detection.interface import make_rule
from tests.support.cohorts import cohort_of, flagged_rows, honest_halves

ROBUST = [method for method in DETECTORS if method != "none"]
every_rule = pytest.mark.parametrize("method", list(DETECTORS))


def screen(method, updates, settings=None, **options):
    return make_rule(Detection(method=method, **settings or {})).screen(cohort_of(updates, **options), [])


def awkward_cohorts():
    generator = np.random.default_rng(0)
    for workers in (1, 2, 3, 4, 12):
        for size in (1, 40):
            updates = honest_halves(generator, workers, size)
            yield from (updates, updates[:, :1], 0 * updates, 1e14 * updates, 1e-30 * updates)
            yield np.broadcast_to(updates[:1, :1], updates.shape)
            yield np.broadcast_to(updates[:, :1], updates.shape)
            yield np.concatenate([np.full_like(updates[:1], 1e15), updates[1:]])
            yield np.concatenate([updates[:1], 0 * updates[1:]])


@every_rule
@pytest.mark.filterwarnings("error")
def test_any_valid_cohort_gets_a_finite_and_repeatable_answer(method):
    for updates in awkward_cohorts():
        cohort = cohort_of(updates)
        before, rule = cohort.updates.copy(), make_rule(Detection(method=method))
        result = rule.screen(cohort, [])
        np.testing.assert_array_equal(cohort.updates, before)
        assert (result.aggregate.dtype, result.aggregate.shape) == (np.float32, updates.shape[2:])
        assert np.isfinite(result.aggregate).all()
        assert len(result.verdicts) == len(updates)
        assert 2 * len(flagged_rows(result)) < len(updates)
        for verdict in result.verdicts:
            numbers = verdict.score, verdict.threshold, verdict.deviation
            assert all(number is None or math.isfinite(number) for number in numbers)
            assert verdict.outcome == "kept" or verdict.reason
        again = rule.screen(cohort, [])
        assert (again.verdicts, again.aggregate.tobytes()) == (result.verdicts, result.aggregate.tobytes())


@every_rule
def test_coefficients_describe_the_aggregate(method):
    updates = honest_halves(np.random.default_rng(1), 12)
    updates[:2] *= 30
    result = screen(method, updates, weights=np.arange(1.0, 13))
    if result.coefficients is not None:
        assert result.coefficients.sum() == pytest.approx(1)
        assert not result.coefficients[flagged_rows(result)].any()
        np.testing.assert_allclose(result.aggregate, result.coefficients @ updates.mean(1), atol=1e-5)


@pytest.mark.parametrize("method", ROBUST)
@pytest.mark.parametrize("poison", [30, 1e15])
def test_a_minority_cannot_carry_the_aggregate_away(method, poison):
    updates = honest_halves(np.random.default_rng(2), 20)
    updates[:4] = poison
    error = screen(method, updates).aggregate - updates[4:].mean((0, 1))
    assert np.sqrt(np.mean(error**2)) < 0.8


@pytest.mark.parametrize("method", ["none", "bymi-pooled", "bymi-geom", "rmdp-bh"])
def test_huge_halves_that_cancel_do_not_round_the_others_away(method):
    updates = 1 + 0.01 * honest_halves(np.random.default_rng(7), 20)
    updates[:, :, ::2] = honest_halves(np.random.default_rng(8), 20, 100) * 10
    updates[-1] = [[1e12], [-1e12]]
    assert screen(method, updates).aggregate[1::2].mean() > 0.9


@pytest.mark.parametrize("method", ROBUST)
def test_two_workers_are_averaged_with_a_note(method):
    updates = honest_halves(np.random.default_rng(3), 2)
    result = screen(method, updates, weights=np.array([3.0, 1.0]))
    assert make_rule(Detection(method=method)).parts(2) == 1
    assert "not screening" in result.note
    np.testing.assert_allclose(result.aggregate, np.average(updates.mean(1), 0, [3, 1]), atol=1e-6)


@every_rule
def test_a_trusted_worker_is_never_dropped(method):
    updates = honest_halves(np.random.default_rng(4), 60)
    updates[:12] += 5
    assert 0 not in flagged_rows(screen(method, updates, trusted=[0]))


@pytest.mark.parametrize("method", ["bymi-geom", "bymi-filter", "bymi-filter+", "rmdp-bh", "multi-krum", "faba"])
def test_the_naming_rules_name_shifted_workers(method):
    updates = honest_halves(np.random.default_rng(5), 100)
    updates[:12] += 1.5
    flagged = flagged_rows(screen(method, updates, {"assumed_share": 0.12}))
    assert set(flagged) >= set(range(12))
    assert len(flagged) <= 24


def test_the_baselines_on_a_line():
    line = np.array([0.0, 1, 2, 4, 7, 11, 100]).reshape(7, 1, 1)
    expected = {"none": 125 / 7, "median": 4, "trimmed-mean": 5, "geometric-median": 4, "multi-krum": 25 / 6}
    for method, value in (expected | {"krum": 2, "faba": 25 / 6}).items():
        assert screen(method, line).aggregate[0] == pytest.approx(value, abs=0.01), method


def test_flags_on_half_the_cohort_are_not_trusted():
    generator = np.random.default_rng(6)
    result = screen("bymi-geom", honest_halves(generator, 20, bias=1))
    assert not flagged_rows(result)
    assert "half of the workers" in result.note


@pytest.mark.parametrize(
    ("method", "fewest"), [("bymi-geom", 10), ("bymi-filter", 10), ("bymi-filter+", 10), ("krum", 5)]
)
def test_a_rule_that_needs_more_workers_is_refused(method, fewest):
    make_rule(Detection(method=method)).check_cohort_size(fewest)
    with pytest.raises(ConfigError, match=r"detection\.method.*bymi-pooled"):
        make_rule(Detection(method=method)).check_cohort_size(fewest - 1)


@pytest.mark.parametrize("seed", range(5))
def test_faba_drops_whom_its_definition_does_among_attackers_of_every_size(seed):
    updates = honest_halves(np.random.default_rng(seed), 30)[:, :1]
    updates[:3] *= np.array([1e12, 1e6, 1e2], np.float32)[:, None, None]
    rows, left = updates[:, 0].astype(float), list(range(30))
    for _ in range(6):
        left.pop(np.linalg.norm(rows[left] - rows[left].mean(0), axis=1).argmax())
    assert sorted(set(range(30)) - set(left)) == flagged_rows(screen("faba", updates))
