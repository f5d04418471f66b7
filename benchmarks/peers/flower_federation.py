"""Flower's server, workers and simulation: plain FedAvg without TLS, on its fastest path."""

import argparse
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from flwr.client import start_numpy_client
from flwr.common import ndarrays_to_parameters, parameters_to_ndarrays
from flwr.server import Server, ServerConfig, SimpleClientManager, start_server
from flwr.server.strategy import FedAvg

from benchmarks.peers.flower_clients import NoiseClient, TorchSide, noise_shapes, simulated_client

CONFIG = ServerConfig(num_rounds=10**6)


def make_server(workers: int, folder: Path | None) -> Server:
    tester = TorchSide(folder, "test") if folder else None

    class Announcing(FedAvg):
        def evaluate(self, server_round: int, parameters: Any) -> None:
            if server_round:
                accuracy = f" accuracy {tester.accuracy(parameters_to_ndarrays(parameters)):.1%}" if tester else ""
                print(f"Round {server_round}/{CONFIG.num_rounds}:{accuracy}", flush=True)

    initial = tester.weights() if tester else [np.zeros(size, np.float32) for size in noise_shapes()]
    strategy = Announcing(
        fraction_evaluate=0,
        min_fit_clients=workers,
        min_available_clients=workers,
        initial_parameters=ndarrays_to_parameters(initial),
    )
    server = Server(client_manager=SimpleClientManager(), strategy=strategy)
    # By default it serves cores + 4 clients at once, which is slower on many workers and on slow links.
    server.set_max_workers(workers)
    return server


def simulate(workers: int) -> None:
    from flwr.simulation import start_simulation

    start_simulation(client_fn=simulated_client, num_clients=workers, server=make_server(workers, None), config=CONFIG)


def work(address: str, site: int, folder: Path | None) -> None:
    client = TorchSide(folder, f"site-{site}") if folder else NoiseClient(site)
    host, _, port = address.partition(":")
    # Flower's client gives up at once, or backs off for seconds, if the server is not there yet.
    while socket.socket().connect_ex((host, int(port))):
        time.sleep(0.05)
    start_numpy_client(server_address=address, client=client, insecure=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--address")
    parser.add_argument("--simulate", type=int, metavar="WORKERS")
    parser.add_argument("--serve", type=int, metavar="WORKERS")
    parser.add_argument("--sites", type=int, nargs="+")
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    if given.simulate:
        simulate(given.simulate)
    elif given.serve:
        start_server(server_address=given.address, config=CONFIG, server=make_server(given.serve, given.folder))
    else:
        with ThreadPoolExecutor(len(given.sites)) as threads:
            list(threads.map(lambda site: work(given.address, site, given.folder), given.sites))
