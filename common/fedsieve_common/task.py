"""What a user tells fedsieve about their model and data."""

import inspect
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedsieve_common.errors import TaskError

if TYPE_CHECKING:
    from torch import Tensor, nn
    from torch.optim import Optimizer

    from fedsieve_common.model.batches import Batches

type Selectors = Sequence[str | type[nn.Module]]


@dataclass(frozen=True)
class Site:
    """One worker's place in the federation.

    Attributes:
        index: From 0 to `count - 1`.
        count: The number of sites.
        path: The worker's `--data`, or `data.path` under `run` and `simulate`.
        params: The config's `[params]` table.
        state: A dict that lasts at this site, through rounds and restarts. It may hold whatever can be pickled.
    """

    index: int
    count: int
    path: Path | None = None
    params: Mapping[str, Any] = field(default_factory=dict, compare=False)
    state: dict[Any, Any] = field(default_factory=dict, compare=False)


@dataclass(frozen=True)
class Task:
    """Functions that build a model and load its data; each side calls its own copy, so no code crosses the wire.

    By default batches are `(inputs, labels)`, the loss is cross-entropy and the optimizer is the config's.
    A dict batch is passed as `model(**batch)`, whose `.loss` is used. `model`, `test_data` and `reference_data` get the
    config's `[params]` if they require an argument called `params`.

    Attributes:
        model: `model()` builds the module. Parameters that it leaves with `requires_grad=False` are constant.
        data: `data(site)` gives a site's training samples.
        test_data: `test_data()` gives the coordinator's test samples.
        validation_data: `validation_data(site)` gives a site's held-out samples.
        collate: `collate(samples)` makes a batch from a list of samples.
        loss: `loss(model, batch)` gives the mean loss of a batch.
        optimizer: `optimizer(parameters, lr)` builds an optimizer, or that and a scheduler to step each batch.
        schedule: `schedule(round, rounds)` gives a factor on the learning rate. Rounds count from 1.
        train: `train(model, batches)` replaces the local loop, and may return a loss or a dict of numbers.
        metrics: `metrics(model, batch)` gives a dict of means over the batch.
        evaluate: `evaluate(model)` gives a dict of numbers, in place of the coordinator's own test.
        reference_data: `reference_data()` gives samples that the coordinator trusts, on which it hears a site that
            differs. By default they are taken out of `test_data`.
        local: Tensors that stay at their site, from round to round: names in the `state_dict`, patterns such as
            `"head.*"`, or classes of module such as `nn.BatchNorm2d`.
        shared: Frozen parameters that training changes by hand, and that are averaged; named as for `local`.
    """

    model: Callable[..., nn.Module]
    data: Callable[[Site], Any]
    test_data: Callable[..., Any] | None = None
    validation_data: Callable[[Site], Any] | None = None
    collate: Callable[[list[Any]], Any] | None = None
    loss: Callable[[Any, Any], Tensor] | None = None
    optimizer: Callable[[list[nn.Parameter], float], Optimizer | tuple[Optimizer, Any]] | None = None
    schedule: Callable[[int, int], float] | None = None
    train: Callable[[Any, Batches], object] | None = None
    metrics: Callable[[Any, Any], Mapping[str, Any]] | None = None
    evaluate: Callable[[Any], Mapping[str, Any]] | None = None
    reference_data: Callable[..., Any] | None = None
    local: Selectors = ()
    shared: Selectors = ()

    def __post_init__(self) -> None:
        for name in ("local", "shared"):
            given = getattr(self, name)
            selectors = (given,) if isinstance(given, str | type) or not isinstance(given, Iterable) else tuple(given)
            if not all(isinstance(selector, str | type) for selector in selectors):
                raise TaskError(f'Task({name}=...) takes names or classes, as in {name}=["head.*", nn.BatchNorm2d]')
            object.__setattr__(self, name, selectors)
        for name in _ARGUMENTS:
            value = getattr(self, name)
            is_built_model = name == "model" and not isinstance(value, type) and hasattr(value, "state_dict")
            if is_built_model or not (callable(value) or (value is None and name not in ("model", "data"))):
                raise TaskError(
                    f"Task({name}=...) takes a function, not a {type(value).__name__}: "
                    f"pass the function that makes it, without calling it"
                )
        if getattr(self.loss, "__module__", "") in ("torch.nn.modules.loss", "torch.nn.functional"):
            raise TaskError(
                "Task(loss=...) is called as loss(model, batch). "
                "Wrap the criterion, as in lambda model, batch: criterion(model(batch[0]), batch[1])"
            )
        for name, arguments in _ARGUMENTS.items():
            function = getattr(self, name)
            if function is not None and not (accepts(function, *arguments) or self._needs_params(name)):
                raise TaskError(f"Task({name}=...) is called as {name}({', '.join(arguments)}), which yours cannot be")

    def _needs_params(self, name: str) -> bool:
        function = getattr(self, name)
        return bool(function and not _ARGUMENTS[name] and not accepts(function) and accepts(function, params={}))


def with_params(task: Task, params: Mapping[str, Any]) -> Task:
    """The task with the config's `[params]` bound to those of its functions that ask for them."""
    bound: dict[str, Any] = {
        name: partial(getattr(task, name), params=deepcopy(params)) for name in _ARGUMENTS if task._needs_params(name)
    }
    return replace(task, **bound)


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
