"""Scenes on real Ray clusters. test_ray_engine.py runs each as a script, in a network namespace with only loopback."""

import asyncio
import json
import os
import shutil
import sys
import threading
import time
from pathlib import Path

import psutil

import fedsieve

# With momentum, every site has state that must follow it from host to host.
SETTINGS = {"rounds": 12, "workers": 6, "per_round": 4, "training": {"steps": 2, "momentum": 0.9}, "progress": False}

NEIGHBOUR = """
from torch import nn

def make_model():
    return nn.Sequential(nn.Linear(8, 32), nn.BatchNorm1d(32), nn.Dropout(0.1), nn.Linear(32, 2))
"""

# From round 6 on, a host on the doomed node stalls with its jobs in hand until that node is killed.
TASK = """
import os, time
from pathlib import Path
import torch
import fedsieve
from neighbour import make_model

def data(site):
    inputs = torch.randn(50, 8, generator=torch.Generator().manual_seed(site.index))
    return inputs, (inputs.sum(1) > 0).long()

def schedule(round, rounds):
    if node := os.environ.get("NODE"):
        Path(os.environ["SIGNS"], f"{node}-{round}").write_text(__file__)
        if node == "doomed" and round >= 6:
            time.sleep(300)
    return 1

task = fedsieve.Task(make_model, data, lambda: data(fedsieve.Site(99, 100)), schedule=schedule, local=["3.bias"])
"""


def digests(result):
    return [record["digest"] for record in result.history]


def two_nodes(folder):
    from ray.cluster_utils import Cluster

    project, signs = folder / "project", folder / "signs"
    project.mkdir()
    signs.mkdir()
    (project / "task.py").write_text(TASK)
    (project / "neighbour.py").write_text(NEIGHBOUR)
    local = fedsieve.simulate(project / "task.py", processes=1, **SETTINGS)

    cluster = Cluster()
    nodes = {}
    for name in ("head", "doomed"):
        os.environ.update(NODE=name, SIGNS=str(signs))
        nodes[name] = cluster.add_node(num_cpus=1, object_store_memory=80 << 20, include_dashboard=False)
    del os.environ["NODE"]
    os.environ["RAY_ADDRESS"] = cluster.address

    def kill_mid_round():
        while not (signs / "doomed-6").exists():
            time.sleep(0.01)
        nodes["doomed"].kill_all_processes(check_alive=False, allow_graceful=False)

    from fedsieve.simulation import ray_engine

    pack, hosts = ray_engine.pickle_task, ray_engine._RayEngine.hosts

    def pack_and_remove(*contents):
        """The nodes share this disk, so only removing the files shows that they travel."""
        pickled = pack(*contents)
        shutil.rmtree(project)
        return pickled

    async def once_both_loaded(engine):
        await asyncio.wait([load for number, load in engine._loads.items() if number < 2])
        return await hosts(engine)

    ray_engine.pickle_task, ray_engine._RayEngine.hosts = pack_and_remove, once_both_loaded
    threading.Thread(target=kill_mid_round, daemon=True).start()
    try:
        spread = fedsieve.simulate(project / "task.py", engine="ray", **SETTINGS)
        ray_engine.pickle_task, ray_engine._RayEngine.hosts = pack, hosts
        refusal = on_the_caller_s_connection(os.environ.pop("RAY_ADDRESS"))
    finally:
        cluster.shutdown()
    return {
        "digests": [digests(local), digests(spread)],
        "bytes": [local.summary["bytes"], spread.summary["bytes"]],
        "refusal": refusal,
        "signs": {sign.name: sign.read_text() for sign in signs.iterdir()},
    }


def on_the_caller_s_connection(address):
    import ray
    import torch

    def model():
        if "NODE" in os.environ:
            raise ImportError("no such library here")
        return torch.nn.Linear(8, 2)

    ray.init(address)
    try:
        fedsieve.simulate(fedsieve.Task(model, lambda site: []), engine="ray", **SETTINGS)
    except fedsieve.FedsieveError as error:
        return {"message": str(error), "still_connected": ray.is_initialized()}
    finally:
        ray.shutdown()


def one_machine(folder):
    """A Task object from `__main__`, on a Ray that the engine starts and stops."""
    import torch

    class Net(torch.nn.Linear):
        def __init__(self):
            super().__init__(8, 2)

    def data(site):
        if site.index == 5:
            raise LookupError("no such table")
        listeners = [c.laddr.ip for c in psutil.net_connections() if c.status == "LISTEN"]
        (folder / "listeners.json").write_text(json.dumps(listeners))
        inputs = torch.randn(50, 8)
        return inputs, (inputs.sum(1) > 0).long()

    task = fedsieve.Task(Net, data)
    results = [fedsieve.simulate(task, engine=engine, processes=1, **SETTINGS) for engine in ("local", "ray")]
    return {
        "digests": [digests(result) for result in results],
        "listeners": json.loads((folder / "listeners.json").read_text()),
        "still_connected": sys.modules["ray"].is_initialized(),
        "left_behind": [path.name for path in Path(os.environ["TMPDIR"]).glob("fedsieve-*")],
    }


if __name__ == "__main__":
    links = [name for name, link in psutil.net_if_stats().items() if link.isup]
    assert links == ["lo"], "Ray probes the network, so it gets none"
    scene, place = sys.argv[1], Path(sys.argv[2])
    (place / "outcome.json").write_text(json.dumps(globals()[scene](place)))
