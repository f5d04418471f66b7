"""Flower's clients: one that adds noise in NumPy, and one that trains in torch."""

import os
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import Client, NumPyClient
from flwr.common import Context


def noise_shapes() -> list[int]:
    tensors = int(os.environ["NOISE_TENSORS"])
    return [int(os.environ["NOISE_PARAMETERS"]) // tensors] * tensors


class NoiseClient(NumPyClient):
    def __init__(self, site: int) -> None:
        generator = np.random.default_rng(site)
        self.noise = [generator.standard_normal(size, np.float32) * np.float32(1e-3) for size in noise_shapes()]

    def fit(self, parameters: list[Any], config: Any) -> tuple[list[Any], int, dict[str, Any]]:
        for parameter, noise in zip(parameters, self.noise, strict=True):
            parameter += noise
        return parameters, 1, {}


class TorchSide(NumPyClient):
    """The loop of Flower's PyTorch quickstart, on the module and tensors that fedsieve's task makes."""

    def __init__(self, folder: Path, data: str) -> None:
        import torch

        self.torch = torch
        saved = torch.load(folder / "model.pt", weights_only=False)
        self.model, self.training = saved["model"], saved["training"]
        self.data = torch.utils.data.TensorDataset(*torch.load(folder / f"{data}.pt"))

    def weights(self) -> list[Any]:
        return [tensor.numpy() for tensor in self.model.state_dict().values()]

    def load(self, arrays: list[Any]) -> None:
        self.model.load_state_dict(dict(zip(self.model.state_dict(), map(self.torch.from_numpy, arrays), strict=True)))

    def fit(self, parameters: list[Any], config: Any) -> tuple[list[Any], int, dict[str, Any]]:
        torch = self.torch
        self.load(parameters)
        optimizer = torch.optim.SGD(self.model.parameters(), lr=self.training["lr"])
        loader = torch.utils.data.DataLoader(self.data, self.training["batch_size"], shuffle=True)
        for _, (inputs, labels) in zip(range(self.training["steps"]), loader, strict=False):
            optimizer.zero_grad()
            torch.nn.functional.cross_entropy(self.model(inputs), labels).backward()
            optimizer.step()
        return self.weights(), 1, {}

    def accuracy(self, arrays: list[Any]) -> float:
        self.load(arrays)
        batches = zip(*(tensor.split(128) for tensor in self.data.tensors), strict=True)
        with self.torch.no_grad():
            right = sum(int((self.model(inputs).argmax(1) == labels).sum()) for inputs, labels in batches)
        return right / len(self.data)


@cache
def _any_noise() -> NoiseClient:
    return NoiseClient(0)


def simulated_client(context: Context) -> Client:
    """Ray's actors make a client for each job, so they share noise that is drawn once."""
    return _any_noise().to_client()
