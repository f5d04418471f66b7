"""The link between a torch module and a replica: weights go in, and what training changed comes out."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve_common.arrays import Doubles, Floats, Integers
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.model.layout import Entry, Layout, Role
from fedsieve_common.model.mixed_precision import MasterWeight, MixedPrecisionOptimizer, Stepper
from fedsieve_common.model.replica import Replica, digest_of


@dataclass
class Delta:
    """What one part of local training changed.

    Attributes:
        weights: The trainable tensors' change, flat. It is scratch memory, valid until the next part is trained.
        buffers: The floating-point buffers' change.
        counters: The integer buffers' change.
    """

    weights: Floats
    buffers: Doubles
    counters: Integers


class Binding:
    """A module and its replica. Plain float32 parameters become views of one flat vector, and load in one copy."""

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
        self._replica_views = tensor_views(self.replica.weights, self.layout.having("trained"))
        self._addresses = [view.data_ptr() for view in self._views]
        for parameter, view in zip(self.parameters, self._views, strict=True):
            view.copy_(parameter.detach())
            if parameter.is_cpu and parameter.dtype == torch.float32 and parameter.is_contiguous():
                parameter.data = view.as_strided(parameter.shape, parameter.stride())
        np.copyto(self.replica.weights, self.flat)
        self._narrow = [index for index, parameter in enumerate(self.parameters) if parameter.element_size() < 4]
        self._master_weights: dict[int, MasterWeight] = {}
        self._buffers = BoundBuffers(model, self.layout.having("buffer"), self.replica.buffers)
        self._counters = BoundBuffers(model, self.layout.having("counter"), self.replica.counters)

    def load(self, weights: Floats | None = None) -> None:
        """Sets the module to the replica, or to other `weights` with the replica's buffers."""
        np.copyto(self.flat, self.replica.weights if weights is None else weights)
        self._master_weights = {}
        for index in self._copied():
            self.parameters[index].detach().copy_(self._views[index])
        self._buffers.load()
        self._counters.load()

    def stepper(self, make_optimizer: Callable[[list[Any]], Stepper]) -> Stepper:
        """An optimizer that works in float32 or wider whatever the model's dtype. Valid until the next `load`."""
        if not self._narrow:
            return make_optimizer(self.parameters)
        master_weights = self._master_weights = {
            index: MasterWeight(self.parameters[index], self._replica_views[index]) for index in self._narrow
        }
        wide = [
            master_weights[index].wide if index in master_weights else parameter
            for index, parameter in enumerate(self.parameters)
        ]
        return MixedPrecisionOptimizer(make_optimizer(wide), list(master_weights.values()))

    def delta(self) -> Delta:
        """What has changed in the module since `load`. The module is spoilt until the next `load`."""
        with np.errstate(invalid="ignore", over="ignore"):
            np.subtract(self.flat, self.replica.weights, out=self.flat)
            buffers = self._buffers.change()
        for index in self._copied():
            trained = (
                self._master_weights[index].synced()
                if index in self._master_weights
                else self.parameters[index].detach()
            )
            start = self._replica_views[index].to(trained.dtype).float()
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
        """The parameters that are not views of `flat`: of other dtypes, devices or strides, or replaced by a task."""
        pairs = enumerate(zip(self.parameters, self._addresses, strict=True))
        return [index for index, (parameter, address) in pairs if parameter.data_ptr() != address]


def tensor_views(values: NDArray[Any], entries: Sequence[Entry]) -> list[Tensor]:
    """A tensor for each entry. Each has its own storage, so that autograd, cuDNN and safetensors tell them apart."""
    ends = np.cumsum([entry.size for entry in entries], dtype=np.int64)
    pairs = zip(entries, ends, strict=True)
    return [torch.from_numpy(values[end - entry.size : end]).view(entry.shape) for entry, end in pairs]


class BoundBuffers:
    """One kind of a module's buffers, beside the replica's flat vector of them.

    Each tensor is only copied. The arithmetic is done on all at once, since a deep model has hundreds.
    """

    def __init__(self, model: nn.Module, entries: Sequence[Entry], master: NDArray[Any]) -> None:
        """Fills `master` from the module."""
        names = [entry.names[0].rpartition(".") for entry in entries]
        self._homes = [(model.get_submodule(owner), leaf) for owner, _, leaf in names]
        # `loaded` is the master after rounding to the module's dtypes.
        self._loaded, self._trained = np.empty_like(master), np.empty_like(master)
        self._master_views = tensor_views(master, entries)
        self._loaded_views = tensor_views(self._loaded, entries)
        self._trained_views = tensor_views(self._trained, entries)
        self._read_into(self._master_views)

    def load(self) -> None:
        for tensor, master, loaded in zip(self._tensors(), self._master_views, self._loaded_views, strict=True):
            loaded.copy_(tensor.copy_(master))

    def change(self) -> NDArray[Any]:
        """What has changed since `load`."""
        self._read_into(self._trained_views)
        # A constant mask may hold infinities, whose difference is not zero.
        change = np.zeros_like(self._loaded)
        np.subtract(self._trained, self._loaded, out=change, where=self._trained != self._loaded)
        return change

    def _read_into(self, views: Sequence[Tensor]) -> None:
        for tensor, view in zip(self._tensors(), views, strict=True):
            view.copy_(tensor)

    def _tensors(self) -> Iterator[Tensor]:
        # Looked up each time, because `self.count = self.count + 1` puts a new tensor in the module.
        for (module, leaf), master in zip(self._homes, self._master_views, strict=True):
            tensor = getattr(module, leaf).detach()
            if tensor.shape != master.shape:
                raise TaskError(f"The buffer {leaf} changed its shape; register it with persistent=False")
            yield tensor


class Slot(NamedTuple):
    """One entry of the layout, and its tensor in the module."""

    entry: Entry
    tensor: Tensor


def find_slots(model: nn.Module) -> list[Slot]:
    """The module's distinct tensors, in `state_dict` order. Raises `TaskError` on one that cannot be federated."""
    slots: dict[int, Slot] = {}
    owners: dict[int, str] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        if nn.parameter.is_lazy(tensor):
            raise TaskError(f"{name} is not initialised yet; pass one batch through the model inside model()")
        if not isinstance(tensor, Tensor) or tensor.is_complex() or tensor.is_quantized or tensor.is_sparse:
            raise TaskError(f"{name} cannot be federated: a state_dict may hold only dense, real tensors")
        if tensor.numel() == 0:
            continue
        if tied := slots.get(id(tensor)):
            slots[id(tensor)] = Slot(tied.entry._replace(names=(*tied.entry.names, name)), tensor)
            continue
        if (owner := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise TaskError(f"{name} and {owner} share memory but are two objects; tie them as `a.weight = b.weight`")
        dtype = str(tensor.dtype).removeprefix("torch.")
        slots[id(tensor)] = Slot(Entry((name,), tuple(tensor.shape), dtype, _role(tensor)), tensor)
    if not any(slot.entry.role == "trained" for slot in slots.values()):
        raise TaskError("The model has no parameter with requires_grad=True, so there is nothing to train")
    return list(slots.values())


def _role(tensor: Tensor) -> Role:
    if isinstance(tensor, nn.Parameter):
        return "trained" if tensor.requires_grad else "frozen"
    return "buffer" if tensor.is_floating_point() else "counter"
