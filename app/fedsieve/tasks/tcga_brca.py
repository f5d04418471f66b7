"""Breast-cancer survival in six regions of The Cancer Genome Atlas, by a linear Cox model.

The files and their split are FLamby's (Ogier du Terrail et al., 2022). A patient's label is the time observed, in days
plus one: positive if it ended in death, and negative if it was censored.
"""

import re
from functools import cache
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedsieve.tasks.tables import as_numbers, read_rows
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.errors import TaskError
from fedsieve_common.task import Site, Task

_FEATURES = 39
_TYPICAL_AGE, _AGE_SPREAD = 60, 15


def build(_settings: WorkerSettings, path: Path | None) -> Task:
    if path is None:
        raise TaskError("tcga-brca needs data.path or --data: the folder of FLamby's brca.csv and train_test_split.csv")
    folds = cache(lambda: _read_folds(path))

    def data(site: Site) -> TensorDataset:
        regions = sorted(fold for fold in folds() if fold.startswith("train"))
        if len(regions) != site.count:
            raise TaskError(f"{path} has {len(regions)} regions for {site.count} workers; set workers = {len(regions)}")
        return TensorDataset(*_labelled(folds()[regions[site.index]]))

    @cache
    def held_out(half: int) -> tuple[Tensor, Tensor]:
        """One half of the test patients. The task splits them itself, since concordance takes a whole set at once."""
        tests = [table for fold, table in sorted(folds().items()) if fold.startswith("test")]
        if not tests:
            raise TaskError(f"{path / 'train_test_split.csv'} puts no patient in a test fold")
        features, labels = _labelled(torch.cat(tests))
        rows = labels.argsort(stable=True)[half::2]
        return features[rows], labels[rows]

    def evaluate(model: nn.Module) -> dict[str, float]:
        features, labels = (column.to(next(model.parameters()).device) for column in held_out(0))
        return {"loss": float(cox_loss(model, (features, labels))), "concordance": concordance(model(features), labels)}

    return Task(
        model=lambda: nn.Linear(_FEATURES, 1, bias=False),
        data=data,
        reference_data=lambda: held_out(1),
        loss=cox_loss,
        evaluate=evaluate,
    )


def cox_loss(model: nn.Module, batch: tuple[Tensor, Tensor]) -> Tensor:
    """The negative partial log-likelihood for each patient, with Breslow's ties."""
    features, labels = batch
    risks, times = model(features).flatten(), labels.abs()
    at_risk = torch.where(times >= times[:, None], risks, -torch.inf)
    return torch.mean((at_risk.logsumexp(dim=1) - risks) * (labels > 0))


def concordance(risks: Tensor, labels: Tensor) -> float:
    """Harrell's concordance: of the pairs in which one patient died first, the share that the risks order so."""
    risks, times = risks.flatten(), labels.abs()
    died_first = (labels > 0)[:, None] & (times[:, None] < times)
    return float(((risks[:, None] - risks).sign()[died_first].mean() + 1) / 2)


def _labelled(table: Tensor) -> tuple[Tensor, Tensor]:
    features, died, days = table[:, :_FEATURES].clone(), table[:, -2] > 0, table[:, -1].clamp(min=0) + 1
    features[:, 0] = (features[:, 0] - _TYPICAL_AGE) / _AGE_SPREAD
    return features, torch.where(died, days, -days)


def _read_folds(path: Path) -> dict[str, Tensor]:
    """By a name such as `train_0`, a row a patient: the features, whether death was seen, and the days observed."""
    patients_file, split_file = path / "brca.csv", path / "train_test_split.csv"
    (_, header), *rows = read_rows(patients_file).items()
    if len(header) != _FEATURES + 3 or header[:2] + header[-2:] != ["pid", "age_at_index", "E", "T"]:
        raise TaskError(f"{patients_file} should have the columns pid, age_at_index, {_FEATURES - 1} more, E and T")
    patients = {row[0]: as_numbers(row[1:], line, patients_file) for line, row in rows}
    (_, header), *rows = read_rows(split_file).items()
    if not {"pid", "fold2"} <= set(header):
        raise TaskError(f"{split_file} should have the columns pid and fold2")
    folds: dict[str, list[list[float]]] = {}
    for line, row in rows:
        patient, fold = row[header.index("pid")], row[header.index("fold2")]
        if not re.fullmatch(r"(train|test)_\d+", fold):
            raise TaskError(f"Line {line} of {split_file} has the fold {fold!r}, not one such as train_0 or test_0")
        if patient not in patients:
            raise TaskError(f"Line {line} of {split_file} names {patient!r}, who is not in {patients_file.name}")
        folds.setdefault(fold, []).append(patients[patient])
    return {fold: torch.tensor(table) for fold, table in folds.items()}
