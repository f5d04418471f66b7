from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
import torch
from torch import nn

import fedsieve
from fedsieve_common.codecs.interface import make_codec
from fedsieve_common.config.schema import Compression, Training
from fedsieve_server.rounds.rate_control import FREE_COST, RateControl, StepEnergy, agreed_cost
from tests.support import toy
from tests.support.stage import asynchronous, staged

WIDE = replace(toy.task, model=lambda: toy.mlp(3000))
QUIET = {"workers": 4, "processes": 1, "progress": False}
UNSCREENED = {"detection": {"method": "none"}}


def rates(history, field):
    return [record["rate"][field] for record in history]


def quadratic(model, batch):
    """Noise of variance v on each of 40,000 weights raises it by 40,000 v."""
    return 1000 + sum((each - 0.01).square().sum() for each in model.parameters())


def flat_model():
    return nn.ParameterList([torch.zeros(40_000)])


@pytest.mark.parametrize("test_data", [lambda: toy.blobs(9), None], ids=["at the coordinator", "at the sites"])
def test_the_measure_is_the_curvature_of_the_loss(test_data):
    task = fedsieve.Task(model=flat_model, data=toy.task.data, test_data=test_data, loss=quadratic)
    (record,) = fedsieve.simulate(task, rounds=1, training={"lr": 1e-3}, **QUIET).history
    assert record["rate"]["measured"]
    assert record["rate"]["sensitivity"] == pytest.approx(40_000 / 1004, rel=0.01)


def test_the_reported_cost_is_what_the_noise_did():
    task = fedsieve.Task(model=flat_model, data=toy.task.data, loss=quadratic)
    settings = {"rounds": 1, "training": {"lr": 0.5, "steps": 1}, "compression": {"ratio": 256}, **UNSCREENED}
    result = fedsieve.simulate(task, **settings, **QUIET)  # one exact step would reach the least loss, 1000
    rise = quadratic(result.model, None).item() / 1000 - 1
    assert result.history[0]["rate"]["cost"] == pytest.approx(rise, rel=0.2)
    assert "costs accuracy" in result.history[0]["warning"]


def test_small_steps_earn_a_high_ratio_and_large_ones_a_low_one():
    small, large = (
        fedsieve.simulate(WIDE, rounds=6, training={"optimizer": "adam", "lr": lr, "steps": 3}, **QUIET).history
        for lr in (1e-5, 1e-2)
    )
    assert rates(small, "ratio")[-1] > 600
    assert max(rates(large, "ratio")) < 100
    assert not any("warning" in record for record in small + large)


def noisy_train(model, batches):
    """As DP-SGD does, with more noise than gradient."""
    for inputs, labels in batches:
        model.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        with torch.no_grad():
            for each in model.parameters():
                each -= batches.lr * (each.grad + 0.2 * torch.randn_like(each))


def test_noisy_gradients_lose_nothing_where_a_held_ratio_is_ruined():
    task = replace(WIDE, train=noisy_train)
    plain, steered, held = (
        fedsieve.simulate(task, rounds=4, compression=compression, **UNSCREENED, **QUIET)
        for compression in ({"scheme": "none"}, {}, {"ratio": 256})
    )
    assert steered.metrics["loss"] < 1.1 * plain.metrics["loss"]
    assert held.metrics["loss"] > 2 * plain.metrics["loss"]
    assert len(set(rates(held.history, "ratio"))) == 1
    assert min(rates(held.history, "cost")) > 10 * FREE_COST


@asynchronous
async def test_a_round_that_would_be_ruined_is_played_again_over_the_wire(tmp_path):
    task = replace(WIDE, train=noisy_train, test_data=None)
    settings = {"workers": 3, "rounds": 3, "training": {"steps": 10}}
    async with staged(tmp_path, task, **settings) as stage:
        stage.join_honest(3)
        history = await stage.finished()
    assert history[0]["rate"]["ratio"] < 32
    assert not any(record["refused"] or record["bytes"]["model_down"] for record in history)
    assert {worker.trainer.replica.digest() for worker in stage.workers.values()} == {stage.replica.digest()}


@pytest.mark.parametrize("task", [WIDE, replace(WIDE, test_data=None), replace(WIDE, train=noisy_train)])
def test_a_resumed_run_takes_the_same_path(tmp_path, task):
    settings = {"training": {"steps": 5}, **QUIET}
    whole = fedsieve.simulate(task, rounds=10, **settings).history
    for rounds in (1, 5, 10):
        resumed = fedsieve.simulate(task, out=tmp_path, rounds=rounds, **settings).history
    assert [(each["digest"], each["rate"]) for each in resumed] == [(each["digest"], each["rate"]) for each in whole]
    assert len(set(rates(whole, "ratio"))) > 1


@pytest.mark.parametrize("lie", [-1e6, 0.0, 1e6, None])
@pytest.mark.parametrize(("honest", "liars"), [([2.0, 3.0], 1), ([2.0, 3.0, 2.5], 1), ([2.0, 3.0, 2.5], 2)])
def test_a_minority_cannot_move_the_cost_out_of_the_honest_range(honest, liars, lie):
    assert 2 <= agreed_cost(honest + [lie] * liars) <= 3


def test_a_minority_is_not_heard_where_the_rest_cannot_measure():
    assert agreed_cost([None, None, 0.0]) is None


@asynchronous
async def test_a_site_that_lies_about_the_cost_does_not_steer(tmp_path):
    task = fedsieve.Task(model=flat_model, data=toy.task.data, loss=quadratic)
    async with staged(tmp_path, task, workers=3, rounds=1, training={"lr": 1e-3, "steps": 1}) as stage:
        stage.join_honest(2)
        liar = await stage.scripted("liar")
        while update := await liar.next_update():
            await liar.send(replace(update, noise_cost=1e5))
        (record,) = await stage.finished()
    assert record["rate"]["sensitivity"] == pytest.approx(40_000 / 1004, rel=0.01)


def test_a_task_without_a_loss_trains_and_says_that_its_cost_is_an_estimate():
    def train(model, batches):
        model[0].data += 1e-4

    task = fedsieve.Task(model=flat_model, data=toy.task.data, train=train)
    assert rates(fedsieve.simulate(task, rounds=2, **QUIET).history, "measured") == [False, False]


@pytest.mark.filterwarnings("ignore:Secure RNG turned off", "ignore:Full backward hook is firing")
def test_a_site_that_trains_under_opacus_reports_nothing_of_its_loss():
    from opacus import PrivacyEngine

    def train(model, batches):
        private, optimizer, loader = PrivacyEngine().make_private(
            module=model, optimizer=batches.optimizer, data_loader=batches, noise_multiplier=1, max_grad_norm=1
        )
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(private(inputs), labels).backward()
            optimizer.step()
        private.to_standard_module()

    for loop, measured in ((train, False), (None, True)):
        history = fedsieve.simulate(replace(toy.task, train=loop, test_data=None), rounds=2, **QUIET).history
        assert rates(history, "measured") == [measured] * 2


def test_the_ratio_comes_back_from_float32():
    rate = make_codec(Compression(), [(100, 100)]).rate
    control, plan, record = (
        RateControl(rate, [(100, 100)], np.ones(10_000, np.float32), Training()),
        rate.first_plan,
        None,
    )
    ratios = []
    for energy in [1e12] + [1e-9] * 12:
        plan, record = control.steer(plan, StepEnergy(energy, energy), 1.0, record, 1)
        ratios.append(rate.distortion(plan).ratio)
    assert (ratios[0], ratios[-1]) == (1, rate.distortion(rate.plans[0]).ratio)
    assert all(later < 4.2 * earlier for earlier, later in pairwise(ratios[1:]))


@pytest.mark.parametrize("test_data", [lambda: toy.blobs(9), None], ids=["at the coordinator", "at the sites"])
def test_every_loss_of_a_measure_is_taken_in_evaluation_mode(test_data):
    def loss(model, batch):
        return quadratic(model, batch) + 100 * model.training  # as dropout would

    task = fedsieve.Task(model=flat_model, data=toy.task.data, test_data=test_data, loss=loss)
    (record,) = fedsieve.simulate(task, rounds=1, training={"lr": 1e-3}, **QUIET).history
    assert record["rate"]["sensitivity"] == pytest.approx(40_000 / 1004, rel=0.01)
