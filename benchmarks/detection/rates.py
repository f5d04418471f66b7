"""False discovery rate and power of the default rule, cell by cell.

A federation trains once, on the mean of honest updates. In each round every attack is staged on that same model, and
screened with a history of its own.
"""

from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import numpy as np

from benchmarks.detection.estimates import estimate, seeds
from benchmarks.detection.federation import Federation, Screener, errors
from benchmarks.detection.sites import make_federation
from benchmarks.detection.staging import Staging
from benchmarks.rig.tables import publish
from benchmarks.rig.trials import remembered
from fedsieve_common.arrays import Floats
from fedsieve_common.config.schema import Detection

FDR = Detection().fdr
WARM_UP = round(1 / FDR)


@dataclass(frozen=True)
class Design:
    task: str
    workers: int
    split: str
    attacks: list[tuple[str, int]]
    federations: int
    rounds: int = 25
    training: dict[str, Any] = field(default_factory=dict)


def _each(count: int, *names: str) -> list[tuple[str, int]]:
    return [(name, count) for name in names]


MLP, CNN, FLIP = "fashion-mnist", "fashion-mnist-cnn", "label-flip"
BLUNT = (FLIP, "scale", "noise", "mirror")
SUBTLE = ("shifted-inputs", "alie", "alie disguised", "ipm", "ipm disguised", "pad")
FRAMING = ("framing", "padding")  # which aim at the error rate itself
DESIGNS = [
    Design(MLP, 20, "iid", [(FLIP, 2), *_each(4, *BLUNT, *SUBTLE, "stealth", *FRAMING), ("alie", 8)], 5),
    Design(MLP, 20, "dirichlet:10", _each(4, FLIP), 5),
    Design(MLP, 20, "dirichlet:1", [*_each(4, FLIP, *SUBTLE, *FRAMING), ("alie", 8)], 5),
    Design(MLP, 20, "dirichlet:0.3", [*_each(4, *BLUNT, "alie", "ipm"), (FLIP, 8)], 5),
    Design(MLP, 20, "classes:2", _each(4, FLIP, "sign-flip", "alie"), 5),
    Design(MLP, 20, "sizes", _each(4, FLIP, "alie"), 5),
    Design(MLP, 8, "iid", _each(1, FLIP, "mirror", "alie", *FRAMING), 8),
    Design(MLP, 8, "dirichlet:1", [(FLIP, 1), ("alie", 1)], 8),
    Design(MLP, 8, "dirichlet:0.3", [*_each(1, *BLUNT), (FLIP, 3)], 8),
    Design(MLP, 8, "classes:2", [], 8),
    Design(MLP, 8, "sizes", [], 8),
    Design(MLP, 5, "iid", [(FLIP, 1)], 8),
    Design(MLP, 5, "dirichlet:0.3", [(FLIP, 1), (FLIP, 2)], 8),
    Design(MLP, 150, "iid", [(FLIP, 15), ("alie", 30)], 3, 15, {"steps": 5}),
    Design(MLP, 150, "dirichlet:0.3", [(FLIP, 30)], 3, 15, {"steps": 5}),
    Design(CNN, 8, "dirichlet:0.3", [(FLIP, 1)], 3, 20, {"steps": 10}),
    Design(
        "text",
        8,
        "iid",
        _each(1, FLIP, "noise"),
        3,
        20,
        {"steps": 10, "optimizer": "adam", "lr": 0.003, "keep_optimizer": False},
    ),
    Design("digits", 10, "iid", [(FLIP, 2)], 4, 60, {"lr": 0.1}),
]


def _honest_uploads(federation: Federation, parts: int) -> Floats:
    return np.array([federation.upload(index, parts) for index in range(federation.config.workers)])


def replay(design: Design, seed: int) -> dict[str, list[float]]:
    """For each cell, the mean false discovery proportion over all rounds and the two powers after the warm-up."""
    federation = make_federation(
        design.task, design.split, workers=design.workers, seed=seed, rounds=design.rounds, training=design.training
    )
    cells = {
        f"{count} {name}": (Staging(federation, name, count), Screener(Detection()), [])
        for name, count in [("none", 0), *design.attacks]
    }
    for _ in range(design.rounds):
        # The cells share the rounds that split by chance, which saves training each round in both ways.
        usual, honest = cells["0 none"][1].parts(design.workers), cache(partial(_honest_uploads, federation))
        for staging, screener, outcomes in cells.values():
            updates = staging.replace_in(honest(2 if screener.wants_draws else usual))
            outcomes.append(errors(screener.screen(updates, federation.reference()), staging.byzantine))
        federation.advance(honest(usual))
    return {
        cell: [float(np.mean(outcomes, axis=0)[0]), *np.mean(outcomes[WARM_UP:], axis=0)[1:].tolist()]
        for cell, (_, _, outcomes) in cells.items()
    }


def main() -> None:
    rows, rates = [], []
    for design in DESIGNS:
        trials = [remembered(replay, design, seed) for seed in seeds(design.federations)]
        for cell in trials[0]:
            fdp, *powers = zip(*(trial[cell] for trial in trials), strict=True)
            attack = ["none", estimate(fdp), "", ""] if cell == "0 none" else [cell, *map(estimate, (fdp, *powers))]
            rows.append([design.task, design.workers, design.split, *attack])
            rates.append(fdp)
    note = f"Of {len(rates)} cells, the highest FDR is {max(map(np.mean, rates)):.3f}."
    publish("rates", ["Task", "Workers", "Split", "Attackers", "FDR", "Dropped", "Named"], rows, note)
