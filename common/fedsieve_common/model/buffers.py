"""Changes to a model's buffers as bytes. They are statistics, not gradients, so they travel outside the codec."""

import struct
from collections.abc import Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from fedsieve_common.arrays import Bools, Doubles, Integers
from fedsieve_common.errors import PayloadError
from fedsieve_common.model.layout import Entry, Role

MAX_EXPONENT = 60
MOST_NEW_VALUES = 1 << 20  # by which a model's buffers may grow in one round
_REPLACEMENTS = struct.Struct("<xI")  # a zero, which no other payload starts with, and the size of what follows

# 8 steps in each of the 16 octaves below 1, with zero for the lowest: 128 exact binary fractions.
_MAGNITUDES = np.array([(8 + step) * 2.0 ** (octave - 19) for octave in range(16) for step in range(8)])
_MAGNITUDES[0] = 0
_LEVELS = np.concatenate([_MAGNITUDES, -_MAGNITUDES])


class BufferChange(NamedTuple):
    """The change of a model's floating-point and integer buffers, each kind as one flat vector."""

    buffers: Doubles
    counters: Integers
    # By name, the new values of those that no difference describes: their shape changed, or which values are finite.
    replaced: Mapping[str, NDArray[Any]] = MappingProxyType({})


def mean_change(parts: Sequence[BufferChange]) -> BufferChange:
    """One site's change, from those of its halves."""
    replaced = {name: values for part in parts for name, values in part.replaced.items()}
    for name, last in replaced.items():
        alike = [each for part in parts if (each := part.replaced.get(name)) is not None and each.shape == last.shape]
        replaced[name] = finite_mean(alike, np.ones(len(alike))) if last.dtype.kind == "f" else last
    return BufferChange(np.add.reduce([part.buffers for part in parts]) / len(parts), parts[0].counters, replaced)


def finite_mean(arrays: Sequence[NDArray[Any]], weights: Doubles) -> Doubles:
    """The weighted mean of the finite values at each place. Where most are infinite, it is their median."""
    stacked = np.array(arrays, np.float64)
    finite = np.isfinite(stacked)
    with np.errstate(invalid="ignore"):
        mean = np.tensordot(weights, np.where(finite, stacked, 0), 1) / np.tensordot(weights, finite, 1)
    return np.where(2 * finite.sum(axis=0) >= len(arrays), mean, np.sort(stacked, axis=0)[len(arrays) // 2])


class BufferCodec:
    """Sends only the tensors that changed: a byte a value, or a float32 if `exact`.

    A change is rounded towards zero, so the result lies between the old value and the new one and a variance
    cannot turn negative. What rounding leaves out is part of the next round's change.
    """

    def __init__(self, entries: Sequence[Entry], exact: bool) -> None:
        self.entries = tuple(entries)
        self._float_sizes = buffer_sizes(entries, "buffer")
        self._counter_sizes = buffer_sizes(entries, "counter")
        self._exact = exact
        self._floats, self._counters = int(self._float_sizes.sum()), int(self._counter_sizes.sum())
        self._tensors = len(self._float_sizes) + len(self._counter_sizes)
        self._most_replaced = self._floats + self._counters + MOST_NEW_VALUES
        differences = 2 + 2 * self._tensors + (4 if exact else 1) * self._floats + 8 * self._counters
        headers = sum(256 + 6 * len(entry.names[0]) for entry in entries)
        self.limit = differences + (headers + 8 * self._most_replaced if entries else 0)

    def encode(self, change: BufferChange) -> bytes:
        if not change.replaced:
            return self._encode_differences(change)
        whole = safetensors.numpy.save(
            {name: np.asarray(values, order="C") for name, values in self._checked(change.replaced).items()}
        )
        return _REPLACEMENTS.pack(len(whole)) + whole + self._encode_differences(change)

    def decode(self, payload: bytes) -> BufferChange:
        if payload[:1] != b"\0" or len(payload) < _REPLACEMENTS.size:
            return self._decode_differences(payload)
        end = _REPLACEMENTS.size + _REPLACEMENTS.unpack_from(payload)[0]
        try:
            replaced = safetensors.numpy.load(payload[_REPLACEMENTS.size : end])
        except safetensors.SafetensorError, KeyError, ValueError, TypeError, AttributeError:
            raise PayloadError("its replaced buffers are not valid safetensors") from None
        return self._decode_differences(payload[end:])._replace(replaced=self._checked(replaced))

    def _checked(self, replaced: Mapping[str, NDArray[Any]]) -> Mapping[str, NDArray[Any]]:
        kinds = {entry.names[0]: np.float64 if entry.role == "buffer" else np.int64 for entry in self.entries}
        if any(name not in kinds or values.dtype != kinds[name] for name, values in replaced.items()):
            raise PayloadError("it replaces a buffer that the model does not have")
        if sum(values.size for values in replaced.values()) > self._most_replaced:
            raise PayloadError(f"its buffers have grown by over {MOST_NEW_VALUES:,} values")
        for values in replaced.values():
            if values.dtype.kind == "f" and not (np.isinf(values) | (np.abs(values) < 2.0**MAX_EXPONENT)).all():
                raise PayloadError("a buffer is not finite")
        return replaced

    def _encode_differences(self, change: BufferChange) -> bytes:
        if not (change.buffers.any() or change.counters.any()):
            return b""
        peaks = _peaks(change.buffers, self._float_sizes)
        if not (peaks < 2.0**MAX_EXPONENT).all():
            raise PayloadError("a buffer is not finite")
        counter_peaks = _peaks(change.counters, self._counter_sizes)
        changed = np.concatenate([peaks != 0, counter_peaks != 0])
        float_mask, counter_mask = self._masks(changed)
        values = change.buffers[float_mask]
        if self._exact:
            floats = values.astype("<f4").tobytes()
        else:
            exponents = np.maximum(np.frexp(peaks[peaks != 0])[1], -128)
            scaled = np.ldexp(np.abs(values), -np.repeat(exponents, self._float_sizes[peaks != 0]))
            codes = np.searchsorted(_MAGNITUDES, scaled, side="right") - 1 + 128 * (values < 0)
            floats = exponents.astype(np.int8).tobytes() + codes.astype(np.uint8).tobytes()
        width = next((width for width in (1, 2, 4) if counter_peaks.max(initial=0) < 2 ** (8 * width - 1)), 8)
        counters = change.counters[counter_mask].astype(f"<i{width}").tobytes()
        return bytes([width]) + np.packbits(changed, bitorder="little").tobytes() + floats + counters

    def _decode_differences(self, payload: bytes) -> BufferChange:
        change = BufferChange(np.zeros(self._floats), np.zeros(self._counters, np.int64))
        if not payload:
            return change
        width, start = payload[0], 1 + -(-self._tensors // 8)
        if width not in (1, 2, 4, 8) or len(payload) <= start:
            raise PayloadError("its buffers have a bad header")
        changed = np.unpackbits(np.frombuffer(payload[1:start], np.uint8), count=self._tensors, bitorder="little") == 1
        float_mask, counter_mask = self._masks(changed)
        sizes = self._float_sizes[changed[: len(self._float_sizes)]]
        end = start + (4 * sizes.sum() if self._exact else len(sizes) + sizes.sum())
        if len(payload) != (expected := end + width * counter_mask.sum()):
            raise PayloadError(f"its buffers have {len(payload)} bytes, not {expected}")
        if self._exact:
            values = np.frombuffer(payload[start:end], "<f4")
        else:
            exponents = np.repeat(np.frombuffer(payload, np.int8, len(sizes), start), sizes)
            values = np.ldexp(_LEVELS[np.frombuffer(payload[start + len(sizes) : end], np.uint8)], exponents)
        if not (np.abs(values) < 2.0**MAX_EXPONENT).all():
            raise PayloadError("a buffer is not finite")
        change.buffers[float_mask] = values
        change.counters[counter_mask] = np.frombuffer(payload[end:], f"<i{width}")
        return change

    def _masks(self, changed: Bools) -> tuple[Bools, Bools]:
        floats, counters = np.split(changed, [len(self._float_sizes)])
        return np.repeat(floats, self._float_sizes), np.repeat(counters, self._counter_sizes)


def buffer_sizes(entries: Sequence[Entry], role: Role) -> Integers:
    """The sizes of the tensors in one of the two flat vectors."""
    return np.array([entry.size for entry in entries if entry.role == role and entry.size], np.int64)


def _peaks(values: Doubles | Integers, sizes: Integers) -> Doubles:
    """The largest magnitude in each tensor. A layout has no empty tensors."""
    return np.maximum.reduceat(np.abs(values, dtype=np.float64), np.cumsum(sizes) - sizes)
