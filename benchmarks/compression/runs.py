"""Training runs for the compression benchmarks."""

from dataclasses import asdict, dataclass
from itertools import accumulate
from typing import Any

import fedsieve
from benchmarks.rig.trials import remembered
from benchmarks.rig.yardstick import as_yardstick
from fedsieve.tasks.loading import find_task
from fedsieve_common.config.schema import Config
from fedsieve_common.errors import RunError


@dataclass(frozen=True)
class Run:
    """The lists have an entry for each evaluated round. Bytes are of all workers so far."""

    rounds: list[int]
    accuracy: list[float]  # per cent
    up: list[int]
    both_ways: list[int]
    ratio: float  # against float32 FedAvg, both ways
    detection: dict[str, float]

    @property
    def final(self) -> float:
        return self.accuracy[-1] if self.accuracy else float("nan")

    def bytes_to_reach(self, accuracy: float) -> int | None:
        return next((sent for sent, got in zip(self.both_ways, self.accuracy, strict=True) if got >= accuracy), None)


def train(yardstick: bool = False, **settings: Any) -> Run:
    """A `yardstick` is unscreened, and tested like a screened run. A run that diverges has empty lists."""
    return Run(**remembered(_simulate, settings, yardstick))


def _simulate(settings: dict[str, Any], yardstick: bool) -> dict[str, Any]:
    if yardstick:
        config = Config.model_validate(settings)
        task = find_task(config.task, config.data.path)(config.for_workers())
        settings = settings | {"task": as_yardstick(task, config.seed)}
    try:
        return asdict(_condensed(fedsieve.simulate(processes=1, progress=False, **settings)))
    except RunError as error:
        print(error)
        return asdict(Run([], [], [], [], float("nan"), {}))


def _condensed(result: fedsieve.Result) -> Run:
    history = result.history
    up = list(accumulate(record["bytes"]["up"] for record in history))
    both_ways = list(accumulate(record["bytes"]["up"] + record["bytes"]["down"] for record in history))
    evaluated = [index for index, record in enumerate(history) if "accuracy" in record["metrics"]]
    return Run(
        rounds=[history[index]["round"] for index in evaluated],
        accuracy=[100 * history[index]["metrics"]["accuracy"] for index in evaluated],
        up=[up[index] for index in evaluated],
        both_ways=[both_ways[index] for index in evaluated],
        ratio=result.summary["bytes"]["dense"] / both_ways[-1],
        detection=result.summary.get("detection", {}),
    )
