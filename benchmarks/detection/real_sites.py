"""The default rule in closed loop on three real federations, against plain FedAvg."""

import os
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch

from benchmarks.detection.estimates import estimate, seeds
from benchmarks.detection.federation import Federation, Screener, errors
from benchmarks.detection.rates import WARM_UP
from benchmarks.detection.sites import make_federation
from benchmarks.detection.staging import Staging, flags, steer
from benchmarks.rig.tables import publish
from benchmarks.rig.trials import remembered
from benchmarks.rig.yardstick import untrusted_test_samples
from fedsieve_common.model.objective import evaluate
from fedsieve_server.store.history import PERSISTENT_SHARE

FEDERATIONS = 3
ARMS: dict[str, dict[str, Any]] = {
    "default": {},
    "no trusted samples": {"detection": {"reference_samples": 0}},
    "FedAvg": {"detection": {"method": "none"}, "compression": {"scheme": "none"}},
}
CASES = [("none", "default"), ("none", "no trusted samples"), ("label-flip", "default"), ("sign-flip", "default")]


@dataclass(frozen=True)
class Sites:
    task: str
    workers: int
    rounds: int
    training: dict[str, Any]

    @property
    def attackers(self) -> int:
        return round(self.workers / 5)


REAL = {
    "heart": Sites("heart", 4, 50, {}),
    "tcga-brca": Sites("tcga-brca", 6, 50, {"lr": 0.5}),
    "shakespeare": Sites("text", 15, 30, {"steps": 5, "optimizer": "adam", "lr": 0.003, "keep_optimizer": False}),
}


def run(name: str, attack: str, arm: str, seed: int) -> dict[str, float]:
    """Under the arm "FedAvg", the honest sites train alone."""
    sites = REAL[name]
    with TemporaryDirectory() as scratch:
        settings = {"workers": sites.workers, "rounds": sites.rounds, "training": sites.training, "seed": seed}
        federation = make_federation(sites.task, "iid", _folder(name, seed, Path(scratch)), **settings, **ARMS[arm])
        staging = Staging(federation, attack, 0 if attack == "none" else sites.attackers)
        screenings = steer(federation, staging, Screener(federation.config.detection), honest_only=arm == "FedAvg")
        result = _result(federation)
    if arm == "FedAvg":
        return {"result": result}
    rates = np.array([errors(screening, staging.byzantine) for screening in screenings])
    honest = np.delete(flags(screenings), list(staging.byzantine), axis=1)
    return {
        "result": result,
        "fdp": rates[:, 0].mean(),
        "dropped": rates[WARM_UP:, 1].mean(),
        "named": rates[WARM_UP:, 2].mean(),
        "hounded": int((honest.mean(axis=0) >= PERSISTENT_SHARE).sum()),
    }


def _folder(name: str, seed: int, scratch: Path) -> Path:
    """Each seed draws its own Shakespeare roles."""
    if "FEDSIEVE_TEST_DATA" not in os.environ:
        raise SystemExit("Set FEDSIEVE_TEST_DATA to the folder that holds real-sites")
    folder = Path(os.environ["FEDSIEVE_TEST_DATA"]) / "real-sites" / name
    if name != "shakespeare":
        return folder
    roles = sorted(folder.glob("*.txt"))
    for index in np.random.default_rng(seed).choice(len(roles), REAL[name].workers, replace=False):
        roles[index].copy_into(scratch)
    return scratch


@torch.no_grad()
def _result(federation: Federation) -> float:
    """Concordance or accuracy, in %."""
    trainer = federation.trainer
    if trainer.task.evaluate:
        trainer.binding.load()
        return 100 * float(trainer.task.evaluate(trainer.model)["concordance"])
    samples = untrusted_test_samples(federation.trainer.task, federation.config.seed)
    trainer.binding.load()
    return 100 * evaluate(trainer.task, trainer.model, samples, 256, trainer.binding.device)["accuracy"]


def main() -> None:
    rows = []
    for name, sites in REAL.items():
        for attack, arm in CASES:
            trials = [remembered(run, name, attack, arm, seed) for seed in seeds(FEDERATIONS)]
            values = {key: [trial[key] for trial in trials] for key in trials[0]}
            absent = "none" if attack == "none" else "label-flip"
            plain = [remembered(run, name, absent, "FedAvg", seed)["result"] for seed in seeds(FEDERATIONS)]
            gain = estimate(np.subtract(values["result"], plain).tolist(), 1, "+")
            powers = ["", ""] if attack == "none" else [estimate(values["dropped"]), estimate(values["named"])]
            case = f"{sites.attackers} {attack}" if attack != "none" else "none" if arm == "default" else f"none; {arm}"
            rows.append(
                [name, case, estimate(values["fdp"]), sum(values["hounded"]), *powers, f"{np.mean(plain):.1f}", gain]
            )
    header = ["Sites", "Attackers", "FDR", "Honest, yet dropped persistently", "Dropped", "Named", "FedAvg, %", "Gain"]
    publish("real-sites", header, rows)
