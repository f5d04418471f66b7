"""Undoes what a task's code did to a module beyond its tensors' values, so that nothing leaks into the next call."""

import operator
from collections.abc import Mapping
from copy import deepcopy
from typing import Any, NamedTuple

import cloudpickle
import torch
from torch import Tensor, nn

from fedsieve_common.model.fates import EXTRA_STATE

_TORCH_ATTRIBUTES = frozenset(vars(nn.Module()))
_PLAIN = (type(None), bool, int, float, str, Tensor)


class _Saved(NamedTuple):
    path: str  # with a dot at its end, unless it is empty
    module: nn.Module
    kind: type
    attributes: dict[str, Any]
    tables: dict[str, dict[Any, Any]]  # copies of torch's own dicts: parameters, buffers, children and hooks


class ModuleGuard:
    """Remembers a module as it was built: its children, hooks and attributes, and which tensor is which.

    A module's *loose* state is what its `state_dict` has no tensor for: attributes that are numbers, text or tensors,
    buffers that are not persistent, and its extra state. At a real site that would last, so `restore` hands it over.
    """

    def __init__(self, model: nn.Module) -> None:
        self._modules = [_save(path, module) for path, module in model.named_modules()]
        self._parameters = [
            (each, each.detach(), each.requires_grad, dict(vars(each)), _hooks(each)) for each in model.parameters()
        ]
        self._loose: dict[str, tuple[nn.Module, str, Any]] = {}  # with the value as built
        for path, module, _, attributes, tables in self._modules:
            buffers = tables.get("_buffers", {}).items()
            values = {name: each for name, each in buffers if name in attributes["_non_persistent_buffers_set"]}
            values |= {name: each for name, each in attributes.items() if name not in _TORCH_ATTRIBUTES}
            self._loose |= {path + name: (module, name, each) for name, each in values.items() if _is_plain(each)}
        self._contents = {key: each.clone() for key, (*_, each) in self._loose.items() if isinstance(each, Tensor)}
        self._extra = {
            saved.path + EXTRA_STATE: (saved.module, deepcopy(state))
            for saved in self._modules
            if saved.kind.get_extra_state is not nn.Module.get_extra_state  # type: ignore[attr-defined]
            and not isinstance(state := saved.module.get_extra_state(), Tensor)
        }

    def is_restructured(self) -> bool:
        """Whether a parameter or a child was added, removed or replaced, or a buffer added or removed."""
        for _, module, _, _, tables in self._modules:
            if tables and not (
                _same(module._parameters, tables["_parameters"])
                and _same(module._modules, tables["_modules"])
                and _filled(module._buffers) == _filled(tables["_buffers"])
            ):
                return True
        return False

    def restore(self) -> dict[str, Any]:
        """Puts the module back as it was built, and returns the loose state that differed, by name."""
        changed = {key: deepcopy(module.get_extra_state()) for key, (module, _) in self._extra.items()}
        for key, (module, name, built) in self._loose.items():
            value = getattr(module, name, built)
            if isinstance(built, Tensor) and not _equal(built, self._contents[key]):
                value = value.clone() if value is built else value
                built.data = self._contents[key].clone()
            if value is not built and _is_plain(value) and not _equal(value, built):
                changed[key] = value
        for key, (module, built) in self._extra.items():
            if cloudpickle.dumps(changed[key]) == cloudpickle.dumps(built):
                del changed[key]
            else:
                module.set_extra_state(deepcopy(built))
        for _, module, kind, attributes, tables in self._modules:
            _refill(vars(module), attributes)
            for name, contents in tables.items():
                if contents or attributes[name]:
                    _refill(attributes[name], contents)
            if type(module) is not kind:
                module.__class__ = kind
        for parameter, data, requires_grad, attributes, hooks in self._parameters:
            parameter.grad = None
            if parameter.dtype != data.dtype or parameter.device != data.device or parameter.shape != data.shape:
                parameter.data = data
            parameter.requires_grad = requires_grad
            if attributes or vars(parameter):
                _refill(vars(parameter), attributes)
            if parameter._backward_hooks:
                _refill(parameter._backward_hooks, hooks)
        return changed

    def set_loose_state(self, values: Mapping[str, Any]) -> None:
        """Gives the module copies of what `restore` once returned."""
        for key, value in values.items():
            if key in self._extra:
                self._extra[key][0].set_extra_state(deepcopy(value))
            elif key in self._loose:
                setattr(*self._loose[key][:2], deepcopy(value))


def _save(path: str, module: nn.Module) -> _Saved:
    attributes = dict(vars(module))
    tables = {
        name: each.copy() for name, each in attributes.items() if name in _TORCH_ATTRIBUTES and isinstance(each, dict)
    }
    # A TorchScript module keeps its structure in C++, where a task cannot change it.
    return _Saved(
        f"{path}." if path else "", module, type(module), attributes, tables if "_parameters" in tables else {}
    )


def _hooks(parameter: Tensor) -> dict[Any, Any]:
    return dict(parameter._backward_hooks or {})


def _is_plain(value: object) -> bool:
    """A tensor with a graph is an activation, which the next forward pass computes again."""
    if isinstance(value, Tensor):
        return not value.requires_grad and value.layout == torch.strided and not value.is_meta
    return isinstance(value, _PLAIN)


def _equal(first: object, second: object) -> bool:
    if isinstance(first, Tensor) and isinstance(second, Tensor):
        return first.dtype == second.dtype and first.device == second.device and torch.equal(first, second)
    return type(first) is type(second) and first == second


def _same(table: Mapping[Any, Any], contents: Mapping[Any, Any]) -> bool:
    return len(table) == len(contents) and all(map(operator.is_, table.values(), contents.values(), strict=True))


def _filled(buffers: Mapping[str, Tensor | None]) -> list[str]:
    return [name for name, tensor in buffers.items() if tensor is not None]


def _refill(table: dict[Any, Any], contents: dict[Any, Any]) -> None:
    if not _same(table, contents):
        table.clear()
        table.update(contents)
