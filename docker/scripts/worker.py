"""A worker's container: waits for the invite in its volume, and becomes `fedsieve join`."""

import os
import socket
import sys
import time
from collections.abc import Callable
from pathlib import Path

from compose_settings import finished_mark, invite_file, read_config

VOLUME = Path("/invite")
# A coordinator that starts a run afresh takes an old mark away within this time.
MARK_SECONDS = 10


def happens(condition: Callable[[], bool], seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.1)
    return condition()


def whole_number(setting: str, default: int) -> int:
    text = os.environ.get(setting) or str(default)
    if not text.isdecimal():
        sys.exit(f"Error: {setting}={text} should be a whole number")
    return int(text)


config = read_config()
patience, attackers = whole_number("PATIENCE", 60), whole_number("ATTACKERS", config.workers // 4)
site = int(socket.gethostname().removeprefix("worker-")) - 1
if site >= config.workers:
    print(f"Not needed with WORKERS={config.workers}")
    sys.exit()
invite = invite_file(VOLUME)
if not happens(invite.exists, patience):
    sys.exit(f"Error: the coordinator has left no invite in {patience} s; see its log")
if not happens(lambda: not finished_mark(VOLUME, config).exists(), MARK_SECONDS):
    print("The run has finished")
    sys.exit()

options = {
    "task": config.task,
    "data": config.data.path,
    "device": config.device,
    "keepalive": config.network.keepalive,
    "patience": patience,
    "attack": os.environ["ATTACK"] if site >= config.workers - attackers else None,
}
# The containers share one host's cores.
os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.process_cpu_count() or 1) // config.cohort_size)))
given = [f"--{option}={value}" for option, value in options.items() if value is not None]
os.execvp("fedsieve", ["fedsieve", "join", str(invite), *given])
