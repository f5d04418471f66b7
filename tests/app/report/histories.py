"""Run folders with made-up histories, of any size."""

import json
import math
import random

from fedsieve_server.ledger import byte_totals
from fedsieve_server.store.folder import RunFolder
from fedsieve_server.store.history import FORMAT, to_line

MODEL_BYTES = 400_000


def make_record(number, names, attackers=(), **changes):
    """An attacker is flagged from round 3 on."""
    draw = random.Random(number)
    verdicts, ledger = {}, {}
    for name in names:
        caught = name in attackers and number > 2
        score = round(draw.uniform(20, 90) if caught else draw.gauss(0.7, 0.3), 4)
        verdicts[name] = {
            "outcome": "flagged" if caught else "kept",
            "score": score,
            "threshold": 2.5,
            "deviation": round(math.sqrt(abs(score)), 4),
            "reason": "far outside the cohort" if caught else "",
        }
        ledger[name] = {
            "payload_up": 1500,
            "overhead_up": draw.randrange(70, 200),
            "payload_down": 1400,
            "model_down": MODEL_BYTES * (number == 1),
            "overhead_down": 150,
        }
    phases = {"wait": 0.001, "collect": draw.uniform(1, 2), "screen": 0.1, "aggregate": 0.05, "evaluate": 0.2}
    return {
        "format": FORMAT,
        "round": number,
        "workers": list(names),
        "flagged": [name for name in names if verdicts[name]["outcome"] == "flagged"],
        "metrics": {"accuracy": 0.9 - 0.8 / math.sqrt(number + 1), "loss": 2 / math.sqrt(number)},
        "evaluated": number,
        "bytes": byte_totals(ledger.values(), 2 * MODEL_BYTES * len(names)),
        "counted": "socket",
        "missing": [],
        "refused": [],
        "note": "",
        "compression": "subspace",
        "digest": "0" * 16,
        "seconds": phases | ({"commit": 0.03} if number > 1 else {}),
        "verdicts": verdicts,
        "ledger": ledger,
    } | changes


def names_of(workers):
    return [f"worker-{site}" for site in range(workers)]


def make_history(workers, rounds):
    """Every tenth worker attacks."""
    names = names_of(workers)
    return (make_record(number, names, set(names[3::10])) for number in range(1, rounds + 1))


def make_folder(path, records, **summary):
    folder = RunFolder(path)
    folder.create()
    append(folder, records)
    if summary:
        folder.summary.write_text(json.dumps(summary))
    return folder


def append(folder, records):
    with folder.history.open("ab") as file:
        file.writelines(map(to_line, records))
