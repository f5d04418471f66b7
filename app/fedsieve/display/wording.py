"""A run's figures in words."""

from collections.abc import Iterator, Mapping
from typing import Any

from fedsieve_common.text import byte_size, counted, name_list

_TO_MEASURE = "give the Task a loss and test_data"
_MOST_WORKERS_LISTED = 12


def metrics_text(metrics: Mapping[str, float]) -> str:
    return ", ".join(
        f"{name} {value:.1%}" if name == "accuracy" else f"{name} {value:.4g}" for name, value in metrics.items()
    )


def saving_text(totals: Mapping[str, int], left_out: int = 0) -> str:
    ratio = totals["dense"] / max(1, totals["up"] + totals["down"] - left_out)
    if 0 < ratio < 1:
        return f"{1 / ratio:.2f}× as many"
    return f"{ratio:.{0 if ratio >= 10 else 1}f}× fewer"


def summary_text(summary: Mapping[str, Any]) -> str:
    metrics = metrics_text(summary["metrics"]) or "no metrics, since the task has no test or validation data"
    lines = [f"After {counted(summary['rounds'], 'round')}: {metrics}.", *_worker_lines(summary), *_byte_lines(summary)]
    return "\n".join(lines)


def _worker_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    workers, named = summary["workers"], summary["persistently_flagged"]
    for note, rounds in list(summary["notes"].items())[:3]:
        yield f"In {counted(rounds, 'round')}: {note}"
    yield "Dropped persistently:" if named else "Nobody was dropped persistently."
    for name in named[:_MOST_WORKERS_LISTED]:
        worker = workers[name]
        size = f", on average {worker['deviation']:.1f}× the noise from the centre" if worker["deviation"] else ""
        yield f"  {name} in {worker['flagged']} of {worker['rounds']} rounds{size}: {worker['flag_reason']}"
    if len(named) > _MOST_WORKERS_LISTED:
        yield f"  and {len(named) - _MOST_WORKERS_LISTED} more, listed in summary.json"
    passing = [
        f"{name} ({worker['flagged']})" for name, worker in workers.items() if worker["flagged"] and name not in named
    ]
    if passing:
        yield f"Dropped in a few rounds, as can happen to honest workers: {name_list(passing)}."
    yield from _kept_lines(workers)
    refused = [name for name, worker in workers.items() if worker["refused"]]
    for name in refused[:_MOST_WORKERS_LISTED]:
        times, reason = counted(workers[name]["refused"], "time"), workers[name]["refusal_reason"]
        yield f"Refused {name} {times}, last as {reason}"
    if summary.get("byzantine") and summary.get("detection", {}).get("power") is not None:
        rates = summary["detection"]
        yield (
            f"The staged attackers were {name_list(summary['byzantine'])}: "
            f"power {rates['power']:.2f}, false discovery proportion {rates['fdp']:.2f}."
        )


def _kept_lines(workers: Mapping[str, Any]) -> Iterator[str]:
    """The lines on workers that were kept but differed or counted for less. An older summary lacks those counts."""
    reduced = sorted(
        (name for name in workers if workers[name].get("reduced")), key=lambda name: -workers[name]["reduced"]
    )
    if reduced:
        yield "Kept, but counted for less:"
    for name in reduced[:_MOST_WORKERS_LISTED]:
        worker = workers[name]
        yield f"  {name} in {worker['reduced']} of {worker['rounds']} rounds. Last, {worker['reduction_reason']}"
    if len(reduced) > _MOST_WORKERS_LISTED:
        yield f"  and {len(reduced) - _MOST_WORKERS_LISTED} more, listed in summary.json"
    differing = [name for name, worker in workers.items() if 2 * worker.get("differed", 0) > worker["rounds"]]
    if differing:
        yield f"Differed from the rest in most rounds, as real sites do, and were kept: {name_list(differing)}."


def _byte_lines(summary: Mapping[str, Any]) -> Iterator[str]:
    totals = summary["bytes"]
    where = "at the sockets" if summary["counted"] == "socket" else f"as {summary['counted']} bytes"
    yield (
        f"Moved {byte_size(totals['up'] + totals['down'])}, counted {where}: "
        f"{byte_size(totals['up'])} up and {byte_size(totals['down'])} down."
    )
    yield f"Compression in the last round was {summary['compression']}."
    if rate := summary.get("rate"):
        yield rate_text(rate)
    if summary.get("warning"):
        yield f"WARNING: {summary['warning']}."
    yield f"Float32 FedAvg would have moved {byte_size(totals['dense'])}; this is {saving_text(totals)}."
    if downloads := totals["model_down"]:
        yield f"Model downloads were {byte_size(downloads)}; without them it is {saving_text(totals, downloads)}."
    else:
        yield "No worker had to download the model."


def rate_text(rate: Mapping[str, Any]) -> str:
    cost = f"At {rate['ratio']:,.0f}×, its noise raised the loss by {rate['cost']:.2%}"
    return (
        f"{cost}, as measured." if rate["measured"] else f"{cost}, by a rough estimate. To measure it, {_TO_MEASURE}."
    )
