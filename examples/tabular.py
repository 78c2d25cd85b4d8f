"""An MLP with embeddings, for classes or amounts.

python examples/tabular.py fit --config examples/tabular.yaml --data.data titanic-train.csv
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn

from lightning_data_kit import TabularDataModule


class EmbeddingMLP(pl.LightningModule):
    """Predicts one of ``num_classes``, or an amount if that is ``None``."""

    def __init__(
        self, num_numeric: int, cardinalities: list[int], num_classes: int | None, width: int = 128, lr: float = 2e-3
    ):
        super().__init__()
        self.save_hyperparameters()
        self.embeddings = nn.ModuleList(nn.Embedding(size, min(size, 8)) for size in cardinalities)
        inputs = num_numeric + sum(embedding.embedding_dim for embedding in self.embeddings)
        self.layers = nn.Sequential(
            nn.Linear(inputs, width),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Linear(width, width),
            nn.ReLU(),
            nn.Linear(width, num_classes or 1),
        )

    def forward(self, numeric, categorical):
        embedded = [embedding(codes) for embedding, codes in zip(self.embeddings, categorical.T, strict=True)]
        return self.layers(torch.cat([numeric, *embedded], dim=1)).squeeze(1)

    def training_step(self, batch):
        numeric, categorical, target = batch
        loss = nn.functional.cross_entropy if self.hparams.num_classes else nn.functional.mse_loss
        return loss(self(numeric, categorical), target)

    def validation_step(self, batch):
        outputs = self(batch.numeric, batch.categorical)
        if self.hparams.num_classes:
            self.log("accuracy", (outputs.argmax(1) == batch.target).float().mean(), prog_bar=True, sync_dist=True)
        else:
            self.log("squared_error", nn.functional.mse_loss(outputs, batch.target), prog_bar=True, sync_dist=True)

    test_step = validation_step

    def predict_step(self, batch):
        return self(batch.numeric, batch.categorical)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        for fact in ("num_numeric", "cardinalities", "num_classes"):
            parser.link_arguments(f"data.{fact}", f"model.{fact}", apply_on="instantiate")


def main(args=None):
    return CLI(EmbeddingMLP, TabularDataModule, args=args)


if __name__ == "__main__":
    main()
