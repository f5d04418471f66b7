import math

import pytest

from fedsieve_common.config.schema import Config
from fedsieve_server.rounds.participation import CohortSampler, Decision, RoundProgress, decide


def decision(valid=0, refused=0, working=0, lost=0, elapsed=0.0, quorum_took=None, **settings):
    config = Config(**{"task": "any", "rounds": 1, "workers": 10} | settings)
    return decide(RoundProgress(valid, refused, working, lost, elapsed, quorum_took), config)


@pytest.mark.parametrize(
    ("state", "expected"),
    [
        ({"valid": 10, "quorum_took": 1}, Decision("close")),
        ({"valid": 5, "refused": 2, "quorum_took": 1}, Decision("close")),
        ({"valid": 9, "working": 1, "elapsed": 11, "quorum_took": 1}, Decision("wait", 20)),
        ({"valid": 9, "working": 1, "elapsed": 31, "quorum_took": 1}, Decision("close")),
        ({"valid": 9, "working": 1, "elapsed": 700, "quorum_took": 600}, Decision("wait", 1100)),
        ({"valid": 9, "working": 1, "elapsed": 5, "quorum_took": 1, "deadline": 5}, Decision("close")),
        ({"valid": 4, "working": 6, "elapsed": 9999}, Decision("wait", math.inf)),
        ({"valid": 2, "working": 1}, Decision("wait", math.inf, ask_more=2)),
        (
            {"valid": 1, "working": 3, "elapsed": 6, "per_round": 4, "deadline": 5},
            Decision("wait", math.inf, ask_more=2),
        ),
        ({"refused": 5, "working": 5}, Decision("wait", math.inf)),
        ({"refused": 4, "lost": 2, "working": 4}, Decision("fail")),
        ({"refused": 21, "workers": 2000, "per_round": 4}, Decision("fail")),
    ],
)
def test_decisions(state, expected):
    assert decision(**state) == expected


def test_cohorts_are_even_and_do_not_depend_on_the_order_of_joining():
    idle = {f"w{site}": site for site in range(20)}
    cohorts = [CohortSampler(3).pick(number, idle, 5, 3) for number in range(400)]
    assert cohorts == [CohortSampler(3).pick(number, dict(reversed(idle.items())), 5, 3) for number in range(400)]
    counts = [sum(name in cohort for cohort in cohorts) for name in idle]
    assert 70 < min(counts) <= max(counts) < 130


def test_a_worker_that_keeps_missing_deadlines_sits_out_unless_the_quorum_needs_it():
    selection, idle, asked = CohortSampler(0), {"a": 0, "b": 1, "slow": 2}, 0
    for number in range(1, 201):
        cohort = selection.pick(number, idle, 3, 2)
        asked += "slow" in cohort
        selection.note(number, {"a", "b"}, {"slow"} & set(cohort))
    assert 3 < asked < 10
    assert "slow" in selection.pick(201, idle, 3, 3)
