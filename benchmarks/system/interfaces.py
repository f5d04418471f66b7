"""The ledger beside the counters of each worker's own network interface."""

import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.rig.deploying import start_fedsieve
from benchmarks.rig.network import star
from benchmarks.rig.steady import write_config
from benchmarks.rig.tables import publish
from benchmarks.rig.watching import Processes
from fedsieve.summary import read_summary

# Ethernet, IPv4, and TCP with timestamps.
HEADER_BYTES = 14 + 20 + 32


class Reconciliation(NamedTuple):
    ledger: int
    interface: int
    packets: int
    retransmitted: int

    @property
    def unexplained(self) -> int:
        return self.interface - self.ledger - HEADER_BYTES * self.packets


def reconcile(task: object, workers: int, rounds: int) -> dict[str, Reconciliation]:
    with TemporaryDirectory() as scratch, star(workers) as (hub, hosts), Processes() as processes:
        config = write_config(Path(scratch), task, rounds, workers, f"evaluate_every = {rounds}")
        folder = start_fedsieve(processes, hub, hosts, config, task, in_turn=True)
        list(processes.lines())
        time.sleep(0.5)  # for the last acknowledgements
        totals = read_summary(folder)["bytes"]
        received, received_packets, sent, sent_packets = map(
            sum, zip(*(host.counters("eth0") for host in hosts), strict=True)
        )
        resent_up, resent_down = sum(host.retransmissions() for host in hosts), hub.retransmissions()
    return {
        "up": Reconciliation(totals["up"], sent, sent_packets, resent_up),
        "down": Reconciliation(totals["down"], received, received_packets, resent_down),
    }


def main() -> None:
    rows = [
        [
            direction,
            f"{each.interface:,}",
            f"{each.ledger:,}",
            f"{each.packets:,} × {HEADER_BYTES}",
            f"{each.unexplained:,}",
            each.retransmitted,
        ]
        for direction, each in reconcile("fashion-mnist", workers=4, rounds=100).items()
    ]
    publish(
        "interfaces",
        ["Direction", "Interfaces' bytes", "Ledger", "Packets × header", "Remainder", "Packets sent again"],
        rows,
    )
