"""Small federations of very unequal sites, trained all at once so that a run takes a fraction of a second.

Each site takes 20 SGD steps on each half of its samples, 16 at a time, as under the default settings.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from sklearn import datasets
from sklearn.cluster import KMeans
from torch import Tensor
from torch.nn import functional

from fedsieve_common.arrays import Bools, Doubles, Floats
from fedsieve_server.rounds.global_model import GROUPS, SMALLEST_GROUP

type Site = tuple[Doubles, Doubles]

_STEPS, _HALF_BATCH, _TRAINING_SHARE, _MOST_TRUSTED = 20, 16, 0.7, 256


def _two_populations(generator: np.random.Generator) -> list[Site]:
    """29 sites, with about one positive label in ten."""
    slopes = 0.5 * generator.normal(size=(2, 9)) + 0.4 * generator.normal(size=9)
    centres, sites = 0.5 * generator.normal(size=(2, 9)), []
    for population in [0] * 15 + [1] * 14:
        inputs = generator.normal(centres[population] + 0.3 * generator.normal(size=9), size=(550, 9))
        odds = inputs @ (slopes[population] + 0.2 * generator.normal(size=9)) + generator.normal(-3, 0.4)
        sites.append((inputs, 1.0 * (generator.logistic(size=len(inputs)) < odds)))
    return sites


def _regression(generator: np.random.Generator) -> list[Site]:
    """24 sites of 25 to 600 samples, each with its own inputs, slopes, offset and noise."""
    slopes, sites = 0.13 * generator.normal(size=27), []
    for size in np.exp(generator.uniform(np.log(25), np.log(600), 24)).astype(int):
        inputs = generator.normal(0.6 * generator.normal(size=27), 0.8, (size, 27))
        noise = generator.normal(0.5 * generator.normal(), 0.4 * generator.lognormal(0, 0.2), size)
        sites.append((inputs, inputs @ (slopes + 0.03 * generator.normal(size=27)) + noise))
    return sites


def _clustered_tumours(generator: np.random.Generator) -> list[Site]:
    """Wisconsin's breast tumours (Street, Wolberg and Mangasarian, 1993), a site for each of up to 12 clusters."""
    inputs, labels = datasets.load_breast_cancer(return_X_y=True)
    inputs = (inputs - inputs.mean(axis=0)) / inputs.std(axis=0)
    clusters = KMeans(12, n_init=1, random_state=int(generator.integers(1000))).fit_predict(inputs)
    return [(inputs[rows], labels[rows]) for rows in np.equal.outer(range(12), clusters) if rows.sum() >= 8]


def _digits(generator: np.random.Generator, even: bool = False) -> list[Site]:
    """In the order in which they were collected, a site has its own writers."""
    inputs, labels = datasets.load_digits(return_X_y=True)
    order = generator.permutation(len(labels)) if even else np.arange(len(labels))
    sizes = np.full(12, 140) if even else 14 + (1600 * generator.dirichlet(np.full(12, 2))).astype(int)
    return [(inputs[rows] / 16, labels[rows]) for rows in np.split(order, sizes.cumsum())[:-1]]


@dataclass(frozen=True)
class Kind:
    sites: Callable[[np.random.Generator], list[Site]]
    outputs: int  # 1 for regression
    lr: float


KINDS = {
    "two populations": Kind(_two_populations, 2, 0.05),
    "regression": Kind(_regression, 1, 0.01),
    "tumours": Kind(_clustered_tumours, 2, 0.05),
    "writers": Kind(_digits, 10, 0.2),
    "even digits": Kind(lambda generator: _digits(generator, even=True), 10, 0.2),
}


class SmallFederation:
    """A linear model. It is also its own `Reference`, on samples held out of every site."""

    def __init__(self, name: str, seed: int) -> None:
        self._kind, self._generator = KINDS[name], np.random.default_rng(seed)
        sites = self._kind.sites(self._generator)
        inputs, labels = (torch.tensor(np.concatenate(column)).float() for column in zip(*sites, strict=True))
        self._inputs, self._labels = functional.pad(inputs, (0, 1), value=1), labels
        ends = np.cumsum([len(labels) for _, labels in sites])
        shuffled = map(self._generator.permutation, np.split(np.arange(len(labels)), ends[:-1]))
        self._rows, held = zip(*(np.split(rows, [int(_TRAINING_SHARE * len(rows))]) for rows in shuffled), strict=True)
        held_out = self._generator.permutation(np.concatenate(held))
        self._trusted = held_out[: min(_MOST_TRUSTED, len(held_out) // 2)]
        self._groups = self._trusted[None]
        self._weights = torch.zeros(self._inputs.shape[1] * self._kind.outputs)
        self.workers = len(sites)

    def updates(self, flippers: Bools, flipped_share: float) -> Floats:
        halves = [half for rows in self._rows for half in np.array_split(self._generator.permutation(rows), 2)]
        batches = np.array([np.resize(half, (_STEPS, _HALF_BATCH)) for half in halves]).swapaxes(0, 1)
        flipped = torch.tensor(np.outer(flippers.repeat(2), np.arange(_HALF_BATCH) < flipped_share * _HALF_BATCH))
        weights = self._weights.repeat(len(halves), 1)
        for rows in batches:
            labels = self._labels[rows]
            ends = labels.amin(1, True) + labels.amax(1, True) if self._kind.outputs == 1 else self._kind.outputs - 1
            labels = torch.where(flipped, ends - labels, labels)
            weights = weights - self._kind.lr * self._gradients(weights, self._inputs[rows], labels)
        count = min(GROUPS, len(self._trusted) // SMALLEST_GROUP)
        self._groups = self._generator.choice(self._trusted, (count, len(self._trusted) // count), replace=False)
        return (weights - self._weights).reshape(self.workers, 2, -1).numpy()

    def advance(self, step: Floats) -> None:
        self._weights += torch.from_numpy(step)

    def losses(self, step: Floats) -> Doubles:
        return self._losses(*self._on_trusted(step)).double().numpy()

    def gradients(self, step: Floats) -> Floats:
        return self._gradients(*self._on_trusted(step)).numpy()

    def _on_trusted(self, step: Floats) -> tuple[Tensor, Tensor, Tensor]:
        weights = (self._weights + torch.from_numpy(step)).repeat(len(self._groups), 1)
        return weights, self._inputs[self._groups], self._labels[self._groups]

    def _losses(self, weights: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        outputs = inputs @ weights.unflatten(1, (-1, self._kind.outputs))
        if self._kind.outputs == 1:
            return (outputs[..., 0] - labels).square().mean(1)
        return functional.cross_entropy(outputs.mT, labels.long(), reduction="none").mean(1)

    def _gradients(self, weights: Tensor, inputs: Tensor, labels: Tensor) -> Tensor:
        weights = weights.detach().requires_grad_()
        return torch.autograd.grad(self._losses(weights, inputs, labels).sum(), weights)[0]
