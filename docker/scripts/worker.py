"""A worker's container: fetches its invite, and becomes `fedsieve join`."""

import os
import sys
from pathlib import Path

from compose_settings import HOST, read_config
from invite_desk import FINISHED, ask_desk

from fedsieve_common.files import write_secret
from fedsieve_common.wire.invite import Invite

INVITE = Path("/tmp/worker.invite")  # in memory, and in this container alone


def whole_number(setting: str, default: int) -> int:
    text = os.environ.get(setting) or str(default)
    if not text.isdecimal():
        sys.exit(f"Error: {setting}={text} should be a whole number")
    return int(text)


config = read_config()
patience, attackers = whole_number("PATIENCE", 60), whole_number("ATTACKERS", config.workers // 4)
answer = ask_desk(HOST, patience)
if answer == FINISHED:
    print("The run has finished")
    sys.exit()
if not answer.startswith("{"):
    sys.exit(f"Error: {answer}")
write_secret(INVITE, answer)

options = {
    "task": config.task,
    "data": config.data.path,
    "device": config.device,
    "keepalive": config.network.keepalive,
    "patience": patience,
    "attack": os.environ["ATTACK"] if Invite.read(INVITE).site >= config.workers - attackers else None,
}
# The containers share one host's cores.
os.environ.setdefault("OMP_NUM_THREADS", str(max(1, (os.process_cpu_count() or 1) // config.cohort_size)))
given = [f"--{option}={value}" for option, value in options.items() if value is not None]
os.execvp("fedsieve", ["fedsieve", "join", str(INVITE), *given])
