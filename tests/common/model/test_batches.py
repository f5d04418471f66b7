"""Which samples each half of a round trains on."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset, WeightedRandomSampler

from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.schema import Training
from fedsieve_common.errors import TaskError
from fedsieve_common.messages import Job
from fedsieve_common.model.batches import draw_parts, draw_rows
from fedsieve_common.model.samples import Samples


def numbers(count):
    return TensorDataset(torch.arange(count))


class Stream(IterableDataset):
    def __init__(self, count):
        self.count = count

    def __iter__(self):
        return ((number,) for number in range(self.count))


def drawn(source, parts=2, seed=0, position=(0, 0), **training):
    """Each part's batches as lists of numbers, and the stream's position."""
    samples = Samples(source, None, "data(site)")
    found, position = draw_parts(samples, Training(**training), Job(1, RoundKey(0), 0, parts), seed, position)
    return [[batch[0].tolist() for batch in part.batches(torch.device("cpu"))] for part in found], position


def flat(batches):
    return [number for batch in batches for number in batch]


@pytest.mark.parametrize("samples", [4, 5, 31, 640, 10**9])
def test_halves_are_disjoint_and_fresh(samples):
    first, second = np.array(draw_rows(samples, 20, [16, 16], np.random.default_rng(1)))
    assert first.shape == second.shape == (20, 16)
    assert not set(first.flat) & set(second.flat)
    assert not np.array_equal(first, draw_rows(samples, 20, [16, 16], np.random.default_rng(2))[0])


@pytest.mark.parametrize("batch_size", [1, 3, 32, 33])
def test_the_halves_of_a_batch_add_up_to_it(batch_size):
    (first, second), _ = drawn(numbers(640), batch_size=batch_size)
    assert len(first[0]) + len(second[0]) == {1: 2, 3: 4}.get(batch_size, batch_size)


@pytest.mark.parametrize("make", [numbers, Stream])
@pytest.mark.parametrize("count", [8, 50, 64, 65, 333])
@pytest.mark.parametrize("parts", [1, 2])
def test_an_epoch_passes_each_sample_once_in_as_many_steps_as_the_whole_site_takes(make, count, parts):
    halves, _ = drawn(make(count), parts, epochs=3, batch_size=16)
    assert Counter(number for half in halves for number in flat(half)) == dict.fromkeys(range(count), 3)
    assert sum(len(set(flat(half))) for half in halves) == count
    assert {len(half) for half in halves} == {3 * max(1, (count + 14) // 16)}  # a lone last sample joins a batch


def test_a_stream_goes_on_where_the_last_round_stopped_and_then_starts_again():
    halves, position = drawn(Stream(100), steps=4, batch_size=10)
    assert sorted(flat(halves[0] + halves[1])) == list(range(40))
    halves, position = drawn(Stream(100), position=position, steps=7, batch_size=10)
    assert sorted(flat(halves[0] + halves[1])) == [*range(10), *range(40, 100)]
    assert position == (1, 10)


def test_a_stream_need_not_end():
    assert drawn(Stream(10**18), steps=2)[1] == (0, 64)


def test_a_weighted_sampler_is_followed_and_no_sample_is_in_both_halves():
    sampler = WeightedRandomSampler([19.0] * 50 + [1.0] * 950, 1000)
    (first, second), _ = drawn(DataLoader(numbers(1000), 32, sampler=sampler), steps=30)
    assert 0.43 < np.mean(np.array(flat(first + second)) < 50) < 0.57
    assert not set(flat(first)) & set(flat(second))


def test_a_batch_sampler_s_batches_stay_whole():
    rows = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9]]
    (first, second), _ = drawn(DataLoader(numbers(10), batch_sampler=rows), epochs=1)
    assert {tuple(row) for row in first + second} == set(map(tuple, rows))
    assert not set(flat(first)) & set(flat(second))


def test_a_loader_s_batch_size_order_and_drop_last_are_used():
    (batches,), _ = drawn(DataLoader(numbers(11), 4, drop_last=True), parts=1, epochs=1)
    assert batches == [[0, 1, 2, 3], [4, 5, 6, 7]]


def test_a_loader_s_batch_size_that_conflicts_with_the_config_is_refused():
    with pytest.raises(TaskError, match=r"batch_size=4, but the config has training\.batch_size = 8"):
        drawn(DataLoader(numbers(11), 4), batch_size=8)


def test_persistent_workers_persist_and_give_the_same_batches_as_fresh_ones():
    class Noisy(TensorDataset):
        def __getitem__(self, index):
            return torch.rand(()), torch.utils.data.get_worker_info().seed % 2**31

    def two_rounds(persistent):
        loader = DataLoader(Noisy(torch.zeros(9)), 4, num_workers=1, persistent_workers=persistent)
        samples = Samples(loader, None, "data(site)")
        torch.manual_seed(0)
        return [next(samples.batches([[0, 1]], torch.device("cpu"))) for _ in range(2)]

    kept, fresh = two_rounds(True), two_rounds(False)
    assert [batch[0].tolist() for batch in kept] == [batch[0].tolist() for batch in fresh]
    assert torch.equal(kept[0][1], kept[1][1]) and not torch.equal(fresh[0][1], fresh[1][1])


def test_dataclasses_are_collated_and_moved():
    @dataclass(frozen=True)
    class Record:
        values: torch.Tensor
        note: None = None

    samples = Samples([Record(torch.ones(3))] * 4, None, "data(site)")
    (batch,) = samples.batches([[0, 1]], torch.device("meta"))
    assert batch.values.shape == (2, 3) and batch.values.is_meta and batch.note is None
