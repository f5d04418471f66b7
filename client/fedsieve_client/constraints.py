"""Constraints on local training that hold under any loop and optimizer: FedProx, and a codec's subspace."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fedsieve_common.codecs.interface import Restriction
from fedsieve_common.model.samples import BatchTransform


@contextmanager
def proximal_term(parameters: Sequence[Tensor], mu: float) -> Iterator[None]:
    """FedProx (Li et al., 2020): each backward pass also gets the gradient of mu/2 × ‖w − start‖²."""

    def pull(start: Tensor, parameter: Tensor) -> None:
        parameter.grad = (parameter.detach() - start).mul_(mu).add_(parameter.grad)  # type: ignore[arg-type]

    with ExitStack() as hooks:
        for parameter in parameters if mu else ():
            hook = partial(pull, parameter.detach().clone())
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(hook))
        yield


@contextmanager
def confinement(
    parameters: Sequence[Tensor], restriction: Restriction | None, transform: BatchTransform | None
) -> Iterator[BatchTransform | None]:
    """Replaces each step by its part inside the space. Yields the function that every batch must pass through.

    Fetching a batch is the one moment between steps that every training loop has. For an optimizer that is linear in
    the gradient, and for any elementwise one under a mask, the result is that of training the space's own coordinates.
    """
    if restriction is None:
        yield transform
        return
    live = [parameter.detach() for parameter in parameters]
    position = torch.cat([tensor.reshape(-1).to("cpu", torch.float32) for tensor in live])
    change = torch.empty_like(position)
    positions, changes = _shaped_like(position, live), _shaped_like(change, live)

    def confine() -> None:
        for parameter, before, moved in zip(parameters, positions, changes, strict=True):
            torch.sub(parameter.detach().cpu(), before.to(parameter.dtype), out=moved)
        restriction(change.numpy(), position.numpy())
        for parameter, after in zip(parameters, positions, strict=True):
            # Through `data`, so that autograd lets a loop keep its graph over several batches.
            parameter.data.copy_(after)

    def before_batch(batch: Any) -> Any:
        confine()
        return transform(batch) if transform else batch

    yield before_batch
    confine()


def _shaped_like(flat: Tensor, tensors: Sequence[Tensor]) -> list[Tensor]:
    pieces = flat.split([tensor.numel() for tensor in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]
