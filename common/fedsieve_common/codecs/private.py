"""What the schemes of Konečný et al. (2016) share: each upload lies in a space of its own.

Such uploads can be compared only after expansion, and a cohort of expanded ones would be workers × model floats. So
each is expanded alone and projected onto one subspace. Where that is the broadcast's, as it is at high ratios, the
detector sees exactly what will be applied. Otherwise the step is summed from the payloads, again one at a time.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs import rate
from fedsieve_common.codecs.coder import Coder, bits_to_fill, byte_budget, most_that_fit
from fedsieve_common.codecs.dense import Dense
from fedsieve_common.codecs.interface import Codec, RoundKey, Shapes, Share, UploadKey
from fedsieve_common.codecs.kernels.blocks import padded
from fedsieve_common.codecs.limits import UPLOAD_LIMIT, check_sendable
from fedsieve_common.codecs.projection import Space, add_expansion, project
from fedsieve_common.codecs.subspace import Subspace
from fedsieve_common.config.compression import Compression
from fedsieve_common.errors import PayloadError
from fedsieve_common.seeds import derive_seed

_ALWAYS_SCREENED = 8192  # coordinates, or a sixteenth of the model if that is more


class PrivateSpaces(Codec):
    usual_bits: ClassVar[int]  # a value, unless every value fits with more

    def __init__(self, settings: Compression, shapes: Shapes, project_first: bool = False) -> None:
        """With `project_first` the scheme works on the broadcast's coordinates, not on the model's."""
        super().__init__(settings, shapes)
        down = settings.model_copy(update={"adaptive": False, "keep": None, "bits": None})
        self._subspace = Subspace(down, shapes) if settings.broadcast else None
        self._downlink = self._subspace or Dense(settings, shapes)
        self._width = self._subspace.width(RoundKey(0)) if self._subspace else self.size
        self._before = self._subspace if project_first else None
        self._after = None if project_first else self._subspace
        self._length = self._width if project_first else self.size
        self._screened = max(_ALWAYS_SCREENED, padded(self.size // 16))
        self._fan_in = rate.mean_fan_in(shapes)
        self._formats: dict[int, tuple[Coder, int]] = {}

    @abstractmethod
    def _coder(self, bits: int) -> Coder: ...

    @abstractmethod
    def _select(self, update: Floats, count: int, key: UploadKey) -> Floats:
        """The values to send."""

    @abstractmethod
    def _expand(self, values: Floats, key: UploadKey) -> Floats:
        """The update that they stand for, in an array that the caller may change."""

    @property
    def _available(self) -> int:
        """How many values there are to select from."""
        return self._length

    def _count(self, wanted: int) -> int:
        """The nearest number of values that the scheme can send."""
        return wanted

    def _format(self, parts: int) -> tuple[Coder, int]:
        """The coder of one part, and how many values it carries."""
        if parts not in self._formats:
            budget = byte_budget(self.size, self.settings.ratio) / parts
            wanted = max(1, round(self._available * (self.settings.keep or 1)))
            coder = self._coder(self.settings.bits or bits_to_fill(budget, self._count(wanted), self._least_bits))
            if self.settings.keep is None:
                wanted = most_that_fit(coder.length, budget, wanted)
            self._formats[parts] = coder, self._count(wanted)
        return self._formats[parts]

    @property
    def _least_bits(self) -> int:
        return 1 if self.settings.keep or self.settings.rank else self.usual_bits

    def upload_limit(self, key: UploadKey) -> int:
        coder, count = self._format(key.parts)
        return coder.length(count)

    def encode(self, update: Floats, key: UploadKey) -> bytes:
        vector = self._before.project(update, key.round) if self._before else self._checked(update)
        check_sendable(vector)
        coder, count = self._format(key.parts)
        return coder.encode(self._select(vector, count, key), key.derive("values"), UPLOAD_LIMIT)

    def _read(self, payload: bytes, key: UploadKey) -> Floats:
        coder, count = self._format(key.parts)
        return self._expand(coder.decode(payload, count, key.derive("values"), UPLOAD_LIMIT), key)

    def _to_broadcast(self, vector: Floats, key: RoundKey) -> Floats:
        return self._after.project(vector, key) if self._after else vector

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        update = self._read(payload, key)
        if self._width <= self._screened:
            return self._to_broadcast(update, key.round)
        # Projection keeps an honest update's length. Restoring it exposes one that hides from the subspace.
        seen = project(update, self._screened, derive_seed(key.round.seed, "screen"))
        norm, seen_norm = _norm(update), _norm(seen)
        if norm > 1e3 * seen_norm:
            raise PayloadError("the update lies outside the space that is screened")
        return seen * np.float32(norm / seen_norm) if norm else seen

    def screened_space(self, key: RoundKey) -> Space:
        if self._width <= self._screened:
            return self._downlink.screened_space(key)
        before = self._before.screened_space(key).projections if self._before else ()
        return Space((*before, (self._screened, derive_seed(key.seed, "screen"))))

    def encode_step(
        self, aggregate: Floats, shares: Sequence[Share] | None, key: RoundKey, remainder: Floats | None = None
    ) -> bytes:
        if self._width <= self._screened:
            return self._downlink.encode_step(aggregate, None, key)
        step = np.zeros(self._length, np.float32)
        if (unshared := aggregate if shares is None else remainder) is not None:
            add_expansion(unshared, derive_seed(key.seed, "screen"), step)
        for share in shares or ():
            update = self._read(share.payload, share.key)
            update *= np.float32(share.coefficient)
            step += update
        return self._downlink.encode_step(self._to_broadcast(step, key), None, key)

    def add_step(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        self._downlink.add_step(payload, key, target, scale)

    def next_plan(self, accepted: Sequence[Floats], key: RoundKey, gain: float = 1.0) -> bytes:
        # The uploads' own noise can drown all agreement, and is just what the warning is about.
        before = rate.Plan.from_bytes(key.plan).energy
        return rate.Plan(0, rate.recent_energy(accepted, gain, before, only_agreed=False)).to_bytes()

    def describe(self, key: RoundKey) -> str:
        coder, count = self._format(2)
        down = f"{self._width:,} coordinates" if self._subspace else "float32"
        up = f"{count:,} {coder.bits}-bit values a half for {self.size:,} parameters"
        disturbance = rate.disturbance(rate.Plan.from_bytes(key.plan).energy, self.size, self._width, self._fan_in)
        return f"{self.settings.scheme}: {up} up, {down} down{rate.warning(disturbance)}"


def _norm(vector: Floats) -> float:
    return float(np.sqrt(np.einsum("i,i", vector, vector, dtype=np.float64)))
