"""`fedsieve check`: one site's round in this process, watched for the mistakes that a run would not show."""

import sys
import time
from collections.abc import Generator, Iterator, Mapping
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import Optimizer, register_optimizer_step_post_hook

from fedsieve.display.wording import metrics_text
from fedsieve.run_spec import RunSpec
from fedsieve_client.site_state import SiteState, encode_memory
from fedsieve_client.training import Trainer, fit
from fedsieve_common.arrays import Floats
from fedsieve_common.codecs.interface import Aggregate, RoundKey
from fedsieve_common.config.schema import Config, Training
from fedsieve_common.errors import TaskError
from fedsieve_common.messages import Failure, Job, Update
from fedsieve_common.model.batches import round_steps
from fedsieve_common.model.layout import Layout
from fedsieve_common.text import byte_size, counted, name_list
from fedsieve_server.detection.interface import make_rule
from fedsieve_server.rounds.global_model import LOCAL_TENSORS_UNTESTED, GlobalModel

_MOST_SECONDS = 10.0  # spent on a round, and on loading other sites
_MOST_SITES = 32  # whose sizes are compared
_UNEVEN = 2  # the ratio of sizes from which weighting matters


class Finding(NamedTuple):
    """One line of the command's output."""

    heading: str
    line: str
    is_warning: bool = False


def _warning(line: str) -> Finding:
    return Finding("WARNING", line, is_warning=True)


def check_task(spec: RunSpec, site: int, as_coordinator: bool) -> Iterator[Finding]:
    """Tries the task, and yields each finding as it is made, so that a failure shows how far things got."""
    config = spec.config
    rule = make_rule(config.detection)
    rule.check_cohort_size(config.cohort_size)
    task = spec.task_for(config.for_workers())
    trainer = Trainer(task, config.for_workers(), config.device)
    yield Finding("Model", _model_text(trainer.layout))
    state = trainer.load_site(site, config.data.path)
    size = "a stream of samples" if state.samples.is_stream else counted(len(state.samples), "sample")
    yield Finding("Data", f"site {site} has {size}")

    job = Job(1, RoundKey(config.seed, trainer.replica.plan), config.seed, rule.parts(config.cohort_size))
    steps = yield from _try_one_step(trainer, job, state)
    update = yield from _try_a_round(trainer, job, state, steps)
    if metrics := trainer.validate(job, trainer.recall(state))[0]:
        yield Finding("Held out", f"before training, {metrics_text(metrics)}")
    if as_coordinator:
        yield from _try_coordinator(GlobalModel(task, config), trainer)
        yield from _compare_sizes(trainer, config)
    yield Finding("Bytes", _bytes_text(trainer, job, update))
    yield Finding("", trainer.codec.rate.describe(job.key.plan))


def _try_one_step(trainer: Trainer, job: Job, state: SiteState) -> Generator[Finding, None, int | None]:
    """Returns the steps that fit in a short time, or None if a whole round does."""
    batches: list[str] = []

    def note(batch: Any) -> Any:
        batches.append(_batch_text(batch))
        return batch

    try:
        finite = [np.isfinite(part.weights).all() for part in trainer.train(job, trainer.recall(state), note, steps=1)]
    finally:
        if batches:
            yield Finding("Batch", batches[0])
    if not all(finite):
        raise TaskError("One step made the weights NaN or infinite. Look for NaN in the data, or lower training.lr")
    started = time.perf_counter()
    for _ in trainer.train(job, trainer.recall(state), steps=1):
        pass
    seconds, steps = time.perf_counter() - started, round_steps(state.samples, trainer.settings.training)
    yield Finding("Training", f"one step took {seconds:.2g} s; a round has {counted(steps, 'step')}")
    return None if steps * seconds <= _MOST_SECONDS else max(1, int(_MOST_SECONDS / seconds))


def _try_a_round(trainer: Trainer, job: Job, state: SiteState, steps: int | None) -> Generator[Finding, None, Update]:
    """Watches a round for what would go wrong in silence, and returns its update."""
    reached: set[int] = set()
    stateful: set[str] = set()  # the kinds of optimizer that stepped, and had state

    def note(optimizer: Optimizer, *_: object) -> None:
        stateful.update([type(optimizer).__name__] if any(optimizer.state.values()) else [])

    with ExitStack() as hooks:
        hooks.enter_context(register_optimizer_step_post_hook(note))
        for parameter in trainer.binding.parameters:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(lambda tensor: reached.add(id(tensor))))
        update, state = fit(trainer, job, trainer.recall(state), partial(Trainer.train, steps=steps))
    if isinstance(update, Failure):
        raise TaskError(f"Site {state.site.index} cannot play a round: {update.cause}")
    trainer.check_frozen(now=True)
    last_seed = torch.initial_seed()
    stored = encode_memory(state.memory, trainer.model, state.site)
    if stored:
        yield Finding("State", f"the site keeps {byte_size(len(stored))} from round to round")

    names = [entry.names[0] for entry in trainer.layout.having("trained")]
    unreached = [name for name, each in zip(names, trainer.binding.parameters, strict=True) if id(each) not in reached]
    if not (_decoded(trainer, job, update).any() or update.buffers):
        yield _warning("that step changed no weight; see that the optimizer steps, and that its rate is above 0")
    elif reached and unreached:
        mend = "If no site gives them one, set requires_grad=False in model(), so that they take no share of the bytes"
        yield _warning(f"{name_list(unreached, 4)} got no gradient. {mend}")
    if loose := list(state.memory.loose):
        yield Finding(
            "Local",
            f"training changes {name_list(loose, 4)}, outside the state_dict, so each site keeps its own. "
            'To average a tensor, use self.register_buffer("name", tensor)',
        )
    if stateful and trainer.task.train and not (state.memory.kept or state.memory.own):
        yield Finding(
            "Optimizer", f"{min(stateful)} starts afresh each round; to keep its state, batches.keep(optimizer)"
        )
    yield from map(_warning, _unused_settings(trainer))
    for _ in trainer.train(replace(job, seed=job.seed + 1), trainer.recall(state, stored), steps=1):
        pass
    if torch.initial_seed() == last_seed:
        yield _warning(
            "training calls torch.manual_seed, so its dropout and noise may repeat each round, and are not secret. "
            "Remove the call, or give it a fresh seed=int(torch.randint(2**31, ()))"
        )
    return update


def _unused_settings(trainer: Trainer) -> Iterator[str]:
    """What the user has set, or has had the loop do, that has no effect or not the one that they expect."""
    task, training, used = trainer.task, trainer.settings.training, trainer.last_used
    defaults = Training()
    chosen = [
        f"training.{key}"
        for key in ("optimizer", "momentum", "weight_decay")
        if getattr(training, key) != getattr(defaults, key)
    ]
    if task.optimizer and chosen:
        yield f"the task's optimizer() takes the place of {name_list(chosen)}; remove that from the config"
    if not task.train:
        return
    if not used & {"batches", "dataset"}:
        yield "train() never read its batches, so both halves train alike; loop with `for batch in batches:`"
    if "optimizer" not in used and (unused := chosen + ["optimizer()"] * bool(task.optimizer)):
        yield f"train() has no use of {name_list(unused)}; add `optimizer = batches.optimizer`"
    if "lr" not in used and (training.lr != defaults.lr or training.schedule != "constant" or task.schedule):
        yield "train() has no use of training.lr or its schedule; give its optimizer lr=batches.lr"
    if "repeats" in used and "batches" not in used and "opacus" in sys.modules:
        yield (
            "train() makes its own batches from batches.dataset, which holds each sample once, where this round's "
            "batches repeat some. Opacus would then draw smaller batches; set training.epochs = 1 and repeat in train()"
        )
    if "return" in used:
        yield "what train() returns is not used; return the loss, a dict of numbers, or nothing"


def _compare_sizes(trainer: Trainer, config: Config) -> Iterator[Finding]:
    """Warns if the sites' sizes differ enough for weighting to matter. It skips those whose data is elsewhere."""
    if config.weighting == "samples" or config.weights:
        return
    sizes, deadline = [], time.monotonic() + _MOST_SECONDS
    for index in range(0, config.workers, -(-config.workers // _MOST_SITES)):
        with suppress(TaskError):
            samples = trainer.load_site(index, config.data.path).samples
            sizes += [] if samples.is_stream else [len(samples)]
        if time.monotonic() > deadline:
            break
    if sizes and max(sizes) >= _UNEVEN * min(sizes):
        yield _warning(
            f"sites hold from {min(sizes):,} to {max(sizes):,} samples, yet each counts alike. "
            'For FedAvg\'s weighting by size, add weighting = "samples" to the top of the config'
        )


def _try_coordinator(model: GlobalModel, trainer: Trainer) -> Iterator[Finding]:
    if difference := trainer.layout.first_difference(model.binding.layout):
        raise TaskError(f"model() builds another model each time: {difference}")
    if model.evaluates:
        yield Finding("Test", f"before training, {metrics_text(model.evaluate())}")
    elif trainer.task.validation_data is None:
        yield _warning("the task has no test_data, validation_data or evaluate, so a run will show no metrics")
    if trainer.task.local and model.evaluates and not model.sites_evaluate:
        yield _warning(LOCAL_TENSORS_UNTESTED)
    if model.trusted_samples:
        source = "from reference_data" if trainer.task.reference_data else "taken out of the test data"
        yield Finding(
            "Trusted",
            f"{counted(len(model.trusted_samples), 'sample')} {source}, on which a site that differs is heard",
        )
    download = trainer.replica.snapshot_size if model.binding.replica.digest() != trainer.replica.digest() else 0
    if model.binding.frozen_digest() != trainer.binding.frozen_digest():
        download += sum(map(len, model.binding.frozen_sections()))
    if download:
        yield Finding(
            "Download", f"{byte_size(download)} once a worker, since model() does not give the starting weights"
        )


def _model_text(layout: Layout) -> str:
    others = {
        "frozen": layout.count("frozen"),
        "local to each site": layout.count("local"),
        "in buffers": layout.count("buffer") + layout.count("counter"),
    }
    dtypes = ", ".join(sorted({entry.dtype for entry in layout.having("trained")}))
    parts = [f"{counted(layout.size, 'parameter')} to train ({dtypes})"]
    return "; ".join(parts + [f"{count:,} {kind}" for kind, count in others.items() if count])


def _decoded(trainer: Trainer, job: Job, update: Update) -> Floats:
    return np.array([trainer.codec.uplink.decode(each, job.upload_key(part)) for part, each in enumerate(update.parts)])


def _bytes_text(trainer: Trainer, job: Job, update: Update) -> str:
    codec, dense = trainer.codec, trainer.layout.dense_bytes
    down = len(codec.downlink.encode(Aggregate(_decoded(trainer, job, update).mean(axis=0)), job.key)) + len(
        update.buffers
    )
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
