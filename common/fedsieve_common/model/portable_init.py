"""Makes a seeded `model()` give the same bits on every kind of CPU, so that no worker downloads the first model.

Torch picks float32 kernels by the CPU's vector instructions, and they differ in the last bit. In float64 they differ
by far less than float32 resolves, so computing there and rounding gives the same bits.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

_BLOCK = 16  # torch draws normal values in blocks of this many, and fewer in float64 already
_CHUNK = 1 << 18  # values at a time, so that a large tensor needs no float64 copy
_DRAWS = {"uniform_", "normal_", "randn", "randn_like"}
# Besides reductions and `linalg`, the operations that are not correctly rounded. Plain arithmetic is, everywhere.
_INEXACT = {
    *("exp", "expm1", "log", "log1p", "pow", "rsqrt", "sin", "cos", "tan", "tanh", "sigmoid", "erf", "erfinv"),
    *("mm", "bmm", "addmm", "mv", "dot", "cumsum", "cumprod", "_weight_norm_interface"),
}


class PortableArithmetic(TorchDispatchMode):
    """Inside it, float32 results on the CPU are those that torch gives anyway, to within their last few bits."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # or entering the mode would import the compiler, which takes seconds

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        if func is torch.ops.aten.normal.float_float:
            generator = {"generator": kwargs.pop("generator", None)}
            return _draw(Tensor.normal_, "normal_", (torch.empty(args[2], **kwargs), *args[:2]), generator)
        if name in _DRAWS:
            return _draw(func, name, args, kwargs)
        if not (name.removesuffix("_") in _INEXACT or torch.Tag.reduction in func.tags or "linalg_" in name):
            return func(*args, **kwargs)
        floats = [each for each in tree_leaves((args, kwargs)) if isinstance(each, Tensor) and each.is_floating_point()]
        if not (floats and all(map(_is_plain, floats))) or kwargs.get("dtype"):
            return func(*args, **kwargs)
        wide = {id(each): each.double() for each in floats}
        narrow = {id(wide[id(each)]): each for each in floats}

        def rounded(result: Any) -> Any:
            if id(result) in narrow:  # it was changed in place
                original = narrow[id(result)]
                return (original if original.shape == result.shape else original.resize_(result.shape)).copy_(result)
            return result.float() if isinstance(result, Tensor) and result.dtype == torch.float64 else result

        wide_args, wide_kwargs = tree_map(lambda each: wide.get(id(each), each), (args, kwargs))
        return tree_map(rounded, func(*wide_args, **wide_kwargs))


def _is_plain(tensor: Tensor) -> bool:
    plain = type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    return plain and tensor.is_cpu and tensor.dtype == torch.float32


def _draw(func: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Takes from the generator just what torch would, so that a task's own seed still gives the model that it knows."""
    options = {key: value for key, value in kwargs.items() if key != "generator"}
    if "out" in kwargs:
        return func(*args, **kwargs)
    makers: dict[str, Any] = {"randn": torch.empty, "randn_like": torch.empty_like}
    tensor = makers[name](*args, **options) if name in makers else args[0]
    is_normal = name != "uniform_"
    if not _is_plain(tensor) or (is_normal and (tensor.numel() < _BLOCK or not tensor.is_contiguous())):
        return func(*args, **kwargs)
    first, second = list(args[1:]) + [0.0, 1.0][len(args) - 1 :]  # the bounds, or the mean and the deviation
    tensor.uniform_(generator=kwargs.get("generator"))
    if not is_normal:
        low, high = torch.tensor([first, second], dtype=torch.float32)
        for part in tensor.view(-1).split(_CHUNK) if tensor.is_contiguous() else [tensor]:
            part.copy_(part.double().mul_(float(high - low)).add_(float(low)))
        return tensor
    values = tensor.view(-1)
    for part in values[: len(values) // _BLOCK * _BLOCK].split(_CHUNK):
        _box_muller(part, first, second)
    if len(values) % _BLOCK:
        _box_muller(values[-_BLOCK:].uniform_(generator=kwargs.get("generator")), first, second)
    return tensor


def _box_muller(values: Tensor, mean: float, deviation: float) -> None:
    """Turns uniform values into normal ones in place, pairing each block's first half with its second."""
    radii, turns = values.view(-1, 2, _BLOCK // 2).double().unbind(1)
    radii, angles = (-2 * torch.log1p(-radii)).sqrt() * deviation, 2 * math.pi * turns
    values.copy_(torch.stack([radii * angles.cos(), radii * angles.sin()], dim=1).add_(mean).view(-1))
