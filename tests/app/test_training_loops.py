"""What a task's loop, optimizer and data ask for is used, or refused by name."""

from dataclasses import replace

import pytest
import torch
from torch import nn

import fedsieve
from fedsieve import FedsieveError
from tests.support import toy
from tests.support.own_model import same_weights, simulate
from tests.support.toy import blobs, mlp

PLAIN = {"compression": {"scheme": "none"}, "detection": {"method": "none"}}


def vector(model):
    return torch.cat([each.detach().float().flatten() for each in model.parameters()])


def test_generators_serve_as_streams_and_a_resumed_run_reads_on_from_the_same_place(tmp_path):
    def records(seed):
        yield from blobs(seed, 350)

    task = fedsieve.Task(mlp, lambda site: records(site.index), test_data=lambda: records(1000))
    simulate(task, rounds=2, out=tmp_path)
    resumed = simulate(task, out=tmp_path)
    assert resumed.metrics["accuracy"] > 0.9
    assert same_weights(resumed.model, simulate(task).model)


def test_params_reach_the_model_the_data_and_the_loop_and_what_train_returns_is_recorded():
    task = fedsieve.Task(
        model=lambda params: mlp(params["hidden"]),
        data=lambda site: blobs(site.index, site.params["size"]),
        train=lambda model, batches: {"seen": len(batches.samples) + batches.site.params["size"] * batches.site.index},
    )
    result = simulate(task, params={"hidden": 7, "size": 30})
    assert result.model[0].out_features == 7
    assert result.history[-1]["sites"] == {f"worker-{site}": {"seen": 30 + 30 * site} for site in range(3)}


def test_validation_data_is_used_beside_evaluate():
    task = replace(toy.task, evaluate=lambda model: {"own": 1.0}, validation_data=lambda site: blobs(50 + site.index))
    metrics = simulate(task).metrics
    assert metrics["own"] == 1 and metrics["validation_accuracy"] > 0.9


def test_an_edited_task_object_is_refused_on_a_finished_run(tmp_path):
    def task(scale):
        return replace(toy.task, loss=lambda model, batch: scale * model(batch[0]).square().mean())

    first = simulate(task(1), out=tmp_path)
    assert same_weights(simulate(task(1), out=tmp_path).model, first.model)
    with pytest.raises(FedsieveError, match="task"):
        simulate(task(2), out=tmp_path)


def test_adam_takes_the_same_step_in_bfloat16_and_channels_last():
    def change(convert):
        def build():
            torch.manual_seed(0)
            return convert(nn.Conv2d(4, 4, 2).bfloat16().float())

        def loss(model, batch):
            images = batch[0].view(-1, 4, 2, 2).to(model.weight.dtype)
            return nn.functional.cross_entropy(model(images).flatten(1).float(), batch[1])

        task = fedsieve.Task(build, toy.task.data, loss=loss)
        return vector(simulate(task, rounds=2, training={"optimizer": "adam", "lr": 0.01}, **PLAIN).model) - vector(
            build()
        )

    narrow = change(lambda net: net.to(torch.bfloat16, memory_format=torch.channels_last))
    assert torch.cosine_similarity(narrow, change(lambda net: net), 0) > 0.99


def test_fedprox_holds_under_a_grad_scaler():
    def trained(proximal, scaled):
        def train(model, batches):
            optimizer, scaler = batches.optimizer, batches.keep(torch.amp.GradScaler("cpu", enabled=scaled))
            for inputs, labels in batches:
                optimizer.zero_grad()
                scaler.scale(nn.functional.cross_entropy(model(inputs), labels)).backward()
                scaler.step(optimizer)
                scaler.update()

        return vector(simulate(replace(toy.task, train=train), training={"proximal": proximal}, **PLAIN).model)

    torch.testing.assert_close(trained(3, scaled=True), trained(3, scaled=False))
    assert not torch.allclose(trained(3, scaled=True), trained(0, scaled=True), atol=0.01)


@pytest.mark.parametrize("method", ["median", "trimmed-mean"])
@pytest.mark.parametrize("scheme", ["sketch", "low-rank", "mask"])
def test_a_coordinate_wise_rule_is_refused_with_codecs_whose_workers_send_different_coordinates(method, scheme):
    with pytest.raises(FedsieveError, match=f"{method}.*{scheme}"):
        simulate(toy.task, detection={"method": method}, compression={"scheme": scheme})


@pytest.mark.parametrize(("trusted", "weight"), [([], 40), (["worker-2"], 1000)])
def test_a_claimed_size_counts_up_to_four_times_the_median_unless_the_site_is_trusted(trusted, weight):
    def train(model, batches):
        model.bias.data += batches.site.index == 2

    def model():
        return nn.Linear(1, 1).apply(lambda layer: nn.init.zeros_(layer.bias))

    task = fedsieve.Task(model, lambda site: blobs(0, 1000 if site.index == 2 else 10), train=train)
    detection = {"method": "none", "trusted": trusted}
    result = simulate(task, rounds=1, weighting="samples", compression={"scheme": "none"}, detection=detection)
    assert result.model.bias.item() == pytest.approx(weight / (weight + 20))
    assert ("worker-2 counted as 4 times the median" in result.history[0]["note"]) == (not trusted)


@pytest.fixture
def lightning_module():
    import lightning

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = mlp()

        def forward(self, inputs):
            return self.net(inputs)

        def training_step(self, batch, index):
            self.log("loss", loss := nn.functional.cross_entropy(self(batch[0]), batch[1]))
            return loss

        def configure_optimizers(self):
            return torch.optim.RMSprop(self.parameters(), 0.003)

    return Module


def test_a_lightning_module_s_step_and_optimizer_are_used(lightning_module):
    settings = {"rounds": 3, "workers": 3, "processes": 1, "progress": False}
    own = fedsieve.simulate(replace(toy.task, model=lightning_module), **settings)
    plain = fedsieve.simulate(replace(toy.task, optimizer=lambda each, _: torch.optim.RMSprop(each, 0.003)), **settings)
    assert same_weights(own.model.net, plain.model)


def test_what_the_built_in_loop_would_ignore_of_a_lightning_module_is_refused(lightning_module):
    class Hooked(lightning_module):
        def on_before_optimizer_step(self, optimizer):
            pass

    with pytest.raises(FedsieveError, match=r"configure_optimizers\(\) conflicts with training\.lr"):
        simulate(replace(toy.task, model=lightning_module))
    with pytest.raises(FedsieveError, match="on_before_optimizer_step"):
        simulate(replace(toy.task, model=Hooked))
