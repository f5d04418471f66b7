"""A run's frozen tensors on disk: those that `model()` loads itself are not stored, and the rest only once."""

import logging
from collections.abc import Collection

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file

from fedsieve_common.config.schema import Config
from fedsieve_common.errors import StoreError
from fedsieve_common.model.binding import Binding
from fedsieve_common.model.fates import plain_names
from fedsieve_common.model.saving import save_tensors
from fedsieve_common.model.user_code import build_model
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Task, with_params
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.manifest import Manifest

log = logging.getLogger("fedsieve")

# Frozen tensors up to this size in all are always stored, so that a small model's file loads with `strict=True`.
_ALWAYS_STORED_BYTES = 1 << 20


def rebuilt_names(task: Task, config: Config, binding: Binding) -> set[str]:
    """The names of the frozen tensors that `model()` gives whatever the seed, as it does pretrained ones."""
    if sum(tensor.nbytes for tensor in binding.frozen.values()) <= _ALWAYS_STORED_BYTES:
        return set()
    other_seed = config.seed + 1
    other = build_model(with_params(task, config.params), other_seed, "cpu")
    # A task that sets a seed of its own draws the same numbers here, but not on every CPU.
    if other is binding.model or torch.initial_seed() != derive_seed(other_seed, "model"):
        return set()
    state = other.state_dict()
    return {
        name
        for entry in binding.layout.having("frozen")
        if entry.names[0] in state
        and torch.equal(state[entry.names[0]].cpu(), binding.frozen[entry.names[0]].detach().cpu())
        for name in entry.names
    }


def restore_frozen(folder: RunFolder, binding: Binding) -> None:
    """Gives a resumed run the frozen tensors that it began with, since another CPU or torch may draw others."""
    if not (binding.frozen and folder.manifest.exists() and folder.history.exists() and folder.history.stat().st_size):
        return
    stored = Manifest.read(folder)
    source = folder.frozen if folder.frozen.exists() else folder.model  # the first release stored them only there
    if (
        stored.layout != list(binding.layout.entries)
        or not source.exists()
        or stored.frozen_digest == binding.frozen_digest()
    ):
        return
    try:
        tensors = load_file(source)
    except OSError, SafetensorError:
        raise StoreError(f"{source} is damaged; restore it from a backup") from None
    plain = plain_names(binding.model, binding.frozen)
    for name, tensor in binding.frozen.items():
        tensor.detach().copy_(tensors.get(name, tensors.get(plain[name], tensor)))
    log.info("model() gives other frozen tensors than the run began with, so they are read from %s", source)


def store_frozen(folder: RunFolder, binding: Binding, rebuilt: Collection[str], is_new: bool) -> None:
    tensors = {name: tensor for name, tensor in binding.frozen.items() if name not in rebuilt}
    with folder.writing():
        if is_new:
            folder.frozen.unlink(missing_ok=True)
        if tensors and not folder.frozen.exists():
            save_tensors(tensors, folder.frozen)
