"""Train torchvision's Mask R-CNN on any annotations that have polygons or run lengths.

python examples/mask_rcnn.py fit --config examples/mask_rcnn.yaml --data.annotations path/to/instances.json

The mAP needs pycocotools.
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import MaskRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d

from lightning_data_kit import DetectionDataModule


class MaskDetector(pl.LightningModule):
    """Mask R-CNN on a ResNet with a feature pyramid, validated by the mAP of its masks.

    Args:
        num_classes: With the background.
        image_size: The side of the images that it gets.
        backbone: The name of one of torchvision's ResNets.
        weights: The backbone's, such as ``"DEFAULT"``, which torchvision downloads. ``None`` trains from scratch.
        proposals: How many regions of each image the heads see.
        lr: The learning rate.
    """

    def __init__(
        self,
        num_classes: int,
        image_size: int,
        backbone: str = "resnet50",
        weights: str | None = None,
        proposals: int = 512,
        lr: float = 0.0001,
    ):
        super().__init__()
        self.save_hyperparameters()
        norm, layers = (FrozenBatchNorm2d, 3) if weights else (torch.nn.BatchNorm2d, 5)
        features = resnet_fpn_backbone(
            backbone_name=backbone, weights=weights, norm_layer=norm, trainable_layers=layers
        )
        regions = {"box_batch_size_per_image": proposals, "rpn_post_nms_top_n_test": proposals}
        self.detector = MaskRCNN(features, num_classes, min_size=image_size, max_size=image_size, **regions)
        self.metric = MeanAveragePrecision(iou_type="segm")

    def training_step(self, batch):
        images, targets = batch
        names = "boxes", "labels", "masks"  # without crowds, which torchvision would learn as one object each
        objects = [{name: own[name][own["iscrowd"] == 0] for name in names} for own in targets]
        loss = sum(self.detector(images, objects).values())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        found = [own | {"masks": own["masks"][:, 0] > 0.5} for own in self.detector(batch.images)]
        self.metric.update(found, batch.targets)

    def on_validation_epoch_end(self):
        self.log("mask_map", self.metric.compute()["map"].to(self.device), sync_dist=True, prog_bar=True)
        self.metric.reset()

    def predict_step(self, batch):
        return self.detector(batch.images)  # PredictionWriter maps these to each file's pixels

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
        parser.link_arguments("data.image_size", "model.image_size", apply_on="instantiate")


def main(args=None):
    return CLI(MaskDetector, DetectionDataModule, args=args)


if __name__ == "__main__":
    main()
