"""The fate of each of a module's tensors: trained, averaged as a buffer, local to its site, or frozen."""

from collections.abc import Collection, Iterable
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import NamedTuple

from torch import Tensor, nn

from fedsieve_common.errors import TaskError
from fedsieve_common.model.layout import Entry, Role
from fedsieve_common.task import Selectors
from fedsieve_common.text import name_list

EXTRA_STATE = "_extra_state"  # the last part of the name that torch gives to a module's `get_extra_state()`

# Wrappers that put a prefix on their module's names, by class, with the attribute that holds the module.
_WRAPPERS = {
    "OptimizedModule": "_orig_mod",
    "DataParallel": "module",
    "DistributedDataParallel": "module",
    "GradSampleModule": "_module",
}


class Slot(NamedTuple):
    """One entry of the layout, and its tensor in the module."""

    entry: Entry
    tensor: Tensor
    is_parameter: bool


def find_slots(model: nn.Module, local: Selectors = (), shared: Selectors = ()) -> list[Slot]:
    """The module's distinct tensors, in `state_dict` order. Raises `TaskError` on one that cannot be federated."""
    state = model.state_dict(keep_vars=True)
    parameters = {id(parameter) for parameter in model.parameters()}
    slots: dict[int, Slot] = {}
    owners: dict[int, str] = {}
    for name, tensor in state.items():
        if nn.parameter.is_lazy(tensor):
            raise TaskError(f"{name} is not initialised yet; pass one batch through the model inside model()")
        if name.endswith(EXTRA_STATE) and not isinstance(tensor, Tensor):
            continue
        if not isinstance(tensor, Tensor) or tensor.is_complex() or tensor.is_quantized or tensor.is_sparse:
            raise TaskError(f"{name} cannot be federated: a state_dict may hold only dense, real tensors")
        if tied := slots.get(id(tensor)):
            slots[id(tensor)] = tied._replace(entry=tied.entry._replace(names=(*tied.entry.names, name)))
            continue
        if tensor.numel() and (owner := owners.setdefault(tensor.data_ptr(), name)) != name:
            raise TaskError(f"{name} and {owner} share memory but are two objects; tie them as `a.weight = b.weight`")
        entry = Entry((name,), tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."), "frozen")
        slots[id(tensor)] = Slot(entry, tensor, id(tensor) in parameters or isinstance(tensor, nn.Parameter))
    stay, averaged = _selected(model, list(state), "local", local), _selected(model, list(state), "shared", shared)
    if both := sorted(stay & averaged):
        raise TaskError(f"{name_list(both, 4)} cannot be both local and shared; narrow one of the two lists")
    found = [
        slot._replace(entry=slot.entry._replace(role=_role(slot, stay, averaged)))
        for slot in slots.values()
        if slot.entry.size or not slot.is_parameter
    ]
    if not any(slot.entry.role == "trained" for slot in found):
        raise TaskError(
            "The model has no parameter with requires_grad=True that is not local, so there is nothing to train"
        )
    return found


def plain_names(model: nn.Module, names: Iterable[str]) -> dict[str, str]:
    """What each name would be without `torch.compile`, `DataParallel` and their like."""
    wrappers = [
        (f"{path}." if path else "", f"{_WRAPPERS[kind.__name__]}.")
        for path, module in model.named_modules(remove_duplicate=False)
        for kind in type(module).__mro__
        if kind.__name__ in _WRAPPERS
    ]
    plain = {name: name for name in names}
    for path, prefix in reversed(wrappers):
        for name, current in plain.items():
            if current.startswith(path + prefix):
                plain[name] = path + current.removeprefix(path + prefix)
    return plain


def shortest_selectors(names: Collection[str], all_names: Iterable[str]) -> list[str]:
    """Patterns that match just these names among all of a model's, for a message to suggest."""
    others = set(all_names) - set(names)
    patterns: dict[str, None] = {}
    for name in names:
        prefixes = [name[: end + 1] for end, letter in enumerate(name) if letter == "."]
        free = [prefix for prefix in prefixes if not any(other.startswith(prefix) for other in others)]
        patterns[f"{free[0]}*" if free else name] = None
    return list(patterns)


def _selected(model: nn.Module, names: list[str], option: str, selectors: Selectors) -> set[str]:
    """The names that a task's `local` or `shared` stands for. A module's name or class stands for all its tensors."""
    chosen: set[str] = set()
    plain = plain_names(model, names) if selectors else {}
    for selector in selectors:
        if isinstance(selector, str):
            patterns = selector, f"{selector}.*"
            found = {
                name for name in names for each in patterns if fnmatchcase(plain[name], each) or fnmatchcase(name, each)
            }
        else:
            modules = model.named_modules(remove_duplicate=False)
            paths = tuple(f"{path}." if path else "" for path, module in modules if isinstance(module, selector))
            found = {name for name in names if name.startswith(paths)}
        if not found:
            text = selector if isinstance(selector, str) else selector.__name__
            nearest = name_list(get_close_matches(text, list(plain.values()), n=4, cutoff=0))
            raise TaskError(
                f"Task({option}=...) has {text!r}, which matches nothing in the state_dict; it has {nearest}"
            )
        chosen |= found
    return chosen


def _role(slot: Slot, local: set[str], shared: set[str]) -> Role:
    if local.intersection(slot.entry.names):
        return "local"
    if slot.is_parameter and slot.tensor.requires_grad:
        return "trained"
    if slot.is_parameter and not shared.intersection(slot.entry.names):
        return "frozen"
    return "buffer" if slot.tensor.is_floating_point() else "counter"
