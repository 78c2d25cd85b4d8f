"""The model and the data that the cluster examples share. The model counts what it is trained on."""

import argparse
import time

import lightning.pytorch as pl
import torch
from torch import nn
from torch.utils.data import TensorDataset

from lightning_data_kit import DatasetDataModule, gather

SAMPLES = 301
CHECKPOINT_STEPS = 7


def parse_arguments(description):
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", help="where the checkpoints go; every node must see it")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--pause", type=float, default=0.1, help="seconds a step, to leave time to interrupt the run")
    return parser.parse_args()


def make_data():
    """Points and their classes. With `global_batch_size` the steps are the same on any number of ranks."""
    points = torch.randn(SAMPLES + 45, 2, generator=torch.Generator().manual_seed(0))
    labels, ids = (points.sum(1) > 0).long(), torch.arange(len(points))
    train, val = (TensorDataset(points[rows], labels[rows], ids[rows]) for rows in ids.split(SAMPLES))
    return DatasetDataModule(train, val=val, global_batch_size=12, seed=0, num_workers=0)


class Classifier(pl.LightningModule):
    """A linear model. Its counts are saved with its weights, so steps that a failure undoes are not counted."""

    def __init__(self, epochs, pause):
        super().__init__()
        self.net, self.pause = nn.Linear(2, 2), pause
        self.register_buffer("counts", torch.zeros(epochs, SAMPLES, dtype=torch.int64))

    def forward(self, batch, epoch):
        points, labels, ids = batch
        self.counts[epoch] += gather(ids).bincount(minlength=SAMPLES)
        time.sleep(self.pause)
        return nn.functional.cross_entropy(self.net(points), labels)

    def training_step(self, batch):
        return self(batch, self.current_epoch)

    def validation_step(self, batch):
        points, labels, _ = batch
        self.log("val_accuracy", (self.net(points).argmax(1) == labels).float().mean(), sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)

    def on_train_start(self):
        self.print(f"Starting at step {self.global_step} on {self.trainer.world_size} ranks.", flush=True)

    def on_train_end(self):
        self.print(self.report(), flush=True)

    def report(self):
        once = (self.counts == 1).sum(1).tolist()
        return f"Of {SAMPLES} samples, trained on exactly once in each epoch: {once}."
