"""Detection batches in the form of Hugging Face's detectors, whose boxes are in fractions of the unpadded image."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.devices import each_to_host, to_device
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.box_formats import from_corners
from lightning_data_kit.vision.fields.instance_masks import boxes_around
from lightning_data_kit.vision.fields.values import ObjectRows, as_numpy, per_image

_MOST_FRACTION = 2  # a predicted box may reach half its size past the image


def model_inputs(batch: Any) -> dict[str, Any]:
    """Return ``pixel_values``, ``pixel_mask`` and ``labels``. Each image goes to the top left, as those models need."""
    images, device = batch.images, batch.images.device
    pixel_values, pixel_mask = torch.zeros_like(images), torch.zeros_like(batch.pixel_mask, dtype=torch.int64)
    frames = boxes_around(batch.pixel_mask)
    sizes, corners, labels = frames[:, 2:] - frames[:, :2], batch.columns()["boxes"], []
    fractions = [
        from_corners(((own.numpy() - np.tile(frame[:2], 2)) / np.tile(size, 2)).clip(0, 1), "cxcywh").astype(np.float32)
        for own, frame, size in zip(corners, frames, sizes, strict=True)
    ]
    boxes = per_image(ObjectRows.of(fractions), device)
    crowds = each_to_host([target["iscrowd"] for target in batch.targets])  # these models have no way to ignore one
    objects = per_image(ObjectRows.of([np.flatnonzero(own.numpy() == 0) for own in crowds]), device)
    both_sizes = to_device(np.stack([sizes[:, ::-1], batch.original_sizes.numpy()], axis=1), device)
    for index, (target, (left, top, right, bottom)) in enumerate(zip(batch.targets, frames.tolist(), strict=True)):
        height, width = bottom - top, right - left
        pixel_values[index, :, :height, :width] = images[index, :, top:bottom, left:right]
        pixel_mask[index, :height, :width] = 1
        label = {"boxes": boxes[index], "class_labels": target["labels"]}
        label |= {name: target[name] for name in ("area", "iscrowd")}
        if (masks := target.get("masks")) is not None:
            if masks.shape[-2:] != images.shape[-2:]:
                raise DataError("to_transformers() needs masks of the image's size. Leave mask_stride out.")
            label["masks"] = masks[:, top:bottom, left:right].bool()
        size, original_size = both_sizes[index]
        labels.append(
            {name: rows[objects[index]] for name, rows in label.items()}
            | {"size": size, "orig_size": original_size, "image_id": target["image_id"].reshape(1)}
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
