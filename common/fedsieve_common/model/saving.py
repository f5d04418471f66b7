"""A model's weights as a file that plain PyTorch reads and writes."""

from collections.abc import Collection, Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from fedsieve_common.errors import ConfigError
from fedsieve_common.files import replacing
from fedsieve_common.model.fates import EXTRA_STATE, find_slots, plain_names
from fedsieve_common.text import printable

# In the metadata of a file that leaves out frozen tensors, because `model()` loads them itself.
_OMITS_FROZEN = "omits_frozen"


def save_module(model: nn.Module, path: Path, omitted: Collection[str] = ()) -> None:
    """Saves the `state_dict` as the plain module has it, tied keys too, less the `omitted` frozen tensors.

    Safetensors holds only tensors, so a module with extra state of another kind is also saved whole, as `.pt`.
    """
    state = model.state_dict()
    names = plain_names(model, state)
    state = {names[name]: value for name, value in state.items() if name not in omitted}
    tensors = {name: value for name, value in state.items() if isinstance(value, Tensor)}
    save_tensors(tensors, path, {_OMITS_FROZEN: "true"} if omitted else {})
    if len(tensors) < len(state):
        with replacing(path.with_suffix(".pt")) as draft:
            torch.save(state, draft)


def save_tensors(tensors: Mapping[str, Tensor], path: Path, metadata: Mapping[str, str] | None = None) -> None:
    separate, storages = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        storage = tensor.untyped_storage().data_ptr()
        separate[name] = tensor.clone() if storage in storages else tensor
        storages.add(storage)
    with replacing(path) as draft:
        mode = draft.stat().st_mode
        try:
            save_file(separate, draft, metadata={"format": "pt", **(metadata or {})})
        except SafetensorError as error:
            raise OSError(str(error)) from None
        draft.chmod(mode)  # safetensors makes its files private, whatever the umask


def load_weights(module: nn.Module, path: Path) -> None:
    path = path / "model.safetensors" if path.is_dir() else path
    saved, own = _read_state(path), module.state_dict()
    for name, plain in plain_names(module, own).items():
        if name not in saved and plain in saved:
            saved[name] = saved.pop(plain)
        elif not isinstance(own[name], Tensor):
            saved.setdefault(name, own[name])
    omits_frozen = path.suffix == ".safetensors" and _OMITS_FROZEN in (safe_open(path, "pt").metadata() or {})
    for entry, tensor, is_parameter in find_slots(module):
        # Savers commonly keep only one name of a tied weight.
        value = next((saved[name] for name in entry.names if name in saved), None)
        if value is None and omits_frozen and entry.role == "frozen":
            value = tensor
        if value is not None:
            saved.update({name: value for name in entry.names if name not in saved})
            if not is_parameter and (0 in tensor.stride() or tensor.numel() <= 1):  # expanded, or yet to get its shape
                tensor.data = tensor.new_empty(value.shape)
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
    if not (
        isinstance(saved, dict)
        and all(isinstance(value, Tensor) or str(name).endswith(EXTRA_STATE) for name, value in saved.items())
    ):
        raise ConfigError(f"start_from: {path} holds more than a state_dict, or something else; {mend}")
    return saved
