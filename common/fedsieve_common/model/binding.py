"""Moves a replica's numbers into a torch module, and what training changed back out."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn

from fedsieve_common.arrays import Doubles, Floats, Integers
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.model.bound_buffers import BoundBuffers, tensor_views
from fedsieve_common.model.building import find_slots
from fedsieve_common.model.layout import Layout
from fedsieve_common.model.replica import Replica, digest_of
from fedsieve_common.model.widening import Stepper, Twin, TwinStepper


@dataclass
class Delta:
    """What training changed. `weights` is the binding's scratch memory, valid until its next `load`."""

    weights: Floats
    buffers: Doubles
    counters: Integers


class Binding:
    """Plain float32 parameters become views of one flat vector, so thousands of them load in a single copy."""

    def __init__(self, model: nn.Module, settings: WorkerSettings) -> None:
        slots = find_slots(model)
        self.model = model
        self.layout = Layout([slot.entry for slot in slots])
        self.replica = Replica(self.layout, settings)
        self.parameters = [slot.tensor for slot in slots if slot.entry.role == "trained"]
        self.device = self.parameters[0].device
        self._frozen = [slot.tensor for slot in slots if slot.entry.role == "frozen"]
        # Allocated by torch, whose fixed alignment keeps its kernels' results the same in every process.
        self.flat: Floats = torch.empty(self.layout.size, dtype=torch.float32).numpy()
        self._views = tensor_views(self.flat, self.layout.having("trained"))
        self._masters = tensor_views(self.replica.weights, self.layout.having("trained"))
        self._addresses = [view.data_ptr() for view in self._views]
        for parameter, view in zip(self.parameters, self._views, strict=True):
            view.copy_(parameter.detach())
            if parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous():
                parameter.data = view.as_strided(parameter.shape, parameter.stride())
        np.copyto(self.replica.weights, self.flat)
        self._narrow = [index for index, parameter in enumerate(self.parameters) if parameter.element_size() < 4]
        self._twins: dict[int, Twin] = {}
        self._buffers = BoundBuffers(model, self.layout.having("buffer"), self.replica.buffers)
        self._counters = BoundBuffers(model, self.layout.having("counter"), self.replica.counters)

    def load(self, weights: Floats | None = None) -> None:
        """Sets the module to the replica, or to other `weights` with the replica's buffers."""
        np.copyto(self.flat, self.replica.weights if weights is None else weights)
        self._twins = {}
        for index in self._copied():
            self.parameters[index].detach().copy_(self._views[index])
        self._buffers.load()
        self._counters.load()

    def stepper(self, make_optimizer: Callable[[list[Any]], Stepper]) -> Stepper:
        """An optimizer that works in float32 or wider whatever the model's dtype. Valid until the next `load`."""
        if not self._narrow:
            return make_optimizer(self.parameters)
        twins = self._twins = {index: Twin(self.parameters[index], self._masters[index]) for index in self._narrow}
        wide = [twins[index].wide if index in twins else parameter for index, parameter in enumerate(self.parameters)]
        return TwinStepper(make_optimizer(wide), list(twins.values()))

    def delta(self) -> Delta:
        """The module less what `load` put in it. The module is spoilt until the next `load`."""
        with np.errstate(invalid="ignore", over="ignore"):
            np.subtract(self.flat, self.replica.weights, out=self.flat)
            buffers = self._buffers.change()
        for index in self._copied():
            trained = self._twins[index].caught_up() if index in self._twins else self.parameters[index].detach()
            start = self._masters[index].to(trained.dtype).float()
            torch.sub(trained.to("cpu", torch.float32), start, out=self._views[index])
        return Delta(self.flat, buffers, self._counters.change())

    def frozen_sections(self) -> list[memoryview]:
        return [tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().data for tensor in self._frozen]

    def frozen_digest(self) -> int:
        return digest_of(self.frozen_sections())

    def load_frozen(self, body: bytes) -> None:
        start = 0
        for tensor in self._frozen:
            raw = torch.from_numpy(np.frombuffer(body, np.uint8, tensor.nbytes, start).copy())
            tensor.detach().copy_(raw.view(tensor.dtype).view(tensor.shape))
            start += tensor.nbytes

    def _copied(self) -> list[int]:
        """Parameters that are not views of `flat`: other dtypes, devices or strides, or ones that a task replaced."""
        pairs = enumerate(zip(self.parameters, self._addresses, strict=True))
        return [index for index, (parameter, address) in pairs if parameter.data_ptr() != address]
