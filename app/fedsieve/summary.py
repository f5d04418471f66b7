"""`summary.json`. Only here does the list of staged attackers meet the verdicts."""

import json
from collections.abc import Collection, Iterable
from statistics import fmean
from typing import Any, Literal

from fedsieve.run_spec import RunSpec
from fedsieve_common.errors import StoreError
from fedsieve_common.files import write_durably
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import RoundRecord, RunTotals, read_history

type Status = Literal["running", "finished", "failed", "interrupted"]


def write_summary(spec: RunSpec, folder: RunFolder, totals: RunTotals, status: Status, error: str) -> None:
    summary = {"status": status, "error": error, "planned_rounds": spec.config.rounds}
    if spec.config.attack:
        byzantine = [spec.names[site] for site in sorted(spec.byzantine_sites())]
        summary |= {"byzantine": byzantine, "detection": detection_rates(read_history(folder.history), byzantine)}
    with folder.writing():
        write_durably(folder.summary, [json.dumps(summary | totals.summary(), indent=2).encode(), b"\n"])


def read_summary(folder: RunFolder) -> dict[str, Any]:
    """The contents of `summary.json`; empty if the run has not written one yet."""
    if not folder.summary.exists():
        return {}
    try:
        return dict(json.loads(folder.summary.read_bytes()))
    except ValueError, TypeError:
        raise StoreError(f"{folder.summary} is damaged; the command that ran it writes it anew") from None


def detection_rates(history: Iterable[RoundRecord], byzantine: Collection[str]) -> dict[str, float | None]:
    """Means over rounds of the false discovery proportion, and of the share of attackers present who were flagged."""
    attackers = set(byzantine)
    false_shares, powers = [], []
    for record in history:
        flagged, present = set(record["flagged"]), attackers.intersection(record["workers"])
        false_shares.append(len(flagged - attackers) / max(1, len(flagged)))
        if present:
            powers.append(len(flagged & present) / len(present))
    return {"fdp": fmean(false_shares) if false_shares else None, "power": fmean(powers) if powers else None}
