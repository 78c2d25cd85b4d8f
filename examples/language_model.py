"""Predict the next word with an LSTM whose state is carried from batch to batch.

python examples/language_model.py fit --config examples/language_model.yaml
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_data_kit import CarriedState, LanguageModelDataModule


class LanguageModel(pl.LightningModule):
    """An LSTM with one matrix for its embedding and its output."""

    def __init__(self, vocab_size: int, width: int = 128, dropout: float = 0.2, lr: float = 1e-2):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(vocab_size, width)
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(width, width, batch_first=True)
        self.head = nn.Linear(width, vocab_size)
        self.embedding.weight = self.head.weight
        self.carried = {"train": CarriedState(), "val": CarriedState()}

    def loss(self, batch, split):
        inputs, targets = batch
        features, state = self.lstm(self.dropout(self.embedding(inputs)), self.carried[split].before(batch))
        self.carried[split].keep(batch, state)
        return nn.functional.cross_entropy(self.head(self.dropout(features)).flatten(0, 1), targets.flatten())

    def training_step(self, batch):
        return self.loss(batch, "train")

    def validation_step(self, batch):
        self.log("val_loss", self.loss(batch, "val"), sync_dist=True, prog_bar=True)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.vocab_size", "model.vocab_size", apply_on="instantiate")


def main(args=None):
    return CLI(LanguageModel, LanguageModelDataModule, args=args)


if __name__ == "__main__":
    main()
