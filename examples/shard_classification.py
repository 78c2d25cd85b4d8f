"""Classify the images of WebDataset shards that hold a ``.cls`` member for each, as ImageNet's do.

python examples/shard_classification.py fit --config examples/shard_classification.yaml
"""

from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from torch import nn

from lightning_data_kit import DataError, ImageBatch, ShardDataModule, ShardSource


class LabelledImages(ShardSource):
    def __init__(self, shards: Any, label_key: str, num_classes: int) -> None:
        super().__init__(shards)
        self.label_key, self.num_classes = label_key, num_classes

    def fields(self, index: int, extra: Any = None) -> dict[str, int]:
        label = int(self.member(index, self.label_key, extra))
        if not 0 <= label < self.num_classes:
            raise DataError(f"its label is {label}, but num_classes is {self.num_classes}")
        return {"label": label}


class ShardClassification(ShardDataModule):
    """Images with a class number each.

    Args:
        shards: Tars on a disk or at a URL.
        num_classes: The number of classes.
        label_key: What the name of the member with the class number ends in.
    """

    def __init__(self, shards: str | list[str], num_classes: int, label_key: str = "cls", **kwargs: Any) -> None:
        super().__init__(shards, **kwargs)
        self.num_classes, self.label_key = num_classes, label_key

    def read(self, data: Any) -> ShardSource:
        return LabelledImages(self.open_shards(data, self.label_key), self.label_key, self.num_classes)


class Classifier(pl.LightningModule):
    """A small convolutional network.

    Args:
        num_classes: Linked from the data.
        lr: The learning rate.
    """

    def __init__(self, num_classes: int, lr: float = 0.01) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = nn.Sequential(
            *(nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, num_classes)),
        )

    def training_step(self, batch: ImageBatch) -> torch.Tensor:
        images, targets = batch
        return nn.functional.cross_entropy(self.layers(images), targets["label"])

    def validation_step(self, batch: ImageBatch) -> None:
        images, targets = batch
        right = self.layers(images).argmax(1) == targets["label"]
        self.log("val_accuracy", right.float().mean(), prog_bar=True, sync_dist=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.num_classes", "model.num_classes")


def main(args: ArgsType = None) -> LightningCLI:
    return CLI(Classifier, ShardClassification, args=args)


if __name__ == "__main__":
    main()
