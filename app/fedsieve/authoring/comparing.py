"""`fedsieve compare`: the same federation with and without compression."""

from collections.abc import Mapping, Sequence
from statistics import fmean, stdev
from typing import Any

from fedsieve_common.config.schema import Compression, Config
from fedsieve_common.errors import ConfigError
from fedsieve_common.text import byte_size, counted

type Summary = Mapping[str, Any]


def paired_runs(config: Config, seeds: int) -> dict[str, list[Config]]:
    """The configs with and without compression. A seed's two runs share their weights, cohorts and batches."""
    if config.compression.scheme == "none":
        raise ConfigError('compression.scheme = "none" leaves nothing to compare; choose a scheme')
    arms = {"uncompressed": Compression(scheme="none"), config.compression.scheme: config.compression}
    return {
        name: [config.model_copy(update={"compression": arm, "seed": config.seed + seed}) for seed in range(seeds)]
        for name, arm in arms.items()
    }


def comparison_text(summaries: Mapping[str, Sequence[Summary]]) -> str:
    plain, compressed = summaries.values()
    rows = [["", *summaries, "difference"]]
    for name in plain[0]["metrics"]:
        if all(name in summary["metrics"] for summary in (*plain, *compressed)):
            before, after = ([summary["metrics"][name] for summary in arm] for arm in (plain, compressed))
            rows.append(_metric_row(name, before, after))
    moved = [fmean(run["bytes"]["up"] + run["bytes"]["down"] for run in arm) for arm in (plain, compressed)]
    # Not the ratio of the two runs: an uncompressed run that is screened sends two halves, which would flatter it.
    savings = [f"{fmean(run['bytes']['dense'] for run in plain) / count:.3g}×" for count in moved]
    rows += [["bytes moved", *map(byte_size, moved), ""], ["saving on FedAvg", *savings, ""]]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [
        "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]).rstrip() for row in rows
    ]
    seeds = (
        f"Means of {counted(len(plain), 'seed')}; ± is the standard error of the difference."
        if len(plain) > 1
        else "One seed: a small difference may be chance. --seeds 3 shows by how much."
    )
    return "\n".join([*lines, "", compressed[0]["compression"], seeds])


def _metric_row(name: str, before: Sequence[float], after: Sequence[float]) -> list[str]:
    scale, style, unit = (100, ".2f", "%") if name == "accuracy" else (1, ".4g", "")
    differences = [scale * (new - old) for old, new in zip(before, after, strict=True)]
    spread = f" ± {stdev(differences) / len(differences) ** 0.5:{style}}" if len(differences) > 1 else ""
    means = [f"{scale * fmean(values):{style}}{unit}" for values in (before, after)]
    return [name, *means, f"{fmean(differences):+{style}}{spread}" + (" points" if unit else "")]
