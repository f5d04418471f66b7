import numpy as np
import pytest
from pydantic import ValidationError

from fedsieve_common.codecs import subspace
from fedsieve_common.codecs.interface import RoundKey, UploadKey, make_codec, model_size
from fedsieve_common.config.schema import Compression
from fedsieve_common.errors import PayloadError

SHAPES = [(500, 200)]


def play(codec, deviations, common=1.0, gain=1.0):
    """Each round's bytes a half, description and warning, for steps whose values have the given deviations."""
    generator, plan, history = np.random.default_rng(0), b"", []
    for seed, deviation in enumerate(deviations):
        shared = common * generator.standard_normal(model_size(SHAPES), np.float32)
        keys = [UploadKey(RoundKey(seed, plan), worker, 0, 2) for worker in range(4)]
        updates = [deviation * (shared + generator.standard_normal(model_size(SHAPES), np.float32)) for _ in keys]
        decoded = np.array(
            [[codec.uplink.decode(codec.uplink.encode(u, key), key)] for u, key in zip(updates, keys, strict=True)]
        )
        history.append(
            (codec.uplink.size_limit(keys[0]), codec.rate.describe(keys[0].round), codec.rate.warning(keys[0].round))
        )
        plan = codec.rate.next_plan(decoded, keys[0].round, gain)
    return zip(*history, strict=True)


def test_large_steps_widen_the_subspace_until_they_shrink():
    lengths, notes, warnings = play(make_codec(Compression(), SHAPES), [0.03] * 3 + [0.001] * 20)
    assert lengths[1] > 7 * lengths[0]
    assert lengths[-1] == lengths[0]
    assert "widened" in notes[2]
    assert not any(warnings)


def test_one_large_first_step_does_not():
    lengths, *_ = play(make_codec(Compression(), SHAPES), [0.007, 0.003, 0.002, 0.002])
    assert len(set(lengths)) == 1


def test_small_steps_that_the_server_optimizer_magnifies_do():
    lengths, *_ = play(make_codec(Compression(), SHAPES), [0.002] * 3, gain=10.0)
    assert lengths[-1] > 3 * lengths[0]


def test_pure_noise_does_not_however_large():
    lengths, *_ = play(make_codec(Compression(), SHAPES), [10.0] * 10, common=0)
    assert len(set(lengths)) == 1


@pytest.mark.parametrize("settings", [{"adaptive": False}, {"ratio": 300}, {"keep": 0.05}])
def test_a_chosen_rate_is_held_but_not_in_silence(settings):
    lengths, _, warnings = play(make_codec(Compression(**settings), SHAPES), [0.03] * 3)
    assert len(set(lengths)) == 1
    assert "lose accuracy" in warnings[-1]


def test_widening_stops_at_the_coordinators_memory_limit(monkeypatch):
    monkeypatch.setattr(subspace, "_MOST_SCREENED", 4 * 13_000)
    lengths, _, warnings = play(make_codec(Compression(), SHAPES), [0.03] * 3)
    assert lengths[-1] == pytest.approx(2 * lengths[0], rel=0.05)
    assert "lose accuracy" in warnings[-1]


def test_a_round_without_updates_keeps_the_plan():
    codec = make_codec(Compression(), SHAPES)
    plan = codec.rate.next_plan(np.ones((3, 2, 6144), np.float32), RoundKey(0), 1.0)
    assert plan
    assert codec.rate.next_plan(np.empty((0, 2, 6144), np.float32), RoundKey(1, plan), 1.0) == plan


@pytest.mark.parametrize("plan", [b"\0", b"\xff\0\0\0\0", b"\0\xff\xff\xff\xff", bytes(6)])
def test_a_malformed_plan_is_refused(plan):
    with pytest.raises(PayloadError, match="plan"):
        make_codec(Compression(), SHAPES).uplink.size_limit(UploadKey(RoundKey(0, plan), 0, 0, 1))


@pytest.mark.parametrize(
    "settings", [{"rank": 2}, {"rotate": False}, {"scheme": "mask", "adaptive": True}, {"bits": 9}, {"keep": 0}]
)
def test_a_setting_that_could_have_no_effect_is_refused(settings):
    with pytest.raises(ValidationError, match=list(settings)[-1]):
        Compression(**settings)
