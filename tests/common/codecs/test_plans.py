import struct

import numpy as np
import pytest
from pydantic import ValidationError

from fedsieve_common.codecs.interface import Aggregate, RoundKey, UploadKey, make_codec
from fedsieve_common.codecs.quantizer import UPLOAD_LIMIT, ShortCoder
from fedsieve_common.config.schema import Compression
from fedsieve_common.errors import PayloadError
from fedsieve_server.detection.interface import Screening
from fedsieve_server.rounds.round import step_energy

SHAPES = [(500, 200)]


@pytest.mark.parametrize("size", [1, 28, 255, 256, 1000, 2049, 100_000, 30_000_000])
def test_the_plans_run_from_the_fewest_bytes_to_no_noise(size):
    rate = make_codec(Compression(), [(size,)]).rate
    distortions = [rate.distortion(plan) for plan in rate.plans]
    ratios = [each.ratio for each in distortions]
    assert ratios[:-1] == sorted(ratios[:-1], reverse=True)
    assert (ratios[-1], distortions[-1].share, distortions[-1].upload_error) == (1, 1, 0)
    assert ratios[0] <= 8192
    assert distortions[0].share * size >= min(size, 2048) - 0.5
    assert rate.first_plan in rate.plans


@pytest.mark.parametrize("size", [200, 20_000])
def test_the_noise_of_every_plan_is_about_what_is_predicted(size):
    codec, generator = make_codec(Compression(), [(size,)]), np.random.default_rng(0)
    for seed, plan in enumerate(codec.rate.plans[:-1]):
        updates = generator.standard_normal(size, np.float32) + generator.standard_normal((5, size), np.float32)
        keys = [UploadKey(RoundKey(seed, plan), worker, 0, 1) for worker in range(5)]
        decoded = np.array(
            [codec.uplink.decode(codec.uplink.encode(*each), each[1]) for each in zip(updates, keys, strict=True)]
        )
        step, key = np.zeros(size, np.float32), keys[0].round
        codec.downlink.apply(codec.downlink.encode(Aggregate(decoded.mean(0)), key), key, step, 1.0)
        distortion = codec.rate.distortion(plan)
        energy = step_energy(decoded[:, None], Screening([], decoded.mean(0), np.full(5, 0.2)), distortion, 1.0)
        assert 0.5 < np.square(step - updates.mean(0)).sum() / energy.noise(distortion) < 2


@pytest.mark.parametrize("bits", range(2, 9))
def test_the_coder_of_short_vectors_is_unbiased(bits):
    coder, values = ShortCoder(bits), np.random.default_rng(bits).standard_normal(29, np.float32)
    payloads = [coder.encode(values, seed, UPLOAD_LIMIT) for seed in range(400)]
    assert {len(payload) for payload in payloads} == {2 + -(-29 * bits // 8)}
    decoded = np.array([coder.decode(payload, 29, 0, UPLOAD_LIMIT) for payload in payloads])
    spacing = np.abs(values).max() / (2 ** (bits - 1) - 1)
    assert np.abs(decoded - values).max() <= 1.01 * spacing
    assert np.abs(decoded.mean(0) - values).max() < 0.1 * spacing


def test_the_coder_of_short_vectors_has_the_documented_bytes():
    # A bound of 3.0, then the codes 6, 0 and 3 of three bits each, lowest bit first.
    payload = b"\x40\x40" + (6 | 0 << 3 | 3 << 6).to_bytes(2, "little")
    assert ShortCoder(3).encode(np.float32([3, -3, 0]), 0, UPLOAD_LIMIT) == payload
    assert ShortCoder(3).decode(payload, 3, 0, UPLOAD_LIMIT).tolist() == [3, -3, 0]
    for bad in (payload[:3], b"\xc0\x7f" + payload[2:], b"\x7f\x7f" + payload[2:]):
        with pytest.raises(PayloadError):
            ShortCoder(3).decode(bad, 3, 0, UPLOAD_LIMIT)
    with pytest.raises(PayloadError, match="not finite"):
        ShortCoder(3).encode(np.float32([1, np.nan]), 0, UPLOAD_LIMIT)


@pytest.mark.parametrize("settings", [{"adaptive": False}, {"ratio": 256}, {"keep": 0.05}, {"scheme": "sketch"}])
def test_a_chosen_rate_has_no_other_plan(settings):
    rate = make_codec(Compression(**settings), SHAPES).rate
    assert (rate.plans, rate.first_plan) == ((), b"")


def test_an_adaptive_ratio_is_the_highest_allowed():
    rate = make_codec(Compression(ratio=100, adaptive=True), SHAPES).rate
    assert 80 < rate.distortion(rate.plans[0]).ratio <= 100


@pytest.mark.parametrize(("doublings", "width"), [(0, 6144), (2, 24576), (4, 99072)])
def test_the_first_releases_plans_keep_their_meaning(doublings, width):
    key = RoundKey(0, struct.pack("<Bf", doublings, 0.5))
    assert make_codec(Compression(), SHAPES).uplink.space(key).projections[0][0] == width


@pytest.mark.parametrize("plan", [b"\xff", b"\xff\0\0\0\0", bytes(2), bytes(6)])
def test_a_malformed_plan_is_refused(plan):
    with pytest.raises(PayloadError, match="plan"):
        make_codec(Compression(), SHAPES).uplink.size_limit(UploadKey(RoundKey(0, plan), 0, 0, 1))


@pytest.mark.parametrize(("typed", "ratio"), [("auto", "auto"), (" Auto", "auto"), (64, 64), ("64", 64)])
def test_a_ratio_is_auto_or_a_number(typed, ratio):
    assert Compression(ratio=typed).ratio == ratio


@pytest.mark.parametrize("ratio", [True, 0.5, "256x", "nan", float("inf"), None])
def test_any_other_ratio_is_refused(ratio):
    with pytest.raises(ValidationError, match='should be "auto", or a number'):
        Compression(ratio=ratio)


@pytest.mark.parametrize(
    "settings", [{"rank": 2}, {"rotate": False}, {"scheme": "mask", "adaptive": True}, {"bits": 9}, {"keep": 0}]
)
def test_a_setting_that_could_have_no_effect_is_refused(settings):
    with pytest.raises(ValidationError, match=list(settings)[-1]):
        Compression(**settings)
