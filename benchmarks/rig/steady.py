"""What a round costs once a federation is under way."""

from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

from benchmarks.rig.network import Host, lone_host
from benchmarks.rig.watching import FEDSIEVE, Processes

NOISE_TASK = Path(__file__).with_name("noise_task.py")
WARM_ROUNDS = 2


class Workload(NamedTuple):
    workers: int
    parameters: int
    processes: int
    tensors: int = 10

    def __str__(self) -> str:
        return f"{self.workers:,} workers, {self.parameters:,} parameters"

    @property
    def environment(self) -> dict[str, str]:
        return {"NOISE_PARAMETERS": str(self.parameters), "NOISE_TENSORS": str(self.tensors)}


class Cost(NamedTuple):
    wall: float
    cpu: float
    peak: int
    bytes: float
    memory: int  # of all processes at the end


def steady_cost(processes: Processes, host: Host, rounds: int) -> Cost:
    """Means over `rounds` rounds after the first few. Bytes are loopback's own count, so TCP/IP headers are in."""
    readings = []
    for done in processes.rounds():
        if done.number in (WARM_ROUNDS, WARM_ROUNDS + rounds):
            sent = host.counters("lo").sent_bytes
            readings.append((done.seconds, processes.cpu_seconds(), sent))
        if len(readings) == 2:
            break
    wall, cpu, sent_each = ((after - before) / rounds for before, after in zip(*readings, strict=True))
    return Cost(wall, cpu, processes.coordinator_peak(), sent_each, processes.memory()[0])


def write_config(folder: Path, task: object, rounds: int, workers: int, extra: str = "") -> Path:
    path = folder / "config.toml"
    path.write_text(f'task = "{task}"\nrounds = {rounds}\nworkers = {workers}\n{extra}\n')
    return path


def fedsieve_cost(workload: Workload, rounds: int, settings: str = "") -> Cost:
    with TemporaryDirectory() as scratch, lone_host() as host, Processes(workload.environment) as processes:
        config = write_config(Path(scratch), NOISE_TASK, 10**6, workload.workers, settings)
        processes.start([*host.prefix, *FEDSIEVE, "run", config, "--out", scratch, "--processes", workload.processes])
        return steady_cost(processes, host, rounds)
