"""`subspace`: the whole cohort and the broadcast share one random subspace, new each round."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from fedsieve_common.arrays import Floats
from fedsieve_common.codecs import rate
from fedsieve_common.codecs.coder import PLAIN_BITS, Coder, bits_to_fill, byte_budget, most_that_fit
from fedsieve_common.codecs.interface import Codec, RoundKey, Shapes, Share, UploadKey
from fedsieve_common.codecs.kernels.blocks import padded
from fedsieve_common.codecs.limits import STEP_LIMIT, UPLOAD_LIMIT
from fedsieve_common.codecs.projection import Space, add_expansion
from fedsieve_common.codecs.quantizer import best_coder
from fedsieve_common.config.compression import Compression
from fedsieve_common.seeds import derive_seed

_MOST_SCREENED = 1 << 27  # floats that a widened subspace may make the coordinator hold: 512 MiB


@dataclass(frozen=True)
class _Layout:
    width: int
    half: Coder
    whole: Coder
    step: Coder

    def upload(self, parts: int) -> Coder:
        return self.whole if parts == 1 else self.half


class Subspace(Codec):
    def __init__(self, settings: Compression, shapes: Shapes) -> None:
        super().__init__(settings, shapes)
        self._fan_in = rate.mean_fan_in(shapes)
        budget = byte_budget(self.size, settings.ratio)
        self._layouts = [self._fit(budget)]
        while settings.adapts and self._layouts[-1].width < 0.9 * self.size:
            self._layouts.append(self._fit(budget * 2 ** len(self._layouts)))

    def _fit(self, budget: float) -> _Layout:
        """The noise of projecting outweighs that of rounding, so bytes buy coordinates first and bits after."""
        settings = self.settings
        ceiling = padded(max(1, round(self.size * (settings.keep or 1))))
        half_bits = settings.bits or bits_to_fill(budget / 2, ceiling, least=1)
        twice = PLAIN_BITS if half_bits == PLAIN_BITS else min(2 * half_bits, 8)
        step_bits = (settings.broadcast_bits or twice) if settings.broadcast else PLAIN_BITS
        half, whole, step = (
            best_coder(bits, settings.quantizer) for bits in (half_bits, settings.bits or twice, step_bits)
        )
        if settings.keep is None:
            ceiling = most_that_fit(half.length, budget / 2, ceiling)
            if settings.broadcast:
                ceiling = most_that_fit(step.length, budget, ceiling)
        # Folding needs whole runs of 64, which float32 values do not come in by themselves.
        return _Layout(min(max(64, ceiling // 64 * 64), self.size), half, whole, step)

    def _layout(self, key: RoundKey) -> _Layout:
        return self._layouts[min(rate.Plan.from_bytes(key.plan).doublings, len(self._layouts) - 1)]

    def width(self, key: RoundKey) -> int:
        return self._layout(key).width

    def screened_space(self, key: RoundKey) -> Space:
        return Space(((self.width(key), derive_seed(key.seed, "subspace")),))

    def project(self, vector: Floats, key: RoundKey) -> Floats:
        return self.screened_space(key).project(self._checked(vector))

    def upload_limit(self, key: UploadKey) -> int:
        layout = self._layout(key.round)
        return layout.upload(key.parts).length(layout.width)

    def encode(self, update: Floats, key: UploadKey) -> bytes:
        coder = self._layout(key.round).upload(key.parts)
        return coder.encode(self.project(update, key.round), key.derive("values"), UPLOAD_LIMIT)

    def decode(self, payload: bytes, key: UploadKey) -> Floats:
        layout = self._layout(key.round)
        return layout.upload(key.parts).decode(payload, layout.width, key.derive("values"), UPLOAD_LIMIT)

    def encode_step(
        self, aggregate: Floats, shares: Sequence[Share] | None, key: RoundKey, remainder: Floats | None = None
    ) -> bytes:
        return self._layout(key).step.encode(aggregate, derive_seed(key.seed, "step"), STEP_LIMIT)

    def add_step(self, payload: bytes, key: RoundKey, target: Floats, scale: float) -> None:
        layout = self._layout(key)
        step = layout.step.decode(payload, layout.width, derive_seed(key.seed, "step"), STEP_LIMIT)
        scaled = step if scale == 1 else np.float32(scale) * step
        add_expansion(scaled, derive_seed(key.seed, "subspace"), self._checked(target))

    def next_plan(self, accepted: Sequence[Floats], key: RoundKey, gain: float = 1.0) -> bytes:
        energy = rate.recent_energy(accepted, gain, rate.Plan.from_bytes(key.plan).energy, only_agreed=True)
        rows = sum(map(len, accepted))
        doublings = 0
        for layout, wider in zip(self._layouts, self._layouts[1:], strict=False):
            allowed = rate.SOUGHT if doublings else rate.TOLERATED
            if self._disturbance(energy, layout) <= allowed or rows * wider.width > _MOST_SCREENED:
                break
            doublings += 1
        return rate.Plan(doublings, energy).to_bytes()

    def _disturbance(self, energy: float, layout: _Layout) -> float:
        return rate.disturbance(energy, self.size, layout.width, self._fan_in)

    def describe(self, key: RoundKey) -> str:
        layout = self._layout(key)
        text = (
            f"subspace: {layout.width:,} coordinates for {self.size:,} parameters, "
            f"{layout.half.bits}-bit halves up, {layout.step.bits}-bit steps down"
        )
        if layout is not self._layouts[0]:
            text += f"; widened {layout.width / self._layouts[0].width:.0f}× because the steps are large"
        return text + rate.warning(self._disturbance(rate.Plan.from_bytes(key.plan).energy, layout))
