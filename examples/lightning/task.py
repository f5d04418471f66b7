"""A LightningModule under Lightning's own Trainer, on scikit-learn's digits (Alpaydin and Kaynak, 1998)."""

import logging
import warnings

import lightning
import torch
from lightning.pytorch.callbacks import LambdaCallback
from sklearn.datasets import load_digits
from torch import Tensor, nn

import fedsieve

logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
warnings.filterwarnings("ignore", module="lightning")


class Classifier(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))

    def forward(self, images: Tensor) -> Tensor:
        return self.layers(images)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.log("train_loss", loss, on_epoch=True, on_step=False)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=0.005)


def digits(share: slice) -> tuple[Tensor, Tensor]:
    images, labels = load_digits(return_X_y=True)
    order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))[share]
    return torch.tensor(images).float()[order] / 16, torch.tensor(labels)[order]


def train(model: Classifier, batches: torch.utils.data.DataLoader) -> dict[str, Tensor]:
    trainer = lightning.Trainer(
        max_epochs=1,
        accelerator=model.device.type,
        devices=1,
        callbacks=[LambdaCallback(on_train_start=lambda trainer, _: batches.keep(trainer.optimizers[0]))],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, batches)
    return trainer.callback_metrics


task = fedsieve.Task(
    model=Classifier,
    data=lambda site: digits(slice(700 + site.index, None, site.count)),
    test_data=lambda: digits(slice(700)),
    train=train,
)
