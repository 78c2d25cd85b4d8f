"""Detection batches in the form of Hugging Face's detectors, whose boxes are in fractions of the unpadded image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.box_formats import from_corners
from lightning_data_kit.vision.fields.instance_masks import boxes_around
from lightning_data_kit.vision.fields.values import as_numpy

_MOST_FRACTION = 2  # a predicted box may reach half its size past the image


def model_inputs(batch: Any) -> dict[str, Any]:
    """Return ``pixel_values``, ``pixel_mask`` and ``labels``. Each image goes to the top left, as those models need."""
    images, device = batch.images, batch.images.device
    pixel_values, pixel_mask = torch.zeros_like(images), torch.zeros_like(batch.pixel_mask, dtype=torch.int64)
    labels = []
    for index, (target, frame) in enumerate(zip(batch.targets, boxes_around(batch.pixel_mask), strict=True)):
        left, top, right, bottom = frame.tolist()
        height, width = bottom - top, right - left
        pixel_values[index, :, :height, :width] = images[index, :, top:bottom, left:right]
        pixel_mask[index, :height, :width] = 1
        corners = (batch.corners(target["boxes"]) - [left, top] * 2) / ([width, height] * 2)
        label = {
            "boxes": to_device(from_corners(corners.clip(0, 1), "cxcywh").astype(np.float32), device),
            "class_labels": target["labels"],
            **{name: target[name] for name in ("area", "iscrowd")},
        }
        if (masks := target.get("masks")) is not None:
            if masks.shape[-2:] != images.shape[-2:]:
                raise DataError("to_transformers() needs masks of the image's size. Leave mask_stride out.")
            label["masks"] = masks[:, top:bottom, left:right].bool()
        is_object = target["iscrowd"] == 0  # these models have no way to ignore a crowd
        sizes = {"size": torch.tensor([height, width]), "orig_size": batch.original_sizes[index]}
        labels.append(
            {name: rows[is_object] for name, rows in label.items()}
            | {name: size.to(device) for name, size in sizes.items()}
            | {"image_id": target["image_id"].reshape(1)}
        )
    return {"pixel_values": pixel_values, "pixel_mask": pixel_mask, "labels": labels}


def corners_in_batch(pixel_mask: torch.Tensor, results: Sequence[Mapping[str, Any]]) -> list[NDArray]:
    """Return each image's boxes, which are xyxy in fractions of the unpadded image, in the pixels of the batch."""
    if isinstance(results, Mapping) or len(results) != len(pixel_mask):
        raise DataError("from_transformers() takes what the processor's post_process_object_detection returns.")
    found = []
    for result, frame in zip(results, boxes_around(pixel_mask), strict=True):
        if (boxes := as_numpy(result["boxes"]).reshape(-1, 4)).max(initial=0) > _MOST_FRACTION:
            raise DataError("from_transformers() takes boxes in fractions of the image. Leave target_sizes out.")
        found.append(boxes * np.tile(frame[2:] - frame[:2], 2) + np.tile(frame[:2], 2))
    return found
