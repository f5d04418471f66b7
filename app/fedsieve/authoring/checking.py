"""`fedsieve check`: one worker's part of a round, cut to a single step, in this process."""

import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor

from fedsieve.display.wording import metrics_text
from fedsieve.run_spec import RunSpec
from fedsieve_client.training import SiteState, Trainer, fit
from fedsieve_common.codecs.interface import Aggregate, RoundKey
from fedsieve_common.errors import TaskError
from fedsieve_common.messages import Failure, Job, Update
from fedsieve_common.model.layout import Layout
from fedsieve_common.task import Site
from fedsieve_common.text import byte_size, counted, name_list
from fedsieve_server.detection.interface import make_rule
from fedsieve_server.rounds.global_model import GlobalModel


class Finding(NamedTuple):
    """One line of the command's output."""

    heading: str
    line: str
    is_warning: bool = False


def _warning(line: str) -> Finding:
    return Finding("WARNING", line, is_warning=True)


def check_task(spec: RunSpec, site: Site, as_coordinator: bool) -> Iterator[Finding]:
    """Tries the task, and yields each finding as it is made, so that a failure shows how far things got."""
    config = spec.config
    rule = make_rule(config.detection)
    rule.check_cohort_size(config.cohort_size)
    settings = config.for_workers()
    task = spec.task_for(settings)
    one_step = settings.model_copy(update={"training": settings.training.model_copy(update={"steps": 1})})
    trainer = Trainer(task, one_step, config.device)
    yield Finding("Model", _model_text(trainer.layout))
    state = trainer.load_site(site)
    yield Finding("Data", f"site {site.index} has {counted(len(state.samples), 'sample')}")

    job = Job(1, RoundKey(config.seed), config.seed, rule.parts(config.cohort_size))
    yield from _try_training(trainer, state, job, config.training.steps)
    if metrics := trainer.validate(job, state)[0]:
        yield Finding("Held out", f"before training, {metrics_text(metrics)}")
    if as_coordinator:
        yield from _try_coordinator(GlobalModel(task, config), trainer)
    update, _ = fit(trainer, job, state)
    if isinstance(update, Failure):
        raise TaskError(f"Site {site.index} cannot take a step: {update.cause}")
    yield Finding("Bytes", _bytes_text(trainer, job, update))
    yield Finding("", trainer.codec.rate.describe(job.key))


def _try_training(trainer: Trainer, state: SiteState, job: Job, steps: int) -> Iterator[Finding]:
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
            deltas = [(np.isfinite(part.weights).all(), part.weights.any()) for part in trainer.train(job, state, note)]
        finally:
            if batches:
                yield Finding("Batch", batches[0])
    if not all(finite for finite, _ in deltas):
        raise TaskError("One step made the weights NaN or infinite. Look for NaN in the data, or lower training.lr")
    if trainer.binding.frozen_digest() != frozen:
        raise TaskError("Training changed a frozen parameter; those are never sent, so set requires_grad in model()")
    started = time.perf_counter()
    for _ in trainer.train(job, state):
        pass
    seconds = time.perf_counter() - started
    yield Finding("Training", f"one step took {seconds:.2g} s; a round has {counted(steps, 'step')}")

    pairs = zip(trainer.layout.having("trained"), trainer.binding.parameters, strict=True)
    unreached = [entry.names[0] for entry, parameter in pairs if id(parameter) not in reached]
    if not any(changed for _, changed in deltas):
        yield _warning("that step changed no weight; see that the optimizer steps, and that its rate is above 0")
    elif reached and unreached:
        mend = "If they never do, set requires_grad=False in model(): compression adds noise to every trained weight"
        yield _warning(f"{name_list(unreached, 4)} got no gradient. {mend}")


def _try_coordinator(model: GlobalModel, trainer: Trainer) -> Iterator[Finding]:
    if difference := trainer.layout.first_difference(model.binding.layout):
        raise TaskError(f"model() builds another model each time: {difference}")
    if model.evaluates:
        yield Finding("Test", f"before training, {metrics_text(model.evaluate())}")
    elif trainer.task.validation_data is None:
        yield _warning("the task has no test_data, validation_data or evaluate, so a run will show no metrics")
    if model.trusted_samples:
        source = "from reference_data" if trainer.task.reference_data else "taken out of the test data"
        yield Finding(
            "Trusted",
            f"{counted(len(model.trusted_samples), 'sample')} {source}, on which a site that differs is heard",
        )
    download = trainer.replica.snapshot_size if model.binding.replica.digest() != trainer.replica.digest() else 0
    if model.frozen_digest != trainer.binding.frozen_digest():
        download += sum(map(len, model.binding.frozen_sections()))
    if download:
        yield Finding(
            "Download", f"{byte_size(download)} once a worker, since model() does not give the starting weights"
        )


def _model_text(layout: Layout) -> str:
    others = {"frozen": layout.count("frozen"), "in buffers": layout.count("buffer") + layout.count("counter")}
    dtypes = ", ".join(sorted({entry.dtype for entry in layout.having("trained")}))
    parts = [f"{counted(layout.size, 'parameter')} to train ({dtypes})"]
    return "; ".join(parts + [f"{count:,} {kind}" for kind, count in others.items() if count])


def _bytes_text(trainer: Trainer, job: Job, update: Update) -> str:
    codec, dense = trainer.codec, trainer.layout.dense_bytes
    halves = [codec.uplink.decode(payload, job.upload_key(part)) for part, payload in enumerate(update.parts)]
    down = len(codec.downlink.encode(Aggregate(np.mean(halves, axis=0)), job.key)) + len(update.buffers)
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
