"""Regression on one CSV file a site. There is no central test set, so each site evaluates on rows that it holds out."""

import csv
import math

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

import fedsieve

# A typical value and spread for each column. They are agreed beforehand, so that a number means the same at every site.
FEATURES = {
    "age": (50, 13),
    "sex": (1.5, 0.5),
    "bmi": (26, 4),
    "bp": (95, 14),
    "s1": (190, 35),
    "s2": (115, 30),
    "s3": (50, 13),
    "s4": (4, 1.3),
    "s5": (4.6, 0.5),
    "s6": (90, 11),
}
TARGET, TARGET_CENTRE, TARGET_SPREAD = "progression", 150, 75
HOLD_OUT_EVERY = 4


def make_model() -> nn.Module:
    return nn.Sequential(nn.Linear(len(FEATURES), 32), nn.Tanh(), nn.Linear(32, 1), nn.Flatten(0))


def read_rows(site: fedsieve.Site, held_out: bool) -> TensorDataset:
    """`site.path` is the site's own file, or under `run` and `simulate` a folder with a file for each."""
    if site.path is None:
        raise ValueError("give this site's CSV file as --data")
    path = site.path / f"site-{site.index}.csv" if site.path.is_dir() else site.path
    columns = FEATURES | {TARGET: (TARGET_CENTRE, TARGET_SPREAD)}
    table = []
    with path.open(newline="", encoding="utf-8-sig") as file:
        # Spreadsheets in many countries save semicolons or tabs.
        separator = max(",;\t", key=file.readline().count)
        file.seek(0)
        reader = csv.DictReader(file, restval="", delimiter=separator)
        reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or ()]
        if missing := [name for name in columns if name not in reader.fieldnames]:
            raise ValueError(f"the first line of {path} should name, between commas, {', '.join(missing)}")
        if twice := [name for name in columns if reader.fieldnames.count(name) > 1]:
            raise ValueError(f"the first line of {path} names {', '.join(twice)} more than once")
        for row in reader:
            if any(str(cell).strip() for cell in row.values()):
                place = f"{path}, line {reader.line_num}"
                if None in row:
                    raise ValueError(f"{place} has more cells than the first line")
                table.append([scaled(row[name], *columns[name], f"{place}, {name}") for name in columns])
    rows = torch.tensor(table).reshape(-1, len(columns))
    rows = rows[(torch.arange(1, len(rows) + 1) % HOLD_OUT_EVERY == 0) == held_out]
    return TensorDataset(rows[:, :-1], rows[:, -1])


def scaled(text: str, centre: float, spread: float, place: str) -> float:
    try:
        value = float(text)
    except ValueError:
        value = math.nan
    if not math.isfinite(value):
        raise ValueError(f"{place}: {text!r} is not a number")
    return (value - centre) / spread


def loss(model: nn.Module, batch: list[Tensor]) -> Tensor:
    return nn.functional.mse_loss(model(batch[0]), batch[1])


def metrics(model: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
    return {"mae": TARGET_SPREAD * (model(batch[0]) - batch[1]).abs().mean()}


task = fedsieve.Task(
    model=make_model,
    data=lambda site: read_rows(site, held_out=False),
    validation_data=lambda site: read_rows(site, held_out=True),
    loss=loss,
    metrics=metrics,
)
