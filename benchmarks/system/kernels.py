"""A worker's own work on an 11M-parameter model, on one core, beside a plain copy."""

from collections.abc import Callable

import numpy as np

from benchmarks.rig.tables import publish, times
from benchmarks.rig.timing import seconds_a_call
from fedsieve_common.codecs.interface import Aggregate, RoundKey
from fedsieve_common.config.schema import Config
from fedsieve_common.messages import Job, Step
from fedsieve_common.model.layout import Entry, Layout
from fedsieve_common.model.replica import Replica

SIZE = 11_000_000


def nanoseconds(work: Callable[[], object]) -> float:
    return seconds_a_call(work) / SIZE * 1e9


def main() -> None:
    layout = Layout([Entry((str(index),), (SIZE // 10,), "float32", "trained") for index in range(10)])
    replica = Replica(layout, Config(task="any", rounds=1, workers=8).for_workers())
    update, job = np.random.default_rng(0).standard_normal(SIZE, np.float32), Job(1, RoundKey(5), 6, parts=2)
    codec, key = replica.codec, job.upload_key(0)
    step = Step(
        1,
        5,
        codec.downlink.encode(Aggregate(codec.uplink.decode(codec.uplink.encode(update, key), key)), job.key),
        b"",
        b"",
    )
    copy = nanoseconds(lambda: np.copyto(replica.weights, update))
    costs = {
        "A plain copy": copy,
        "Encoding a half-update": nanoseconds(lambda: codec.uplink.encode(update, key)),
        "Applying a broadcast and checking its digest": nanoseconds(lambda: (replica.apply(step), replica.digest())),
    }
    publish(
        "kernels",
        ["", "ns a parameter", "Copies"],
        [[name, f"{ns:.2f}", times(ns / copy)] for name, ns in costs.items()],
    )
