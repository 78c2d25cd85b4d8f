"""Draw detections beside the truth."""

from collections.abc import Mapping, Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.detection.batch import DetectionBatch, InOriginalPixels
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.previews import comparison_sheet
from lightning_data_kit.inspection import MOST_SAMPLES
from lightning_data_kit.vision.drawing import CROWD
from lightning_data_kit.vision.fields import Field, Overlay
from lightning_data_kit.vision.fields.boxes import Boxes, hulls, move_corners
from lightning_data_kit.vision.fields.instance_masks import InstanceMasks
from lightning_data_kit.vision.fields.keypoints import Keypoints, move_points
from lightning_data_kit.vision.fields.rotated_boxes import RotatedBoxes

_MOST_DRAWN = 1000
_FIELDS: dict[str, Field] = {
    "masks": InstanceMasks(),
    "boxes": Boxes(),
    "rotated_boxes": RotatedBoxes(),
    "keypoints": Keypoints(),
}


def detections_sheet(batch: DetectionBatch, output: Any, classes: Sequence[str], min_score: float) -> PIL.Image.Image:
    """Draw a dict for each image as torchvision's detectors return it, or what `to_original` made of those."""
    is_list = isinstance(output, Sequence) and len(output) == len(batch.ids)
    if not is_list or not all(isinstance(own, Mapping) and own.keys() & {"boxes", "rotated_boxes"} for own in output):
        raise DataError(
            "predictions must be a list with a dict of 'boxes', 'labels' and 'scores' for each of this one batch's "
            f"{len(batch.ids)} images, and not COCO results."
        )
    found = [_confident(own, min_score) for own in output[: MOST_SAMPLES // 2]]

    def draw(picture: PIL.Image.Image, index: int, zoom: float) -> None:
        own = _in_batch(batch, index, found[index], isinstance(output, InOriginalPixels))
        labels = own["labels"].astype(int).tolist()
        names = [classes[label] if 0 <= label < len(classes) else str(label) for label in labels]
        if "scores" in own:
            names = [f"{name} {score:.2f}" for name, score in zip(names, own["scores"].tolist(), strict=True)]
        for name, field in _FIELDS.items():
            if name in own and labels:
                field.draw(own[name], Overlay(picture, zoom, labels, names))

    remarks = [_remark(len(own["labels"]), given, min_score) for own, given in zip(found, output, strict=False)]
    labels = {int(label) for own in found for label in own["labels"]}
    return comparison_sheet(batch, classes, draw, remarks, labels, any(len(own["labels"]) > CROWD for own in found))


def _remark(drawn: int, detections: Mapping[str, Any], min_score: float) -> str:
    """Count what is drawn, or say how far the best detection is from being so. This must fit under a picture."""
    if (scores := detections.get("scores")) is None or not len(scores):
        return f"predicted: {drawn}"
    if not drawn:
        return f"predicted: 0 (best score {torch.as_tensor(scores).max().item():.2f})"
    return f"predicted: {drawn} (score {min_score:g} or more)"


def _confident(detections: Mapping[str, Any], min_score: float) -> dict[str, NDArray]:
    """Return the detections that are drawn, the surest first. A model that has diverged gives some NaN."""
    given = (name for name in (*_FIELDS, "labels", "scores") if detections.get(name) is not None)
    columns = {name: torch.as_tensor(detections[name]).detach().cpu() for name in given}
    boxes = columns["boxes" if "boxes" in columns else "rotated_boxes"]
    columns.setdefault("labels", torch.zeros(len(boxes)))
    if uneven := [name for name, own in columns.items() if len(own) != len(boxes)]:
        raise DataError(f"An image has {len(boxes)} detections, but {len(columns[uneven[0]])} {uneven[0]}.")
    scores = columns.get("scores", torch.full((len(boxes),), torch.inf))
    order = scores.argsort(descending=True, stable=True)
    order = order[((scores >= min_score) & boxes.isfinite().all(dim=-1))[order]][:_MOST_DRAWN]
    return {
        name: (own[order] > 0.5 if name == "masks" else own[order].float()).numpy() for name, own in columns.items()
    }


def _in_batch(batch: DetectionBatch, index: int, found: dict[str, NDArray], is_original: bool) -> dict[str, NDArray]:
    """Return detections in the pixels of the batch's image, with xyxy boxes."""
    own, (height, width) = dict(found), batch.image_size
    if not len(own["labels"]):
        return own
    matrix = batch.matrix(index) if is_original else np.eye(3)
    if "boxes" in own:
        corners = own["boxes"] if is_original else batch.corners(torch.from_numpy(own["boxes"]))
        own["boxes"] = hulls(move_corners(corners, matrix)).clip(0, (width, height, width, height))
    if "keypoints" in own:
        points = np.nan_to_num(own["keypoints"])
        own["keypoints"] = np.concatenate([move_points(points[..., :2], matrix), points[..., 2:] > 0], axis=-1)
    if "rotated_boxes" in own and is_original:
        own["rotated_boxes"] = RotatedBoxes().warp(own["rotated_boxes"], batch.warp(index))
    if "masks" in own:
        masks = own["masks"].reshape(-1, *own["masks"].shape[-2:]).astype(np.uint8)
        if is_original:
            planes = [cv2.warpAffine(mask, matrix[:2], (width, height)) for mask in masks]
        else:
            planes = [cv2.resize(mask, (width, height), interpolation=cv2.INTER_NEAREST_EXACT) for mask in masks]
        own["masks"] = np.stack(planes)
    return own
