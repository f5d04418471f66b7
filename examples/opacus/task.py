"""DP-SGD with Opacus, on made-up records. Under `fedsieve join`, only the site knows its noise."""

import warnings

import torch
from opacus import PrivacyEngine
from sklearn.datasets import make_classification
from torch import Tensor, nn

import fedsieve

FEATURES, CLASSES, SITE_SIZE = 30, 3, 2000

warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")


def records(share: int) -> tuple[Tensor, Tensor]:
    shape = {"n_informative": 12, "n_classes": CLASSES, "n_clusters_per_class": 1}
    inputs, labels = make_classification(20 * SITE_SIZE, FEATURES, random_state=0, **shape)
    return torch.tensor(inputs[share::20]).float(), torch.tensor(labels[share::20])


def train(model: nn.Module, batches: torch.utils.data.DataLoader) -> dict[str, float]:
    params, engine = batches.site.params, PrivacyEngine(accountant="rdp")
    # The site's one accountant sees both halves of every round, so epsilon counts every pass over its data.
    engine.accountant = batches.site.state.setdefault("accountant", engine.accountant)
    model, optimizer, loader = engine.make_private(
        module=model,
        optimizer=batches.optimizer,
        data_loader=batches,
        noise_multiplier=params["noise_multiplier"],
        max_grad_norm=params["max_grad_norm"],
    )
    device = next(model.parameters()).device
    for inputs, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
    return {"epsilon": engine.get_epsilon(params["delta"])}


task = fedsieve.Task(
    model=lambda: nn.Linear(FEATURES, CLASSES),
    data=lambda site: records(1 + site.index),
    test_data=lambda: records(0),
    train=train,
)
