"""Predicted masks as the prediction writer takes them: a PNG or TIFF for each image, at its file's size."""

import io
import re
from typing import Any

import cv2
import numpy as np
import tifffile
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.outputs import scores_in
from lightning_data_kit.engine.predicted import Predicted, as_columns
from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.batch import SegmentationBatch
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.folders import is_image_or_array


def predicted(batch: SegmentationBatch, output: Any, suffix: str) -> Predicted:
    """Take class numbers of shape [B, H, W], scores of shape [B, C, H, W], or what `to_original` made of either."""
    check_folder(suffix)
    field = batch.schema.fields["mask"]
    encoded = [_encoded(mask, field, batch.ignore_index) for mask in masks_in(batch, output)]
    names = [file_stem(name) + extension for name, (extension, _) in zip(batch.names, encoded, strict=True)]
    files = zip(names, (content for _, content in encoded), strict=True)
    return Predicted(as_columns(batch, {"mask": names}).rows, tuple(files))


def check_folder(suffix: str) -> None:
    """Refuse a path that names a table."""
    if suffix:
        raise DataError(f"Masks are written as image files, so give PredictionWriter a folder, not a {suffix} file.")


def masks_in(batch: SegmentationBatch, output: Any) -> list[torch.Tensor]:
    """Return what ``predict_step`` gave at the size of each image's file, and no prediction where that has no data."""
    output = scores_in(output)
    masks = batch.to_original(output) if isinstance(output, torch.Tensor) else output
    if not isinstance(masks, list) or [list(np.shape(mask)[-2:]) for mask in masks] != batch.original_sizes.tolist():
        raise DataError("The model must return a tensor of class numbers or scores, or `to_original` of one.")
    return [_blanked(torch.as_tensor(mask), batch, index) for index, mask in enumerate(masks)]


def _blanked(mask: torch.Tensor, batch: SegmentationBatch, index: int) -> torch.Tensor:
    if (holes := batch.holes(index)) is None:
        return mask
    holes, is_classes = holes.to(mask.device), are_classes(mask, batch.schema.fields["mask"])
    if mask.is_floating_point():
        return mask.masked_fill(holes, 0 if is_classes else torch.nan)  # scores of 0 give ignore_index
    return mask.int().masked_fill(holes, batch.ignore_index) if is_classes else mask.masked_fill(holes, 0)


def file_stem(sample: str) -> str:
    """Return a name that stays inside the folder, whatever a shard's key holds."""
    stem = sample.rpartition(".")[0] if is_image_or_array(sample) else sample
    return "/".join(part for part in re.split(r"[/\\:]", stem) if part.strip("."))


def _encoded(mask: torch.Tensor, field: Field, ignore_index: int) -> tuple[str, bytes]:
    """Return a file's extension and content. The scores of a float task are kept: they may be logits, or not."""
    planes = mask.reshape(-1, *mask.shape[-2:])
    if are_classes(mask, field):
        return ".png", _png(class_numbers(mask, ignore_index))
    values, file = (planes.float() if mask.is_floating_point() else planes.byte()).numpy(force=True), io.BytesIO()
    layout = "separate" if len(values) > 1 else None
    tifffile.imwrite(
        file, values if layout else values[0], photometric="minisblack", planarconfig=layout, compression="zlib"
    )
    return ".tif", file.getvalue()


def are_classes(mask: torch.Tensor, field: Field) -> bool:
    """Tell whether a prediction is written as class numbers, and not as its planes."""
    return not field.has_valid_mask or (mask.shape[:-2].numel() == 1 and not mask.is_floating_point())


def class_numbers(mask: torch.Tensor, ignore_index: int) -> NDArray[np.int64]:
    """Return one image's class numbers, given those or its scores."""
    if mask.is_floating_point():
        if mask.ndim != 3 or len(mask) < 2:
            raise DataError("Cannot choose a class from a single score per pixel. Return `scores > threshold`.")
        mask = mask.max(dim=0).indices.masked_fill((mask == 0).all(dim=0), ignore_index)  # a crop has cut those off
    return mask.numpy(force=True).reshape(mask.shape[-2:]).astype(np.int64)


def _png(values: NDArray[np.int64]) -> bytes:
    if values.max() >= 1 << 16:
        raise DataError(f"A PNG holds classes up to 65,535, not {values.max():,}.")
    # A negative ignore_index becomes the largest value.
    return cv2.imencode(".png", values.clip(-1).astype(np.uint8 if values.max() < 256 else np.uint16))[1].tobytes()
