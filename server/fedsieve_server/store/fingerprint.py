"""A digest of a task, by which an edited one is told from the one that a run was trained with."""

import hashlib
import inspect
import logging
import sys
import sysconfig
from argparse import Namespace
from collections import deque
from collections.abc import Iterable
from functools import partial
from itertools import chain, islice
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
import xxhash
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset, Sampler

from fedsieve_common.config.schema import TASK_OBJECT, Config
from fedsieve_common.model.binding import raw_bytes
from fedsieve_common.task import Task

_LIBRARY_FOLDERS = tuple({sysconfig.get_path(name) for name in ("stdlib", "platstdlib", "purelib", "platlib")})
_MOST_OBJECTS = 200_000  # that are visited; a large dataset of Python objects counts only so far
_SIMPLE = (type(None), bool, int, float, complex, str, bytes, range, slice, Path, torch.dtype, torch.device, np.generic)


def digest_of_task(config: Config, task: Task) -> str | None:
    """None for a built-in task, or one in an installed module."""
    if config.task == TASK_OBJECT:
        return _digest_of_objects(task)
    file = Path(config.task.rpartition(".py")[0] + ".py")
    return hashlib.sha256(b"\n".join(file.read_bytes().splitlines())).hexdigest() if file.is_file() else None


def _digest_of_objects(task: Task) -> str:
    """Follows a task's functions to their code, closures and globals, and stops at the code of libraries."""
    digest, queue = xxhash.xxh3_128(), deque[Any]([task])
    seen: dict[int, object] = {}
    while queue and len(seen) < _MOST_OBJECTS:
        thing = queue.popleft()
        if isinstance(thing, _SIMPLE):
            digest.update(repr(thing).encode(errors="backslashreplace"))
        elif id(thing) not in seen:
            seen[id(thing)] = thing  # held, so that its id is not used again
            digest.update(type(thing).__qualname__.encode())
            if isinstance(thing, np.ndarray) and not isinstance(thing, np.memmap) and not thing.dtype.hasobject:
                digest.update(np.ascontiguousarray(thing).reshape(-1).view(np.uint8))
            elif type(thing) is Tensor and thing.layout == torch.strided and not (thing.is_meta or thing.is_quantized):
                digest.update(raw_bytes(thing))
            else:
                queue.extend(islice(_parts(thing), _MOST_OBJECTS))
    return digest.hexdigest()


def _parts(thing: Any) -> Iterable[Any]:
    match thing:
        case CodeType():
            return [thing.co_code, *thing.co_names, *thing.co_consts]
        case FunctionType() | type() if _is_library(thing.__module__):
            return [thing.__module__, thing.__qualname__]
        case FunctionType():
            used = [thing.__globals__[name] for name in _names(thing.__code__) if name in thing.__globals__]
            modules = [each for each in used if isinstance(each, ModuleType) and not _is_library(each.__name__)]
            used += [
                vars(module)[name] for module in modules for name in _names(thing.__code__) if name in vars(module)
            ]
            closure = inspect.getclosurevars(thing).nonlocals if thing.__closure__ else {}
            return [thing.__code__, thing.__defaults__, thing.__kwdefaults__, closure, *used]
        case type():
            return [
                *thing.__bases__,
                *(
                    value
                    for name, value in vars(thing).items()
                    if name not in ("__firstlineno__", "__slotnames__", "__module__", "_abc_impl")
                ),
            ]
        case MethodType():
            return [thing.__func__, thing.__self__]
        case partial():
            return [thing.func, thing.args, thing.keywords]
        case property():
            return [thing.fget]
        case staticmethod() | classmethod():
            return [thing.__func__]
        case dict():
            return chain.from_iterable(thing.items())
        case list() | tuple():
            return thing
        case set() | frozenset():
            return sorted((each for each in thing if isinstance(each, _SIMPLE)), key=repr)
        case ModuleType() | nn.Parameter() | logging.Logger():
            return []
        case nn.Module():
            # A run changes its values, and the manifest has their shapes.
            return [type(thing), repr(thing)]
    if wrapped := inspect.getattr_static(thing, "__wrapped__", None):
        return [wrapped]
    is_data = isinstance(thing, Dataset | DataLoader | Sampler | Task | Namespace | SimpleNamespace)
    return [
        type(thing),
        getattr(thing, "__dict__", None) if is_data or not _is_library(type(thing).__module__) else None,
    ]


def _names(code: CodeType) -> list[str]:
    inner = [name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each)]
    return [*code.co_names, *inner]


def _is_library(module: str | None) -> bool:
    if (module or "").partition(".")[0] in sys.builtin_module_names or (module or "").startswith("fedsieve"):
        return True
    return str(getattr(sys.modules.get(module or ""), "__file__", "")).startswith(_LIBRARY_FOLDERS)
