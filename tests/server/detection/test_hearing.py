"""What the trusted samples change. Each group's loss is the squared distance of the step from that group's optimum."""

import numpy as np
import pytest

from tests.support.cohorts import OTHER_SHIFT, SHIFT, SIZE, flagged_rows, play, share_flagging, shift

SCATTER = np.random.default_rng(5).standard_normal((32, SIZE))
SCATTER -= SCATTER.mean(axis=0)


class Bowl:
    def __init__(self, optimum, scatter=3.0, passes=None):
        self.optima, self.passes = optimum + scatter * SCATTER, [] if passes is None else passes

    def losses(self, step):
        self.passes.append(step)
        return np.square(step - self.optima).sum(axis=1) / 2

    def gradients(self, step):
        return (step - self.optima).astype(np.float32)


class Slope(Bowl):
    """Gives whoever deviates along `SHIFT` this t-statistic."""

    def __init__(self, statistic):
        super().__init__(0)
        scatter = SCATTER[:, 0]
        self.slopes = statistic / 32**0.5 + scatter / scatter.std(ddof=1)

    def losses(self, step):
        return -self.slopes * (step @ SHIFT)


def wanting(offset, **options):
    """Trusted samples whose optimum lies this far from the honest workers' mean."""
    return lambda honest_mean: Bowl(honest_mean + offset, **options)


def test_a_far_site_that_helps_is_kept_and_says_so():
    screenings = play(10, shift(1, 8), reference=wanting(3 * SHIFT))
    assert share_flagging(screenings, [0]) == 0
    verdict = screenings[-1].verdicts[0]
    assert (verdict.outcome, verdict.credit > 3, 0.5 < verdict.weight < 1) == ("differs", True, True)
    assert f"it helps on the coordinator's trusted samples; the {verdict.weight:.0%} of its" in verdict.reason


def test_a_far_site_that_does_not_help_is_dropped():
    screenings = play(10, shift(1, 8), reference=wanting(0 * SHIFT, scatter=30))
    assert share_flagging(screenings, [0]) == 1
    assert screenings[-1].verdicts[0].reason.endswith("do not show that it helps")


def test_of_a_far_site_only_what_the_trusted_samples_explain_counts():
    span = np.linalg.qr(np.vstack([SCATTER[:31], SHIFT]).T)[0]
    hidden = (OTHER_SHIFT - span @ (span.T @ OTHER_SHIFT)).astype(np.float32)

    def alter(updates, _generator):
        updates[0] += 8 * SHIFT + 8 * hidden

    def along(screenings, direction):
        return np.mean([screening.aggregate @ direction for screening in screenings]) / (direction @ direction)

    screenings, calm = play(10, alter, reference=wanting(6 * SHIFT)), play(10, trusted=range(10))
    assert along(screenings, SHIFT) - along(calm, SHIFT) == pytest.approx(0.8, abs=0.1)
    assert abs(along(screenings, hidden) - along(calm, hidden)) < 0.05
    last = screenings[-1]
    assert last.coefficients[0] == 0
    assert last.remainder @ SHIFT > 0.6 * (SHIFT @ SHIFT)


def test_a_site_that_helps_cannot_move_the_model_further_than_an_update_would():
    last = play(10, shift(1, 300), reference=wanting(100 * SHIFT))[-1]
    assert last.verdicts[0].outcome == "differs"
    assert np.linalg.norm(last.remainder) < 1.3 * np.linalg.norm(SHIFT)


def test_more_of_the_same_earns_nothing():
    def alter(updates, _generator):
        updates += 5 * SHIFT
        updates[0] += 2 * updates[1:].mean((0, 1))

    assert share_flagging(play(10, alter, reference=lambda mean: Bowl(3 * (mean + 5 * SHIFT), 30)), [0]) == 1


def test_a_cleared_site_that_turns_is_dropped_again():
    signs = iter([1] * 10 + [-1] * 10)
    screenings = play(10, lambda *round_: shift(1, 8 * next(signs))(*round_), reference=wanting(3 * SHIFT))
    assert share_flagging(screenings[:10], [0]) == 0
    assert share_flagging(screenings[12:], [0]) == 1


def test_a_cleared_site_stays_once_the_model_has_what_it_lacked():
    wants = iter([3] * 5 + [0.4] * 25)
    screenings = play(10, shift(1, 8), rounds=30, reference=lambda mean: Bowl(mean + next(wants) * SHIFT, 6))
    assert screenings[-1].verdicts[0].credit < 2
    assert share_flagging(screenings, [0]) == 0


def test_a_site_within_the_honest_spread_is_dropped_if_it_does_harm():
    assert share_flagging(play(12, shift(1, 3), bias=0.7, reference=wanting(0 * SHIFT, scatter=30))) == 0
    screenings = play(12, shift(1, 3), bias=0.7, reference=wanting(-SHIFT))
    assert {tuple(flagged_rows(screening)) for screening in screenings[3:]} == {(0,)}
    assert "makes the model worse" in screenings[-1].verdicts[0].reason


def test_it_stays_out_when_its_harm_has_faded_and_returns_when_it_helps():
    statistics = iter([-8] * 8 + [1] * 15 + [8] * 5)
    screenings = play(12, shift(1, 3), rounds=28, bias=0.7, reference=lambda _: Slope(next(statistics)))
    assert share_flagging(screenings[3:23], [0]) == 1
    assert screenings[22].verdicts[0].credit == screenings[7].verdicts[0].credit
    assert not flagged_rows(screenings[-1])


def test_one_of_the_crowd_is_kept_although_it_is_the_least_like_the_trusted_samples():
    screenings = play(12, shift(1, 1.2), bias=0.7, rounds=30, reference=wanting(-3 * SHIFT))
    assert screenings[-1].verdicts[0].credit < -3
    assert share_flagging(screenings) == 0


def test_near_colluders_that_keep_pulling_against_the_rest_are_heard_and_dropped():
    def alter(updates, _generator):
        updates += 4 * SHIFT
        updates[:4] -= 0.25 * SHIFT

    screenings = play(20, alter, bias=0.7, rounds=30, reference=wanting(20 * SHIFT))
    assert np.mean([[v.outcome == "flagged" for v in each.verdicts[:4]] for each in screenings[10:]]) > 0.6


def test_like_sites_are_dropped_as_colluders_only_where_they_could_be_cleared():
    assert share_flagging(play(20, shift(4, 2.2), bias=0.7)) == 0
    assert (
        share_flagging(play(20, shift(4, 2.2), bias=0.7, reference=wanting(0 * SHIFT, scatter=30))[2:], range(4)) == 1
    )
    assert share_flagging(play(20, shift(4, 2.2), bias=0.7, reference=wanting(3 * SHIFT))[2:]) == 0


def test_an_update_that_makes_the_loss_undefined_does_harm():
    class Cliff(Bowl):
        def losses(self, step):
            return super().losses(step) * (np.nan if step @ SHIFT > 0.6 * SHIFT @ SHIFT else 1)

    verdict = play(10, shift(1, 9), reference=lambda mean: Cliff(mean + 3 * SHIFT))[-1].verdicts[0]
    assert (verdict.outcome, verdict.credit < -3) == ("flagged", True)


@pytest.mark.parametrize(("alter", "bias", "most"), [(None, 0, 1), (None, 2, 2), (shift(8, 9), 2, 7)])
def test_a_round_takes_few_passes_over_the_trusted_samples(alter, bias, most):
    passes = []
    play(20, alter, bias=bias, reference=wanting(0 * SHIFT, scatter=30, passes=passes))
    assert len(passes) <= 20 * most


def test_a_site_that_is_far_in_some_rounds_only_stays_cleared():
    lengths, wants = iter([9] * 5 + [1, 9] * 8), iter([3] * 5 + [0.4] * 16)

    def alter(updates, _generator):
        updates[0] += next(lengths) * SHIFT

    screenings = play(10, alter, rounds=21, bias=0.7, reference=lambda mean: Bowl(mean + next(wants) * SHIFT, 6))
    assert screenings[-1].verdicts[0].credit < 3
    assert share_flagging(screenings, [0]) == 0


@pytest.mark.parametrize(("bias", "length", "dropped"), [(0.7, 3, 0), (3, 8, 1)])
def test_less_harm_settles_the_case_of_a_site_that_is_far_out_of_the_noise(bias, length, dropped):
    assert share_flagging(play(12, shift(1, length), bias=bias, reference=lambda _: Slope(-2.5))[10:], [0]) == dropped


def test_the_harm_adds_to_the_score():
    mild, grave = (play(12, shift(1, 3), bias=0.7, reference=lambda _, t=t: Slope(t))[-1].verdicts[0] for t in (-4, -9))
    assert grave.credit < mild.credit - 2
    assert grave.score > mild.score + 2


def test_a_second_far_site_is_heard_against_the_first():
    first = play(10, shift(2, 8), rounds=1, reference=wanting(0.9 * SHIFT, scatter=1))[0]
    assert sorted(verdict.outcome for verdict in first.verdicts[:2]) == ["differs", "flagged"]
