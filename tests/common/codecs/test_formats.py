"""The byte formats: pinned by golden vectors, and decoded again by following the docs alone.

The vectors are of a released version. A new version adds its own, and these must still decode.
"""

import hashlib
import json
import os
import subprocess
import sys
from itertools import product
from pathlib import Path

import numpy as np
import pytest

from fedsieve_common.codecs.interface import Aggregate, RoundKey, UploadKey, make_codec
from fedsieve_common.codecs.standalone import compress, decompress
from fedsieve_common.config.schema import Compression
from tests.support import reference_decoder as reference

GOLDEN = Path(__file__).with_name("golden.json")
SHAPES = [(40, 101), (101,), (90, 2, 3), (7, 61)]
SIZE = 5108
ROUND_SEED, WORKER_SEED, PART = 2**64 - 59, 12345678901234567890, 1
KEY = UploadKey(RoundKey(ROUND_SEED), WORKER_SEED, PART, 2)
UPDATE = (((np.arange(SIZE) ** 2 * 7919) % 2003 - 1001) / 1024).astype(np.float32)
UPLOADS = {
    "subspace": {"keep": 0.1, "bits": 1},
    "sketch": {"scheme": "sketch", "keep": 0.1, "bits": 3},
    "mask": {"scheme": "mask", "keep": 0.06, "bits": 4},
    "low-rank": {"scheme": "low-rank", "rank": 3, "bits": 4},
}
ARRAYS = {
    "trellis": {"bits": 1},
    "scalar": {"bits": 3, "keep": 0.15, "quantizer": "scalar"},
}


def digest(values):
    # Adding zero turns -0 into 0, which a sum into a zeroed vector does too.
    return hashlib.sha256((values + np.float32(0)).tobytes()).hexdigest()


def vectors():
    found = {}
    for name, settings in UPLOADS.items():
        codec = make_codec(Compression(**settings), SHAPES)
        payload = codec.uplink.encode(UPDATE, KEY)
        found[f"upload/{name}"] = {"settings": settings, "payload": payload.hex()}
    codec = make_codec(Compression(**UPLOADS["subspace"]), SHAPES)
    payload = codec.downlink.encode(Aggregate(codec.uplink.space(KEY.round).project(UPDATE)), KEY.round)
    step = np.zeros(SIZE, np.float32)
    codec.downlink.apply(payload, KEY.round, step, 1.0)
    found["broadcast"] = {"settings": UPLOADS["subspace"], "payload": payload.hex(), "decoded_sha256": digest(step)}
    for name, settings in ARRAYS.items():
        payload = compress(UPDATE, seed=7, **settings)
        decoded = digest(decompress(payload))
        found[f"compress/{name}"] = {"settings": settings, "payload": payload.hex(), "decoded_sha256": decoded}
    return found


def golden(name):
    return bytes.fromhex(json.loads(GOLDEN.read_text())[name]["payload"])


def test_payloads_match_the_golden_vectors():
    assert vectors() == json.loads(GOLDEN.read_text())


def test_a_cpu_without_vector_extensions_gives_the_same_bits():
    script = "import json; from tests.common.codecs.test_formats import vectors; print(json.dumps(vectors()))"
    environment = {**os.environ, "NUMBA_CPU_NAME": "generic"}
    root = Path(__file__).parents[3]
    output = subprocess.run([sys.executable, "-c", script], env=environment, cwd=root, capture_output=True, check=True)
    assert json.loads(output.stdout) == json.loads(GOLDEN.read_text())


def test_the_generator_is_splitmix64():
    assert [reference.word(1234567, i) for i in range(2)] == [6457827717110365317, 3203168211198807973]


def test_the_docs_suffice_to_decode_a_broadcast_to_the_bit():
    coordinates = reference.gaussian(golden("broadcast"), 512, 2, True, reference.derive(ROUND_SEED, "step"))
    step = reference.unfold(coordinates, SIZE, reference.derive(ROUND_SEED, "subspace"))
    assert digest(step) == json.loads(GOLDEN.read_text())["broadcast"]["decoded_sha256"]


@pytest.mark.parametrize("quantizer", ["trellis", "scalar"])
@pytest.mark.parametrize("bits", range(1, 9))
def test_the_docs_suffice_to_decompress_to_the_bit(bits, quantizer):
    values = np.resize(UPDATE, 7900) * np.float32(2.0**100 if bits == 3 else 1)
    payload = compress(values, bits, keep=1 if bits < 3 else 0.2, seed=bits, quantizer=quantizer)
    assert digest(reference.decompress(payload)) == digest(decompress(payload))


def own_seed(purpose):
    return reference.derive(WORKER_SEED, purpose, PART)


def expand_sketch(payload):
    rotated = reference.scatter(reference.min_max(payload, 512, 3), 5120, own_seed("mask"))
    return reference.unrotate(rotated, own_seed("rotation"))[:SIZE]


def expand_mask(payload):
    return reference.scatter(reference.gaussian(payload, 306, 4, True, own_seed("values")), SIZE, own_seed("space"))


def expand_low_rank(payload):
    factor = reference.gaussian(payload, 3 * (40 + 1 + 6 + 7), 4, True, own_seed("values"))
    return reference.multiply(factor, SHAPES, 3, own_seed("space"))


@pytest.mark.parametrize(
    ("name", "expand"), [("sketch", expand_sketch), ("mask", expand_mask), ("low-rank", expand_low_rank)]
)
def test_the_docs_suffice_to_expand_an_upload(name, expand):
    codec = make_codec(Compression(**UPLOADS[name]), SHAPES)
    payload = golden(f"upload/{name}")
    broadcast = make_codec(Compression(), SHAPES)
    assert np.array_equal(codec.uplink.decode(payload, KEY), broadcast.uplink.space(KEY.round).project(expand(payload)))


def test_the_docs_suffice_to_decode_a_subspace_upload():
    payload = golden("upload/subspace")
    decoded = make_codec(Compression(**UPLOADS["subspace"]), SHAPES).uplink.decode(payload, KEY)
    assert np.array_equal(decoded, reference.gaussian(payload, 512, 1, True, own_seed("values")))


@pytest.mark.parametrize("scheme", UPLOADS)
@pytest.mark.parametrize("ratio", [3, 16, 256, 1024])
def test_the_docs_suffice_to_size_an_upload(scheme, ratio):
    for parts, by_hand in product((1, 2), ({}, {"keep": 0.2}, {"bits": 32}, {"bits": 3}, {"broadcast": False})):
        codec = make_codec(Compression(scheme=scheme, ratio=ratio, **by_hand), SHAPES)
        expected = reference.upload_length(SHAPES, parts, scheme, ratio, **by_hand)
        assert codec.uplink.size_limit(UploadKey(KEY.round, 0, 0, parts)) == expected
