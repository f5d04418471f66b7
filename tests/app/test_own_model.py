"""Each hook of a Task, through `fedsieve.simulate`."""

from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import TensorDataset

from fedsieve import Task
from fedsieve_common.errors import ConfigError
from tests.support.own_model import same_weights, simulate
from tests.support.toy import blobs, mlp, task


def test_the_result_is_the_saved_file_and_loads_into_the_plain_model(tmp_path):
    result = simulate(task, out=tmp_path, detection={"reference_samples": 0})
    plain = mlp()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    inputs, labels = blobs(1000).tensors
    assert same_weights(plain, result.model)
    assert result.metrics["accuracy"] == pytest.approx((plain(inputs).argmax(1) == labels).float().mean().item())
    assert result.metrics["loss"] == pytest.approx(cross_entropy(plain(inputs), labels).item(), rel=1e-5)
    assert result.metrics["accuracy"] > 0.9


class TakesKeywords(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = mlp()

    def forward(self, features, labels):
        logits = self.body(features)
        return {"loss": cross_entropy(logits, labels), "logits": logits}


def as_dicts(dataset):
    return [{"features": features, "labels": label} for features, label in dataset]


def test_dict_batches_train_as_pairs_do():
    keyed = Task(TakesKeywords, lambda site: as_dicts(blobs(site.index)), lambda: as_dicts(blobs(1000)))
    assert simulate(keyed).metrics == pytest.approx(simulate(task).metrics)


def test_a_collate_function_pads_sequences():
    def sentences(seed):
        generator = torch.Generator().manual_seed(seed)
        return [(torch.randint(1, 6, (2 + i % 5,), generator=generator) + 5 * (i % 2), i % 2) for i in range(40)]

    def collate(samples):
        tokens, labels = zip(*samples, strict=True)
        return pad_sequence(tokens, batch_first=True), torch.tensor(labels)

    def model():
        return nn.Sequential(nn.EmbeddingBag(11, 16, padding_idx=0), nn.Linear(16, 2))

    padded = Task(model, lambda site: sentences(site.index), lambda: sentences(99), collate=collate)
    assert simulate(padded, training={"lr": 0.5}).metrics["accuracy"] > 0.95


def test_regression_with_its_own_loss_and_metrics():
    slopes = torch.tensor([[2.0], [-1.0], [0.5]])

    def line(seed):
        inputs = torch.randn(150, 3, generator=torch.Generator().manual_seed(seed))
        return inputs, inputs @ slopes + 1

    regression = Task(
        lambda: nn.Linear(3, 1),
        lambda site: line(site.index),
        lambda: line(99),
        loss=lambda model, batch: mse_loss(model(batch[0]), batch[1]),
        metrics=lambda model, batch: {"mae": (model(batch[0]) - batch[1]).abs().mean()},
    )
    result = simulate(regression, rounds=10)
    inputs, targets = line(99)
    assert result.metrics.keys() == {"loss", "mae"}
    assert result.metrics["mae"] == pytest.approx((result.model(inputs) - targets).abs().mean().item(), abs=1e-6)
    assert torch.allclose(result.model.weight, slopes.T, atol=0.02)


def test_a_task_s_optimizer_is_used():
    only_biases = replace(task, optimizer=lambda parameters, lr: torch.optim.SGD(parameters[1::2], lr))
    once, twice = (simulate(only_biases, rounds=rounds, compression={"scheme": "none"}).model for rounds in (1, 2))
    assert torch.equal(once[0].weight, twice[0].weight)
    assert not torch.equal(once[0].bias, twice[0].bias)


def own_loop(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), batches.lr)
    for inputs, labels in batches:
        optimizer.zero_grad()
        cross_entropy(model(inputs), labels).backward()
        optimizer.step()


def test_a_task_s_own_loop_gives_what_the_built_in_one_does():
    assert same_weights(simulate(replace(task, train=own_loop)).model, simulate(task).model)


def test_a_task_with_its_own_loop_and_metrics_needs_no_loss():
    def rebuild(model, batches):
        optimizer = torch.optim.SGD(model.parameters(), batches.lr)
        for batch in batches:
            optimizer.zero_grad()
            mse_loss(model(batch), batch).backward()
            optimizer.step()

    autoencoder = Task(
        lambda: nn.Linear(16, 16),
        lambda site: blobs(site.index).tensors[0],
        lambda: blobs(99).tensors[0],
        train=rebuild,
        metrics=lambda model, batch: {"error": mse_loss(model(batch), batch)},
    )
    history = simulate(autoencoder).history
    assert history[-1]["metrics"].keys() == {"error"}
    assert history[-1]["metrics"]["error"] < 0.8 * history[0]["metrics"]["error"]


@pytest.mark.parametrize(
    ("name", "own", "rates"),
    [
        ("constant", None, [1, 1, 1, 1]),
        ("linear", None, [1, 0.75, 0.5, 0.25]),
        ("cosine", None, [1, 0.85355, 0.5, 0.14645]),
        ("constant", lambda round, rounds: round / rounds, [0.25, 0.5, 0.75, 1]),
    ],
)
def test_schedules_run_over_the_rounds(name, own, rates):
    seen = {}
    watched = replace(task, schedule=own, train=lambda model, batches: seen.update({batches.round: batches.lr}))
    simulate(watched, rounds=4, training={"lr": 1, "schedule": name})
    assert [seen[number] for number in (1, 2, 3, 4)] == pytest.approx(rates, abs=1e-5)


def test_evaluate_replaces_the_test_and_runs_every_so_often():
    judged = replace(task, evaluate=lambda model: {"norm": model[0].weight.norm(), "training": model.training})
    result = simulate(judged, rounds=5, evaluate_every=2)
    assert [record["round"] for record in result.history if record["metrics"]] == [2, 4, 5]
    assert result.metrics == {"norm": pytest.approx(result.model[0].weight.norm().item()), "training": 0}


@pytest.mark.parametrize("start", ["first", "first/model.safetensors", "weights.pt"])
def test_start_from_saved_weights(tmp_path, start):
    first = simulate(task, out=tmp_path / "first")
    torch.save(first.model.state_dict(), tmp_path / "weights.pt")
    second = simulate(task, rounds=1, start_from=tmp_path / start, training={"lr": 1e-9})
    assert second.metrics == pytest.approx(first.metrics, rel=1e-4)
    assert second.summary["bytes"]["model_down"] > 0 == first.summary["bytes"]["model_down"]


def test_a_device_is_used_or_refused_by_name():
    assert same_weights(simulate(task, device="cpu:0").model, simulate(task).model)
    for device in ("cuda:99", "gpu", "meta"):
        with pytest.raises(ConfigError, match=f'device = "{device}" is not usable'):
            simulate(task, device=device)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_on_a_gpu():
    result = simulate(task, device="cuda")
    assert result.model[0].weight.is_cuda
    assert result.metrics["accuracy"] > 0.9


def test_sites_evaluate_the_final_model_and_a_liar_cannot_move_the_figure():
    def held_out(site):
        inputs, labels = blobs(50 + site.index).tensors
        return TensorDataset(inputs * (1e6 if site.index == 0 else 1), (labels + (site.index == 0)) % 4)

    result = simulate(replace(task, test_data=None, validation_data=held_out), workers=5)
    losses = [cross_entropy(result.model(blobs(50 + i).tensors[0]), blobs(50 + i).tensors[1]) for i in range(1, 5)]
    assert result.metrics["loss"] == pytest.approx(sorted(losses)[2].item(), rel=1e-5)
    assert result.metrics["accuracy"] > 0.9
    assert result.history[-1]["metrics"] == result.metrics


@pytest.mark.parametrize("nothing", [None, []])
def test_a_site_with_nothing_held_out_still_trains(nothing):
    uneven = replace(task, test_data=None, validation_data=lambda site: blobs(50) if site.index else nothing)
    result = simulate(uneven)
    assert len(result.history[-1]["workers"]) == 3
    assert result.metrics["accuracy"] > 0.9


def test_a_model_that_exists_already_can_be_handed_over():
    model = mlp()
    assert simulate(replace(task, model=lambda: model)).metrics["accuracy"] > 0.9
    inputs, labels = blobs(1000).tensors
    assert (model(inputs).argmax(1) == labels).float().mean() > 0.9
