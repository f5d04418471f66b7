"""A host on a machine that may not have the user's files."""

import pickle
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import cloudpickle

from fedsieve.blueprint import Blueprint
from fedsieve.simulation.engine import Order, Report
from fedsieve.simulation.host import Host
from fedsieve.simulation.sources import Sources
from fedsieve_common.codecs.registry import warm_up
from fedsieve_common.errors import TaskError


class Luggage(NamedTuple):
    sources: Sources
    blueprint: bytes  # a Task object can be unpickled only once the sources can be imported


def pack(blueprint: Blueprint) -> Luggage:
    try:
        return Luggage(Sources.of(blueprint), cloudpickle.dumps(blueprint))
    except (TypeError, NameError, pickle.PicklingError) as error:
        raise TaskError(f"The task cannot be copied to Ray's nodes ({error}); put it in a file") from None


class TravellingHost:
    """Loads in a method, not on construction, so that a task's error is told apart from the loss of a node."""

    def __init__(self, luggage: Luggage) -> None:
        self._luggage = luggage
        self._spare = TemporaryDirectory(prefix="fedsieve-task-")
        self._host: Host | None = None

    def arrive(self) -> None:
        self._loaded()

    def work(self, order: Order) -> Report:
        return self._loaded().work(order)

    def leave(self) -> None:
        self._spare.cleanup()

    def _loaded(self) -> Host:
        if self._host is None:
            sources = self._luggage.sources
            folder = sources.unpack(Path(self._spare.name))
            blueprint = sources.relocated(pickle.loads(self._luggage.blueprint), folder)
            warm_up(blueprint.config.compression)
            self._host = Host(blueprint)
        return self._host
