"""`fedsieve check`: one worker's part of a round, cut to a single step, in this process."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any

import numpy as np
from torch import Tensor

from fedsieve.blueprint import Blueprint
from fedsieve.display.wording import metrics_text
from fedsieve_client.answering import answer
from fedsieve_client.trainer import Trainer
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.errors import TaskError
from fedsieve_common.messages import Failure, Job, Update
from fedsieve_common.model.layout import Layout
from fedsieve_common.task import Site
from fedsieve_common.text import byte_size, counted, name_list
from fedsieve_server.detection.registry import check_cohort_size, make_rule
from fedsieve_server.rounds.global_model import GlobalModel

type Finding = tuple[str, str]  # a heading and a line


def check_task(blueprint: Blueprint, site: Site, as_coordinator: bool) -> Iterator[Finding]:
    """Yields each finding as it is made, so that a failure shows how far things got."""
    config = blueprint.config
    check_cohort_size(config.detection, config.cohort_size)
    settings = config.for_workers()
    task = blueprint.task_for(settings)
    one_step = settings.model_copy(update={"training": settings.training.model_copy(update={"steps": 1})})
    trainer = Trainer(task, one_step, config.device)
    yield "Model", _model_text(trainer.layout)
    yield "Data", f"site {site.index} has {counted(len(trainer.data(site)), 'sample')}"

    job = Job(1, RoundKey(config.seed), config.seed, make_rule(config.detection).parts(config.cohort_size))
    yield from _try_training(trainer, site, job, config.training.steps)
    if metrics := trainer.validate(site, job):
        yield "Held out", f"before training, {metrics_text(metrics)}"
    if as_coordinator:
        yield from _try_coordinator(GlobalModel(task, config), trainer)
    update = answer(trainer, site, job)
    if isinstance(update, Failure):
        raise TaskError(f"Site {site.index} cannot take a step: {update.cause}")
    yield "Bytes", _bytes_text(trainer, job, update)
    yield "", trainer.codec.describe(job.key)


def _try_training(trainer: Trainer, site: Site, job: Job, steps: int) -> Iterator[Finding]:
    batches: list[str] = []
    reached: set[int] = set()
    frozen = trainer.binding.frozen_digest()

    def note(batch: Any) -> Any:
        batches.append(_batch_text(batch))
        return batch

    with ExitStack() as hooks:
        for parameter in trainer.binding.parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda tensor: reached.add(id(tensor))))
        try:
            deltas = [(np.isfinite(part.weights).all(), part.weights.any()) for part in trainer.train(site, job, note)]
        finally:
            if batches:
                yield "Batch", batches[0]
    if not all(finite for finite, _ in deltas):
        raise TaskError("One step made the weights NaN or infinite. Look for NaN in the data, or lower training.lr")
    if trainer.binding.frozen_digest() != frozen:
        raise TaskError("Training changed a frozen parameter; those are never sent, so set requires_grad in model()")
    started = time.perf_counter()
    for _ in trainer.train(site, job):
        pass
    seconds = time.perf_counter() - started
    yield "Training", f"one step took {seconds:.2g} s; a round has {counted(steps, 'step')}"

    pairs = zip(trainer.layout.having("trained"), trainer.binding.parameters, strict=True)
    unreached = [entry.names[0] for entry, parameter in pairs if id(parameter) not in reached]
    if not any(changed for _, changed in deltas):
        yield "WARNING", "that step changed no weight; see that the optimizer steps, and that its rate is above 0"
    elif reached and unreached:
        mend = "If they never do, set requires_grad=False in model(): compression adds noise to every trained weight"
        yield "WARNING", f"{name_list(unreached, 4)} got no gradient. {mend}"


def _try_coordinator(model: GlobalModel, trainer: Trainer) -> Iterator[Finding]:
    if difference := trainer.layout.first_difference(model.binding.layout):
        raise TaskError(f"model() builds another model each time: {difference}")
    if model.evaluates:
        yield "Test", f"before training, {metrics_text(model.evaluate())}"
    elif trainer.task.validation_data is None:
        yield "WARNING", "the task has no test_data, validation_data or evaluate, so a run will show no metrics"
    if model.trusted_samples:
        source = "from reference_data" if trainer.task.reference_data else "taken out of the test data"
        yield (
            "Trusted",
            f"{counted(len(model.trusted_samples), 'sample')} {source}, on which a site that differs is heard",
        )
    download = trainer.replica.snapshot_size if model.binding.replica.digest() != trainer.replica.digest() else 0
    if model.frozen_digest != trainer.binding.frozen_digest():
        download += sum(map(len, model.binding.frozen_sections()))
    if download:
        yield "Download", f"{byte_size(download)} once a worker, since model() does not give the starting weights"


def _model_text(layout: Layout) -> str:
    others = {"frozen": layout.count("frozen"), "in buffers": layout.count("buffer") + layout.count("counter")}
    dtypes = ", ".join(sorted({entry.dtype for entry in layout.having("trained")}))
    parts = [f"{counted(layout.size, 'parameter')} to train ({dtypes})"]
    return "; ".join(parts + [f"{count:,} {kind}" for kind, count in others.items() if count])


def _bytes_text(trainer: Trainer, job: Job, update: Update) -> str:
    codec, dense = trainer.codec, trainer.layout.dense_bytes
    halves = [codec.decode(payload, job.upload_key(part)) for part, payload in enumerate(update.parts)]
    down = len(codec.encode_step(np.mean(halves, axis=0), None, job.key)) + len(update.buffers)
    return (
        f"a worker's first round carries {byte_size(update.size)} up and {byte_size(down)} down, before framing; "
        f"float32 FedAvg takes {byte_size(dense)} each way, {2 * dense / (update.size + down):.3g}× as much"
    )


def _batch_text(batch: Any) -> str:
    if isinstance(batch, Tensor):
        return f"{str(batch.dtype).removeprefix('torch.')}{list(batch.shape)}"
    if isinstance(batch, Mapping):
        return "{" + name_list([f"{key}: {_batch_text(value)}" for key, value in batch.items()]) + "}"
    if isinstance(batch, list | tuple):
        return "(" + name_list([_batch_text(value) for value in batch]) + ")"
    return type(batch).__name__
