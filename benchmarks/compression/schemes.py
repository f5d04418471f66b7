"""What each scheme's four operations cost, in nanoseconds a parameter."""

import numpy as np

from benchmarks.rig.tables import publish
from benchmarks.rig.timing import seconds_a_call
from fedsieve_common.codecs.interface import Codec, RoundKey, Share, UploadKey
from fedsieve_common.codecs.registry import CODECS, make_codec
from fedsieve_common.config.compression import Compression

MODELS = {
    "10k": [(100, 100)],
    "1M": [(500, 1000), (1000, 500)],
    "25M": [(2500, 5000), (5000, 2500)],
    "1M in 4,000 tensors": [(10, 25)] * 4000,
}
SETTINGS = {f"`{scheme}`": Compression(scheme=scheme) for scheme in CODECS}
SETTINGS |= {f"`{scheme}`, 16×": Compression(scheme=scheme, ratio=16) for scheme in CODECS if scheme != "none"}
SETTINGS["`sketch`, `keep = 0.03`"] = Compression(scheme="sketch", keep=0.03, bits=2)


def costs(codec: Codec) -> str:
    update = np.random.default_rng(0).standard_normal(codec.size, np.float32)
    key = UploadKey(RoundKey(1), seed=2, part=0, parts=2)
    upload = codec.encode(update, key)
    aggregate, shares = codec.decode(upload, key), [Share(upload, key, 1.0)]
    step = codec.encode_step(aggregate, shares, key.round)
    actions = (
        lambda: codec.encode(update, key),
        lambda: codec.decode(upload, key),
        lambda: codec.encode_step(aggregate, shares, key.round),
        lambda: codec.add_step(step, key.round, update, 1.0),
    )
    return " / ".join(f"{seconds_a_call(action, budget=0.05) * 1e9 / codec.size:.1f}" for action in actions)


def main() -> None:
    rows = [
        [name, *(costs(make_codec(settings, shapes)) for shapes in MODELS.values())]
        for name, settings in SETTINGS.items()
    ]
    publish("schemes", ["Scheme", *MODELS], rows)
