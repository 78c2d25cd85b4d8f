"""Train torchvision's Keypoint R-CNN on COCO keypoints or YOLO pose labels.

python examples/keypoint_rcnn.py fit --config examples/keypoint_rcnn.yaml --data.annotations path/to/people.json
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from torchmetrics import MeanMetric
from torchvision.models.detection import KeypointRCNN
from torchvision.models.detection.backbone_utils import resnet_fpn_backbone
from torchvision.ops import FrozenBatchNorm2d, box_iou

from lightning_data_kit import DetectionDataModule


class PoseDetector(pl.LightningModule):
    """Keypoint R-CNN on a ResNet with a feature pyramid, validated by the share of keypoints that it finds.

    Args:
        num_classes: With the background.
        num_keypoints: Of each object.
        image_size: The side of the images that it gets.
        backbone: The name of one of torchvision's ResNets.
        weights: The backbone's, such as ``"DEFAULT"``, which torchvision downloads. ``None`` trains from scratch.
        proposals: How many regions of each image the heads see.
        lr: The learning rate.
    """

    def __init__(
        self,
        num_classes: int,
        num_keypoints: int,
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
        sizes = {"min_size": image_size, "max_size": image_size}
        self.detector = KeypointRCNN(features, num_classes, num_keypoints=num_keypoints, **sizes, **regions)
        self.metric = MeanMetric()

    def training_step(self, batch):
        images, targets = batch
        names = "boxes", "labels", "keypoints"  # without crowds, which torchvision would learn as one object each
        objects = [{name: own[name][own["iscrowd"] == 0] for name in names} for own in targets]
        loss = sum(self.detector(images, objects).values())
        self.log("loss", loss, prog_bar=True)
        return loss

    def validation_step(self, batch):
        """A keypoint is found if the best-fitting detection has it within a tenth of the object's longer side."""
        for output, target in zip(self.detector(batch.images), batch.targets, strict=True):
            boxes, truth = target["boxes"], target["keypoints"]
            errors = torch.full_like(truth[..., 0], torch.inf)
            if len(output["boxes"]):
                best = box_iou(boxes, output["boxes"]).argmax(dim=1)
                errors = (output["keypoints"][best] - truth)[..., :2].norm(dim=-1)
            sides = (boxes[:, 2:] - boxes[:, :2]).amax(dim=1, keepdim=True)
            self.metric.update((errors < 0.1 * sides)[truth[..., 2] > 0].float())

    def on_validation_epoch_end(self):
        self.log("pck", self.metric.compute(), sync_dist=True, prog_bar=True)
        self.metric.reset()

    def predict_step(self, batch):
        return self.detector(batch.images)  # PredictionWriter maps these to each file's pixels

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), self.hparams.lr)


class CLI(LightningCLI):
    def add_arguments_to_parser(self, parser):
        parser.link_arguments("data.num_classes", "model.num_classes", apply_on="instantiate")
        parser.link_arguments("data.num_keypoints", "model.num_keypoints", apply_on="instantiate")
        parser.link_arguments("data.image_size", "model.image_size", apply_on="instantiate")


def main(args=None):
    return CLI(PoseDetector, DetectionDataModule, args=args)


if __name__ == "__main__":
    main()
