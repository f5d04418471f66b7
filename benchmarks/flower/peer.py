"""Flower's side, run by the peers' own Python: plain FedAvg without TLS, on its fastest path."""

import argparse
import os
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import NumPyClient, start_numpy_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

ROUNDS = 10**6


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
            return sum(int((self.model(inputs).argmax(1) == labels).sum()) for inputs, labels in batches) / len(
                self.data
            )


def serve(address: str, workers: int, folder: Path | None, all_at_once: bool) -> None:
    tester = TorchSide(folder, "test") if folder else None

    class Announcing(FedAvg):
        def evaluate(self, server_round: int, parameters: Any) -> None:
            if server_round:
                accuracy = f" accuracy {tester.accuracy(parameters_to_ndarrays(parameters)):.1%}" if tester else ""
                print(f"Round {server_round}/{ROUNDS}:{accuracy}", flush=True)

    initial = tester.weights() if tester else [np.zeros(size, np.float32) for size in noise_shapes()]
    strategy = Announcing(
        fraction_evaluate=0,
        min_fit_clients=workers,
        min_available_clients=workers,
        initial_parameters=ndarrays_to_parameters(initial),
    )
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    if all_at_once:
        server.set_max_workers(workers)
    start_server(server_address=address, config=ServerConfig(num_rounds=ROUNDS), server=server)


def work(address: str, site: int, folder: Path | None) -> None:
    client = TorchSide(folder, f"site-{site}") if folder else NoiseClient(site)
    host, _, port = address.partition(":")
    # Flower's client gives up at once, or backs off for seconds, if the server is not there yet.
    while socket.socket().connect_ex((host, int(port))):
        time.sleep(0.05)
    start_numpy_client(server_address=address, client=client, insecure=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("address")
    parser.add_argument("--serve", type=int, metavar="WORKERS")
    parser.add_argument("--sites", type=int, nargs="+")
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    if given.serve:
        serve(given.address, given.serve, given.folder, "FLOWER_ALL_AT_ONCE" in os.environ)
    else:
        with ThreadPoolExecutor(len(given.sites)) as threads:
            list(threads.map(lambda site: work(given.address, site, given.folder), given.sites))
