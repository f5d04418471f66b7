"""Float32 master weights for 16-bit parameters, in which small steps round away and Adam's moments underflow."""

from typing import Protocol

import torch
from torch import Tensor, nn


class Stepper(Protocol):
    def step(self) -> object: ...


class MasterWeight:
    """A 16-bit parameter, `narrow`, with which the model computes, and its float32 copy, `wide`, which is stepped."""

    def __init__(self, narrow: Tensor, master: Tensor) -> None:
        self.narrow = narrow
        # In the same memory format as the gradient, since fused optimizers ignore strides.
        self.wide = nn.Parameter(torch.empty_like(narrow.detach(), dtype=torch.float32).copy_(master))

    def synced(self) -> Tensor:
        """`wide`, after taking in whatever was done to the narrow parameter itself, such as a projection."""
        wide = self.wide.detach()
        return wide.add_(self.narrow.detach().float() - wide.to(self.narrow.dtype))


class MixedPrecisionOptimizer:
    """Steps the master weights by the narrow parameters' gradients, and rounds the result back."""

    def __init__(self, optimizer: Stepper, master_weights: list[MasterWeight]) -> None:
        self._optimizer = optimizer
        self._master_weights = master_weights

    @torch.no_grad()
    def step(self) -> None:
        for weight in self._master_weights:
            weight.synced()
            weight.wide.grad = None if weight.narrow.grad is None else weight.narrow.grad.float()
        self._optimizer.step()
        for weight in self._master_weights:
            weight.narrow.copy_(weight.wide)
            weight.wide.grad = None
