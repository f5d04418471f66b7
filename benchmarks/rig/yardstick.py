"""Plain FedAvg as the yardstick, scored on the same test samples as a screened run, which keeps some back to trust."""

from dataclasses import replace
from typing import Any

from fedsieve_common.config.schema import Detection
from fedsieve_common.model.samples import Samples
from fedsieve_common.task import Task
from fedsieve_server.rounds.global_model import split_test_samples

UNSCREENED = {"method": "none"}
FEDAVG: dict[str, Any] = {"compression": {"scheme": "none"}, "detection": UNSCREENED}


def untrusted_test_samples(task: Task, seed: int) -> Samples:
    assert task.test_data
    whole = Samples.load(task.test_data, task.collate, "test_data()")
    return split_test_samples(whole, Detection().reference_samples, seed)[1]


def as_yardstick(task: Task, seed: int) -> Task:
    return replace(task, test_data=lambda: untrusted_test_samples(task, seed).dataset)
