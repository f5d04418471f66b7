"""What every scheme in the registry promises the round logic."""

import math
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedsieve_common.codecs import per_worker
from fedsieve_common.codecs.interface import Aggregate, RoundKey, UploadKey, WeightedUpload, make_codec, model_size
from fedsieve_common.config.schema import Compression
from fedsieve_common.errors import PayloadError
from fedsieve_common.registry import CODECS

SHAPES = [(30, 70), (30,), (8, 3, 3, 3), (), (0, 4), (150, 11)]
MLP = [(128, 784), (128,), (10, 128), (10,)]
SIZE, MLP_SIZE = model_size(SHAPES), model_size(MLP)
COMPRESSING = [scheme for scheme in CODECS if scheme != "none"]
VARIANTS = [
    *({"scheme": scheme} for scheme in CODECS),
    *({"scheme": scheme, "broadcast": False} for scheme in COMPRESSING),
    *({"scheme": scheme, "keep": 0.3, "bits": 32} for scheme in COMPRESSING),
    {"quantizer": "scalar", "keep": 1, "bits": 1, "broadcast_bits": 1},
    {"scheme": "sketch", "ratio": 2},
    {"scheme": "sketch", "rotate": False, "keep": 1, "bits": 1},
    {"scheme": "sketch", "rotate": False, "keep": 1, "bits": 32, "broadcast": False},
    {"scheme": "low-rank", "rank": 4},
]
KEY = UploadKey(RoundKey(1), 2, 0, 2)


@pytest.fixture(autouse=True)
def fully_lengthened_steps(monkeypatch):
    """Then a structured update of one step is unbiased too, and one test serves all schemes."""
    monkeypatch.setattr(per_worker, "_gain", lambda thinning: 1.0)


@pytest.fixture(params=VARIANTS, ids=lambda variant: "-".join(map(str, variant.values())))
def codec(request):
    return make_codec(Compression(**request.param), SHAPES)


def noise(size, seed=0):
    return np.random.default_rng(seed).standard_normal(size, np.float32)


def as_trained(codec, update, key):
    """What one step of SGD along `update` leaves in a worker."""
    if codec.restriction is None:
        return update
    trained = np.zeros_like(update)
    codec.restriction(key)(update, trained)
    return trained


def one_round(codec, update, seed, parts=2, weighted=True):
    keys = [UploadKey(RoundKey(seed), seed + 1000, part, parts) for part in range(parts)]
    shares = [WeightedUpload(codec.uplink.encode(as_trained(codec, update, key), key), key, 1 / parts) for key in keys]
    aggregate = np.mean([codec.uplink.decode(share.payload, share.key) for share in shares], axis=0)
    step = np.zeros_like(update)
    codec.downlink.apply(
        codec.downlink.encode(Aggregate(aggregate, shares if weighted else None), keys[0].round), keys[0].round, step, 1
    )
    return step


@pytest.mark.parametrize(("parts", "weighted"), [(1, True), (2, True), (2, False)])
def test_the_mean_of_many_rounds_has_one_nth_of_the_error(codec, parts, weighted):
    update = noise(SIZE) + 1
    errors = np.array([one_round(codec, update, seed, parts, weighted) - update for seed in range(100)])
    assert np.square(errors.mean(axis=0)).mean() <= 1.3 * np.square(errors).mean() / 100 + 1e-10
    assert abs(errors.mean()) < 0.05


@pytest.mark.parametrize("scheme", COMPRESSING)
@pytest.mark.parametrize("ratio", [4, 16, 64, 256, 700])
@pytest.mark.parametrize("parts", [1, 2])
def test_the_ratio_holds_in_each_direction_and_is_mostly_used(scheme, ratio, parts):
    codec = make_codec(Compression(scheme=scheme, ratio=ratio), MLP)
    key = UploadKey(RoundKey(1), 2, 0, parts)
    payload = codec.uplink.encode(noise(MLP_SIZE), key)
    step = codec.downlink.encode(
        Aggregate(codec.uplink.decode(payload, key), [WeightedUpload(payload, key, 1.0)]), key.round
    )
    assert len(payload) == codec.uplink.size_limit(key)
    for sent in (parts * len(payload), len(step)):
        assert ratio <= 4 * MLP_SIZE / sent < 1.2 * ratio


def test_zeros_stay_zeros(codec):
    assert not one_round(codec, np.zeros(SIZE, np.float32), 0).any()


def test_encoding_leaves_a_read_only_update_alone(codec):
    update = noise(SIZE)
    update.flags.writeable = False
    assert codec.uplink.encode(update, KEY) == codec.uplink.encode(noise(SIZE), KEY)
    assert np.array_equal(update, noise(SIZE))


def test_a_step_is_scaled_and_added(codec):
    payload = codec.downlink.encode(
        Aggregate(codec.uplink.decode(codec.uplink.encode(noise(SIZE), KEY), KEY)), KEY.round
    )
    once, target = np.zeros(SIZE, np.float32), np.ones(SIZE, np.float32)
    codec.downlink.apply(payload, KEY.round, once, 1.0)
    codec.downlink.apply(payload, KEY.round, target, -0.5)
    assert np.array_equal(target, 1 - once / 2)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_an_update_that_is_not_finite_is_not_sent(codec, value):
    update = noise(SIZE)
    update[-1] = value
    with pytest.raises(PayloadError, match="not finite"):
        codec.uplink.encode(update, KEY)


def test_an_absurdly_large_update_is_not_sent(codec):
    with pytest.raises(PayloadError, match="larger than"):
        codec.uplink.encode(noise(SIZE) * np.float32(1e20), KEY)


def test_an_absurdly_large_float_in_a_payload_is_refused(codec):
    with pytest.raises(PayloadError, match="larger than"):
        codec.uplink.decode(np.float32(1e20).tobytes() + codec.uplink.encode(noise(SIZE), KEY)[4:], KEY)


def test_a_payload_of_the_wrong_length_is_refused_and_changes_nothing(codec):
    upload = codec.uplink.encode(noise(SIZE), KEY)
    step = codec.downlink.encode(Aggregate(codec.uplink.decode(upload, KEY)), KEY.round)
    target = np.zeros(SIZE, np.float32)
    for spoil in (lambda data: b"", lambda data: data[:-1], lambda data: data + b"\0"):
        with pytest.raises(PayloadError, match="bytes where"):
            codec.uplink.decode(spoil(upload), KEY)
        with pytest.raises(PayloadError, match="bytes where"):
            codec.downlink.apply(spoil(step), KEY.round, target, 1.0)
    assert not target.any()


def test_random_bytes_are_refused_or_decode_to_numbers_that_can_be_squared(codec):
    generator = np.random.default_rng(0)
    honest = np.frombuffer(codec.uplink.encode(noise(SIZE), KEY), np.uint8)
    outcomes = set()
    for share in np.geomspace(1e-4, 1, 100):
        payload = np.where(generator.random(honest.size) < share, generator.integers(0, 256, honest.size), honest)
        try:
            decoded = codec.uplink.decode(payload.astype(np.uint8).tobytes(), KEY)
            outcomes.add(bool(np.isfinite(decoded @ decoded)))
        except PayloadError:
            outcomes.add("refused")
    assert outcomes == {True, "refused"}


def test_a_vector_of_the_wrong_size_never_reaches_a_kernel(codec):
    with pytest.raises(ValueError, match="float32 values"):
        codec.uplink.encode(noise(SIZE - 1), KEY)


@pytest.mark.parametrize("scheme", COMPRESSING)
def test_halves_and_workers_have_independent_errors(scheme):
    codec = make_codec(Compression(scheme=scheme), MLP)
    update = noise(MLP_SIZE)
    keys = [UploadKey(RoundKey(1), worker, part, 2) for worker in (2, 3) for part in (0, 1)]
    exact = make_codec(Compression(), MLP).uplink.space(RoundKey(1)).project(update)
    errors = [
        codec.uplink.decode(codec.uplink.encode(as_trained(codec, update, key), key), key) - exact for key in keys
    ]
    assert np.abs(np.corrcoef(errors) - np.eye(4)).max() < 0.08


@settings(max_examples=150, derandomize=True, deadline=None)
@given(
    shapes=st.lists(st.lists(st.integers(1, 23), max_size=3).map(tuple), min_size=1, max_size=4),
    variant=st.sampled_from(VARIANTS),
    parts=st.sampled_from([1, 2]),
)
def test_any_model_gets_a_step_that_points_the_right_way(shapes, variant, parts):
    codec = make_codec(Compression(**variant), shapes)
    update = np.ones(sum(map(math.prod, shapes)), np.float32)
    assert 0.4 < np.mean([one_round(codec, update, seed, parts) for seed in range(20)]) < 1.6


@pytest.mark.parametrize("scheme", ["sketch", "mask", "low-rank"])
@pytest.mark.parametrize("ratio", [8, 256])
def test_the_coordinator_holds_a_few_models_however_many_workers_send(scheme, ratio):
    codec = make_codec(Compression(scheme=scheme, ratio=ratio), [(500, 600)])
    shares = [WeightedUpload(codec.uplink.encode(noise(300_000), KEY), KEY, 1 / 30)] * 30
    one_round(codec, noise(300_000), 0)
    tracemalloc.start()
    decoded = [codec.uplink.decode(share.payload, share.key) for share in shares]
    codec.downlink.encode(Aggregate(decoded[0], shares), KEY.round)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 4 * 300_000


@pytest.mark.parametrize("scheme", ["mask", "low-rank"])
def test_a_structured_update_loses_nothing_on_the_way(scheme):
    codec = make_codec(Compression(scheme=scheme, keep=0.1, bits=32, broadcast=False), SHAPES)
    trained = as_trained(codec, noise(SIZE), KEY)
    payload = codec.uplink.encode(trained, KEY)
    step = codec.downlink.encode(
        Aggregate(codec.uplink.decode(payload, KEY), [WeightedUpload(payload, KEY, 1.0)]), KEY.round
    )
    np.testing.assert_allclose(np.frombuffer(step, np.float32), trained, rtol=1e-5)


def test_an_update_cannot_hide_its_length_from_screening():
    settings = Compression(scheme="sketch", rotate=False, keep=1, bits=32, broadcast=False)
    codec = make_codec(settings, MLP)

    def spike(index):
        return np.eye(1, MLP_SIZE, index, np.float32)[0]

    def overlap(index):
        return codec.uplink.decode(codec.uplink.encode(spike(0), KEY), KEY) @ codec.uplink.decode(
            codec.uplink.encode(spike(index), KEY), KEY
        )

    partner = next(index for index in range(64, MLP_SIZE, 64) if overlap(index))
    hidden = spike(0) - overlap(partner) * spike(partner)
    with pytest.raises(PayloadError, match="outside the space"):
        codec.uplink.decode(codec.uplink.encode(hidden, KEY), KEY)
    disguised = 3000 * hidden + noise(MLP_SIZE)
    decoded = codec.uplink.decode(codec.uplink.encode(disguised, KEY), KEY)
    assert np.linalg.norm(decoded) == pytest.approx(np.linalg.norm(disguised), rel=1e-3)


def test_a_remainder_in_the_screened_space_reaches_the_model(codec):
    """It is how a far site's vouched part travels. Each round sees it through another random subspace."""
    update, total = noise(SIZE), np.zeros(SIZE, np.float32)
    tried = np.zeros_like(total)
    for seed in range(300):
        key = RoundKey(seed)
        space = codec.uplink.space(key)
        remainder = space.project(update)
        space.add_expansion(remainder, tried, 1 / 300)
        codec.downlink.apply(codec.downlink.encode(Aggregate(remainder, [], remainder), key), key, total, 1 / 300)
    for result in (tried, total):
        assert result @ update / (update @ update) == pytest.approx(1, abs=0.1)
