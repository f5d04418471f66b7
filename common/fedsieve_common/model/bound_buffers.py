"""One kind of a module's buffers, beside the replica's flat vector of them."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from fedsieve_common.errors import TaskError
from fedsieve_common.model.layout import Entry


def tensor_views(values: NDArray[Any], entries: Sequence[Entry]) -> list[Tensor]:
    """A storage each, so that autograd, cuDNN and safetensors see separate tensors."""
    ends = np.cumsum([entry.size for entry in entries], dtype=np.int64)
    pairs = zip(entries, ends, strict=True)
    return [torch.from_numpy(values[end - entry.size : end]).view(entry.shape) for entry, end in pairs]


class BoundBuffers:
    """Each tensor is only copied. The arithmetic is done on all at once, since a deep model has hundreds."""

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
        """Since `load`."""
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
