"""Many workers, many rounds and a large model."""

from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.rig.steady import NOISE_TASK, Workload, write_config
from benchmarks.rig.tables import megabytes, publish, times
from benchmarks.rig.watching import FEDSIEVE, Processes
from benchmarks.system.crowd import crowd
from fedsieve.summary import read_summary
from fedsieve_server.store.folder import RunFolder

LONG_RUN_ROUNDS = (500, 1000, 1500, 2000)
LARGE_PARAMETERS = 160_000_000


def long_run() -> str:
    with TemporaryDirectory() as scratch, Processes(Workload(8, 100_000, 8).environment) as processes:
        processes.start([*FEDSIEVE, "run", write_config(Path(scratch), NOISE_TASK, 10**6, 8), "--out", scratch])
        readings = []
        for done in processes.rounds():
            if done.number in LONG_RUN_ROUNDS:
                coordinator = processes.coordinator
                worker = coordinator.children(recursive=True)[-1]
                memory = f"{coordinator.memory_info().rss / 1e6:.0f} and {worker.memory_info().rss / 1e6:.0f} MB"
                readings.append(
                    f"round {done.number:,}: {memory}, {coordinator.num_fds()} and {worker.num_fds()} descriptors"
                )
            if done.number == LONG_RUN_ROUNDS[-1]:
                return "the coordinator and a worker at " + "; ".join(readings)
    raise AssertionError("the run ended early")


def coordinator_peak(parameters: int) -> tuple[int, int]:
    """Its peak over a whole one-round run, and the bytes of model that the workers downloaded."""
    with TemporaryDirectory() as scratch, Processes(Workload(3, parameters, 3).environment) as processes:
        task = f"{Path(__file__).with_name('unlike_task.py')}"
        processes.start([*FEDSIEVE, "run", write_config(Path(scratch), task, 1, 3), "--out", scratch])
        peak = 0
        for line in processes.lines():
            if "After 1 round" in line:
                peak = processes.coordinator_peak()
        return peak, read_summary(RunFolder(Path(scratch)))["bytes"]["model_down"]


def large_model() -> str:
    (idle, _), (peak, downloaded) = coordinator_peak(1000), coordinator_peak(LARGE_PARAMETERS)
    return (
        f"3 workers fetched {megabytes(downloaded)} and trained a round; the coordinator peaked at {megabytes(peak)}, "
        f"which is {times((peak - idle) / (4 * LARGE_PARAMETERS))} the model above its idle {megabytes(idle)}"
    )


def main() -> None:
    cases = {
        "1,000 workers, 20k parameters": crowd,
        "2,000 rounds, 8 workers, 100k parameters": long_run,
        f"A model of {megabytes(4 * LARGE_PARAMETERS)}": large_model,
    }
    rows = []
    for label, case in cases.items():
        rows.append([label, case()])
        print(rows[-1], flush=True)
    publish("scale", ["Run", "Result"], rows)
