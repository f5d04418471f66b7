"""Calls into a task's functions, with seeded generators and with their exceptions told apart from fedsieve's."""

import hashlib
import random
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from fedsieve_common.errors import ConfigError, FedsieveError, TaskError
from fedsieve_common.model.portable_init import PortableArithmetic
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Task

_HAS_MPS = torch.backends.mps.is_available()
# Where the Mersenne Twister's words lie in `torch.get_rng_state()`, in units of 8 bytes: see CPUGeneratorImpl.cpp.
_TWISTER_START, _TWISTER_WORDS = 3, 624

type GeneratorStates = tuple[Any, Any, torch.Tensor]


@contextmanager
def user_code(doing: str) -> Iterator[None]:
    """Turns an exception of the task's into a `TaskError` that says what was being done."""
    try:
        yield
    except FedsieveError:
        raise
    except (Exception, SystemExit) as error:  # a task file that was a script may well call `sys.exit`
        raise TaskError(f"{doing} raised {type(error).__name__}: {error}") from error


def user_traceback(error: BaseException) -> str:
    """The traceback within the task's own code; empty if that was not the cause."""
    if not isinstance(error, TaskError) or error.__cause__ is None:
        return ""
    frames = error.__cause__.__traceback__
    while frames and _is_ours(frames.tb_frame.f_globals.get("__name__", "")):
        frames = frames.tb_next
    return "".join(traceback.format_exception(type(error.__cause__), error.__cause__, frames))


def _is_ours(module: str) -> bool:
    return module.partition(".")[0] in ("fedsieve", "fedsieve_common", "fedsieve_client", "fedsieve_server")


def seed_generators(seed: int) -> None:
    """Seeds whatever dropout, augmentation, noise or initialisation may draw from.

    A seed of over 64 bits is a secret, and fills each generator's whole state: `torch.manual_seed` keeps only 32 bits
    on the CPU, which is few enough to search.
    """
    short = seed % 2**64
    random.seed(seed)
    # `torch.manual_seed` formats a stack trace for each backend that is not started, which is slower than a step.
    torch.default_generator.manual_seed(short)
    if seed == short:
        np.random.seed(seed >> 32)
    else:
        words = np.frombuffer(hashlib.shake_256(str(seed).encode()).digest(8 * _TWISTER_WORDS), np.uint32)
        np.random.seed(words[:_TWISTER_WORDS])
        state = torch.get_rng_state()
        state.numpy().view(np.uint64)[_TWISTER_START:][:_TWISTER_WORDS] = words[_TWISTER_WORDS:]
        torch.set_rng_state(state)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(short)
    if _HAS_MPS:
        torch.mps.manual_seed(short)


def generator_states() -> GeneratorStates:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_generator_states(states: GeneratorStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


@contextmanager
def generators_restored() -> Iterator[None]:
    """Leaves the caller's random streams where they were."""
    states = generator_states()
    try:
        yield
    finally:
        set_generator_states(states)


def build_model(task: Task, seed: int, device: str) -> nn.Module:
    """The task's model. A seed gives the same weights on every machine, which then needs no download."""
    try:
        torch.zeros(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ConfigError(f'device = "{device}" is not usable here: {str(error).splitlines()[0]}') from None
    seed_generators(derive_seed(seed, "model"))
    with user_code("model()"):
        with PortableArithmetic():  # type: ignore[no-untyped-call]
            model = task.model()
        if not isinstance(model, nn.Module):
            raise TaskError(f"model() returned a {type(model).__name__}; it should return a torch.nn.Module")
        # A model that `model()` has placed itself, perhaps on several GPUs, stays as it is.
        return model.to(device) if all(parameter.is_cpu for parameter in model.parameters()) else model
