"""Draw predicted masks beside the truth."""

from collections.abc import Sequence
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
import torch.nn.functional as F

from lightning_data_kit.errors import DataError
from lightning_data_kit.images.previews import comparison_sheet
from lightning_data_kit.inspection import MOST_SAMPLES
from lightning_data_kit.inspection.models import probabilities, tensor_in
from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.segmentation.float_masks import BinaryMask, RegressionTarget
from lightning_data_kit.vision.fields import Overlay

_WANTED = "class numbers of [B, H, W], scores of [B, C, H, W], or what `to_original` made of either"


def masks_sheet(batch: SegmentationBatch, output: Any, classes: Sequence[str], min_score: float) -> PIL.Image.Image:
    """Draw what ``predict_step`` returns, at any resolution, and say on how many pixels it is right."""
    field, planes = batch.schema.fields["mask"], _planes(batch, output)
    real, labels = batch.pixel_mask[: len(planes), None].cpu(), []
    if isinstance(field, RegressionTarget):
        masks = planes.float().where(real, torch.nan)
    elif isinstance(field, BinaryMask):
        masks = (probabilities(planes) >= min_score).float().where(real, torch.nan)
    else:
        if planes.is_floating_point() and planes.shape[1] < 2:
            raise DataError("A single score for each pixel does not tell its class. Return `scores > threshold`.")
        masks = (planes.argmax(dim=1) if planes.shape[1] > 1 else planes[:, 0].long()).where(
            real[:, 0], batch.ignore_index
        )
        labels = masks.unique().tolist()

    def draw(picture: PIL.Image.Image, index: int, zoom: float) -> None:
        field.draw(masks[index].numpy(), Overlay(picture, zoom, [], []))

    remarks = ["predicted"] * len(masks)
    if batch.masks is not None and not isinstance(field, RegressionTarget):
        truths = batch.masks[: len(masks)].cpu()
        if truths.shape != masks.shape:
            raise DataError(f"predictions have {planes.shape[1]} planes, but the masks have {truths.shape[1]}.")
        counted = truths != batch.ignore_index if masks.ndim == 3 else real.expand_as(masks)
        shares = ((own == truth)[kept].float().mean() for own, truth, kept in zip(masks, truths, counted, strict=True))
        remarks = ["predicted" + f": {share:.1%} of pixels right" * bool(share.isfinite()) for share in shares]
    return comparison_sheet(batch, classes, draw, remarks, labels)


def _planes(batch: SegmentationBatch, output: Any) -> torch.Tensor:
    """Return the first predictions as [B, C, H, W] at the size of the batch's images."""
    if isinstance(output, list) and [list(np.shape(own)[-2:]) for own in output] == batch.original_sizes.tolist():
        return torch.stack([_from_original(batch, index, own) for index, own in enumerate(output[: MOST_SAMPLES // 2])])
    planes = tensor_in(output, len(batch.ids), _WANTED)[: MOST_SAMPLES // 2]
    if planes.ndim not in (3, 4):
        raise DataError(f"predictions must be {_WANTED}, not {list(planes.shape)}.")
    planes = planes.reshape(len(planes), -1, *planes.shape[-2:])
    if planes.is_floating_point():
        return F.interpolate(planes, batch.image_size, mode="bilinear")
    return F.interpolate(planes.float(), batch.image_size, mode="nearest-exact").long()


def _from_original(batch: SegmentationBatch, index: int, prediction: Any) -> torch.Tensor:
    own, matrix = torch.as_tensor(prediction).detach().cpu(), batch.matrix(index)
    matrix[:2, 2] += matrix[:2, :2].sum(axis=1) / 2 - 0.5  # OpenCV counts from the centers of pixels
    planes = [
        cv2.warpAffine(plane, matrix[:2], batch.image_size[::-1], None, cv2.INTER_NEAREST, cv2.BORDER_REPLICATE)
        for plane in own.reshape(-1, *own.shape[-2:]).float().numpy()
    ]
    return torch.from_numpy(np.stack(planes)).to(torch.float32 if own.is_floating_point() else torch.int64)
