"""What each scheme's four operations cost, in nanoseconds a parameter."""

import numpy as np

from benchmarks.rig.tables import publish
from benchmarks.rig.timing import seconds_a_call
from fedsieve_common.codecs.interface import (
    Aggregate,
    Codec,
    RoundKey,
    UploadKey,
    WeightedUpload,
    make_codec,
    model_size,
)
from fedsieve_common.config.schema import Compression
from fedsieve_common.registry import CODECS

MODELS = {
    "10k": [(100, 100)],
    "1M": [(500, 1000), (1000, 500)],
    "25M": [(2500, 5000), (5000, 2500)],
    "1M in 4,000 tensors": [(10, 25)] * 4000,
}
SETTINGS = {f"`{scheme}`": Compression(scheme=scheme) for scheme in CODECS}
SETTINGS |= {f"`{scheme}`, 16×": Compression(scheme=scheme, ratio=16) for scheme in CODECS if scheme != "none"}
SETTINGS["`sketch`, `keep = 0.03`"] = Compression(scheme="sketch", keep=0.03, bits=2)


def costs(codec: Codec, size: int) -> str:
    update = np.random.default_rng(0).standard_normal(size, np.float32)
    key = UploadKey(RoundKey(1), seed=2, part=0, parts=2)
    upload = codec.uplink.encode(update, key)
    aggregate, shares = codec.uplink.decode(upload, key), [WeightedUpload(upload, key, 1.0)]
    step = codec.downlink.encode(Aggregate(aggregate, shares), key.round)
    actions = (
        lambda: codec.uplink.encode(update, key),
        lambda: codec.uplink.decode(upload, key),
        lambda: codec.downlink.encode(Aggregate(aggregate, shares), key.round),
        lambda: codec.downlink.apply(step, key.round, update, 1.0),
    )
    return " / ".join(f"{seconds_a_call(action, budget=0.05) * 1e9 / size:.1f}" for action in actions)


def main() -> None:
    rows = [
        [name, *(costs(make_codec(settings, shapes), model_size(shapes)) for shapes in MODELS.values())]
        for name, settings in SETTINGS.items()
    ]
    publish("schemes", ["Scheme", *MODELS], rows)
