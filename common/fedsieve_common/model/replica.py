"""The copy of the global model that every participant keeps bit-identical, and the optimizer that updates it."""

import json
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from fedsieve_common.arrays import Doubles, Floats, Integers
from fedsieve_common.codecs.interface import RoundKey, make_codec
from fedsieve_common.config.schema import Server, WorkerSettings
from fedsieve_common.errors import PayloadError
from fedsieve_common.files import Blob
from fedsieve_common.messages import ModelVersion, Step
from fedsieve_common.model.buffers import BufferCodec, buffer_sizes
from fedsieve_common.model.layout import Entry, Layout
from fedsieve_common.model.unchanged import Unchanged, UnchangedWeights

_CHUNK = 1 << 15  # temporaries of this many values stay in the cache
_STATE_VECTORS = {"sgd": 0, "momentum": 1, "adam": 2}


class Replica:
    """The global model as flat arrays.

    Weights are float32 on the CPU whatever the model's dtype and device, since small steps round away in bfloat16.
    """

    def __init__(self, layout: Layout, settings: WorkerSettings) -> None:
        self.codec = make_codec(settings.compression, layout.shapes)
        self.round = 0
        self._digest: int | None = None
        self.plan = self.codec.rate.first_plan
        self.weights = np.empty(layout.size, np.float32)
        self.optimizer = ServerOptimizer(settings.server, layout.size)
        self._exact = settings.compression.scheme == "none"
        self.unchanged = UnchangedWeights(layout.shapes, is_tracked=not self._exact)
        self._initial_buffers = layout.buffers
        self._snapshot_tail = bytearray()
        self._shape_buffers(layout.buffers)

    def apply(self, step: Step) -> None:
        """Takes one round's broadcast."""
        self._digest = None
        self.optimizer.step(self.weights, partial(self._add_step, step), step.round)
        if step.buffers:
            change = self.buffer_codec.decode(step.buffers)
            self.buffers += change.buffers
            self.counters += change.counters
            if change.replaced:
                self._replace_buffers(change.replaced)
            self.buffers[self._variances & (self.buffers < 0)] = 0
        self.round, self.plan = step.round, step.next_plan

    def unchanged_by(self, update: Floats) -> Unchanged | None:
        """What an update leaves as it is. A look at the start of each row rules out most dense ones."""
        if self._exact or not (self.unchanged.pristine.size or (update[self.unchanged.row_starts] == 0).any()):
            return None
        return self.unchanged.find(update != 0)

    def buffer_views(self) -> dict[str, NDArray[Any]]:
        """Each buffer's part of the flat vectors, by name."""
        views, starts = {}, {"buffer": 0, "counter": 0}
        for entry in self.buffer_codec.entries:
            flat, start = self.buffers if entry.role == "buffer" else self.counters, starts[entry.role]
            views[entry.names[0]] = flat[start : start + entry.size].reshape(entry.shape)
            starts[entry.role] += entry.size
        return views

    def sections(self) -> list[memoryview]:
        """The arrays that make up a snapshot, in order; then the buffers' shapes and the pristine weights, if any."""
        arrays = (self.weights, self.optimizer.state, self.buffers, self.counters)
        sections = [*(array.view(np.uint8).data for array in arrays), memoryview(self._shapes)]
        if self.round and (pristine := self.unchanged.pristine).size:
            sections += [pristine.data, memoryview(_pristine_trailer(sum(map(len, sections)) + pristine.size))]
        return sections

    @property
    def snapshot_size(self) -> int:
        return sum(map(len, self.sections()))

    def digest(self) -> int:
        """It is worked out once for each step or snapshot, however often it is asked for."""
        if self._digest is None or not self.round:
            self._digest = digest_of(self.sections())
        return self._digest

    def version(self) -> ModelVersion:
        return ModelVersion(self.round, self.digest(), self.plan)

    def write_at(self, offset: int, chunk: Blob) -> None:
        """Copies in the next part of a snapshot; `adopt` completes it."""
        rest, self._digest = memoryview(chunk), None
        for section in self.sections()[:2]:
            target = section[offset : offset + len(rest)]
            target[:] = rest[: len(target)]
            rest, offset = rest[len(target) :], max(0, offset - len(section))
        self._snapshot_tail[offset:] = rest

    def adopt(self, version: ModelVersion) -> None:
        """Checks a snapshot that `write_at` has copied in, and takes its round and plan."""
        tail, self._snapshot_tail = self._snapshot_tail, bytearray()
        if digest_of([*self.sections()[:2], tail]) != version.digest:
            raise PayloadError(f"the snapshot of round {version.round} does not match its digest")
        entries, pristine = self._initial_buffers, b""
        if (self.weights.nbytes + self.optimizer.state.nbytes + len(tail)) % 2:
            start = len(tail) - tail[-1] - self.unchanged.packed_size
            tail, pristine = tail[:start], bytes(tail[start : -tail[-1]])
        self.unchanged.pristine = np.frombuffer(pristine, np.uint8)
        if not version.round:
            self.unchanged.start()
        if len(tail) % 8:
            shapes = json.loads(tail[-4 - int.from_bytes(tail[-4:], "little") : -4])
            entries = tuple(entry._replace(shape=tuple(shape)) for entry, shape in zip(entries, shapes, strict=True))
        self._shape_buffers(entries)
        self.buffers[:] = np.frombuffer(tail, np.float64, self.buffers.size)
        self.counters[:] = np.frombuffer(tail, np.int64, self.counters.size, self.buffers.nbytes)
        self.round, self.plan, self._digest = version.round, version.plan, version.digest

    def _add_step(self, step: Step, target: Floats, scale: float) -> None:
        """Adds the decoded broadcast, but keeps its noise off the weights that no site changed."""
        unchanged = self.unchanged.decode(step.unchanged)
        kept = slice(0) if unchanged is None else self.unchanged.marks(unchanged)
        before = target[kept]
        self.codec.downlink.apply(step.payload, RoundKey(step.seed, step.plan or self.plan), target, scale)
        target[kept] = before
        self.unchanged.advance(unchanged)

    def _shape_buffers(self, entries: tuple[Entry, ...]) -> None:
        """Makes new, unfilled vectors for buffers of these shapes."""
        self.buffer_codec = BufferCodec(entries, self._exact)
        floats = [entry for entry in entries if entry.role == "buffer"]
        is_variance = np.array([entry.names[0].endswith("running_var") for entry in floats], np.bool_)
        self._variances = np.repeat(is_variance, np.array([entry.size for entry in floats], np.int64))
        self.buffers: Doubles = np.empty(self._variances.size, np.float64)
        self.counters: Integers = np.empty(buffer_sizes(entries, "counter").sum(), np.int64)
        self._shapes = b""
        if entries != self._initial_buffers:
            # Padded to a multiple of 8, so that the 4 bytes of its size tell a snapshot with shapes from one without.
            text = json.dumps([entry.shape for entry in entries], separators=(",", ":")).encode()
            text += b" " * (-len(text) % 8)
            self._shapes = text + len(text).to_bytes(4, "little")

    def _replace_buffers(self, replaced: Mapping[str, NDArray[Any]]) -> None:
        values = self.buffer_views() | dict(replaced)
        self._shape_buffers(tuple(each._replace(shape=values[each.names[0]].shape) for each in self._initial_buffers))
        for name, view in self.buffer_views().items():
            view[...] = values[name]


def _pristine_trailer(size: int) -> bytes:
    """One byte or two, each of which is that count. They make a snapshot's size odd, as it never is without them."""
    return b"\2\2" if size % 2 else b"\1"


def digest_of(blobs: Iterable[Blob]) -> int:
    digest = xxhash.xxh3_64()
    for blob in blobs:
        digest.update(blob)
    return digest.intdigest()


class ServerOptimizer:
    """SGD, momentum or Adam on the decoded broadcast.

    Each operation is one correctly rounded NumPy call, so replicas on different CPUs keep the same bits.
    """

    def __init__(self, settings: Server, size: int) -> None:
        self._settings = settings
        self._lr = settings.lr or (0.01 if settings.optimizer == "adam" else 1.0)
        self.state: Floats = np.zeros(_STATE_VECTORS[settings.optimizer] * size, np.float32)

    def step(self, weights: Floats, add_step: Callable[[Floats, float], None], round_number: int) -> None:
        """Updates `weights`. `add_step(target, scale)` adds the scaled broadcast; if it raises, nothing has changed."""
        if self._settings.optimizer == "sgd":
            add_step(weights, self._lr)
            return
        update = np.zeros_like(weights)
        add_step(update, 1.0)
        state = self.state.reshape(-1, weights.size)
        for start in range(0, weights.size, _CHUNK):
            chunk = slice(start, start + _CHUNK)
            if self._settings.optimizer == "momentum":
                weights[chunk] += self._momentum(update[chunk], state[0, chunk])
            else:
                weights[chunk] += self._adam(update[chunk], state[0, chunk], state[1, chunk], round_number)

    def gain(self, round_number: int) -> float:
        """How many times over this round's broadcast will be applied in the end, its noise included."""
        settings = self._settings
        if settings.optimizer != "adam":
            return self._lr / (1 - settings.momentum) if settings.optimizer == "momentum" else self._lr
        if round_number == 1:
            return 1.0  # unknown until Adam has seen a step
        square = self.state[self.state.size // 2 :].mean(dtype=np.float64) / (
            1 - _power(settings.beta2, round_number - 1)
        )
        return float(self._lr / (np.sqrt(square) + settings.epsilon))

    def _momentum(self, update: Floats, velocity: Floats) -> Floats:
        velocity *= np.float32(self._settings.momentum)
        velocity += update
        return np.float32(self._lr) * velocity

    def _adam(self, update: Floats, mean: Floats, square: Floats, round_number: int) -> Floats:
        first, second = self._settings.momentum, self._settings.beta2
        mean *= np.float32(first)
        mean += np.float32(1 - first) * update
        square *= np.float32(second)
        square += np.float32(1 - second) * (update * update)
        spread = np.sqrt(square / np.float32(1 - _power(second, round_number))) + np.float32(self._settings.epsilon)
        change: Floats = np.float32(self._lr / (1 - _power(first, round_number))) * mean / spread
        return change


def _power(base: float, exponent: int) -> float:
    """`base ** exponent`, by squaring. The C library's `pow` may differ between machines in its last bit."""
    result = 1.0
    for bit in f"{exponent:b}":
        result *= result
        if bit == "1":
            result *= base
    return result
