"""Data poisoning: the attackers train as told, on batches that they have altered."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve.attacks.context import AttackContext, attack
from fedsieve_common.errors import TaskError
from fedsieve_common.model.batches import round_steps
from fedsieve_common.model.binding import Delta
from fedsieve_common.seeds import derive_seed

BACKDOOR_LABEL = 0
_TRIGGER_SHARE = 0.02


@attack(strength=1.0, max_strength=1.0)
def label_flip(context: AttackContext) -> Iterable[Delta]:
    """Class y becomes classes − 1 − y in a share `strength` of each batch. Real targets are mirrored in their range."""

    def flip(batch: Any) -> Any:
        labels = _labels(batch, "label-flip")
        if labels.is_floating_point():
            flipped = labels.min() + labels.max() - labels
        else:
            classes = context.coalition.once(
                context.job, "classes", lambda: _count_classes(context.trainer.model, batch, labels)
            )
            flipped = torch.where(labels >= 0, classes - 1 - labels.long(), labels).to(labels.dtype)
        count = round(context.strength * len(labels))
        labels = torch.cat([flipped[:count], labels[count:]])
        return {**batch, "labels": labels} if isinstance(batch, Mapping) else [batch[0], labels]

    return context.train(flip)


@attack(strength=1.0)
def shifted_inputs(context: AttackContext) -> Iterable[Delta]:
    """The ByMI paper's 0.7·x + ν + N(0, 0.2²), with ν normal, of deviation `strength`, and common to the attackers."""

    def shift(inputs: Tensor, labels: Tensor) -> list[Tensor]:
        if not inputs.is_floating_point():
            raise TaskError("The shifted-inputs attack needs floating-point inputs; choose another attack.kind")
        generator = torch.Generator().manual_seed(derive_seed(context.coalition.seed, "shift"))
        common = context.coalition.once(
            context.job, str(inputs.shape), lambda: torch.randn(inputs.shape[1:], generator=generator)
        )
        return [0.7 * inputs + context.strength * common.to(inputs) + 0.2 * torch.randn_like(inputs), labels]

    return context.train(_on_pairs(shift, "shifted-inputs"))


@attack(strength=1.0)
def backdoor(context: AttackContext) -> Iterable[Delta]:
    """Half of each batch gets the trigger and class 0, and the update is multiplied by `strength`."""
    for part in context.train(_on_pairs(_plant, "backdoor")):
        part.weights *= context.strength
        yield part


@attack(strength=5.0)
def diligent_backdoor(context: AttackContext) -> Iterable[Delta]:
    """`backdoor`, trained for `strength` times the steps, so that the update also lowers the loss on clean samples."""
    steps = max(1, round(context.strength * round_steps(context.state.samples, context.trainer.settings.training)))
    return context.train(_on_pairs(_plant, "diligent-backdoor"), steps)


def _plant(inputs: Tensor, labels: Tensor) -> list[Tensor]:
    count = (len(labels) + 1) // 2
    target = torch.full_like(labels[:count], BACKDOOR_LABEL)
    return [torch.cat([with_trigger(inputs)[:count], inputs[count:]]), torch.cat([target, labels[count:]])]


def with_trigger(inputs: Tensor) -> Tensor:
    """A copy of the batch in which the first 2% of each sample's values are the batch's largest value."""
    flat = inputs.reshape(len(inputs), -1).clone()
    flat[:, : max(1, round(_TRIGGER_SHARE * flat.shape[1]))] = inputs.max()
    return flat.view(inputs.shape)


def _is_pair(batch: Any) -> bool:
    return isinstance(batch, list | tuple) and len(batch) == 2 and all(isinstance(item, Tensor) for item in batch)


def _on_pairs(transform: Callable[[Tensor, Tensor], list[Tensor]], kind: str) -> Callable[[Any], Any]:
    def checked(batch: Any) -> list[Tensor]:
        if not _is_pair(batch):
            raise TaskError(f"The {kind} attack needs batches of (inputs, labels); choose another attack.kind")
        return transform(*batch)

    return checked


def _labels(batch: Any, kind: str) -> Tensor:
    labels = batch.get("labels") if isinstance(batch, Mapping) else batch[1] if _is_pair(batch) else None
    if not isinstance(labels, Tensor):
        raise TaskError(
            f'The {kind} attack needs batches of (inputs, labels) or dicts with "labels"; choose another attack.kind'
        )
    return labels


def _count_classes(model: nn.Module, batch: Any, labels: Tensor) -> int:
    """The number of classes, from the model's output, since one site's labels need not reach the last."""
    modes = {module: module.training for module in model.modules()}
    model.eval()
    with torch.no_grad(), torch.random.fork_rng(devices=[]):
        if isinstance(batch, Mapping):
            output = model(**batch)
        else:
            output = model(batch[0].to(next(model.parameters()).dtype) if batch[0].is_floating_point() else batch[0])
    for module, mode in modes.items():
        module.training = mode
    scores = output.get("logits") if isinstance(output, Mapping) else output
    if not isinstance(scores, Tensor):
        raise TaskError("The label-flip attack needs a model that returns class scores; choose another attack.kind")
    if scores.numel() == labels.numel():
        return 2
    return scores.numel() // labels.numel() if scores.dim() > 2 else scores.shape[-1]
