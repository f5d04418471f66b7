import random
from contextlib import suppress

import numpy as np
import pytest

from fedsieve_common.errors import PayloadError
from fedsieve_common.model.buffers import BufferChange, BufferCodec
from fedsieve_common.model.layout import Entry, Layout

LAYOUT = Layout(
    [
        Entry(("weight",), (2,), "float32", "trained"),
        Entry(("mean",), (40,), "float32", "buffer"),
        Entry(("mask",), (30, 30), "float32", "buffer"),
        Entry(("running_var",), (40,), "float32", "buffer"),
        Entry(("steps",), (), "int64", "counter"),
        Entry(("positions",), (50,), "int64", "counter"),
    ]
)


def some_change(seed):
    generator = np.random.default_rng(seed)
    change = BufferChange(np.zeros(980), np.zeros(51, np.int64))
    change.buffers[:40] = generator.normal(size=40) * 10.0 ** generator.integers(-20, 15)
    change.buffers[940:] = generator.normal(size=40) * 10.0 ** generator.uniform(-3, 0, 40)
    change.counters[0] = generator.choice([20, -128, 128, 40_000, 2**40 + 1])
    return change


@pytest.mark.parametrize("seed", range(20))
def test_a_change_is_rounded_towards_zero_and_constant_tensors_are_not_sent(seed):
    codec, change = BufferCodec(LAYOUT.buffers, exact=False), some_change(seed)
    payload = codec.encode(change)
    decoded = codec.decode(payload)
    assert len(payload) <= 92
    assert np.array_equal(decoded.counters, change.counters)
    assert (decoded.buffers * change.buffers >= 0).all()
    for part in (slice(0, 40), slice(940, None)):
        size, lost = np.abs(change.buffers[part]), np.abs(change.buffers[part]) - np.abs(decoded.buffers[part])
        assert (lost >= 0).all()
        assert (lost <= np.maximum(size / 9, size.max() / 2**14)).all()


def test_exact_changes_are_float32():
    codec, change = BufferCodec(LAYOUT.buffers, exact=True), some_change(0)
    assert np.array_equal(codec.decode(codec.encode(change)).buffers, change.buffers.astype(np.float32))


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_runaway_buffer_is_not_sent(value):
    change = some_change(0)
    change.buffers[3] = value
    with pytest.raises(PayloadError):
        BufferCodec(LAYOUT.buffers, exact=False).encode(change)


@pytest.mark.parametrize("exact", [False, True])
def test_mutated_bytes_are_refused_or_finite(exact):
    codec, generator, accepted = BufferCodec(LAYOUT.buffers, exact), random.Random(0), 0
    for _ in range(3000):
        payload = bytearray(codec.encode(some_change(1)))
        payload[generator.randrange(generator.choice((5, len(payload))))] = generator.randrange(256)
        with suppress(PayloadError):
            change = codec.decode(bytes(payload[: generator.choice((None, generator.randrange(len(payload))))]))
            assert np.isfinite(change.buffers.astype(np.float32)).all()
            accepted += 1
    assert 0 < accepted < 3000
