"""Small data and models that the tests share."""

import random

import lightning.pytorch as pl
import numpy as np
import torch

from lightning_data_kit import DataModule


def quiet_trainer(**arguments):
    defaults = {
        "accelerator": "cpu",
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return pl.Trainer(**(defaults | arguments))


class Rows:
    """A source of numbered samples, with whatever optional attributes a test gives it."""

    def __init__(self, length, **attributes):
        self.length = length
        vars(self).update(attributes)

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return {"id": index, "x": torch.tensor([index / 10, 1.0])}


class Numbers(DataModule):
    """Numbered samples, with noise from every generator that a user might draw from.

    Args:
        length: How many samples there are.
    """

    def __init__(self, length: int = 30, *, num_workers: int | str = 0, **kwargs):
        super().__init__(length, num_workers=num_workers, **kwargs)

    def read(self, data):
        return Rows(int(data))

    def augment(self, sample, rng):
        noise = rng.random() + random.random() + np.random.rand() + torch.rand(())  # noqa: NPY002
        return {**sample, "x": sample["x"] + noise / 10}


class Model(pl.LightningModule):
    """Fits a line to batches of `Rows`, and notes the ids that it sees."""

    def __init__(self, lr: float = 0.01):
        super().__init__()
        self.lr = lr
        self.weight = torch.nn.Parameter(torch.ones(2))
        self.trained, self.evaluated = [], []

    def training_step(self, batch, batch_idx):
        self.trained.append((self.current_epoch, batch["id"].tolist()))
        return (batch["x"] @ self.weight - 1).square().mean()

    def validation_step(self, batch):
        self.evaluated += batch["id"].tolist()
        self.log("mean_id", batch["id"].float().mean(), sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return batch["id"]

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


def ids_of(loader):
    return [batch["id"].tolist() for batch in loader]


def flat(batches):
    return [index for batch in batches for index in batch]
