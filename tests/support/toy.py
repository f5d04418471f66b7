"""A task small enough that a round is mostly protocol. Also loaded as a task file by real processes."""

import dataclasses
import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import fedsieve


def blobs(seed, count=200):
    centres = torch.randn(4, 16, generator=torch.Generator().manual_seed(99))
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(4, (count,), generator=generator)
    return TensorDataset(centres[labels] + torch.randn(count, 16, generator=generator), labels)


def mlp(hidden=64):
    return nn.Sequential(nn.Linear(16, hidden), nn.ReLU(), nn.Linear(hidden, 4))


def slow_loss(model, batch):
    time.sleep(0.02)
    return nn.functional.cross_entropy(model(batch[0]), batch[1])


task = fedsieve.Task(model=mlp, data=lambda site: blobs(site.index), test_data=lambda: blobs(1000))
wider = dataclasses.replace(task, model=lambda: mlp(65))
slow = dataclasses.replace(task, loss=slow_loss, test_data=None)
forking = dataclasses.replace(task, data=lambda site: DataLoader(blobs(site.index), 32, num_workers=2))


def remembering_train(model, batches):
    """Its result depends on every kind of state that a site keeps."""
    state, optimizer = batches.site.state, batches.keep(torch.optim.Adam(model.parameters(), 0.01))
    scheduler = batches.keep(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.999))
    state["calls"] = state.get("calls", 0) + 1
    for inputs, labels in batches:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs) * (1 + state["calls"] % 3), labels).backward()
        optimizer.step()
        scheduler.step()
    return {"calls": state["calls"], "lr": scheduler.get_last_lr()[0], "noise": torch.rand(()).item()}


remembering = dataclasses.replace(task, train=remembering_train, local=["2.bias"])
