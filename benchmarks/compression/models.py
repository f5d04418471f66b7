"""Tasks beyond the built-in ones, each of a kind that tries the rate in another way."""

import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedsieve.tasks import fashion_mnist, text
from fedsieve_common.config.schema import WorkerSettings
from fedsieve_common.task import Site, Task

USERS, ITEMS, TASTES = 1500, 3000, 4


def _mlp(*widths: int) -> nn.Module:
    layers = [each for pair in zip((784, *widths), widths, strict=False) for each in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(nn.Flatten(), *layers, nn.Linear(widths[-1], 10))


def wide_mlp(settings: WorkerSettings, path: Path | None) -> Task:
    """Fashion-MNIST, with 1,068,810 parameters."""
    return replace(fashion_mnist.build_mlp(settings, path), model=lambda: _mlp(1024, 256))


def wide_cnn(settings: WorkerSettings, path: Path | None) -> Task:
    """Fashion-MNIST, with BatchNorm, dropout and 1,015,466 parameters."""

    def block(*channels: int) -> list[nn.Module]:
        return [nn.Conv2d(*channels, 3, padding=1), nn.BatchNorm2d(channels[1]), nn.ReLU(), nn.MaxPool2d(2)]

    def model() -> nn.Module:
        head = nn.Flatten(), nn.Linear(32 * 7 * 7, 640), nn.ReLU(), nn.Dropout(0.3), nn.Linear(640, 10)
        return nn.Sequential(*block(1, 16), *block(16, 32), *head)

    return replace(fashion_mnist.build_cnn(settings, path), model=model)


class Transformer(nn.Module):
    """Two causal blocks over bytes: 202,112 parameters."""

    def __init__(self, width: int = 96, context: int = 32) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(256, width), nn.Embedding(context, width)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(width, 4, 2 * width, 0.0, batch_first=True, norm_first=True) for _ in range(2)
        )
        self.output = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 256))

    def forward(self, tokens: Tensor) -> Tensor:
        hidden = self.tokens(tokens.long()) + self.places.weight
        mask = nn.Transformer.generate_square_subsequent_mask(tokens.shape[1])
        for block in self.blocks:
            hidden = block(hidden, mask, is_causal=True)
        return self.output(hidden).transpose(1, 2)


def transformer(settings: WorkerSettings, path: Path | None) -> Task:
    return replace(text.build(settings, path), model=Transformer)


def dp_sgd(settings: WorkerSettings, path: Path | None) -> Task:
    """Fashion-MNIST under Opacus, with 25,450 parameters."""
    from opacus import PrivacyEngine

    warnings.filterwarnings("ignore", "Secure RNG turned off|Full backward hook is firing")

    def train(model: nn.Module, batches: Any) -> None:
        model, optimizer, loader = PrivacyEngine(accountant="rdp").make_private(
            module=model, optimizer=batches.optimizer, data_loader=batches, noise_multiplier=2.0, max_grad_norm=1.0
        )
        for inputs, labels in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()

    return replace(fashion_mnist.build_mlp(settings, path), model=lambda: _mlp(32), train=train)


class Factorisation(nn.Module):
    """Scores for dislike and like, from two embedding tables: 72,000 parameters."""

    def __init__(self) -> None:
        super().__init__()
        self.users, self.items = nn.Embedding(USERS, 16), nn.Embedding(ITEMS, 16)
        for table in (self.users, self.items):
            nn.init.normal_(table.weight, std=0.1)

    def forward(self, pairs: Tensor) -> Tensor:
        liking = (self.users(pairs[:, 0]) * self.items(pairs[:, 1])).sum(1)
        return torch.stack([-liking, liking], dim=1) / 2


def recommender(settings: WorkerSettings, _path: Path | None) -> Task:
    """Made-up ratings. Each user belongs to one site, and the items' popularity follows Zipf's law."""
    draw = torch.Generator().manual_seed(settings.seed)
    users, items = (torch.randn(count, TASTES, generator=draw) for count in (USERS, ITEMS))
    count = 160_000
    who = torch.randint(USERS, (count,), generator=draw)
    what = torch.multinomial(1 / (10 + torch.arange(ITEMS)), count, replacement=True, generator=draw)
    likes = ((users[who] * items[what]).sum(1) + 0.5 * torch.randn(count, generator=draw) > 0).long()
    pairs, held_out = torch.stack([who, what], dim=1), torch.arange(count) < 10_000

    def data(site: Site) -> tuple[Tensor, Tensor]:
        own = ~held_out & (who % site.count == site.index)
        return pairs[own], likes[own]

    return Task(model=Factorisation, data=data, test_data=lambda: (pairs[held_out], likes[held_out]))


TASKS: dict[str, Callable[[WorkerSettings, Path | None], Task]] = {
    "wide-mlp": wide_mlp,
    "wide-cnn": wide_cnn,
    "transformer": transformer,
    "dp-sgd": dp_sgd,
    "recommender": recommender,
}
