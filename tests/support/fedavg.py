"""FedAvg written plainly, as the result to match."""

from copy import deepcopy

import torch


def fedavg(start, loaders, make_optimizer, train, rounds, weights, local=()):
    """Each site has a model and an optimizer of its own. All of the `state_dict` but `local` is averaged."""
    models = [deepcopy(start) for _ in loaders]
    optimizers = [make_optimizer([each for each in model.parameters() if each.requires_grad]) for model in models]
    shares = torch.tensor(weights, dtype=torch.float64) / sum(weights)
    for _ in range(rounds):
        for model, optimizer, loader in zip(models, optimizers, loaders, strict=True):
            train(model, optimizer, loader)
        states = [model.state_dict() for model in models]
        mean = {
            name: torch.stack([state[name].double() for state in states], -1) @ shares
            for name in states[0]
            if name not in local
        }
        mean = {name: each if states[0][name].is_floating_point() else each.round() for name, each in mean.items()}
        for model in models:
            model.load_state_dict(mean, strict=False)
    return models
