"""The time that the default rule takes to decode and screen a round, and to hear sites."""

from functools import partial
from statistics import fmean
from typing import Any

import numpy as np

import fedsieve
from benchmarks.detection.federation import Screener
from benchmarks.rig.tables import publish, seconds
from benchmarks.rig.timing import seconds_a_call
from fedsieve_common.codecs.interface import RoundKey, UploadKey, make_codec
from fedsieve_common.config.schema import Compression, Detection
from fedsieve_server.rounds.collection import UpdateStack

SIZES = ((8, 100_000), (8, 11_000_000), (50, 1_000_000), (200, 1_000_000), (1000, 1_000_000))
# The first round, which warms up, and the last, which evaluates, are left out.
HEARING_RUN: dict[str, Any] = {"workers": 10, "rounds": 10, "evaluate_every": 10, "processes": 1, "progress": False}


def _measure(workers: int, size: int) -> list[object]:
    """A fifth of the workers send −4 times their update."""
    codec, generator = make_codec(Compression(), [(size,)]), np.random.default_rng(0)
    common, noise = generator.standard_normal((2, size), np.float32)
    keys = [[UploadKey(RoundKey(1), worker, part, 2) for part in range(2)] for worker in range(workers)]
    payloads = [
        [
            codec.uplink.encode(
                (-4 if worker % 5 == 0 else 1) * (common + np.roll(noise, 1 + 2 * worker + key.part)), key
            )
            for key in pair
        ]
        for worker, pair in enumerate(keys)
    ]

    stack, names = UpdateStack(), list(map(str, range(workers)))
    for name in names:
        stack.reserve(name)

    def decode() -> np.ndarray:
        for name, *both in zip(names, payloads, keys, strict=True):
            stack.put(name, list(map(codec.uplink.decode, *both, strict=True)))
        return stack.take(names)

    screener, updates = Screener(Detection()), decode()
    total = 1000 * seconds_a_call(lambda: screener.screen(decode()))
    screening = 1000 * seconds_a_call(partial(screener.screen, updates))
    return [workers, f"{size:,}", f"{updates.shape[2]:,}", f"{screening:.1f}", f"{total:.1f}", f"{total / workers:.2f}"]


def main() -> None:
    header = ["Workers", "Parameters", "Coordinates", "Screening, ms", "With decoding, ms", "A worker, ms"]
    publish("screening", header, [_measure(*size) for size in SIZES])


def hearings() -> None:
    cases: dict[str, dict[str, Any]] = {
        "No attacker, `dirichlet:0.3`": {"data": {"split": "dirichlet:0.3"}},
        "2 `label-flip`": {"attack": {"kind": "label-flip", "workers": 2}},
        "3 `backdoor`, heard in every round": {"attack": {"kind": "backdoor", "workers": 3}},
    }
    rows = []
    for label, case in cases.items():
        history = fedsieve.simulate("fashion-mnist-cnn", **case, **HEARING_RUN).history[1:-1]
        whole = fmean(sum(record["seconds"].values()) for record in history)
        screening = fmean(record["seconds"]["screen"] for record in history)
        rows.append([label, seconds(whole), seconds(screening), f"{screening / whole:.1%}"])
    publish("hearings", ["Run", "A round", "Screening", "Share"], rows)
