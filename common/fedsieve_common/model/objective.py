"""The default loss, and a model's metrics on a dataset."""

import math
from collections import defaultdict
from collections.abc import Mapping
from contextlib import nullcontext
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fedsieve_common.errors import TaskError
from fedsieve_common.model.binding import Binding
from fedsieve_common.model.samples import Samples
from fedsieve_common.model.user_code import seed_generators, user_code
from fedsieve_common.task import Task, accepts
from fedsieve_common.text import name_list, printable

MAX_METRICS = 64
MAX_METRIC_NAME = 60
MOST_COST = 1e6  # what noise is taken to cost if it makes the loss infinite or NaN

# On a small model, larger batches make evaluation quicker. On a large one they might not fit.
_SMALL_MODEL_PARAMETERS, _SMALL_MODEL_BATCH_FACTOR = 5_000_000, 4

_GIVE_A_LOSS = "give Task(loss=lambda model, batch: ...)"


class NoDefaultLoss(TaskError):
    """The batches or the outputs are not of a kind that the default loss knows."""


def default_loss(model: nn.Module, batch: Any) -> Tensor:
    if isinstance(batch, Mapping):
        loss = _field(_call_with_keywords(model, batch), "loss")
        if not isinstance(loss, Tensor):
            raise NoDefaultLoss(f"With dict batches, model(**batch) should return a `loss`; or {_GIVE_A_LOSS}")
        return loss
    labels = _class_labels(batch)
    if labels is None:
        raise NoDefaultLoss(
            "The default loss is cross-entropy on (inputs, integer labels), and these batches are not that. "
            f"For regression or anything else, {_GIVE_A_LOSS}"
        )
    scores = _scores(model(_in_dtype_of(model, batch[0])))
    if not _scores_classes(scores, labels):
        found = f"shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
        raise NoDefaultLoss(
            f"The model gives {found} for labels of shape {list(labels.shape)}. The default loss needs scores of shape "
            f"[batch, classes], with two classes or more, and labels of shape [batch]; or {_GIVE_A_LOSS}"
        )
    return nn.functional.cross_entropy(scores.float(), labels.long())


def task_loss(task: Task, model: nn.Module, batch: Any) -> Any:
    """The loss by which a model is judged: the task's, the default one, or else a Lightning module's own."""
    if task.loss:
        return task.loss(model, batch)
    try:
        return default_loss(model, batch)
    except NoDefaultLoss, NotImplementedError:
        if not is_lightning(model) or not model.automatic_optimization:
            raise
    return training_step(model, batch, 0)


def is_lightning(model: nn.Module) -> bool:
    return any(kind.__name__ == "LightningModule" for kind in type(model).__mro__)


def training_step(model: Any, batch: Any, index: int) -> Any:
    """The loss of a Lightning module, whose `self.log` has no Trainer to go to."""
    model.log = model.log_dict = lambda *_, **__: None
    try:
        output = model.training_step(*([batch, index] if accepts(model.training_step, batch, index) else [batch]))
    finally:
        del model.log, model.log_dict
    return output["loss"] if isinstance(output, Mapping) else output


def evaluate(task: Task, model: nn.Module, samples: Samples, batch_size: int, device: torch.device) -> dict[str, float]:
    """Means over the samples: the loss, the accuracy of a classifier, and the task's own metrics."""
    if not len(samples):
        return {}
    small = sum(parameter.numel() for parameter in model.parameters()) < _SMALL_MODEL_PARAMETERS
    size = 1 if samples.ready_made else samples.batch_size or batch_size * (_SMALL_MODEL_BATCH_FACTOR if small else 1)
    rows = samples.batch_sampler or np.split(np.arange(len(samples)), range(size, len(samples), size))
    totals: dict[str, float] = defaultdict(float)
    weights: dict[str, float] = defaultdict(float)
    outputs: list[Any] = []
    model.eval()
    # The hook sees the outputs that the loss computes, which saves a second forward pass for the accuracy.
    hookless = isinstance(model, torch.jit.ScriptModule)
    hook = nullcontext() if hookless else model.register_forward_hook(lambda *seen: outputs.append(seen[-1]))
    with torch.no_grad(), hook:
        for row, batch in zip(rows, samples.batches(rows, device), strict=True):
            outputs.clear()
            losses = _loss_if_known(task, model, batch)
            if hookless and not task.loss and losses and _class_labels(batch) is not None:
                outputs.append(model(_in_dtype_of(model, batch[0])))
            measures = _accuracy(outputs, batch) | {name: (value, len(row)) for name, value in losses.items()}
            if task.metrics:
                own = as_metrics(task.metrics(model, batch), "metrics()")
                measures |= {name: (value, len(row)) for name, value in own.items()}
            for name, (value, weight) in measures.items():
                totals[name] += value * weight
                weights[name] += weight
    return {name: total / weights[name] for name, total in totals.items()}


def noise_cost(task: Task, binding: Binding, batch: Any, variance: float, seed: int) -> float | None:
    """By what share noise of this variance on every weight raises the loaded module's loss on `batch`.

    The noise is added and then subtracted, so that the gradient cancels and the curvature is left. None if the loss is
    not finite. The module is spoilt until its next `load`.
    """

    def loss() -> float:
        # The same draws each time, so that a random loss does not pass for a difference.
        seed_generators(seed)
        return float(task_loss(task, binding.model, deepcopy(batch)))

    binding.model.eval()
    try:
        with user_code("Measuring what compression costs"), torch.no_grad():
            clean, noisy = loss(), []
            for scale in (1, -2):
                binding.add_noise(scale * math.sqrt(variance), seed)
                noisy.append(loss())
    finally:
        # Only now, since it also undoes `eval` and the site's loose state.
        binding.guard.restore()
    if not (math.isfinite(clean) and clean):
        return None
    cost = (sum(noisy) / 2 - clean) / abs(clean)
    return max(cost, -MOST_COST) if cost < MOST_COST else MOST_COST


def as_metrics(values: object, origin: str) -> dict[str, float]:
    if not isinstance(values, Mapping) or len(values) > MAX_METRICS - 2:
        raise TaskError(f'{origin} should return a dict of at most {MAX_METRICS - 2} numbers, such as {{"mae": 0.3}}')
    metrics = {}
    for name, value in values.items():
        try:
            metrics[printable(str(name))] = float(value)
        except TypeError, ValueError, RuntimeError:
            raise TaskError(f"{origin} returned {name!r} as something other than one number; take its mean") from None
    if any(len(name) > MAX_METRIC_NAME for name in metrics):
        raise TaskError(f"{origin} returned a name of more than {MAX_METRIC_NAME} characters")
    return metrics


def _loss_if_known(task: Task, model: nn.Module, batch: Any) -> dict[str, float]:
    """The batch's loss. A task with a loop and metrics of its own need not have one that fedsieve can compute."""
    try:
        return {"loss": float(task_loss(task, model, batch))}
    except NoDefaultLoss:
        if task.train and task.metrics:
            return {}
        raise


def _accuracy(outputs: list[Any], batch: Any) -> dict[str, tuple[float, int]]:
    """A classifier's accuracy on the batch, and the number of labels counted. Negative labels mark padding."""
    labels = batch.get("labels") if isinstance(batch, Mapping) else _class_labels(batch)
    if len(outputs) != 1 or not isinstance(labels, Tensor) or labels.is_floating_point():
        return {}
    scores = _scores(outputs[0])
    # Models that take dicts put a sequence's classes last, and may shift its labels.
    if not _scores_classes(scores, labels) or (isinstance(batch, Mapping) and labels.dim() > 1):
        return {}
    labelled = int((labels >= 0).sum())
    return {"accuracy": (int((scores.argmax(1) == labels).sum()) / labelled, labelled)} if labelled else {}


def _call_with_keywords(model: nn.Module, batch: Mapping[str, Any]) -> object:
    try:
        return model(**batch)
    except TypeError:
        if accepts(model.forward, **batch):
            raise
        keys = name_list([printable(str(key)) for key in batch])
        raise NoDefaultLoss(
            f"A dict batch is passed as model(**batch), but forward() does not take just {keys}; {_GIVE_A_LOSS}"
        ) from None


def _field(output: object, name: str) -> Any:
    return output.get(name) if isinstance(output, Mapping) else getattr(output, name, None)


def _scores(output: object) -> Any:
    """A tensor, or the `logits` of a Hugging Face model's output."""
    logits = None if isinstance(output, Tensor) else _field(output, "logits")
    return output if logits is None else logits


def _class_labels(batch: Any) -> Tensor | None:
    if isinstance(batch, list | tuple) and len(batch) == 2 and isinstance(batch[1], Tensor):
        return None if batch[1].is_floating_point() else batch[1]
    return None


def _scores_classes(output: object, labels: Tensor) -> bool:
    if not isinstance(output, Tensor) or output.dim() < 2 or output.shape[1] < 2:
        return False
    return output.shape[:1] + output.shape[2:] == labels.shape


def _in_dtype_of(model: nn.Module, inputs: Any) -> Any:
    if isinstance(inputs, Tensor) and inputs.is_floating_point():
        return inputs.to(next(model.parameters()).dtype)
    return inputs
