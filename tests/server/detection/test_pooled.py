"""Whom the default rule drops, and whom it keeps, without trusted samples. The rounds are seeded and synthetic."""

import numpy as np
import pytest

from tests.support.cohorts import (
    OTHER_SHIFT,
    SHIFT,
    SIZE,
    false_discovery_rate,
    flagged_rows,
    play,
    share_flagging,
    shift,
)


def weights(screenings):
    return np.array([[verdict.weight for verdict in screening.verdicts] for screening in screenings])


@pytest.mark.parametrize("bias", [0, 1, 10])
@pytest.mark.parametrize("workers", [3, 8, 40])
def test_uneven_honest_sites_are_left_alone(workers, bias):
    assert share_flagging(play(workers, rounds=60, bias=bias)) <= 0.1


def test_a_site_that_stands_out_among_sites_that_differ_is_named_and_keeps_its_whole_weight():
    screenings = play(12, shift(1, 2.5), bias=0.7)
    assert (weights(screenings) == 1).all()
    assert screenings[-1].verdicts[0].outcome == "differs"
    assert "counted in full" in screenings[-1].verdicts[0].reason


def test_sites_differ_by_the_measure_of_their_noise_and_not_of_each_other():
    assert {verdict.outcome for verdict in play(12, bias=1)[-1].verdicts} == {"differs"}


def test_the_same_site_is_dropped_from_a_uniform_federation_with_both_remedies_named():
    screenings = play(12, shift(1, 2.5))
    assert share_flagging(screenings, [0]) == 1
    assert "detection.trusted" in screenings[0].verdicts[0].reason
    assert "reference_data" in screenings[0].verdicts[0].reason


def test_where_every_site_lies_far_from_the_rest_the_typical_one_sets_the_scale():
    screenings = play(12, shift(1, 14), bias=10)
    assert (weights(screenings) == 1).all()
    assert share_flagging(play(12, shift(1, 60), bias=10), [0]) == 1


def test_sites_that_differ_by_lasting_amounts_are_not_taken_for_a_uniform_federation():
    lengths = np.array([*np.linspace(0.4, 1.6, 15), 1], np.float32)[:, None, None]

    def alter(updates, _generator):
        updates *= lengths
        updates[-1] += 3.5 * SHIFT

    assert share_flagging(play(16, alter, rounds=40)[10:]) <= 0.1


@pytest.mark.parametrize("smaller", [6, 9, 14])
def test_a_second_population_keeps_its_whole_weight(smaller):
    screenings = play(29, shift(smaller, 3 if smaller < 7 else 5), bias=0.7)
    assert (weights(screenings)[2:] == 1).all()


def test_as_large_a_bloc_is_dropped_if_the_rest_is_uniform():
    assert share_flagging(play(20, shift(8, 6))[2:], range(8)) == 1


def test_where_sites_differ_widely_in_groups_each_keeps_its_whole_weight():
    """Or the model would drift from a discounted group, until that group was flagged and its classes were lost."""
    groups = np.random.default_rng(2).standard_normal((5, 1, SIZE)) * np.array([2, 2, 2, 2.5, 3.8])[:, None, None]

    def alter(updates, _generator):
        updates += np.repeat(groups, 4, axis=0)

    assert (weights(play(20, alter)) == 1).all()


def test_a_site_that_is_only_noisier_is_kept():
    def alter(updates, _generator):
        updates *= np.array([1.7, *np.linspace(0.8, 1.2, 9)], np.float32)[:, None, None]

    assert share_flagging(play(10, alter, rounds=40, tolerance=1)[5:]) <= 0.1


def test_a_site_that_is_always_a_little_noisier_may_lie_as_much_further_out():
    def alter(updates, _generator):
        updates[0] *= 1.25

    assert share_flagging(play(20, alter, rounds=150), [0]) <= 0.1


@pytest.mark.parametrize("workers", [3, 4, 8])
def test_a_gross_attacker_is_dropped_from_the_smallest_cohorts(workers):
    assert share_flagging(play(workers, shift(1, 30))[2:], [0]) == 1


def test_a_flag_bans_nobody():
    sizes = iter([0] * 10 + [6, 0])
    *_, during, after = play(8, lambda *round_: shift(1, next(sizes))(*round_), rounds=12)
    assert (flagged_rows(during), flagged_rows(after)) == ([0], [])


@pytest.mark.parametrize(("workers", "count"), [(20, 4), (300, 30)])
def test_colluders_are_found_although_none_lies_further_out_than_the_rest(workers, count):
    def alter(updates, generator):
        noise = 0.5 * generator.standard_normal((count, 2, SIZE))
        updates[:count] = updates[count:].mean((0, 1)) + 0.9 * SHIFT + noise

    screenings = play(workers, alter)[10:]
    assert share_flagging(screenings, range(count)) >= 0.9
    assert "in step" in screenings[-1].verdicts[0].reason


def test_forged_twins_get_no_allowance_among_sites_that_differ():
    def alter(updates, generator):
        updates[:8] = updates[8:].mean((0, 1)) + 2 * SHIFT + 0.1 * generator.standard_normal((8, 2, SIZE))

    assert share_flagging(play(20, alter, bias=1)[3:], range(8)) == 1


def test_the_centre_is_estimated_again_without_those_found():
    first = play(20, shift(5, 2), rounds=1)[0]
    assert flagged_rows(first) == list(range(5))
    assert np.median([verdict.deviation for verdict in first.verdicts[5:]]) == pytest.approx(1, abs=0.04)


@pytest.mark.parametrize(("workers", "copies", "bias"), [(20, 4, 0), (8, 1, 0), (20, 4, 0.7), (4, 1, 3), (9, 4, 3)])
def test_copying_an_honest_site_frames_nobody(workers, copies, bias):
    def alter(updates, generator):
        updates[:copies] = updates[copies] + 0.05 * generator.standard_normal((copies, 2, SIZE))

    screenings = play(workers, alter, rounds=60, bias=bias)
    assert false_discovery_rate(screenings, range(copies)) <= 0.1
    assert np.mean(weights(screenings)[:, copies:] == 1) > 0.98


def test_a_pull_against_the_cohort_is_found_before_its_distance_shows():
    def alter(updates, _generator):
        updates += 4 * OTHER_SHIFT
        updates[0] -= 0.45 * OTHER_SHIFT

    screenings = play(20, alter, rounds=40)[10:]
    assert share_flagging(screenings, [0]) >= 0.9
    assert "pulls against" in screenings[-1].verdicts[0].reason


def test_a_site_that_never_trains_is_dropped_but_one_with_an_empty_update_now_and_then_is_not():
    rounds = iter(range(99))

    def alter(updates, _generator):
        updates[0] = 0
        updates[1] *= next(rounds) % 2 == 0

    screenings = play(12, alter, bias=1)
    assert {tuple(flagged_rows(screening)) for screening in screenings} == {(0,)}
    assert "only empty updates" in screenings[-1].verdicts[0].reason


def test_halves_absurdly_far_apart_are_named_whatever_their_mean():
    def alter(updates, _generator):
        updates[0] += np.array([[1e3], [-1e3]], np.float32)

    assert flagged_rows(play(8, alter, rounds=1)[0]) == [0]


def test_a_trusted_site_is_clipped_and_told_by_how_much():
    verdict = play(8, shift(1, 6), trusted=[0])[-1].verdicts[0]
    assert verdict.outcome == "clipped"
    assert verdict.deviation == pytest.approx(6, rel=0.2)
    assert verdict.weight == pytest.approx(2.5 / 6, rel=0.2)
    assert verdict.reason.startswith(f"it counted at {verdict.weight:.0%} of its weight, because its update is")


def test_tolerance_keeps_an_unusual_site_whole():
    assert play(8, shift(1, 6), tolerance=500)[-1].verdicts[0].weight == 1


def test_a_large_common_offset_changes_nothing():
    def alter(updates, generator):
        shift(2, 2)(updates, generator)
        updates += 1e4

    far, near = play(12, alter)[-1], play(12, shift(2, 2))[-1]
    assert flagged_rows(far) == flagged_rows(near) == [0, 1]
    np.testing.assert_allclose([v.deviation for v in far.verdicts], [v.deviation for v in near.verdicts], rtol=0.05)


def test_a_falling_learning_rate_changes_no_verdict():
    paces = iter([1] * 12 + [2**-6] * 8)

    def alter(updates, generator):
        shift(2, 2)(updates, generator)
        updates *= next(paces)

    assert list(map(flagged_rows, play(12, alter))) == list(map(flagged_rows, play(12, shift(2, 2))))


@pytest.mark.parametrize("noise", [1.5, 4])
def test_a_small_site_among_large_like_ones_is_kept_at_a_weight_that_suits_its_noise(noise):
    def alter(updates, generator):
        updates[0] += (noise**2 - 1) ** 0.5 * generator.standard_normal((2, SIZE))

    screenings = play(10, alter, rounds=60)
    assert share_flagging(screenings, [0]) <= 0.1
    assert np.median(weights(screenings)[:, 0]) == pytest.approx(1.35 / noise**2, rel=0.2)
    assert "as happens with few samples" in screenings[-1].verdicts[0].reason


def test_padding_to_pass_for_a_small_site_gains_nothing():
    def alter(updates, generator):
        updates[0] += 3 * SHIFT + 2.1 * generator.standard_normal(SIZE) * np.array([[1], [-1]])

    assert 3 * weights(play(10, alter))[:, 0].max() < 0.6


def test_a_lasting_pull_too_small_to_drop_is_discounted_only_among_like_sites():
    def pulling(length):
        def alter(updates, _generator):
            updates += 4 * OTHER_SHIFT
            updates[0] -= length * OTHER_SHIFT

        return alter

    verdicts = [screening.verdicts[0] for screening in play(20, pulling(0.17), rounds=40)[10:]]
    assert sum("kept pulling" in verdict.reason for verdict in verdicts) >= 15
    assert (weights(play(20, pulling(0.3), rounds=40, bias=1)) == 1).all()


@pytest.mark.parametrize("remedy", [{"trusted": [0]}, {"tolerance": 100}], ids=str)
def test_an_outsider_that_the_operator_keeps_is_not_discounted_for_pulling_its_own_way(remedy):
    def alter(updates, _generator):
        updates += 4 * OTHER_SHIFT
        updates[0] -= 1.8 * OTHER_SHIFT

    assert weights(play(10, alter, **remedy))[:, 0].mean() > 0.99
