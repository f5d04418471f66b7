"""The comparisons of Konečný et al. (2016) on the Fashion-MNIST MLP, and the default scheme beside EDEN.

As in the paper nobody is screened, and its schemes compress the uplink alone.
"""

from typing import Any

import matplotlib.pyplot as plt

from benchmarks.compression.runs import Run, train
from benchmarks.rig.tables import IMAGES, publish, show
from benchmarks.rig.yardstick import FEDAVG, UNSCREENED

BASE: dict[str, Any] = {"task": "fashion-mnist", "workers": 10, "rounds": 40, "evaluate_every": 2, "seed": 11}
THINNINGS = (4, 16, 64)
TARGET = 84.0
FLOAT32 = "float32 FedAvg"
STYLES = ("-", "--", ":", "-.")
type Curves = dict[str, dict[str, Run]]  # a colour for each family, a line style for each of its members


def uplink(scheme: str, thinning: int, bits: int = 32, rotate: bool = True, **changes: Any) -> Run:
    compression = {"scheme": scheme, "keep": 1 / thinning, "bits": bits, "rotate": rotate, "broadcast": False}
    return train(**BASE | changes, compression=compression, detection=UNSCREENED)


def plot(name: str, families: Curves, base: dict[str, Any] = BASE, both_ways: bool = False) -> None:
    figure, (by_round, by_bytes) = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    rows = []
    for index, (family, members) in enumerate({FLOAT32: {"": train(**base, **FEDAVG)}, **families}.items()):
        for style, (member, run) in zip(STYLES, members.items(), strict=False):
            label = f"{family} {member}".strip() + ("" if run.rounds else " (diverged)")
            megabytes = [sent / 1e6 for sent in (run.both_ways if both_ways else run.up)]
            look: dict[str, Any] = {"color": f"C{index - 1}" if index else "black", "linestyle": style}
            by_round.plot(run.rounds, run.accuracy, **look, label=label)
            by_bytes.plot(megabytes, run.accuracy, **look)
            rows.append([label, f"{run.final:.1f}", f"{max(megabytes, default=0):.2f}"])
    show([name, "Accuracy, %", "MB both ways" if both_ways else "MB up"], rows)
    by_round.set(xlabel="Round", ylabel="Test accuracy, %", ylim=(60, 87))
    by_bytes.set(xlabel=f"Megabytes {'both ways' if both_ways else 'uploaded'}, all workers", xscale="log")
    figure.legend(loc="outside right center", frameon=False)
    save(figure, name)


def save(figure: Any, name: str) -> None:
    for axes in figure.axes:
        axes.grid(alpha=0.3)
    figure.savefig(IMAGES / f"compression-{name}.png", dpi=90)


def structured_and_sketched() -> None:
    masks = {f"1/{thinning}": uplink("mask", thinning) for thinning in THINNINGS}
    low_ranks = {f"1/{thinning}": uplink("low-rank", thinning) for thinning in THINNINGS}
    sketches = {f"1/{thinning}": uplink("sketch", thinning, rotate=False) for thinning in THINNINGS}
    plot("mask-low-rank", {"mask": masks, "low rank": low_ranks})
    plot("mask-sketch", {"mask": masks, "subsampled": sketches})


def rotation() -> None:
    families = {
        f"{'rotated' if rotate else 'plain'}, {'all' if thinning == 1 else f'1/{thinning}'},": {
            f"{bits}-bit": uplink("sketch", thinning, bits, rotate) for bits in (4, 2, 1)
        }
        for thinning in (1, 16)
        for rotate in (True, False)
    }
    plot("rotation", families)


def cohort_sizes() -> None:
    cohorts = (3, 12, 48)
    figure, (by_cohort, by_bytes) = plt.subplots(1, 2, figsize=(11, 4), sharey=True, layout="constrained")
    rows = []
    for thinning in THINNINGS:
        changes = {"workers": 100, "rounds": 25, "evaluate_every": 25}
        runs = [uplink("sketch", thinning, 2, per_round=cohort, **changes) for cohort in cohorts]
        finals = [run.final for run in runs]
        by_cohort.plot(cohorts, finals, "o-", label=f"1/{thinning} kept")
        by_bytes.plot([max(run.up, default=0) / 1e6 for run in runs], finals, "o-")
        rows.append([f"1/{thinning}", *(f"{final:.1f}" for final in finals)])
    show(["Kept, at 2 bits", *(f"{cohort} workers a round" for cohort in cohorts)], rows)
    by_cohort.set(xlabel="Workers a round, of 100", ylabel="Test accuracy after 25 rounds, %", xscale="log")
    by_cohort.set_xticks(cohorts, map(str, cohorts))
    by_cohort.minorticks_off()
    by_bytes.set(xlabel="Megabytes uploaded, all workers", xscale="log")
    figure.legend(loc="outside right center", frameon=False)
    save(figure, "workers")


def default_and_eden() -> None:
    """The default is screened, and pays for its halves. EDEN is this codec with every coordinate and scalar levels."""
    longer = BASE | {"rounds": 60}
    eden = train(
        **longer, compression={"keep": 1, "bits": 1, "broadcast_bits": 1, "quantizer": "scalar"}, detection=UNSCREENED
    )
    ours = {f"{ratio}×": train(**longer, compression={"ratio": ratio}) for ratio in (64, 256, 1024, 4096)}
    plot("default", {"EDEN,": {"1 bit both ways": eden}, "subspace": ours}, longer, both_ways=True)
    rows = []
    for name, run in {"EDEN": eden, **ours}.items():
        sent, edens = run.bytes_to_reach(TARGET), eden.bytes_to_reach(TARGET)
        reached = (f"{sent / 1e6:.2f}", f"{sent / edens:.2f}") if sent and edens else ("not reached", "")
        rows.append([name, f"{run.ratio:.0f}×", f"{run.final:.1f}", *reached])
    publish("eden", ["Setting", "Ratio, all bytes", "Accuracy, %", f"MB to {TARGET:.0f}%", "Share of EDEN's"], rows)


def main() -> None:
    default_and_eden()
    structured_and_sketched()
    rotation()
    cohort_sizes()
