"""The link between a torch module and a replica: weights go in, and what training changed comes out."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, cast

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve_common.arrays import Doubles, Floats, Integers
from fedsieve_common.codecs.transforms import RUN, add_expansion
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.model.buffers import BufferChange
from fedsieve_common.model.fates import EXTRA_STATE, Slot, find_slots, plain_names
from fedsieve_common.model.layout import Entry, Layout
from fedsieve_common.model.mixed_precision import MasterWeight, MixedPrecisionOptimizer, Stepper
from fedsieve_common.model.module_guard import ModuleGuard
from fedsieve_common.model.replica import Replica, digest_of
from fedsieve_common.task import Selectors
from fedsieve_common.text import name_list


@dataclass
class Delta:
    """What one part of local training changed.

    Attributes:
        weights: The trainable tensors' change, flat. It is scratch memory, valid until the next part is trained.
        buffers: The floating-point buffers' change.
        counters: The integer buffers' change.
        replaced: The new values of buffers whose shape changed, or whose infinities did, by name.
        returned: The numbers that the task's `train` returned.
        noise_cost: The share by which the job's `trial_noise` raised the site's loss, if that was measured.
    """

    weights: Floats
    buffers: Doubles
    counters: Integers
    replaced: Mapping[str, NDArray[Any]] = field(default_factory=dict)
    returned: Mapping[str, float] = field(default_factory=dict)
    noise_cost: float | None = None


class Binding:
    """A module and its replica. Plain float32 parameters become views of one flat vector, and load in one copy."""

    def __init__(
        self, model: nn.Module, settings: WorkerSettings, local: Selectors = (), shared: Selectors = ()
    ) -> None:
        slots = find_slots(model, local, shared)
        self.model = model
        self.layout = Layout([slot.entry for slot in slots])
        self.replica = Replica(self.layout, settings)
        self.parameters = [slot.tensor for slot in slots if slot.entry.role == "trained"]
        self.trainable = [slot.tensor for slot in slots if slot.is_parameter and slot.tensor.requires_grad]
        self.frozen = {slot.entry.names[0]: slot.tensor for slot in slots if slot.entry.role == "frozen"}
        self.device = next(slot.tensor.device for slot in slots if slot.is_parameter)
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
        self._starts = {
            id(parameter): view for parameter, view in zip(self.parameters, self._replica_views, strict=True)
        }
        self._master_weights: dict[int, MasterWeight] = {}
        modules = dict(model.named_modules(remove_duplicate=False))
        homes = {
            slot.entry.names[0]: _Home(modules, slot) for slot in slots if slot.entry.role not in ("trained", "frozen")
        }
        self._buffers = BoundBuffers([homes[entry.names[0]] for entry in self.layout.buffers], self.replica)
        self._local = {slot.entry.names[0]: homes[slot.entry.names[0]] for slot in slots if slot.entry.role == "local"}
        self._local_as_built = self.local_tensors()
        self.guard = ModuleGuard(model)

    def load(self, weights: Floats | None = None, local: Mapping[str, Tensor] = MappingProxyType({})) -> None:
        """Sets the module to the replica, or to other `weights`, with a site's `local` tensors or those as built."""
        np.copyto(self.flat, self.replica.weights if weights is None else weights)
        self._master_weights = {}
        self._fill_copied()
        self._buffers.load()
        for name, home in self._local.items():
            home.set(local.get(name, self._local_as_built[name]))

    def add_noise(self, deviation: float, seed: int) -> None:
        """Adds `deviation`, with a seeded sign, to each trained weight of the loaded module."""
        add_expansion(np.full(RUN, deviation, np.float32), seed, self.flat)
        self._fill_copied()

    def stepper(self, make_optimizer: Callable[[list[Any]], Stepper]) -> Stepper:
        """An optimizer that works in float32 or wider whatever the model's dtype. Valid until the next `load`."""
        masters = self._master_weights = {
            id(parameter): MasterWeight(parameter, self._starts.get(id(parameter), parameter.detach()))
            for parameter in self.trainable
            if parameter.element_size() < 4
        }
        optimizer = make_optimizer([masters[id(each)].wide if id(each) in masters else each for each in self.trainable])
        return MixedPrecisionOptimizer(optimizer, list(masters.values())) if masters else optimizer

    def delta(self) -> Delta:
        """What has changed in the module since `load`. The module is spoilt until the next `load`."""
        with np.errstate(invalid="ignore", over="ignore"):
            np.subtract(self.flat, self.replica.weights, out=self.flat)
            change = self._buffers.change()
        for index in self._copied():
            parameter, start = self.parameters[index], self._replica_views[index]
            if parameter.shape != start.shape:
                name = self.layout.having("trained")[index].names[0]
                raise TaskError(f"Training changed the shape of {name}; give it its final shape in model()")
            master = self._master_weights.get(id(parameter))
            trained = master.synced() if master else parameter.detach()
            torch.sub(trained.to("cpu", torch.float32), start.to(trained.dtype).float(), out=self._views[index])
        return Delta(self.flat, *change)

    def local_tensors(self) -> dict[str, Tensor]:
        """Copies of the tensors that stay at a site."""
        return {name: home.get().to("cpu", copy=True) for name, home in self._local.items()}

    def take_state(self, trained: nn.Module | Mapping[str, Any]) -> dict[str, Any]:
        """Restores the module, sets it to the values of `trained`, and returns the loose state that `restore` did.

        That serves a loop that trained a copy of the module, or replaced some of its parts.
        """
        state = trained.state_dict() if isinstance(trained, nn.Module) else trained
        names = plain_names(trained, state) if isinstance(trained, nn.Module) else plain_names(self.model, state)
        values = {names[name]: each.detach().clone() for name, each in state.items() if isinstance(each, Tensor)}
        loose = self.guard.restore()
        own = {name: each for name, each in self.model.state_dict().items() if isinstance(each, Tensor)}
        names = plain_names(self.model, own)
        if differing := sorted(values.keys() ^ set(names.values())):
            raise TaskError(
                f"Training added or removed {name_list(differing, 4)}, which would be lost. Build the final module in "
                "model(); a buffer whose shape is not known yet can start as torch.empty(0)"
            )
        homes = self._local | self._buffers.homes
        for name, tensor in own.items():
            value = values[names[name]]
            if name in homes:
                homes[name].set(value)
            elif tensor.shape != value.shape:
                raise TaskError(f"Training changed the shape of {name}; give it its final shape in model()")
            else:
                tensor.copy_(value)
        return loose

    def frozen_sections(self) -> list[memoryview]:
        return [raw_bytes(tensor) for tensor in self.frozen.values()]

    def frozen_digest(self) -> int:
        return digest_of(map(raw_bytes, self.frozen.values()))

    def load_frozen(self, body: bytes) -> None:
        start = 0
        for tensor in self.frozen.values():
            raw = torch.from_numpy(np.frombuffer(body, np.uint8, tensor.nbytes, start).copy())
            tensor.detach().copy_(raw.view(tensor.dtype).view(tensor.shape))
            start += tensor.nbytes

    def _fill_copied(self) -> None:
        for index in self._copied():
            self.parameters[index].detach().copy_(self._views[index])

    def _copied(self) -> list[int]:
        """The parameters that are not views of `flat`: of other dtypes, devices or strides, or replaced by a task."""
        pairs = enumerate(zip(self.parameters, self._addresses, strict=True))
        return [index for index, (parameter, address) in pairs if parameter.data_ptr() != address]


class _Home:
    """Where a buffer or a local tensor lives. It is looked up each time, since a module may put a new tensor there."""

    def __init__(self, modules: Mapping[str, nn.Module], slot: Slot) -> None:
        self.name = slot.entry.names[0]
        path, _, self._leaf = self.name.rpartition(".")
        self._dtype, self._device = slot.tensor.dtype, slot.tensor.device
        if path not in modules or not (self._leaf == EXTRA_STATE or hasattr(modules[path], self._leaf)):
            raise TaskError(
                f"{self.name} is in the state_dict but is no attribute of the model; register it as a buffer"
            )
        self._module = modules[path]

    def get(self) -> Tensor:
        tensor = self._module.get_extra_state() if self._leaf == EXTRA_STATE else getattr(self._module, self._leaf)
        return cast(Tensor, tensor.detach())

    def set(self, value: Tensor) -> Tensor:
        """Returns the value as rounded to the tensor's dtype. That is done here, since MPS has no float64."""
        rounded = value.to(self._dtype)
        if self._leaf == EXTRA_STATE:
            self._module.set_extra_state(rounded.to(self._device, copy=True))
            return rounded
        tensor = getattr(self._module, self._leaf)
        if tensor.shape != value.shape or 0 in tensor.stride():  # an expanded tensor cannot be written to
            tensor.data = torch.empty(value.shape, dtype=self._dtype, device=self._device)
        tensor.detach().copy_(rounded)
        return rounded


class BoundBuffers:
    """A module's buffers, beside the replica's flat vectors of them.

    Each tensor is only copied. The arithmetic is done on all at once, since a deep model has hundreds.
    """

    def __init__(self, homes: Sequence[_Home], replica: Replica) -> None:
        """Fills the replica's vectors from the module."""
        self.homes = {home.name: home for home in homes}
        self._replica = replica
        self._make_views()
        for home, master, _, _ in self._views:
            master.copy_(home.get().cpu())

    def load(self) -> None:
        if self._codec is not self._replica.buffer_codec:
            self._make_views()
        for home, master, loaded, _ in self._views:
            loaded.copy_(home.set(master))

    def change(self) -> BufferChange:
        """What has changed since `load`."""
        if not self._views:
            return BufferChange(self._loaded[0], self._loaded[1])
        replaced = {}
        for home, _, loaded, trained in self._views:
            if (tensor := home.get().cpu()).shape != loaded.shape:
                replaced[home.name], tensor = tensor.to(loaded.dtype, copy=True).numpy(), loaded
            trained.copy_(tensor)
        floats, counters = (after - before for before, after in zip(self._loaded, self._trained, strict=True))
        if not np.isfinite(floats).all():
            for home, _, loaded, trained in self._views:
                same = (trained == loaded) | (trained.isnan() & loaded.isnan())
                if not (same | (trained.isfinite() & loaded.isfinite())).all():
                    replaced[home.name] = trained.clone().numpy()
                    trained.copy_(loaded)
            floats = np.nan_to_num(self._trained[0] - self._loaded[0], copy=False)  # a mask's infinities cancel
        return BufferChange(floats, counters, replaced)

    def _make_views(self) -> None:
        """Each buffer in the replica; as loaded, which is after rounding to the module's dtype; and as trained."""
        self._codec = self._replica.buffer_codec
        masters: list[NDArray[Any]] = [self._replica.buffers, self._replica.counters]
        self._loaded, self._trained = ([np.empty_like(master) for master in masters] for _ in range(2))
        self._views: list[tuple[_Home, Tensor, Tensor, Tensor]] = []
        for role, *vectors in zip(("buffer", "counter"), masters, self._loaded, self._trained, strict=True):
            entries = [entry for entry in self._codec.entries if entry.role == role]
            homes = [self.homes[entry.names[0]] for entry in entries]
            self._views += zip(homes, *(tensor_views(vector, entries) for vector in vectors), strict=True)


def raw_bytes(tensor: Tensor) -> memoryview:
    return tensor.detach().cpu().reshape(-1).contiguous().view(torch.uint8).numpy().data


def tensor_views(values: NDArray[Any], entries: Sequence[Entry]) -> list[Tensor]:
    """A tensor for each entry. Each has its own storage, so that autograd, cuDNN and safetensors tell them apart."""
    ends = np.cumsum([entry.size for entry in entries], dtype=np.int64)
    pairs = zip(entries, ends, strict=True)
    return [torch.from_numpy(values[end - entry.size : end]).view(entry.shape) for entry, end in pairs]
