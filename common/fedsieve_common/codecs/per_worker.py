"""What the schemes of Konečný et al. (2016) share: each upload lies in a random space of its own.

Such uploads can be compared only after expansion, and a cohort of expanded ones would be workers × model floats. So
each is expanded alone and projected onto one subspace. Where that is the broadcast's, as it is at high ratios, the
detector sees exactly what will be applied. Otherwise the step is summed from the payloads, again one at a time.
"""

import math
from abc import abstractmethod
from dataclasses import replace
from typing import ClassVar

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.budget import bits_to_fill, byte_budget, most_that_fit
from fedsieve_common.codecs.dense import DenseDownlink
from fedsieve_common.codecs.interface import (
    Aggregate,
    Codec,
    Downlink,
    FixedRate,
    Restriction,
    RoundKey,
    Shapes,
    Uplink,
    UploadKey,
    model_size,
)
from fedsieve_common.codecs.quantizer import UPLOAD_LIMIT, Coder, best_coder, check_sendable
from fedsieve_common.codecs.subspace import SubspaceDownlink, SubspaceFormats
from fedsieve_common.codecs.transforms import Space, add_expansion, check_vector, padded
from fedsieve_common.config.schema import Compression
from fedsieve_common.seeds import derive_seed

_ALWAYS_SCREENED = 8192  # the coordinates that the detector may see, or a sixteenth of the model if that is more


def per_worker_codec(uplink: PerWorkerUplink, shapes: Shapes) -> Codec:
    # The uploads' own noise is part of the aggregate, and so counts as far as the broadcast magnifies it.
    noise = replace(uplink.broadcast.distortion(b""), upload_error=0.0) if uplink.broadcast else None
    rate = FixedRate(uplink.describe(), noise)
    restriction = uplink.restriction if isinstance(uplink, StructuredUplink) else None
    return Codec(uplink, _PerWorkerDownlink(uplink), rate, restriction)


class PerWorkerUplink(Uplink):
    """Selects some values of an update by the worker's own seeds, and codes them. A subclass says which and how."""

    is_sparse = True
    usual_bits: ClassVar[int]  # for each value, unless every value fits with more

    def __init__(self, settings: Compression, shapes: Shapes, project_first: bool = False) -> None:
        """With `project_first`, the scheme works on the broadcast's coordinates and not on the model's."""
        self.settings = settings
        self.size = model_size(shapes)
        down = settings.model_copy(update={"adaptive": False, "keep": None, "bits": None})
        self.broadcast = SubspaceFormats(down, self.size) if settings.broadcast else None
        self.broadcast_width = self.broadcast.of(b"").width if self.broadcast else self.size
        self.length = self.broadcast_width if project_first else self.size  # of the vector to select from
        self._before = self.broadcast if project_first else None
        self._after = None if project_first else self.broadcast
        self._screened = max(_ALWAYS_SCREENED, padded(self.size // 16))
        self.screens_broadcast = self.broadcast_width <= self._screened
        self._formats: dict[int, tuple[Coder, int]] = {}

    def encode(self, update: Floats, key: UploadKey) -> bytes:
        check_vector(update, self.size)
        vector = self._before.space(key.round).project(update) if self._before else update
        check_sendable(vector)
        coder, count = self._format(key.parts)
        return coder.encode(self._select(vector, count, key), key.derive("values"), UPLOAD_LIMIT)

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        update = self.expand(payload, key)
        if self.screens_broadcast:
            return self.to_broadcast(update, key.round)
        return Space(((self._screened, derive_seed(key.round.seed, "screen")),)).project_keeping_length(update)

    def size_limit(self, key: UploadKey) -> int:
        coder, count = self._format(key.parts)
        return coder.length(count)

    def space(self, key: RoundKey) -> Space:
        if self.screens_broadcast:
            return self.broadcast.space(key) if self.broadcast else Space()
        before = self._before.space(key).projections if self._before else ()
        return Space((*before, (self._screened, derive_seed(key.seed, "screen"))))

    def expand(self, payload: bytes, key: UploadKey) -> Floats:
        """The vector of `length` values that a payload stands for, in an array that the caller may change."""
        coder, count = self._format(key.parts)
        return self._scatter(coder.decode(payload, count, key.derive("values"), UPLOAD_LIMIT), key)

    def to_broadcast(self, vector: Floats, key: RoundKey) -> Floats:
        """The coordinates of an expanded vector in the broadcast's space."""
        return self._after.space(key).project(vector) if self._after else vector

    def describe(self) -> str:
        coder, count = self._format(2)
        down = f"{self.broadcast_width:,} coordinates" if self.broadcast else "float32"
        up = f"{count:,} {coder.bits}-bit values a half for {self.size:,} parameters"
        return f"{self.settings.scheme}: {up} up, {down} down"

    @abstractmethod
    def _coder(self, bits: int) -> Coder: ...

    @abstractmethod
    def _select(self, update: Floats, count: int, key: UploadKey) -> Floats:
        """The `count` values to send."""

    @abstractmethod
    def _scatter(self, values: Floats, key: UploadKey) -> Floats:
        """The reverse of `_select`."""

    @property
    def _available(self) -> int:
        """How many values there are to select from."""
        return self.length

    def _count(self, wanted: int) -> int:
        """The nearest number of values that the scheme can send."""
        return wanted

    def _format(self, parts: int) -> tuple[Coder, int]:
        """The coder of one part, and how many values it carries."""
        if parts not in self._formats:
            settings = self.settings
            budget = byte_budget(self.size, settings.held_ratio) / parts
            wanted = max(1, round(self._available * (settings.keep or 1)))
            least_bits = 1 if settings.keep or settings.rank else self.usual_bits
            coder = self._coder(settings.bits or bits_to_fill(budget, self._count(wanted), least_bits))
            if settings.keep is None:
                wanted = most_that_fit(coder.length, budget, wanted)
            self._formats[parts] = coder, self._count(wanted)
        return self._formats[parts]


class StructuredUplink(PerWorkerUplink):
    """The uplink of `mask` and `low-rank`, whose workers train inside their space, so that selecting loses nothing.

    Each half has a space of its own, drawn alike for all. So although a structured update is no unbiased estimate of a
    free one, honest halves are independent draws around one mean, which is all that screening needs.
    """

    usual_bits = 4  # rounding adds under 1% to the update's energy

    def restriction(self, key: UploadKey) -> Restriction:
        seed, (_, count) = key.derive("space"), self._format(key.parts)
        gain = _gain(self.size / count)

        def add_restricted(change: Floats, target: Floats) -> None:
            coordinates = self._restrict(check_vector(change, self.size), count, seed, gain)
            self._add(coordinates, seed, check_vector(target, self.size))

        return add_restricted

    @abstractmethod
    def _restrict(self, change: Floats, count: int, seed: int, gain: float) -> Floats:
        """The coordinates of the nearest point in the space, times (1 / its share of directions) ** `gain`."""

    @abstractmethod
    def _add(self, values: Floats, seed: int, target: Floats) -> None:
        """Adds the point with these coordinates to `target`."""

    def _coder(self, bits: int) -> Coder:
        return best_coder(bits, self.settings.quantizer)

    def _select(self, update: Floats, count: int, key: UploadKey) -> Floats:
        return self._restrict(update, count, key.derive("space"), 0.0)

    def _scatter(self, values: Floats, key: UploadKey) -> Floats:
        update = np.zeros(self.size, np.float32)
        self._add(values, key.derive("space"), update)
        return update


class _PerWorkerDownlink(Downlink):
    """The subspace or dense downlink, after summing the payloads if the detector saw only a projection of them."""

    def __init__(self, uplink: PerWorkerUplink) -> None:
        self._uplink = uplink
        self._inner = SubspaceDownlink(uplink.broadcast) if uplink.broadcast else DenseDownlink(uplink.size)

    def encode(self, aggregate: Aggregate, key: RoundKey) -> bytes:
        uplink = self._uplink
        if uplink.screens_broadcast:
            return self._inner.encode(aggregate, key)
        step = np.zeros(uplink.length, np.float32)
        if (rest := aggregate.coordinates if aggregate.uploads is None else aggregate.remainder) is not None:
            add_expansion(rest, derive_seed(key.seed, "screen"), step)
        for upload in aggregate.uploads or ():
            update = uplink.expand(upload.payload, upload.key)
            update *= np.float32(upload.coefficient)
            step += update
        return self._inner.encode(Aggregate(uplink.to_broadcast(step, key)), key)

    def apply(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        self._inner.apply(payload, key, target, scale)


def _gain(thinning: float) -> float:
    """The power of `thinning` by which a restricted step is lengthened.

    With one direction in w, a step w times as long has a free step's mean. Beyond 2√w times, training suffers.
    """
    return 1.0 if thinning <= 4 else math.log(2 * math.sqrt(thinning), thinning)
