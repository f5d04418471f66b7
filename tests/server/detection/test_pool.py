"""The null of the default rule: the threshold that it gives, and the error rate that follows."""

import struct

import numpy as np
import pytest

from fedsieve import Detector
from fedsieve_common.config.schema import Detection
from fedsieve_common.errors import StoreError
from fedsieve_server.detection.evidence import benjamini_hochberg, examine, null_quantiles
from fedsieve_server.detection.geometry import Halves
from fedsieve_server.detection.history import History
from fedsieve_server.detection.interface import make_rule
from tests.support.cohorts import (
    SHIFT,
    SIZE,
    cohort_of,
    false_discovery_rate,
    flagged_rows,
    honest_halves,
    play,
    share_flagging,
    shift,
)

APART = np.array([[1], [-1]], np.float32)
SHAPES = {
    "two dimensions": lambda generator, workers: generator.standard_normal((2, workers, 2)),
    "isotropic": lambda generator, workers: generator.standard_normal((2, workers, 500)),
    "one direction": lambda generator, workers: generator.standard_normal((2, workers, 100)) * [30, *[1] * 99],
    "power law": lambda generator, workers: generator.standard_normal((2, workers, 100)) / np.arange(1, 101),
    "heavy tails": lambda generator, workers: generator.standard_t(3, (2, workers, 100)),
}


def test_the_threshold_is_benjamini_hochberg_on_ranks_in_the_pool():
    generator = np.random.default_rng(0)
    for _ in range(300):
        scores = generator.integers(0, 130, generator.integers(1, 12)).astype(float)
        pool = generator.integers(0, 100, generator.integers(60, 150)).astype(float)
        passing = [t for t in scores if len(scores) * (1 + sum(pool >= t)) * 5 <= (1 + len(pool)) * sum(scores >= t)]
        assert list(benjamini_hochberg(scores, pool, 0.2)[0]) == list(scores >= min(passing, default=np.inf))


@pytest.mark.parametrize("size", [4, 20, 200])
def test_a_bar_beyond_the_pool_is_passed_about_as_seldom_as_asked(size):
    generator, chance = np.random.default_rng(size), 0.1 / size
    bars = [null_quantiles(generator.exponential(size=size), np.array([chance]))[0] for _ in range(3000)]
    assert 0.5 * chance < np.mean(np.exp(-np.array(bars))) < 1.2 * chance


@pytest.mark.parametrize("workers", [4, 30])
@pytest.mark.parametrize("shape", SHAPES)
def test_false_alarms_stay_under_the_chosen_rate_and_rise_with_it(shape, workers):
    rates = []
    for fdr in (0.1, 0.3):
        generator, detector = np.random.default_rng(workers), Detector(fdr=fdr)
        rates.append(
            np.mean([detector.screen(*1 + SHAPES[shape](generator, workers)).flagged.size > 0 for _ in range(200)])
        )
    assert rates[0] <= 0.1
    assert max(rates[0], 0.02) < rates[1] <= 0.3


def test_the_rate_holds_with_room_to_spare_while_attackers_are_being_dropped():
    assert false_discovery_rate(play(60, shift(6, 3), rounds=60, tolerance=0), range(6)) < 0.07


def test_a_new_split_of_the_same_samples_is_not_new_evidence():
    generator, detector = np.random.default_rng(1), Detector()
    samples = generator.standard_normal((12, 40, 5))
    rounds = (samples[:, generator.permutation(40)].reshape(12, 2, 20, 5).mean(2).swapaxes(0, 1) for _ in range(150))
    assert np.mean([detector.screen(*halves).flagged.size > 0 for halves in rounds]) <= 0.1


def test_padding_the_pool_does_not_hide_accomplices():
    def alter(updates, generator):
        updates[0] += 1.5 * SHIFT
        updates[1:5] += 3 * generator.standard_normal((4, 1, SIZE)) * APART

    assert share_flagging(play(20, alter)[5:], [0]) == 1


def test_draining_the_pool_frames_nobody():
    def alter(updates, generator):
        updates[:8] = updates[8:].mean((0, 1)) + 0.4 * generator.standard_normal((8, 2, SIZE))

    assert false_discovery_rate(play(20, alter, rounds=100, fdr=0.3, tolerance=0), range(8)) <= 0.2


def test_workers_without_noise_add_nothing_to_the_pool_and_make_nobody_their_twin():
    def alter(updates, generator):
        updates[:4] = updates[4:].mean((0, 1)) + 0.05 * generator.standard_normal((4, 2, SIZE))

    past = History([screening.memo for screening in play(20, alter, rounds=9, trusted=range(4))])
    generator = np.random.default_rng(0)
    alter(updates := honest_halves(generator, 20), generator)
    evidence = examine(Halves.of(updates), list(map(str, range(20))), Detection(), past)
    assert len(evidence.pool) == 16 * 10
    assert np.flatnonzero(evidence.twins).tolist() == [0, 1, 2, 3]


def test_the_draws_of_workers_that_keep_being_dropped_are_left_out():
    rounds = iter(range(99))

    def alter(updates, generator):
        updates[:4] += 2 * SHIFT
        if next(rounds) == 15:
            updates[:4] += 30 * generator.standard_normal((4, 1, SIZE)) * APART

    assert share_flagging(play(20, alter)[10:], range(4)) == 1


def test_attackers_that_are_noisy_too_are_dropped_in_the_first_round():
    def alter(updates, _generator):
        updates[:2] *= -10

    assert flagged_rows(play(10, alter, rounds=1)[0]) == [0, 1]


def test_so_are_those_that_turn_after_a_clean_record():
    factors = iter([1] * 10 + [-10])

    def alter(updates, _generator):
        updates[:4] *= next(factors)

    assert flagged_rows(play(20, alter, rounds=11)[-1]) == [0, 1, 2, 3]


def test_memos_of_the_first_release_are_passed_over_and_unknown_ones_refused():
    cohort, rule = cohort_of(honest_halves(np.random.default_rng(0), 8)), make_rule(Detection())
    fresh = rule.screen(cohort, [b""])
    released = struct.pack("<Bdd8f", 1, 1.0, 0.0, *[1.0] * 8)
    assert rule.screen(cohort, [released]).verdicts == fresh.verdicts
    for damaged in (b"\x04" + fresh.memo[1:], fresh.memo[:-1]):
        with pytest.raises(StoreError, match="another version"):
            rule.screen(cohort, [damaged])
