"""Error and speed of `fedsieve.compress`, beside `srrcomp` in the same run."""

from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from torch import nn

import fedsieve
from benchmarks.rig.peers import ask_peer
from benchmarks.rig.tables import publish, times
from benchmarks.rig.timing import seconds_a_call
from fedsieve.tasks.fashion_mnist import load
from fedsieve_common.arrays import Floats

MILLION = 1_000_000
BITS = (1, 2, 4)
QUANTIZERS = ("trellis", "scalar")


def real_update() -> Floats:
    """Twenty steps of SGD on Fashion-MNIST, by an MLP of 1.02M parameters."""
    torch.manual_seed(0)
    images, labels = (torch.tensor(values[:640]) for values in load(None, training=True))
    model = nn.Sequential(nn.Flatten(), nn.Linear(784, 1280), nn.ReLU(), nn.Linear(1280, 10))
    start = nn.utils.parameters_to_vector(model.parameters()).detach()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    for inputs, targets in zip(images.split(32), labels.split(32), strict=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs / 255), targets.long()).backward()
        optimizer.step()
    return (nn.utils.parameters_to_vector(model.parameters()).detach() - start).numpy()


def error(estimate: Floats, x: Floats) -> float:
    return float(np.square(estimate - x, dtype=np.float64).sum() / np.square(x, dtype=np.float64).sum())


def ask_eden(wanted: str, x: Floats) -> list[Any]:
    """An answer for each of `BITS`."""
    with TemporaryDirectory() as folder:
        np.save(file := Path(folder, "vector.npy"), x)
        return list(ask_peer("eden", wanted, file, *BITS))


def errors() -> None:
    generator, rows = np.random.default_rng(100), []
    vectors = {
        "Gaussian": generator.standard_normal(MILLION),
        "Student's t, 3 degrees": generator.standard_t(3, MILLION),
        "1% non-zero": generator.standard_normal(MILLION) * (generator.random(MILLION) < 0.01),
        "MLP update": real_update(),
    }
    for name, vector in vectors.items():
        x = vector.astype(np.float32)
        for bits, theirs in zip(BITS, ask_eden("error", x), strict=True):
            payloads = [fedsieve.compress(x, bits, seed=100, quantizer=quantizer) for quantizer in QUANTIZERS]
            figures = [*(error(fedsieve.decompress(data), x) for data in payloads), theirs]
            header = 8 * len(payloads[0]) / bits / x.size - 1
            rows.append([name, bits, *(f"{figure:.3g}" for figure in figures), f"{header:.2%}"])
    publish("error", ["Vector", "Bits", *QUANTIZERS, "`srrcomp`", "Header"], rows)
    errors_of_means()


def errors_of_means() -> None:
    counts, rows = (1, 10, 100, 1000, 10_000), []
    spikes = np.zeros(4096, np.float32)
    spikes[[5, 3000]] = 1, 0.99
    for name, x in {"Gaussian": np.random.default_rng(100).standard_normal(4096), "Two spikes": spikes}.items():
        estimates = np.array([fedsieve.decompress(fedsieve.compress(x, 1, seed=seed)) for seed in range(max(counts))])
        rows.append([name, *(f"{n * error(estimates[:n].mean(axis=0, dtype=np.float64), x):.3f}" for n in counts)])
    publish("means", ["n × error of the mean of n", *counts], rows)


def speeds() -> None:
    rows = []
    for size in (700, 50_000, MILLION, 11 * MILLION):
        x = np.random.default_rng(100).standard_normal(size, np.float32)
        for bits, theirs in zip(BITS, ask_eden("speed", x), strict=True):
            cells = [f"{time * 1e9 / size:,.0f}" for time in theirs]
            for quantizer in QUANTIZERS:
                encode = partial(fedsieve.compress, x, bits, seed=1, quantizer=quantizer)
                ours = map(seconds_a_call, (encode, partial(fedsieve.decompress, encode())))
                cells += [f"{b * 1e9 / size:.1f} ({times(a / b)})" for a, b in zip(theirs, ours, strict=True)]
            rows.append([f"{size:,}", bits, *cells])
    titles = [f"{name} {action}" for name in ("`srrcomp`", *QUANTIZERS) for action in ("encode", "decode")]
    publish("compress", ["Values", "Bits", *titles], rows)
