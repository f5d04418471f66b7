"""Screening under each of the paper's schemes: 4 of 20 workers flip their Fashion-MNIST labels."""

from statistics import fmean

from benchmarks.compression.runs import train
from benchmarks.rig.tables import publish

SEEDS = (11, 12)


def main() -> None:
    rows = []
    for scheme in ("mask", "low-rank", "sketch"):
        for ratio in (16, 256):
            runs = [
                train(
                    task="fashion-mnist",
                    workers=20,
                    rounds=30,
                    evaluate_every=30,
                    seed=seed,
                    compression={"scheme": scheme, "ratio": ratio},
                    attack={"kind": "label-flip", "workers": 4},
                )
                for seed in SEEDS
            ]
            rates = (f"{fmean(run.detection[rate] for run in runs):.2f}" for rate in ("fdp", "power"))
            rows.append([f"`{scheme}`", f"{ratio}×", *rates, f"{fmean(run.final for run in runs):.1f}"])
    publish("screened-schemes", ["Scheme", "Ratio", "FDR", "Power", "Accuracy, %"], rows)
