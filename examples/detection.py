"""Train a small torchvision Faster R-CNN on any folder of images with a table of boxes.

python examples/detection.py fit --config examples/detection.yaml --data.annotations path/to/boxes.csv

The mAP needs pycocotools.
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torch import nn
from torchmetrics.detection import MeanAveragePrecision
from torchvision.models.detection import FasterRCNN
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.models.detection.faster_rcnn import FastRCNNPredictor, TwoMLPHead
from torchvision.ops import MultiScaleRoIAlign, box_iou

from lightning_data_kit import DetectionDataModule


class Detector(pl.LightningModule):
    """A Faster R-CNN that is small enough to learn on a CPU.

    Args:
        num_classes: With the background.
        image_size: The side of the images that it gets.
        lr: The peak learning rate.
    """

    def __init__(self, num_classes: int, image_size: int = 96, lr: float = 0.003):
        super().__init__()
        self.save_hyperparameters()
        layers = []
        for before, after, stride in ((3, 16, 2), (16, 32, 2), (32, 32, 1), (32, 48, 2), (48, 48, 1)):
            layers += [nn.Conv2d(before, after, 3, stride, 1, bias=False), nn.BatchNorm2d(after), nn.ReLU()]
        backbone = nn.Sequential(*layers)
        backbone.out_channels = 48
        self.detector = FasterRCNN(
            backbone,
            min_size=image_size,
            max_size=image_size,
            rpn_anchor_generator=AnchorGenerator(((image_size // 5, image_size // 3, image_size // 2),), ((1.0,),)),
            rpn_post_nms_top_n_train=32,
            rpn_post_nms_top_n_test=16,
            box_roi_pool=MultiScaleRoIAlign(["0"], 4, 1),
            box_head=TwoMLPHead(48 * 4 * 4, 96),
            box_predictor=FastRCNNPredictor(96, num_classes),
            box_batch_size_per_image=16,
            box_score_thresh=0.5,
            box_nms_thresh=0.3,
        )

    def training_step(self, batch):
        images, targets = batch
        loss = sum(self.detector(images, targets).values())
        self.log("loss", loss, on_step=False, on_epoch=True, sync_dist=True, prog_bar=True)
        return loss

    def validation_step(self, batch):
        """Log the share of an image's objects that are found, with their class and an IoU of at least a half."""
        found = []
        for output, target in zip(self.detector(batch.images), batch.targets, strict=True):
            hits = (box_iou(target["boxes"], output["boxes"]) >= 0.5) & (target["labels"][:, None] == output["labels"])
            found.append(hits.any(dim=1).float().mean().nan_to_num(1))
        self.log("recall", torch.stack(found).mean(), sync_dist=True, prog_bar=True)

    def predict_step(self, batch):
        return batch.to_original(self.detector(batch.images))

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, self.hparams.lr, total_steps=steps + 1)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


class ScoredDetector(Detector):
    """The same detector, validated by COCO's mean average precision in each file's own pixels."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.detector.roi_heads.score_thresh = 0.05  # the metric ranks all detections, the unsure ones too
        self.metric = MeanAveragePrecision()

    def validation_step(self, batch):
        truth = [{name: target[name] for name in ("boxes", "labels", "iscrowd")} for target in batch.targets]
        self.metric.update(batch.to_original(self.detector(batch.images)), batch.to_original(truth))

    def on_validation_epoch_end(self):
        scores = self.metric.compute()  # over all ranks
        self.log_dict({name: scores[name].to(self.device) for name in ("map", "map_50")}, sync_dist=True, prog_bar=True)
        self.metric.reset()


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
        parser.link_arguments("data.image_size", "model.image_size", apply_on="instantiate")


def main(args=None):
    return CLI(ScoredDetector, DetectionDataModule, args=args)


if __name__ == "__main__":
    main()
