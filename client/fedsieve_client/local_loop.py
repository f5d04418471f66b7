"""The steps that a worker takes when its task has no `train` of its own."""

import math
from typing import Any

import torch
from torch import Tensor

from fedsieve_common.config.training import Training
from fedsieve_common.model.binding import Binding
from fedsieve_common.model.objective import default_loss
from fedsieve_common.model.samples import Batches
from fedsieve_common.model.widening import Stepper
from fedsieve_common.task import Task

_NORMALISING = {"Adam", "AdamW", "Adamax", "NAdam", "SparseAdam", "RMSprop", "Adagrad"}


def learning_rate(task: Task, training: Training, round_number: int, rounds: int) -> float:
    own_factor = task.schedule(round_number, rounds) if task.schedule else 1
    return training.lr * training.pace(round_number, rounds) * own_factor


def take_steps(task: Task, training: Training, binding: Binding, batches: Batches, parts: int) -> None:
    def build(parameters: list[Any]) -> Stepper:
        optimizer = _fresh_optimizer(task, training, parameters, batches.lr)
        _make_up_for_split(optimizer, parts)
        return optimizer

    optimizer = binding.stepper(build)
    loss = task.loss or default_loss
    for batch in batches:
        loss(binding.model, batch).backward()
        optimizer.step()
        for parameter in binding.parameters:
            parameter.grad = None


def may_use_torch_optim(task: Task, training: Training) -> bool:
    plain = training.optimizer == "sgd" and not (training.momentum or training.weight_decay)
    return not plain or bool(task.optimizer or task.train)


def _fresh_optimizer(task: Task, training: Training, parameters: list[Any], lr: float) -> Stepper:
    if not may_use_torch_optim(task, training):
        return _PlainSgd(parameters, lr)
    if task.optimizer:
        return task.optimizer(list(parameters), lr)
    if training.optimizer == "adam":
        return torch.optim.AdamW(parameters, lr, weight_decay=training.weight_decay, fused=True)
    return torch.optim.SGD(parameters, lr, training.momentum, weight_decay=training.weight_decay, foreach=True)


def _make_up_for_split(optimizer: Stepper, parts: int) -> None:
    """Adam and its kin divide by the gradient's noise, which is √2 times larger in half a batch."""
    if any(kind.__name__ in _NORMALISING for kind in type(optimizer).__mro__):
        for group in getattr(optimizer, "param_groups", ()):
            group["lr"] = group["lr"] * math.sqrt(parts)


class _PlainSgd:
    """`torch.optim` takes a second to import, and on a small model its bookkeeping costs more than the step."""

    def __init__(self, parameters: list[Tensor], lr: float) -> None:
        self._parameters = parameters
        self._lr = lr

    def step(self) -> None:
        with torch.no_grad():
            for parameter in self._parameters:
                if (gradient := parameter.grad) is not None:
                    parameter.add_(gradient, alpha=-self._lr)
