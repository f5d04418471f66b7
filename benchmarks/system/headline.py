"""Accuracy, detection and bytes on Fashion-MNIST with default settings and real processes."""

from dataclasses import replace
from statistics import fmean

import fedsieve
from benchmarks.rig.tables import megabytes, publish, times
from benchmarks.rig.yardstick import FEDAVG, as_yardstick
from fedsieve.attacks.staging import byzantine_sites
from fedsieve.tasks.fashion_mnist import build_mlp
from fedsieve_common.config.schema import Attack, Config

WORKERS, ATTACKERS, ROUNDS, SEED = 20, 4, 100, 2027
COMMON = {"rounds": ROUNDS, "seed": SEED, "evaluate_every": ROUNDS, "progress": False}


def honest_alone() -> fedsieve.Result:
    """The same 16 shards, steps and batch size, so the same number of samples."""
    attackers = byzantine_sites(Attack(kind="label-flip", workers=ATTACKERS), WORKERS, SEED)
    honest = [site for site in range(WORKERS) if site not in attackers]
    task = build_mlp(Config(task="any", rounds=ROUNDS, workers=WORKERS, seed=SEED).for_workers(), None)
    alone = replace(task, data=lambda site: task.data(fedsieve.Site(honest[site.index], WORKERS)))
    return fedsieve.simulate(as_yardstick(alone, SEED), workers=len(honest), processes=1, **COMMON, **FEDAVG)


def federate(**settings: object) -> fedsieve.Result:
    return fedsieve.run(task="fashion-mnist", workers=WORKERS, **COMMON, **settings)


def row(label: str, result: fedsieve.Result) -> list[str]:
    totals, rates = result.summary["bytes"], result.summary.get("detection")
    moved = totals["up"] + totals["down"]
    downloads = totals["dense"] / ROUNDS / 2
    cells = [
        label,
        f"{result.metrics['accuracy']:.2%}",
        f"{rates['fdp']:.3f}, {rates['power']:.3f}" if rates else "",
        f"{fmean(bool(record['flagged']) for record in result.history):.0%}",
        f"{megabytes(moved)} ({megabytes(totals['model_down'])})",
        f"{times(totals['dense'] / moved)} ({times(totals['dense'] / (moved - totals['model_down'] + downloads))})",
    ]
    print(cells, flush=True)
    return cells


def main() -> None:
    rows = [row("Float32 FedAvg among the 16 honest workers (simulated)", honest_alone())]
    for kind in ("label-flip", "sign-flip"):
        rows.append(row(f"4 of 20 `{kind}`", federate(attack={"kind": kind, "workers": ATTACKERS})))
    label = "4 of 20 `sign-flip`, not screened"
    try:
        rows.append(
            row(label, federate(attack={"kind": "sign-flip", "workers": ATTACKERS}, detection={"method": "none"}))
        )
    except fedsieve.FedsieveError as error:
        rows.append([label, str(error).partition(".")[0], "", "", "", ""])
    rows.append(row("No attacker, `dirichlet:0.5`", federate(data={"split": "dirichlet:0.5"})))
    header = ["Run", "Accuracy", "FDP, power", "Rounds with a flag", "Bytes (model downloads)"]
    publish("headline", [*header, "Fewer than FedAvg (had every worker downloaded the model)"], rows)
