"""Accuracy, detection and bytes on Fashion-MNIST with default settings and real processes."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import fmean

import fedsieve
from benchmarks.rig.tables import megabytes, publish, times
from benchmarks.rig.yardstick import FEDAVG, as_yardstick
from fedsieve.attacks.staging import byzantine_sites
from fedsieve.tasks.fashion_mnist import build_mlp
from fedsieve_common.config.schema import Attack, Config

WORKERS, ATTACKERS, ROUNDS, SEEDS = 20, 4, 100, (2027, 2028, 2029)
COMMON = {"rounds": ROUNDS, "evaluate_every": ROUNDS, "progress": False}


def honest_alone(seed: int) -> fedsieve.Result:
    """The same 16 shards, steps and batch size, so the same number of samples."""
    attackers = byzantine_sites(Attack(kind="label-flip", workers=ATTACKERS), WORKERS, seed)
    honest = [site for site in range(WORKERS) if site not in attackers]
    task = build_mlp(Config(task="any", rounds=ROUNDS, workers=WORKERS, seed=seed).for_workers(), None)
    alone = replace(task, data=lambda site: task.data(fedsieve.Site(honest[site.index], WORKERS)))
    return fedsieve.simulate(as_yardstick(alone, seed), workers=len(honest), processes=1, seed=seed, **COMMON, **FEDAVG)


def federate(seeds: Sequence[int], **settings: object) -> list[fedsieve.Result]:
    return [fedsieve.run(task="fashion-mnist", workers=WORKERS, seed=seed, **COMMON, **settings) for seed in seeds]


def row(label: str, results: list[fedsieve.Result]) -> list[str]:
    def mean(table: str, *keys: str) -> float:
        return fmean(sum(result.summary[table][key] for key in keys) for result in results)

    moved, is_attacked = mean("bytes", "up", "down"), "detection" in results[0].summary
    cells = [
        label,
        str(len(results)),
        f"{mean('metrics', 'accuracy'):.2%}",
        f"{mean('detection', 'fdp'):.3f}, {mean('detection', 'power'):.3f}" if is_attacked else "",
        f"{fmean(bool(record['flagged']) for result in results for record in result.history):.0%}",
        f"{megabytes(moved)} ({megabytes(mean('bytes', 'model_down'))})",
        times(mean("bytes", "dense") / moved),
    ]
    print(cells, flush=True)
    return cells


def main() -> None:
    rows = [row("Float32 FedAvg among the 16 honest workers (simulated)", list(map(honest_alone, SEEDS)))]
    for kind, seeds in (("label-flip", SEEDS), ("sign-flip", SEEDS[:1])):
        rows.append(row(f"4 of 20 `{kind}`", federate(seeds, attack={"kind": kind, "workers": ATTACKERS})))
    label, attack = "4 of 20 `sign-flip`, not screened", {"kind": "sign-flip", "workers": ATTACKERS}
    try:
        rows.append(row(label, federate(SEEDS[:1], attack=attack, detection={"method": "none"})))
    except fedsieve.FedsieveError as error:
        rows.append([label, "1", str(error).partition(".")[0], "", "", "", ""])
    rows.append(row("No attacker, `dirichlet:0.5`", federate(SEEDS[:1], data={"split": "dirichlet:0.5"})))
    header = ["Run", "Seeds", "Accuracy", "FDP, power", "Rounds with a flag", "Bytes (model downloads)"]
    publish("headline", [*header, "Fewer than FedAvg"], rows)
