"""Heart disease at four hospitals (Janosi, Steinbrunn, Pfisterer and Detrano, 1988), by logistic regression.

The columns and the share held out are those of FLamby (Ogier du Terrail et al., 2022).
"""

from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedsieve.tasks.tables import as_numbers, read_rows
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.seeds import derive_seed
from fedsieve_common.task import Site, Task

_FILES = "processed.*.data"
_COLUMNS, _USED_COLUMNS, _FEATURES = 14, 10, 13
_TRAINING_SHARE = 0.66
# By column, a round typical value and spread. They are fixed, so that no hospital needs another's statistics.
_MEASUREMENTS = {0: (55, 10), 3: (130, 20), 4: (220, 100), 7: (140, 25), 9: (1, 1)}
# By column, the values that get a feature: sex, chest pain, blood sugar, resting ECG and angina.
_CATEGORIES = {1: (1,), 2: (2, 3, 4), 5: (1,), 6: (1, 2), 8: (1,)}


def build(settings: WorkerSettings, path: Path | None) -> Task:
    if path is None:
        raise TaskError(f"heart needs data.path or --data: the folder of the UCI heart disease data's {_FILES}")

    def patients(file: Path, training: bool) -> tuple[Tensor, Tensor]:
        features, labels = _read(file)
        order = np.random.default_rng(derive_seed(settings.seed, "split")).permutation(len(labels))
        rows = np.split(order, [round(_TRAINING_SHARE * len(labels))])[0 if training else 1]
        return features[rows], labels[rows]

    def data(site: Site) -> TensorDataset:
        files = _hospital_files(path)
        if path.is_dir() and len(files) != site.count:
            raise TaskError(
                f"{path} has {len(files)} hospitals for {site.count} workers; "
                f"set workers = {len(files)}, or give a worker its own file with --data FILE"
            )
        return TensorDataset(*patients(files[site.index] if path.is_dir() else path, training=True))

    def test_data() -> TensorDataset:
        held_out = [patients(file, training=False) for file in _hospital_files(path)]
        return TensorDataset(*map(torch.cat, zip(*held_out, strict=True)))

    return Task(model=lambda: nn.Linear(_FEATURES, 2), data=data, test_data=test_data)


def _hospital_files(path: Path) -> list[Path]:
    files = [path] if path.is_file() else sorted(path.glob(_FILES))
    if not files:
        raise TaskError(f"{path} holds no {_FILES}; unpack the UCI heart disease data there")
    return files


def _read(file: Path) -> tuple[Tensor, Tensor]:
    """One hospital's features and labels, without the patients for whom a column that is used says `?`."""
    complete = []
    for line, row in read_rows(file).items():
        if len(row) != _COLUMNS:
            raise TaskError(f"Line {line} of {file} has {len(row)} values, not {_COLUMNS}")
        if "?" not in (cells := [*row[:_USED_COLUMNS], row[-1]]):
            complete.append(as_numbers(cells, line, file))
    if not complete:
        raise TaskError(f"Every patient in {file} has a `?` in the first {_USED_COLUMNS} columns or the last")
    table = torch.tensor(complete)
    features = [(table[:, column] - typical) / spread for column, (typical, spread) in _MEASUREMENTS.items()]
    features += [(table[:, column] == value).float() for column, values in _CATEGORIES.items() for value in values]
    return torch.stack(features, dim=1), (table[:, -1] > 0).long()
