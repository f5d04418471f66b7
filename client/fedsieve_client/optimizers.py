"""A site's optimizer: built by the task, the model or the config, with its state kept from round to round."""

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Any, cast

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau
from torch.optim.optimizer import register_optimizer_step_pre_hook

from fedsieve_common.config.schema import Training
from fedsieve_common.errors import TaskError
from fedsieve_common.model.binding import Binding
from fedsieve_common.model.mixed_precision import Stepper
from fedsieve_common.model.objective import is_lightning
from fedsieve_common.task import Task
from fedsieve_common.text import name_list

# The optimizers that divide by the gradient's size, and the power of that size in each part of their state.
_NORMALISING = {"Adam", "AdamW", "Adamax", "NAdam", "SparseAdam", "RMSprop", "Adagrad"}
_SIZE_POWERS = {"exp_avg_sq": 2, "max_exp_avg_sq": 2, "square_avg": 2, "sum": 2, "exp_inf": 1}
_MOMENTA = ("momentum_buffer", "exp_avg")
_RATES = ("lr", "initial_lr")  # the keys of a parameter group that each round sets anew
_CONFIGURED = ("optimizer", "lr", "momentum", "weight_decay")
_USE_A_TRAINER = "give Task(train=...) a function that calls Lightning's own Trainer, as examples/lightning does"


def _normalises(optimizer: Optimizer) -> bool:
    return any(kind.__name__ in _NORMALISING for kind in type(optimizer).__mro__)


@dataclass(frozen=True)
class PlainSgd:
    """Stateless SGD, in place of `torch.optim.SGD`, which is slower to start and to step: see docs/architecture.md."""

    parameters: list[Tensor]
    lr: float

    @torch.no_grad()
    def step(self) -> None:
        for parameter in self.parameters:
            if parameter.grad is not None:
                parameter.add_(parameter.grad, alpha=-self.lr)


class SiteOptimizers:
    """The optimizers and schedulers of one half of one round."""

    def __init__(
        self, task: Task, training: Training, binding: Binding, lr: float, parts: int, saved: dict[str, Any]
    ) -> None:
        """`saved` is what `KeptStates.for_part` gives, and is changed in place."""
        self.scheduler: LRScheduler | None = None
        self.scheduler_interval = "step"  # or "epoch"
        self._task, self._training, self._binding, self._lr, self._parts = task, training, binding, lr, parts
        self._saved = saved
        self._kept: dict[str, Any] = {}
        self.is_private = False
        self.update_scale = 1.0
        self._lengthened: list[Optimizer] = []
        self.hooks = ExitStack()  # to be closed when the part ends

    def watch_for_opacus(self) -> None:
        """Sets `is_private` if an optimizer steps under Opacus, which marks each parameter with a `summed_grad`.

        Opacus gives each half a whole dose of noise. `update_scale` brings that of the halves' mean back to a whole
        round's, as Adam and its kin do by themselves.
        """

        def look(optimizer: Optimizer, *_: object) -> None:
            if any(hasattr(each, "summed_grad") for group in optimizer.param_groups for each in group["params"]):
                self.is_private = True
                self.update_scale = 1.0 if _normalises(optimizer) else self._parts**-0.5

        self.hooks.enter_context(register_optimizer_step_pre_hook(look))

    def stepper(self) -> Stepper:
        """The built-in loop's optimizer."""
        binding = self._binding
        if self._is_models_own:
            return self.build()
        if self._task.optimizer or not self._training.is_plain_sgd:
            return binding.stepper(self._build)
        return binding.stepper(lambda parameters: PlainSgd(parameters, self._lr))

    def build(self) -> Optimizer:
        """An optimizer of the module's own parameters."""
        return self._build(self._binding.trainable)

    def keep[Thing](self, thing: Thing) -> Thing:
        stateful: Any = thing
        if not (hasattr(stateful, "state_dict") and hasattr(stateful, "load_state_dict")):
            raise TaskError(
                f"batches.keep() takes something with a state_dict, not a {type(thing).__name__}; use site.state"
            )
        kind = type(thing).__name__
        name = f"{kind} {sum(type(other).__name__ == kind for other in self._kept.values())}"
        self._kept[name] = thing
        if isinstance(stateful, Optimizer):
            self._allow_for_halves(stateful)
        if (state := self._saved.get(name)) is None:
            return thing
        if isinstance(stateful, Optimizer):
            groups = zip(state["param_groups"], stateful.param_groups, strict=False)
            for saved, fresh in groups:
                saved.update({key: fresh[key] for key in _RATES if key in fresh})
                if "initial_lr" not in fresh:
                    saved.pop("initial_lr", None)
        stateful.load_state_dict(state)
        if isinstance(stateful, LRScheduler):
            for group, rate in zip(stateful.optimizer.param_groups, stateful.get_last_lr(), strict=True):
                group["lr"] = rate
        return thing

    def states(self) -> dict[str, Any]:
        """The states at the end of this part, by name."""
        # SGD without momentum has nothing to keep, and then a site needs no file.
        stateful = {
            name: each
            for name, each in self._kept.items()
            if not isinstance(each, Optimizer) or any(each.state.values())
        }
        return self._saved | {name: each.state_dict() for name, each in stateful.items()}

    @property
    def _is_models_own(self) -> bool:
        return not self._task.optimizer and is_lightning(self._binding.model)

    def _build(self, parameters: list[Any]) -> Optimizer:
        training, scale = self._training, 1.0
        if self._task.optimizer:
            optimizer = self._unpacked(self._task.optimizer(list(parameters), self._lr), "optimizer()")
        elif self._is_models_own:
            if given := [f"training.{key}" for key in _CONFIGURED if key in training.model_fields_set]:
                raise TaskError(f"The model's configure_optimizers() conflicts with {name_list(given)}; remove that")
            self.scheduler_interval, scale = "epoch", self._lr / training.lr
            optimizer = self._unpacked(cast(Any, self._binding.model).configure_optimizers(), "configure_optimizers()")
        elif training.optimizer == "adam":
            optimizer = torch.optim.AdamW(parameters, self._lr, weight_decay=training.weight_decay, fused=True)
        else:
            optimizer = torch.optim.SGD(
                parameters, self._lr, training.momentum, weight_decay=training.weight_decay, foreach=True
            )
        for group in getattr(optimizer, "param_groups", ()):
            group.update({key: group[key] * scale for key in _RATES if key in group})
        if self.scheduler and hasattr(self.scheduler, "base_lrs"):
            self.scheduler.base_lrs = [rate * scale for rate in self.scheduler.base_lrs]
        if training.keep_optimizer and hasattr(optimizer, "state_dict"):
            self.keep(optimizer)
        else:
            self._allow_for_halves(optimizer)
        if self.scheduler:
            self.keep(self.scheduler)
        return optimizer

    def _allow_for_halves(self, optimizer: Optimizer) -> None:
        """Lengthens the steps of Adam and its kin, which divide by a noise that is √2 times larger in half a batch.

        The rate is raised only during a step, so that schedulers and stored states know nothing of it.
        """
        if self._parts == 1 or not _normalises(optimizer):
            return
        rates: list[Any] = []

        def lengthen(*_: object) -> None:
            rates[:] = [group["lr"] for group in optimizer.param_groups]
            for group in optimizer.param_groups:
                group["lr"] = group["lr"] * math.sqrt(self._parts)

        def restore(*_: object) -> None:
            for group, rate in zip(optimizer.param_groups, rates, strict=True):
                group["lr"] = rate

        if not any(optimizer is other for other in self._lengthened):
            self._lengthened.append(optimizer)
            self.hooks.enter_context(optimizer.register_step_pre_hook(lengthen))
            self.hooks.enter_context(optimizer.register_step_post_hook(restore))

    def _unpacked(self, built: Any, origin: str) -> Optimizer:
        """The optimizer in any of the forms that Lightning allows. It notes the scheduler, if there is one."""
        found = list(self._leaves(built))
        schedulers = [each for each in found if isinstance(each, LRScheduler)]
        optimizers = [each for each in found if hasattr(each, "step") and not isinstance(each, LRScheduler)]
        if (
            len(optimizers) != 1
            or len(schedulers) > 1
            or any(isinstance(each, ReduceLROnPlateau) for each in schedulers)
        ):
            raise TaskError(
                f"{origin} should return one optimizer, and at most one scheduler that needs no metric. "
                "For anything else, give Task(train=...), and pass each through batches.keep()"
            )
        if schedulers and (self._task.schedule or self._training.schedule != "constant"):
            raise TaskError(f"The scheduler from {origin} conflicts with the schedule over rounds; remove one of them")
        self.scheduler = schedulers[0] if schedulers else None
        return cast(Optimizer, optimizers[0])

    def _leaves(self, built: Any) -> Iterator[Any]:
        if isinstance(built, Mapping):
            self.scheduler_interval = built.get("interval", self.scheduler_interval)
            if built.get("frequency", 1) != 1:
                raise TaskError(f"A scheduler with a frequency is not supported here; {_USE_A_TRAINER}")
            built = list(built.values())
        if isinstance(built, list | tuple):
            for each in built:
                yield from self._leaves(each)
        else:
            yield built


@dataclass(frozen=True)
class KeptStates:
    """A site's one history of its optimizers and schedulers, through whole rounds and split ones.

    Halves that began with the same momentum would share its noise, which screening would take for a bias. So they
    begin as far either side of it as they ended in the last split round.

    Attributes:
        states: By name, as for whole batches.
        gaps: Half the difference between the halves' momenta, by name, parameter and key.
    """

    states: dict[str, Any] = field(default_factory=dict)
    gaps: dict[tuple[str, Any, str], Tensor] = field(default_factory=dict)

    def __bool__(self) -> bool:
        return bool(self.states)

    def for_part(self, part: int, parts: int) -> dict[str, Any]:
        if parts == 1:
            return self.states
        states = self.states if part == parts - 1 else deepcopy(self.states)
        for place, (state, key) in _parameter_states(states).items():
            if key in _SIZE_POWERS:
                state[key] = state[key] * parts ** (_SIZE_POWERS[key] / 2)
            elif place in self.gaps and self.gaps[place].shape == state[key].shape:
                state[key] = state[key] + (1 - 2 * part) * self.gaps[place]
        return states

    def after(self, ends: Sequence[dict[str, Any]]) -> KeptStates:
        """From the states at the end of each part. Of two halves it takes the mean, or else the last's."""
        if len(ends) == 1:
            return KeptStates(ends[0], self.gaps)
        gaps, firsts = {}, _parameter_states(ends[0])
        for place, (state, key) in _parameter_states(ends[1]).items():
            first, last = firsts.get(place, (state, key))[0][key], state[key]
            if first.shape != last.shape:
                continue
            state[key] = (first + last) / (2 * 2 ** (_SIZE_POWERS.get(key, 0) / 2))
            if key in _MOMENTA:
                gaps[place] = (first - last) / 2
        return KeptStates(ends[1], gaps)


def _parameter_states(states: dict[str, Any]) -> dict[tuple[str, Any, str], tuple[dict[str, Any], str]]:
    """Where each floating-point tensor of the optimizers' states is held."""
    return {
        (name, parameter, key): (state, key)
        for name, whole in states.items()
        if isinstance(whole, Mapping) and "param_groups" in whole
        for parameter, state in whole.get("state", {}).items()
        if isinstance(state, dict)
        for key, value in state.items()
        if isinstance(value, Tensor) and value.is_floating_point() and key != "step"
    }


def check_lightning_hooks(model: Any) -> None:
    """Refuses a Lightning module that the built-in loop would not train as Lightning does."""
    base = next(kind for kind in type(model).__mro__ if kind.__name__ == "LightningModule")
    hooks = re.compile(
        r"on_(fit|train|before|after)_.*|setup|backward|optimizer_.*|configure_(gradient|model|call).*|lr_scheduler_step|transfer_.*"
    )
    own = [
        name for name in dir(base) if hooks.fullmatch(name) and getattr(type(model), name) is not getattr(base, name)
    ]
    if own or not model.automatic_optimization:
        raise TaskError(
            f"The built-in loop would ignore the model's {name_list(own or ['manual optimization'])}; {_USE_A_TRAINER}"
        )
