"""People's own training under fedsieve: its result beside plain FedAvg's, and its cost beside their own loop."""

import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from statistics import fmean, median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, Subset, WeightedRandomSampler

import fedsieve
from benchmarks.detection.estimates import estimate, seeds
from benchmarks.rig import tables
from benchmarks.rig.trials import remembered
from benchmarks.rig.watching import ROOT
from benchmarks.rig.yardstick import FEDAVG, as_yardstick
from fedsieve.run_spec import RunSpec
from fedsieve_client.site_state import SiteFolder
from fedsieve_client.training import Trainer, fit_from_store
from fedsieve_common.codecs.interface import RoundKey
from fedsieve_common.config.loading import load_config
from fedsieve_common.config.schema import Config
from fedsieve_common.messages import Job
from fedsieve_common.task import Site, Task

EXAMPLES = {"opacus": 5, "lightning": 5, "peft": 3}  # with the number of seeds
QUIET: dict[str, Any] = {"processes": 1, "progress": False}


def example(name: str, **settings: Any) -> tuple[Task, Config]:
    config = load_config(ROOT / "examples" / name / "fedsieve.toml", {}, settings)
    return RunSpec(config).task_for(config.for_workers()), config


def example_trial(name: str, seed: int, is_plain: bool) -> dict[str, float]:
    task = as_yardstick(example(name)[0], seed) if is_plain else example(name)[0]
    settings = QUIET | (FEDAVG if is_plain else {})
    result = fedsieve.simulate(ROOT / "examples" / name / "fedsieve.toml", task=task, seed=seed, **settings)
    return {"accuracy": 100 * result.metrics["accuracy"], "named": len(result.summary["persistently_flagged"])}


def examples() -> None:
    rows = []
    for name, count in EXAMPLES.items():
        plain, ours = ([remembered(example_trial, name, seed, each) for seed in seeds(count)] for each in (True, False))
        change = [mine["accuracy"] - theirs["accuracy"] for mine, theirs in zip(ours, plain, strict=True)]
        accuracies = [f"{fmean(trial['accuracy'] for trial in trials):.1f}" for trials in (plain, ours)]
        rows.append([f"`{name}`", count, *accuracies, estimate(change, 1, "+"), sum(trial["named"] for trial in ours)])
    tables.publish("examples", ["Example", "Seeds", "Plain FedAvg", "Defaults", "Change", "Sites named"], rows)


def loop(model: nn.Module, batches: Any) -> None:
    optimizer = batches.optimizer
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()


class OwnLoader(DataLoader[Any]):
    """What the user's loop gets without fedsieve: their loader, beside an optimizer that lasts."""

    optimizer: torch.optim.Optimizer
    site: Site

    def keep[Thing](self, thing: Thing) -> Thing:
        return thing


class Stream(IterableDataset[Any]):
    def __init__(self, dataset: Any) -> None:
        self.dataset = dataset

    def __iter__(self) -> Iterator[Any]:
        return (self.dataset[index] for index in range(len(self.dataset)))


def paths() -> Iterator[tuple[str, Task, Config, Callable[[Any], dict[str, Any]]]]:
    """Each way of training, with the arguments of the user's own loader for a site's data."""

    def images(**training: Any) -> tuple[Task, Config]:
        config = load_config(None, {"task": "fashion-mnist-cnn", "rounds": 100, "workers": 4, "training": training})
        task = RunSpec(config).task_for(config.for_workers())
        return replace(task, train=loop, data=lambda site: Subset(task.data(site), range(640))), config

    def shuffled(data: Any) -> dict[str, Any]:
        return {"dataset": data, "shuffle": True}

    def weighted(data: Any) -> dict[str, Any]:
        return {"dataset": data, "sampler": WeightedRandomSampler(np.linspace(1, 2, len(data)).tolist(), len(data))}

    task, config = images()
    yield "A CNN, SGD", task, config, shuffled
    yield "with Adam's state", *images(optimizer="adam", lr=0.001), shuffled
    yield "with a local layer", replace(task, local=[next(task.model().named_parameters())[0]]), config, shuffled
    yield "by epochs", *images(epochs=1), shuffled
    sampled = replace(task, data=lambda site: DataLoader(**weighted(task.data(site)), batch_size=32))
    yield "from a weighted sampler", sampled, config, lambda loader: weighted(loader.dataset)
    yield (
        "from a stream",
        replace(task, data=lambda site: Stream(task.data(site))),
        config,
        lambda data: {"dataset": data},
    )
    yield "`opacus`", *example("opacus", rounds=100), lambda data: shuffled(torch.utils.data.TensorDataset(*data))
    yield "`lightning`", *example("lightning", rounds=100), lambda data: shuffled(list(zip(*data, strict=True)) * 2)
    yield "`peft`", *example("peft", rounds=100), lambda data: shuffled(data[: 8 * 16])


def costs_of(task: Task, config: Config, loading: Callable[[Any], dict[str, Any]], scratch: Path) -> list[float]:
    """Seconds for the user's own round, and for a site's whole round in one part and in two, taken in turns."""
    trainer, model, training = Trainer(task, config.for_workers()), task.model(), config.training
    state, site = trainer.load_site(0), Site(0, config.workers, params=config.params)
    loader = OwnLoader(**loading(task.data(site)), batch_size=training.batch_size, collate_fn=task.collate)
    trainable = [each for each in model.parameters() if each.requires_grad]
    adam = training.optimizer == "adam"
    loader.optimizer = (
        torch.optim.AdamW(trainable, training.lr, fused=True) if adam else torch.optim.SGD(trainable, training.lr)
    )
    loader.site = site

    def own(_: int) -> None:
        nonlocal model
        assert task.train
        if hasattr(model, "autograd_grad_sample_hooks"):  # Opacus cannot wrap a module twice
            model = task.model()
            loader.optimizer = torch.optim.SGD(model.parameters(), training.lr)
        task.train(model.train(), loader)  # type: ignore[arg-type]

    def federated(parts: int) -> Callable[[int], object]:
        store = SiteFolder(scratch / str(parts))
        return lambda number: fit_from_store(
            trainer, Job(number, RoundKey(number), number, parts), state, store, Trainer.train
        )

    actions, seconds = [own, federated(1), federated(2)], []
    while len(seconds) < 6 or (np.sum(seconds[1:]) < 8 and len(seconds) < 40):
        seconds.append([])
        for action in actions:
            started = time.perf_counter()
            action(len(seconds))
            seconds[-1].append(time.perf_counter() - started)
    SiteFolder.wait_for_disk()
    return [median(column) for column in zip(*seconds[1:], strict=True)]


def costs() -> None:
    torch.set_num_threads(1)
    rows = []
    for name, *path in paths():
        with TemporaryDirectory() as scratch:
            own, *ours = costs_of(*path, Path(scratch))  # type: ignore[call-arg]
        rows.append([name, tables.seconds(own), *(f"{each / own:.2f}×" for each in ours)])
    tables.publish("own-loop", ["Path", "The user's own loop", "A whole round", "A split round"], rows)
