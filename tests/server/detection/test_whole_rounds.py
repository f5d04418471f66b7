"""The default rule between its split rounds, when it has only what it remembers of the halves."""

import numpy as np

from fedsieve_common.config.schema import Detection
from fedsieve_server.detection.interface import make_rule
from tests.server.detection.test_pool import SHAPES
from tests.support.cohorts import (
    OTHER_SHIFT,
    SHIFT,
    cohort_of,
    false_discovery_rate,
    flagged_rows,
    honest_halves,
    share_flagging,
)


def whole_rounds(draw, rounds):
    """The screenings of the whole rounds. `draw(number, is_split)` gives workers × 2 × coordinates."""
    rule, memos, screenings, names = make_rule(Detection()), [], [], []
    for number in range(rounds):
        is_split = rule.splits(names, memos)
        halves = draw(number, is_split)
        cohort = cohort_of(halves if is_split else halves.mean(axis=1, keepdims=True))
        screening, names = rule.screen(cohort, memos), cohort.names
        memos = [*memos, screening.memo][-rule.memory :]
        screenings += [] if is_split else [screening]
    return screenings


def test_the_error_rate_holds_on_noise_of_any_shape_while_its_scale_drifts():
    screenings = []
    for seed, shape in enumerate([*SHAPES.values()] * 12):
        generator = np.random.default_rng(seed)
        screenings += whole_rounds(lambda number, _, g=generator, s=shape: 0.9**number * s(g, 10).swapaxes(0, 1), 40)
    assert 0.75 < len(screenings) / (60 * 40) < 0.9
    assert share_flagging(screenings) <= 0.1


def test_workers_that_are_honest_whenever_they_must_split_are_caught_in_between():
    generator = np.random.default_rng(0)

    def draw(_number, is_split):
        halves = honest_halves(generator, 12)
        halves[:2] += 0 if is_split else 2 * SHIFT
        return halves

    screenings = whole_rounds(draw, 60)
    assert share_flagging(screenings, range(2)) > 0.95
    assert false_discovery_rate(screenings, range(2)) <= 0.1


def test_sites_that_differ_are_kept():
    generator = np.random.default_rng(0)
    biases = generator.standard_normal((8, 1, 200)) * np.linspace(0.5, 1.5, 8)[:, None, None]
    assert not any(map(flagged_rows, whole_rounds(lambda *_: honest_halves(generator, 8) + biases, 40)))


def test_a_cohort_with_a_newcomer_is_split():
    generator, rule, memos = np.random.default_rng(0), make_rule(Detection()), []
    for _ in range(20):
        memos.append(rule.screen(cohort_of(honest_halves(generator, 5)), memos).memo)
    assert not all(rule.splits(list("01234"), memos[:count]) for count in range(3, 20))
    assert all(rule.splits(list("01235"), memos[:count]) for count in range(20))


def test_the_error_rate_holds_when_the_coordinates_become_fewer():
    screenings = []
    for generator in map(np.random.default_rng, range(6)):
        screenings += whole_rounds(
            lambda number, _, g=generator: honest_halves(g, 100, 1000 if number < 3 else 100), 12
        )
    assert share_flagging(screenings) <= 0.1


def whole_round_after(shifted):
    """Who is flagged in an honest whole round, after split rounds in which worker 0 was shifted or not."""
    generator, rule, memos = np.random.default_rng(0), make_rule(Detection()), []
    for is_shifted in [False] * 10 + shifted:
        halves = honest_halves(generator, 12)
        halves[0] += 2 * SHIFT * is_shifted
        memos.append(rule.screen(cohort_of(halves), memos).memo)
    return flagged_rows(rule.screen(cohort_of(honest_halves(generator, 12).mean(axis=1, keepdims=True)), memos))


def test_what_the_last_two_split_rounds_showed_holds_until_the_next():
    assert whole_round_after([True, True]) == [0]
    assert whole_round_after([False, True]) == []
    assert whole_round_after([True, True, False]) == []


def test_the_cohort_splits_while_one_wild_draw_in_a_small_pool_shields_a_worker():
    generator = np.random.default_rng(0)

    def draw(number, _is_split):
        halves = honest_halves(generator, 4)
        halves[0] += 2 * SHIFT
        halves[3] += (number == 1) * 8 * np.array([OTHER_SHIFT, -OTHER_SHIFT])
        return halves

    first, *later = (screening.verdicts[0].outcome for screening in whole_rounds(draw, 20))
    assert first == "kept"
    assert len(later) > 10
    assert "kept" not in later


def test_the_error_rate_holds_when_a_workers_noise_varies_widely_from_round_to_round():
    def heavy_tailed(generator):
        scales = np.sqrt(3 / generator.chisquare(3, (120, 2, 1)))
        return scales * generator.standard_normal((120, 2, 300)) + 0.3

    screenings = []
    for generator in map(np.random.default_rng, range(30)):
        screenings += whole_rounds(lambda *_, g=generator: heavy_tailed(g), 15)
    assert share_flagging(screenings) <= 0.1
