"""Constraints on local training that hold under any loop and optimizer: FedProx, and a codec's subspace."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from fedsieve_common.codecs.interface import Restriction
from fedsieve_common.model.batches import BatchTransform


@contextmanager
def proximal_term(parameters: Sequence[Tensor], mu: float) -> Iterator[None]:
    """FedProx (Li et al., 2020): the gradient of each step also gets that of mu/2 × ‖w − start‖².

    It is added as an optimizer steps, which is after a `GradScaler`, gradient accumulation or Opacus has had its say.
    Where no optimizer of torch's steps a parameter, or a closure does the backward pass, it is added in that pass. The
    term is zero until the first step, by when it is known which case holds.
    """
    starts = {id(parameter): parameter.detach().clone() for parameter in parameters}
    stepped: set[int] = set()

    def pull(parameter: Tensor, scale: Tensor | float = 1.0) -> None:
        term = (parameter.detach() - starts[id(parameter)]).mul_(mu * scale)
        parameter.grad = term.add_(parameter.grad)  # type: ignore[arg-type]

    def before_step(optimizer: Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        own = [each for group in optimizer.param_groups for each in group["params"] if id(each) in starts]
        if any(arguments[1:]) or keywords.get("closure"):
            return
        stepped.update(map(id, own))
        for parameter in own:
            if parameter.grad is not None:
                # A fused optimizer unscales the gradient itself.
                pull(parameter, 1.0 if (scale := getattr(optimizer, "grad_scale", None)) is None else scale)

    def after_backward(parameter: Tensor) -> None:
        if id(parameter) not in stepped:
            pull(parameter)

    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_pre_hook(before_step))
        for parameter in parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(after_backward))
        yield


@contextmanager
def confinement(
    parameters: Sequence[Tensor], restriction: Restriction, transform: BatchTransform | None
) -> Iterator[BatchTransform]:
    """Replaces each step by its part inside the space. Yields the function that every batch must pass through.

    Fetching a batch is the one moment between steps that every training loop has. For an optimizer that is linear in
    the gradient, and for any elementwise one under a mask, the result is that of training the space's own coordinates.
    """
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
