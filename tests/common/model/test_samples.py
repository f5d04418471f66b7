from collections import namedtuple

import numpy as np
import pytest
import torch
from torch.utils.data import (
    DataLoader,
    DistributedSampler,
    Subset,
    SubsetRandomSampler,
    TensorDataset,
    default_collate,
)

from fedsieve_common.errors import TaskError
from fedsieve_common.model.samples import Samples

CPU = torch.device("cpu")
NUMBERS = TensorDataset(torch.arange(20.0).unsqueeze(1), torch.arange(20))


def batches(source, rows, device=CPU, collate=None):
    return list(Samples(source, collate, "data(site)").batches([np.array(row) for row in rows], device))


class Doubled(TensorDataset):
    def __getitem__(self, index):
        return tuple(2 * part for part in super().__getitem__(index))


@pytest.mark.parametrize(
    "dataset",
    [
        NUMBERS,
        Subset(Subset(NUMBERS, torch.arange(19, -1, -1)), [0, -1, 3, 3, 7]),
        Doubled(*NUMBERS.tensors),
        TensorDataset(torch.rand(5, 200_000), torch.arange(5)),
    ],
)
def test_a_batch_is_what_collating_its_samples_gives(dataset):
    rows = [[4, 0], [1, 1, 2], [3]]
    for row, batch in zip(rows, batches(dataset, rows), strict=True):
        torch.testing.assert_close(batch, default_collate([dataset[index] for index in row]))


def test_changing_a_batch_leaves_the_data_alone():
    batches(NUMBERS, [[0, 1], [2, 3]])[0][0].add_(100)
    assert NUMBERS.tensors[0].max() == 19


def test_a_tuple_of_arrays_is_columns():
    ((inputs, labels),) = batches((np.eye(3), np.arange(3)), [[2]])
    assert inputs.tolist() == [[0, 0, 1]] and labels.tolist() == [2]


@pytest.mark.parametrize(
    "sampler",
    [SubsetRandomSampler([9, 1, 5, 13, 17]), DistributedSampler(NUMBERS, 4, 1, shuffle=False), range(1, 20, 4)],
)
def test_a_loader_s_sampler_says_which_samples_are_the_site_s(sampler):
    loader = DataLoader(NUMBERS, sampler=sampler, collate_fn=lambda samples: [int(label) for _, label in samples])
    assert len(Samples(loader, None, "data(site)")) == 5
    assert batches(loader, [range(5)]) == [[1, 5, 9, 13, 17]]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (None, "a NoneType"),
        ([], "no samples"),
        ({"x": [1], "y": [2]}, "a dict"),
        ((np.eye(3), np.arange(4)), "different lengths"),
        ((NUMBERS, NUMBERS), "several datasets"),
    ],
)
def test_what_is_not_a_dataset_is_refused(source, message):
    with pytest.raises(TaskError, match=message):
        Samples(source, None, "data(site)")


def test_nested_batches_move_to_the_device():
    Pair = namedtuple("Pair", "left right")
    sample = {"pair": Pair(torch.ones(2), [torch.ones(1)]), "name": "a"}
    (batch,) = batches([sample, sample], [[0, 1]], torch.device("meta"))
    assert batch["pair"].left.is_meta and batch["pair"].right[0].is_meta
    assert batch["name"] == ["a", "a"]
