"""Classify texts, or pairs of texts, with a bidirectional LSTM.

python examples/text.py fit --config examples/text.yaml
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from lightning_data_kit import TextDataModule


class Classifier(pl.LightningModule):
    """Takes the largest of each LSTM feature over the text."""

    def __init__(self, vocab_size: int, num_classes: int, width: int = 128, dropout: float = 0.5, lr: float = 3e-3):
        super().__init__()
        self.save_hyperparameters()
        self.embedding = nn.Embedding(vocab_size, width)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.dropout = nn.Dropout(dropout)
        self.lstm = nn.LSTM(width, width // 2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(width, num_classes)

    def forward(self, tokens, lengths):
        embedded = self.dropout(self.embedding(tokens))
        features, _ = self.lstm(pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False))
        features, _ = pad_packed_sequence(features, batch_first=True, padding_value=-1.0)
        return self.head(self.dropout(features.amax(dim=1)))

    def training_step(self, batch):
        tokens, lengths, target = batch
        return nn.functional.cross_entropy(self(tokens, lengths), target)

    def validation_step(self, batch):
        self.log("val_accuracy", (self.predict_step(batch) == batch.target).float().mean(), sync_dist=True)

    def test_step(self, batch):
        self.log("test_accuracy", (self.predict_step(batch) == batch.target).float().mean(), sync_dist=True)

    def predict_step(self, batch):
        return self(batch.tokens, batch.lengths).argmax(dim=1)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        for fact in ("vocab_size", "num_classes"):
            parser.link_arguments(f"data.{fact}", f"model.{fact}", apply_on="instantiate")


def main(args=None):
    return CLI(Classifier, TextDataModule, args=args)


if __name__ == "__main__":
    main()
