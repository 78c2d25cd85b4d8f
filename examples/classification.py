"""Train any timm model on class folders, a table of labels, shards or Parquet.

python examples/classification.py fit --config examples/classification.yaml --data.data=flowers/
"""

import lightning.pytorch as pl
import timm
import torch
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from torch import nn

from lightning_data_kit import ClassificationBatch, ImageClassificationDataModule


class Classifier(pl.LightningModule):
    """A timm model.

    Args:
        num_classes: Linked from the data.
        name: The model's name in timm.
        pretrained: Whether to download its weights.
        lr: The learning rate.
    """

    def __init__(self, num_classes: int, name: str = "resnet18", pretrained: bool = False, lr: float = 0.001) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.model = timm.create_model(name, pretrained=pretrained, num_classes=num_classes)

    def training_step(self, batch: ClassificationBatch) -> torch.Tensor:
        images, labels = batch  # class numbers, or soft labels under mixup and cutmix: the loss takes both
        return nn.functional.cross_entropy(self.model(images), labels)

    def validation_step(self, batch: ClassificationBatch) -> None:
        right = self.model(batch.images).argmax(1) == batch.labels
        self.log("val_accuracy", right.float().mean(), prog_bar=True, sync_dist=True)

    def predict_step(self, batch: ClassificationBatch) -> torch.Tensor:
        return self.model(batch.images).softmax(1)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")


def main(args: ArgsType = None) -> LightningCLI:
    return CLI(Classifier, ImageClassificationDataModule, args=args)


if __name__ == "__main__":
    main()
