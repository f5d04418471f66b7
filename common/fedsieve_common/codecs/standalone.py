"""`compress` and `decompress`: the default scheme's codec for any array, in a payload that describes itself."""

import math
import operator
import secrets
import struct
import sys
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Bytes
from fedsieve_common.codecs.quantizer import STEP_LIMIT, Coder, Float32Coder, Quantizer
from fedsieve_common.codecs.transforms import add_expansion, padded, project
from fedsieve_common.errors import ConfigError, PayloadError
from fedsieve_common.seeds import derive_seed

_MAGIC, _VERSION = b"FSV", 1
_HEADER = struct.Struct("<3sBBBBhQQ")  # magic, version, bits, flags, axes, exponent, seed, width
_CHECKSUM_BYTES = 8
_TRELLIS, _DOUBLE, _TENSOR = 1, 2, 4
_MOST_AXES = 64  # NumPy's
_SAFE_EXPONENT = 60  # extreme values are shifted until the largest is about 2^60: far from overflow and underflow
# Unless the caller allows more, a payload may claim this many values, or this many for each of its bytes.
_FREE_VALUES, _VALUES_PER_BYTE = 1 << 24, 1024


@dataclass(frozen=True)
class _Format:
    bits: int
    flags: int
    seed: int
    width: int

    @property
    def coder(self) -> Coder:
        quantizer = Quantizer(self.bits, bool(self.flags & _TRELLIS))
        return quantizer if quantizer.length(self.width) < Float32Coder().length(self.width) else Float32Coder()

    def encode(self, values: Floats) -> bytes:
        if self.width < values.size:
            values = project(values, self.width, derive_seed(self.seed, "subspace"))
        return self.coder.encode(values, derive_seed(self.seed, "values"), STEP_LIMIT)

    def decode(self, body: Bytes, size: int) -> Floats:
        coordinates = self.coder.decode(body, self.width, derive_seed(self.seed, "values"), STEP_LIMIT)
        if self.width == size:
            return np.require(coordinates, requirements=["W", "A"])
        values = np.zeros(size, np.float32)
        add_expansion(coordinates, derive_seed(self.seed, "subspace"), values)
        return values


def compress(
    x: Any,
    bits: int = 2,
    keep: float = 1.0,
    seed: int | None = None,
    quantizer: Literal["trellis", "scalar"] = "trellis",
) -> bytes:
    """Encodes an array or tensor of real numbers in about `keep` × `bits` bits a value.

    Encodings under different seeds have independent errors; without a seed, a fresh one is drawn. The scalar
    quantizer encodes about four times as fast as the trellis, with half as much error again.
    """
    if bits not in range(1, 9):
        raise ConfigError(f"bits must be a whole number from 1 to 8, not {bits!r}")
    if not 0 < keep <= 1:
        raise ConfigError(f"keep must be above 0 and at most 1, not {keep!r}")
    if quantizer not in ("trellis", "scalar"):
        raise ConfigError(f'quantizer must be "trellis" or "scalar", not {quantizer!r}')
    array, flags = _as_array(x)
    form = _Format(
        int(bits),
        flags | (_TRELLIS if quantizer == "trellis" else 0),
        secrets.randbits(64) if seed is None else operator.index(seed) % 2**64,
        min(array.size, padded(math.ceil(keep * array.size))),
    )
    body, exponent = _encode_in_range(form, array.ravel())
    header = _HEADER.pack(_MAGIC, _VERSION, form.bits, form.flags, array.ndim, exponent, form.seed, form.width)
    header += struct.pack(f"<{array.ndim}Q", *array.shape)
    checksum = xxhash.xxh3_64(header)
    checksum.update(body)
    return b"".join((header, body, checksum.digest()))


def decompress(payload: Bytes, max_size: int | None = None) -> Any:
    """An unbiased estimate of what was compressed, in its shape: a CPU tensor for a tensor, else an array.

    It is float64 if the input was, else float32. Raises `PayloadError` if the payload is damaged, or claims more
    than `max_size` values: by default 2^24, or 1,024 for each of its bytes if that is more.
    """
    form, shape, exponent, body = _parse(memoryview(payload).cast("B"))
    allowed = max(_FREE_VALUES, _VALUES_PER_BYTE * len(body)) if max_size is None else max_size
    if math.prod(shape) > allowed:
        raise PayloadError(f"the payload claims {math.prod(shape):,} values; max_size allows {allowed:,}")
    dtype: Any = np.float64 if form.flags & _DOUBLE else np.float32
    values = form.decode(body, math.prod(shape)).astype(dtype, copy=False)
    if exponent:
        largest = np.finfo(dtype).max
        with np.errstate(over="ignore", under="ignore"):
            np.clip(np.ldexp(values, exponent, out=values), -largest, largest, out=values)
    if form.flags & _TENSOR:
        import torch

        return torch.from_numpy(values.reshape(shape))
    return values.reshape(shape)


def _as_array(x: Any) -> tuple[NDArray[Any], int]:
    torch = sys.modules.get("torch")
    is_tensor = torch is not None and isinstance(x, torch.Tensor)
    if is_tensor:
        x = x.detach().to_dense()
        x = (x.float() if x.is_floating_point() and x.element_size() < 4 else x).numpy(force=True)
    array = np.asarray(x)
    if array.dtype.kind not in "biuf":
        raise ConfigError(f"compress takes real numbers, not {array.dtype}")
    double = array.dtype.kind == "f" and array.itemsize > 4
    array = array.astype(np.float64 if double else np.float32, copy=False)
    return array, (_DOUBLE if double else 0) | (_TENSOR if is_tensor else 0)


def _encode_in_range(form: _Format, values: NDArray[Any]) -> tuple[bytes, int]:
    """The body, and the power of two by which its values must be multiplied."""
    # Usually a sample shows that the values are not all tiny and the coder that none is huge, which saves two passes.
    if values.dtype == np.float32 and (np.abs(values[::1024]) > 2.0**-_SAFE_EXPONENT).any():
        with suppress(PayloadError):
            return form.encode(values), 0
    peak = max(-float(values.min(initial=0)), float(values.max(initial=0)))
    if not math.isfinite(peak):
        raise PayloadError("cannot compress NaN or infinity")
    magnitude = math.frexp(peak)[1]
    exponent = magnitude - _SAFE_EXPONENT if abs(magnitude) > _SAFE_EXPONENT else 0
    with np.errstate(under="ignore"):
        shifted = (np.ldexp(values, -exponent) if exponent else values).astype(np.float32, copy=False)
    return form.encode(shifted), exponent


def _parse(payload: memoryview) -> tuple[_Format, tuple[int, ...], int, memoryview]:
    if len(payload) < _HEADER.size + _CHECKSUM_BYTES or payload[: len(_MAGIC)] != _MAGIC:
        raise PayloadError("this is not a payload of fedsieve.compress, or it was cut short")
    _, version, bits, flags, axes, exponent, seed, width = _HEADER.unpack_from(payload)
    if version != _VERSION:
        raise PayloadError(f"the payload is of format version {version}; this fedsieve reads version {_VERSION}")
    content = payload[:-_CHECKSUM_BYTES]
    if xxhash.xxh3_64_digest(content) != payload[-_CHECKSUM_BYTES:]:
        raise PayloadError("the payload is damaged or cut short: its checksum does not match")
    start = _HEADER.size + 8 * axes
    if not 1 <= bits <= 8 or flags > _TRELLIS | _DOUBLE | _TENSOR or axes > _MOST_AXES or start > len(content):
        raise PayloadError("the payload's header is malformed")
    shape = struct.unpack_from(f"<{axes}Q", content, _HEADER.size)
    size = math.prod(shape)
    # NumPy cannot shape even an empty array whose other axes multiply beyond its index type.
    if math.prod(filter(None, shape)) >= 2**59 or not (width == size or 0 < width == padded(width) < size):
        raise PayloadError("the payload's shape is malformed")
    return _Format(bits, flags, seed, width), shape, exponent, content[start:]
