"""What a user tells fedsieve about their model and data."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsieve_common.errors import TaskError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from fedsieve_common.model.samples import Batches


@dataclass(frozen=True)
class Site:
    """One worker's place in the federation.

    Attributes:
        index: From 0 to `count - 1`.
        count: The number of sites.
        path: The worker's `--data`, or `data.path` under `run` and `simulate`.
    """

    index: int
    count: int
    path: Path | None = None


@dataclass(frozen=True)
class Task:
    """Functions that build a model and load its data; each side calls its own copy, so no code crosses the wire.

    By default batches are `(inputs, labels)`, the loss is cross-entropy and the optimizer is the config's.
    A dict batch is passed as `model(**batch)`, whose `.loss` is used.

    Attributes:
        model: `model()` builds the module. Parameters that it leaves with `requires_grad=False` are never sent.
        data: `data(site)` gives a site's training samples.
        test_data: `test_data()` gives the coordinator's test samples.
        validation_data: `validation_data(site)` gives a site's held-out samples, used if the coordinator has no test.
        collate: `collate(samples)` makes a batch from a list of samples.
        loss: `loss(model, batch)` gives the mean loss of a batch.
        optimizer: `optimizer(parameters, lr)` builds a fresh optimizer.
        schedule: `schedule(round, rounds)` gives a factor on the learning rate. Rounds count from 1.
        train: `train(model, batches)` replaces the local loop; see `batches.lr` and `batches.round`.
        metrics: `metrics(model, batch)` gives a dict of means over the batch.
        evaluate: `evaluate(model)` gives a dict of numbers, in place of the coordinator's own test.
        reference_data: `reference_data()` gives samples that the coordinator trusts, on which it hears a site that
            differs. By default they are taken out of `test_data`.
    """

    model: Callable[[], nn.Module]
    data: Callable[[Site], Any]
    test_data: Callable[[], Any] | None = None
    validation_data: Callable[[Site], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    loss: Callable[[Any, Any], Tensor] | None = None
    optimizer: Callable[[list[nn.Parameter], float], Optimizer] | None = None
    schedule: Callable[[int, int], float] | None = None
    train: Callable[[Any, Batches], object] | None = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None
    reference_data: Callable[[], Any] | None = None

    def __post_init__(self) -> None:
        for field in fields(self):
            value = getattr(self, field.name)
            is_built_model = field.name == "model" and not isinstance(value, type) and hasattr(value, "state_dict")
            if is_built_model or not (callable(value) or (value is None and field.default is None)):
                raise TaskError(
                    f"Task({field.name}=...) takes a function, not a {type(value).__name__}: "
                    f"pass the function that makes it, without calling it"
                )
        if getattr(self.loss, "__module__", "") in ("torch.nn.modules.loss", "torch.nn.functional"):
            raise TaskError(
                "Task(loss=...) is called as loss(model, batch). "
                "Wrap the criterion, as in lambda model, batch: criterion(model(batch[0]), batch[1])"
            )
        for name, arguments in _ARGUMENTS.items():
            if (function := getattr(self, name)) is not None and not accepts(function, *arguments):
                raise TaskError(f"Task({name}=...) is called as {name}({', '.join(arguments)}), which yours cannot be")


_ARGUMENTS = {
    "model": (),
    "data": ("site",),
    "test_data": (),
    "reference_data": (),
    "validation_data": ("site",),
    "collate": ("samples",),
    "loss": ("model", "batch"),
    "optimizer": ("parameters", "lr"),
    "schedule": ("round", "rounds"),
    "train": ("model", "batches"),
    "metrics": ("model", "batch"),
    "evaluate": ("model",),
}


def accepts(function: Callable[..., object], /, *arguments: object, **keywords: object) -> bool:
    """Whether a call would bind. Annotations are left unevaluated, since they may name what is never imported."""
    try:
        inspect.signature(function, annotation_format=Format.FORWARDREF).bind(*arguments, **keywords)
    except ValueError:  # a built-in that does not tell its signature
        pass
    except TypeError:
        return False
    return True
