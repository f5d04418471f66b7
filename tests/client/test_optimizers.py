from dataclasses import replace

import numpy as np
import pytest
import torch

from fedsieve_client.optimizers import KeptStates
from fedsieve_client.training import Trainer
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.schema import Config
from fedsieve_common.messages import Job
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


@pytest.mark.filterwarnings("ignore:Secure RNG turned off", "ignore:Full backward hook is firing")
@pytest.mark.parametrize("optimizer", ["sgd", "adam"])
def test_a_split_round_under_opacus_has_as_much_noise_as_a_whole_one(optimizer):
    from opacus import PrivacyEngine

    def train(model, batches):
        private, stepper, loader = PrivacyEngine().make_private(
            module=model, optimizer=batches.optimizer, data_loader=batches, noise_multiplier=100, max_grad_norm=1
        )
        for inputs, labels in loader:
            stepper.zero_grad()
            torch.nn.functional.cross_entropy(private(inputs), labels).backward()
            stepper.step()

    config = Config(task="toy", rounds=1, workers=1, training={"steps": 3, "optimizer": optimizer, "lr": 1e-3})
    trainer = Trainer(replace(toy.task, train=train), config.for_workers())

    def length(parts):
        deltas = trainer.train(Job(1, RoundKey(0, b""), 0, parts), trainer.load_site(0))
        return np.linalg.norm(np.mean([delta.weights.copy() for delta in deltas], axis=0))

    assert length(2) == pytest.approx(length(1), rel=0.1)
