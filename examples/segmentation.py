"""Train a small U-Net on images with masks.

ldk shard photos/ masks/ shards/
python examples/segmentation.py fit --config examples/segmentation.yaml --data.shards shards/
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import ArgsType, LightningArgumentParser, LightningCLI
from torch import nn
from torch.nn import functional

from lightning_data_kit import SegmentationBatch, SegmentationDataModule


def block(inputs: int, outputs: int) -> nn.Sequential:
    return nn.Sequential(
        *(nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU()),
        *(nn.Conv2d(outputs, outputs, 3, padding=1, bias=False), nn.GroupNorm(4, outputs), nn.ReLU()),
    )


class UNet(pl.LightningModule):
    """A U-Net of three levels.

    Args:
        num_classes: Linked from the data.
        ignore_index: Linked from the data.
        width: The channels of the first level.
        lr: The learning rate.
    """

    def __init__(self, num_classes: int, ignore_index: int = 255, width: int = 16, lr: float = 0.003) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.down = nn.ModuleList([block(3, width), block(width, 2 * width), block(2 * width, 4 * width)])
        self.up = nn.ModuleList([block(6 * width, 2 * width), block(3 * width, width)])
        self.head = nn.Conv2d(width, num_classes, 1)

    def forward(self, images: torch.Tensor) -> torch.Tensor:
        levels = [self.down[0](images)]
        for down in self.down[1:]:
            levels.append(down(functional.max_pool2d(levels[-1], 2)))
        x = levels.pop()
        for up, skip in zip(self.up, reversed(levels), strict=True):
            x = up(torch.cat([functional.interpolate(x, skip.shape[-2:]), skip], dim=1))
        return self.head(x)

    def training_step(self, batch: SegmentationBatch) -> torch.Tensor:
        images, masks = batch
        loss = functional.cross_entropy(self(images), masks, ignore_index=self.hparams.ignore_index)
        self.log("train_loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch: SegmentationBatch) -> None:
        images, masks = batch
        right, labeled = self(images).argmax(1) == masks, masks != self.hparams.ignore_index
        accuracy = right.sum((1, 2)) / labeled.sum((1, 2)).clamp(min=1)
        self.log("val_accuracy", accuracy.mean(), prog_bar=True, sync_dist=True)

    def predict_step(self, batch: SegmentationBatch) -> dict[str, torch.Tensor]:
        scores = batch.to_original(self(batch.images))
        return {name: score.argmax(0) for name, score in zip(batch.names, scores, strict=True)}

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser: LightningArgumentParser) -> None:
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
        parser.link_arguments("data.ignore_index", "model.ignore_index")


def main(args: ArgsType = None) -> LightningCLI:
    return CLI(UNet, SegmentationDataModule, args=args)


if __name__ == "__main__":
    main()
