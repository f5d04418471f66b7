"""No tensor that training changes is lost, and nothing else changes the model."""

from copy import deepcopy
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file
from torch import nn

import fedsieve
from fedsieve import FedsieveError
from fedsieve_common.model.user_code import build_model
from tests.support import toy
from tests.support.own_model import same_weights, simulate
from tests.support.toy import blobs, mlp

TEST = blobs(1000).tensors


def accuracy(model, labels=TEST[1]):
    return (model(TEST[0]).argmax(1) == labels).float().mean().item()


def sgd(model, batches):
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


class Taught(nn.Module):
    def __init__(self):
        super().__init__()
        self.student = mlp()
        self.teacher = deepcopy(self.student).requires_grad_(False)


@pytest.mark.parametrize("through_data", [False, True])
def test_a_frozen_tensor_that_training_moves_is_refused_with_the_line_that_mends_it(through_data):
    def train(model, batches):
        sgd(model.student, batches)
        for slow, fast in zip(model.teacher.parameters(), model.student.parameters(), strict=True):
            (slow.data if through_data else slow).lerp_(fast.detach(), 0.7)

    task = fedsieve.Task(model=Taught, data=toy.task.data, train=train)
    with pytest.raises(FedsieveError, match=r'shared=\["teacher\.\*"\]'):
        simulate(task)
    assert accuracy(simulate(replace(task, shared=["teacher.*"])).model.teacher) > 0.9


def test_a_layer_that_training_unfreezes_or_adds_is_refused():
    def unfreeze(model, batches):
        sgd(model.requires_grad_(), batches)

    def grow(model, batches):
        sgd(model.append(nn.Linear(4, 4)), batches)

    frozen = replace(toy.task, model=lambda: nn.Sequential(nn.Linear(16, 16).requires_grad_(False), mlp()))
    with pytest.raises(FedsieveError, match=r"changed 0\.weight"):
        simulate(replace(frozen, train=unfreeze))
    with pytest.raises(FedsieveError, match=r"added or removed 3\.bias"):
        simulate(replace(toy.task, train=grow))


def test_a_loop_may_train_a_copy_and_return_it():
    def train(model, batches):
        sgd(trained := deepcopy(model), batches)
        return trained.state_dict()

    assert same_weights(simulate(replace(toy.task, train=train)).model, simulate(replace(toy.task, train=sgd)).model)


def test_personal_heads_stay_at_their_sites_and_are_saved(tmp_path):
    def relabelled(site, seed=0):
        inputs, labels = blobs(seed + site.index).tensors
        return inputs, (labels + site.index) % 4

    task = fedsieve.Task(mlp, relabelled, validation_data=lambda site: relabelled(site, 50), local=["2"])
    result = simulate(task, rounds=10, out=tmp_path)
    assert result.metrics["accuracy"] > 0.9
    for site in range(3):
        result.model.load_state_dict(load_file(tmp_path / f"local/worker-{site}.safetensors"), strict=False)
        assert accuracy(result.model, (TEST[1] + site) % 4) > 0.9


def test_fedbn_is_one_line():
    def shifted(site):
        inputs, labels = blobs(site.index).tensors
        return inputs + 10 * site.index, labels

    task = fedsieve.Task(lambda: nn.Sequential(nn.BatchNorm1d(16), mlp()), shifted, local=[nn.BatchNorm1d])
    means = [each["0.running_mean"].mean().item() for each in simulate(task, rounds=10).local.values()]
    assert means == pytest.approx([0, 10, 20], abs=0.6)


def test_a_pattern_that_matches_nothing_is_refused_with_the_nearest_names():
    with pytest.raises(FedsieveError, match=r"'2.wieght', which matches nothing.*2\.weight"):
        simulate(replace(toy.task, local=["2.wieght"]))


def spoil_layers(model):
    model[0], model[1] = nn.Identity(), nn.Identity()


SPOILERS = {
    "layers": spoil_layers,
    "dtype": lambda model: model.half(),
    "values": lambda model: [each.zero_() for each in model.state_dict().values()],
    "frozen": lambda model: model.requires_grad_(False),
    "hook": lambda model: model.register_forward_hook(lambda *_: torch.zeros(1, 4)),
    "attribute": lambda model: setattr(model[0], "momentum", 1.0),
}


@pytest.mark.parametrize("spoil", SPOILERS.values(), ids=SPOILERS)
def test_evaluation_cannot_change_the_model(spoil):
    def evaluate(model):
        score = accuracy(model)
        spoil(model)
        return {"accuracy": score}

    task = fedsieve.Task(lambda: nn.Sequential(nn.BatchNorm1d(16), mlp()), toy.task.data, evaluate=evaluate)
    spoilt, clean = simulate(task), simulate(replace(task, evaluate=lambda model: {"accuracy": accuracy(model)}))
    assert [each["metrics"] for each in spoilt.history] == [each["metrics"] for each in clean.history]
    assert same_weights(spoilt.model, clean.model)


@pytest.mark.parametrize("server", ["sgd", "momentum", "adam"])
def test_a_tensor_without_a_gradient_is_unchanged_bit_for_bit(server):
    def model():
        net = mlp()
        net[0].spare = nn.Parameter(torch.linspace(-1, 1, 5000))
        return net

    result = simulate(replace(toy.task, model=model), server={"optimizer": server})
    assert torch.equal(result.model[0].spare, torch.linspace(-1, 1, 5000))
    assert result.metrics["loss"] < result.history[0]["metrics"]["loss"]


def test_statistics_that_one_site_holds_are_averaged_and_not_voted_away():
    class Prototypes(nn.Linear):
        def __init__(self):
            super().__init__(16, 4)
            self.register_buffer("means", torch.zeros(4, 16))

    def train(model, batches):
        inputs, labels = map(torch.cat, zip(*batches, strict=True))
        model.means[batches.site.index] = inputs[labels == batches.site.index].mean(0)

    means = simulate(fedsieve.Task(Prototypes, toy.task.data, train=train), workers=4, rounds=12).model.means
    assert accuracy(lambda inputs: -torch.cdist(inputs, means)) > 0.9


@pytest.mark.filterwarnings("ignore")
def test_torch_s_quantization_aware_training():
    from torch.ao import quantization

    def model():
        net = nn.Sequential(quantization.QuantStub(), *mlp(), quantization.DeQuantStub())
        net.qconfig = quantization.get_default_qat_qconfig("x86")
        return quantization.prepare_qat(net)

    result = simulate(replace(toy.task, model=model))
    assert result.metrics["accuracy"] > 0.9
    assert result.model[1].weight_fake_quant.scale.shape == (64,)
    assert all(each.isfinite().all() for each in result.model.state_dict().values())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "wrap",
    [lambda net: torch.compile(net, backend="eager"), nn.DataParallel, lambda net: torch.jit._script.script(net)],
    ids=["compile", "DataParallel", "TorchScript"],
)
def test_a_wrapped_module_trains_and_saves_what_the_plain_one_loads(wrap, tmp_path):
    simulate(replace(toy.task, model=lambda: wrap(mlp())), out=tmp_path)
    plain = mlp()
    plain.load_state_dict(load_file(tmp_path / "model.safetensors"))
    assert accuracy(plain) > 0.9


class Labelled(nn.Linear):
    names = ("a", "b")

    def get_extra_state(self):
        return {"names": self.names}

    def set_extra_state(self, state):
        self.names = state["names"]


def test_extra_state_is_saved_where_the_plain_module_loads_it(tmp_path):
    simulate(replace(toy.task, model=lambda: Labelled(16, 4)), out=tmp_path)
    plain = Labelled(16, 4)
    plain.load_state_dict(torch.load(tmp_path / "model.pt"))
    assert accuracy(plain) > 0.9


def test_a_random_frozen_layer_resumes_where_the_cpu_draws_it_otherwise(tmp_path):
    def task(last_bit):
        def model():
            features = nn.Linear(16, 16).requires_grad_(False)
            features.weight += last_bit
            return nn.Sequential(features, mlp())

        return replace(toy.task, model=model)

    simulate(task(0), rounds=2, out=tmp_path)
    (tmp_path / "model.safetensors").unlink()  # as after a crash
    assert same_weights(simulate(task(1e-7), out=tmp_path).model, simulate(task(0)).model)


def test_a_model_that_placed_itself_is_not_moved():
    task = replace(toy.task, model=lambda: nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2, device="meta")))
    assert [layer.weight.device.type for layer in build_model(task, 0, "cpu")] == ["cpu", "meta"]
