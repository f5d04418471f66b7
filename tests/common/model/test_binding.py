import numpy as np
import pytest
import torch
from torch import nn

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import TaskError
from fedsieve_common.model.binding import Binding

SETTINGS = Config(task="any", rounds=1, workers=1).for_workers()


def convolution():
    return nn.Sequential(nn.Conv2d(2, 3, 2), nn.BatchNorm2d(3))


@pytest.mark.parametrize(
    "change", [{}, {"dtype": torch.float64}, {"dtype": torch.bfloat16}, {"memory_format": torch.channels_last}]
)
def test_a_delta_is_what_changed_and_loading_undoes_it(change):
    model = convolution().to(**change)
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    binding = Binding(model, SETTINGS)
    binding.load()
    with torch.no_grad():
        model[0].weight[1, 0, 1, 0] += 2
        model[1].bias.data = model[1].bias + 1
        model[1].running_mean += 0.5
        model[1].num_batches_tracked = model[1].num_batches_tracked + 3
    delta = binding.delta()
    expected = np.zeros(33)
    expected[10], expected[30:] = 2, 1
    np.testing.assert_allclose(delta.weights, expected, atol=0.01)
    assert delta.buffers.tolist() == [0.5] * 3 + [0] * 3 and delta.counters.tolist() == [3]
    binding.load()
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0, check_stride=False)


def test_rounding_to_a_narrow_dtype_is_not_an_update():
    binding = Binding(nn.Linear(4, 4).bfloat16(), SETTINGS)
    binding.replica.weights += 1e-5
    binding.load()
    assert not binding.delta().weights.any()


def test_nor_is_rounding_a_buffer():
    binding = Binding(convolution().bfloat16(), SETTINGS)
    binding.replica.buffers += 1e-3
    binding.load()
    assert not binding.delta().buffers.any()


def test_a_stepper_keeps_steps_that_the_dtype_cannot_hold_and_direct_edits_too():
    model = nn.Linear(2, 1, bias=False).bfloat16()
    nn.init.ones_(model.weight)
    binding = Binding(model, SETTINGS)
    binding.load()
    stepper = binding.stepper(lambda parameters: torch.optim.SGD(parameters, 1e-4))
    for _ in range(100):
        model.weight.grad = torch.ones_like(model.weight)
        stepper.step()
    assert model.weight.max() < 1
    model.weight.data[0, 1] -= 0.25
    np.testing.assert_allclose(binding.delta().weights, [-0.01, -0.26], rtol=1e-3)


def test_an_infinite_mask_is_no_change():
    model = nn.Linear(2, 2)
    model.register_buffer("mask", torch.tensor([0, -torch.inf]))
    binding = Binding(model, SETTINGS)
    binding.load()
    assert binding.delta().buffers.tolist() == [0, 0]


def test_frozen_tensors_copy_between_models_bit_for_bit():
    first, second = (
        Binding(nn.Sequential(nn.Linear(3, 3).half().requires_grad_(False), nn.Linear(3, 3)), SETTINGS) for _ in "ab"
    )
    assert first.frozen_digest() != second.frozen_digest()
    second.load_frozen(b"".join(first.frozen_sections()))
    assert torch.equal(first.model[0].weight, second.model[0].weight)
    assert first.frozen_digest() == second.frozen_digest()


def test_weights_tied_only_by_their_memory_are_refused():
    model = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2))
    model[1].weight.data = model[0].weight.data
    with pytest.raises(TaskError, match="share memory"):
        Binding(model, SETTINGS)
