import pytest
import torch

from fedsieve_client.optimizers import KeptStates
from tests.support import toy
from tests.support.own_model import simulate


def adam(mean, square):
    state = {"step": torch.tensor(7.0), "exp_avg": torch.tensor([mean]), "exp_avg_sq": torch.tensor([square])}
    return {"Adam 0": {"state": {0: state}, "param_groups": [{"params": [0]}]}}


def test_halves_merge_into_the_state_of_whole_batches_and_part_again_as_they_were():
    merged = KeptStates().after([adam(1.0, 6.0), adam(3.0, 10.0)])
    torch.testing.assert_close(merged.for_part(0, 1), adam(2.0, 4.0))
    later = merged.after([adam(10.0, 1.0)])
    torch.testing.assert_close([later.for_part(part, 2) for part in range(2)], [adam(9.0, 2.0), adam(11.0, 2.0)])


def test_a_scheduler_runs_on_through_split_rounds_and_whole_ones():
    history = simulate(toy.remembering, rounds=12).history
    sites = [record["sites"]["worker-0"] for record in history]
    assert {each["calls"] % 1 for each in sites} == {0, 0.5}
    assert [each["lr"] for each in sites] == pytest.approx([0.01 * 0.999 ** (5 * n) for n in range(1, 13)], rel=1e-4)
