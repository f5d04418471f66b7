"""The time that the default rule takes to decode and screen a round."""

from functools import partial

import numpy as np

from benchmarks.detection.federation import Screener
from benchmarks.rig.tables import publish
from benchmarks.rig.timing import seconds_a_call
from fedsieve_common.codecs.interface import RoundKey, UploadKey
from fedsieve_common.codecs.registry import make_codec
from fedsieve_common.config.compression import Compression
from fedsieve_common.config.detection import Detection
from fedsieve_server.rounds.stacking import UpdateStack

SIZES = ((8, 100_000), (8, 11_000_000), (50, 1_000_000), (200, 1_000_000), (1000, 1_000_000))


def _measure(workers: int, size: int) -> list[object]:
    """A fifth of the workers send −4 times their update."""
    codec, generator = make_codec(Compression(), [(size,)]), np.random.default_rng(0)
    common, noise = generator.standard_normal((2, size), np.float32)
    keys = [[UploadKey(RoundKey(1), worker, part, 2) for part in range(2)] for worker in range(workers)]
    payloads = [
        [
            codec.encode((-4 if worker % 5 == 0 else 1) * (common + np.roll(noise, 1 + 2 * worker + key.part)), key)
            for key in pair
        ]
        for worker, pair in enumerate(keys)
    ]

    stack, names = UpdateStack(), list(map(str, range(workers)))
    for name in names:
        stack.reserve(name)

    def decode() -> np.ndarray:
        for name, *both in zip(names, payloads, keys, strict=True):
            stack.put(name, list(map(codec.decode, *both, strict=True)))
        return stack.take(names)

    screener, updates = Screener(Detection()), decode()
    total = 1000 * seconds_a_call(lambda: screener.screen(decode()))
    screening = 1000 * seconds_a_call(partial(screener.screen, updates))
    return [workers, f"{size:,}", f"{updates.shape[2]:,}", f"{screening:.1f}", f"{total:.1f}", f"{total / workers:.2f}"]


def main() -> None:
    header = ["Workers", "Parameters", "Coordinates", "Screening, ms", "With decoding, ms", "A worker, ms"]
    publish("screening", header, [_measure(*size) for size in SIZES])
