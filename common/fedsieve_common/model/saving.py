"""A model's weights as a file that plain PyTorch reads and writes."""

from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedsieve_common.errors import ConfigError
from fedsieve_common.files import replacing
from fedsieve_common.model.binding import Binding, find_slots
from fedsieve_common.text import printable


def save_replica(binding: Binding, path: Path) -> None:
    """Saves the replica as safetensors, with tied keys too, so that a strict `load_state_dict` takes the file."""
    binding.load()
    tensors, storages = {}, set()
    for name, tensor in binding.model.state_dict().items():
        tensor = tensor.cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        tensors[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with replacing(path) as draft:
        mode = draft.stat().st_mode
        try:
            save_file(tensors, draft, metadata={"format": "pt"})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask


def load_weights(module: nn.Module, path: Path) -> None:
    saved = _read_state(path / "model.safetensors" if path.is_dir() else path)
    # Savers commonly keep only one name of a tied weight.
    for slot in find_slots(module):
        for present in saved.keys() & slot.entry.names:
            saved.update({name: saved[present] for name in slot.entry.names if name not in saved})
    try:
        module.load_state_dict(saved)
    except RuntimeError as error:
        raise ConfigError(
            f"start_from: {path} is not of this model. {printable(' '.join(str(error).split()))}"
        ) from None
    for name, parameter in module.named_parameters():
        if not parameter.isfinite().all():
            raise ConfigError(f"start_from: {name} in {path} is not finite")


def _read_state(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise ConfigError(f"start_from: there is no file at {path}")
    mend = "save it with torch.save(model.state_dict(), path), or as safetensors"
    try:
        saved = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    except Exception as error:  # unpickling can raise anything
        raise ConfigError(f"start_from: cannot read {path} as weights ({type(error).__name__}); {mend}") from None
    if not (isinstance(saved, dict) and all(isinstance(value, Tensor) for value in saved.values())):
        raise ConfigError(f"start_from: {path} holds more than a state_dict, or something else; {mend}")
    return saved
