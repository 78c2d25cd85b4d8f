"""Write an image's objects as the JSON member of a shard, in the form that `read_store` reads back."""

import contextlib
from collections.abc import Iterable, Mapping
from typing import Any

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.rasterizing import encode, rasterize
from lightning_data_kit.vision.resampling import Size, on_pixel_centers, scaling
from lightning_data_kit.vision.shapes import Outlines

FORMAT = "lightning_data_kit objects 1"
OWN_FIELDS = ("file_name", "image_id", "height", "width", "original_height", "original_width", "split_name")


def metadata_of(source: BoxSource, apply_exif: bool) -> dict[str, Any]:
    """Return what every shard says of the whole dataset."""
    metadata = {"format": FORMAT, "box_format": "xyxy", "apply_exif": apply_exif, "categories": source.categories}
    shapes = {"keypoint_names": source.shapes.keypoint_names, "keypoint_flip": source.shapes.keypoint_flip}
    return metadata | {name: list(value) for name, value in shapes.items() if value}


def image_columns(source: BoxSource, names: Iterable[str]) -> dict[str, list[Any]]:
    """Return those of some columns that have one plain value for each image, so that splits can still go by them."""
    found = {}
    for name in names:
        with contextlib.suppress(DataError, TypeError, KeyError):  # several values, lists, or no such column
            values = pd.Series(source.columns[name]).convert_dtypes().astype(object)
            plain = values.where(values.notna(), None).tolist()
            found[name] = [it if isinstance(it, str | int | float | None) else str(it) for it in plain]
    return found


def record_of(source: BoxSource, index: int, size: Size, columns: Mapping[str, list[Any]]) -> dict[str, Any]:
    """Return an image's record, with its objects in the pixels of a copy of this (height, width)."""
    own: Size = tuple(source.sizes[index].tolist())
    fields, shapes, matrix = source.fields(index), source.shapes_of(index), scaling(own, size)
    scale = matrix.diagonal()[:2]
    objects = {"bbox": _numbers(fields["boxes"] * np.tile(scale, 2)), "label": fields["labels"].tolist()}
    if "iscrowd" in fields:
        objects["iscrowd"] = fields["iscrowd"].tolist()
    if (masks := shapes.masks) is not None:
        objects["segmentation"] = [_segmentation(masks[at : at + 1], own, size, scale) for at in range(len(masks))]
    if (points := shapes.keypoints) is not None:
        moved = (points[..., :2] * scale + on_pixel_centers(matrix)[:, 2]) * (points[..., 2:] > 0)
        objects["keypoints"] = [_numbers(each.ravel()) for each in np.dstack([moved, points[..., 2]])]
    if shapes.rotated_boxes is not None:
        objects["rotated_box"] = _numbers(shapes.rotated_boxes * [*scale, scale.mean(), scale.mean(), 1])
    name = str(source.names[index])
    record = {"file_name": name, "image_id": fields.get("image_id", index), "height": size[0], "width": size[1]}
    if (original := source.original_size(index) or own) != size:
        record |= {"original_height": original[0], "original_width": original[1]}
    if source.split_names[index] != name:
        record["split_name"] = str(source.split_names[index])
    if columns:
        record["columns"] = {column: values[index] for column, values in columns.items()}
    return record | {"objects": objects}


def _segmentation(mask: Outlines, own: Size, size: Size, scale: NDArray) -> Any:
    """Return one object's mask as COCO writes it: polygons if that is all it has, and else run lengths."""
    if not len(mask.runs.values):
        return [_numbers((polygon * scale).ravel()) for polygon in mask.polygons[0]]
    pixels = cv2.resize(rasterize(mask, own)[0], size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    counts = np.diff(encode(pixels).ravel(), prepend=0, append=pixels.size)
    return {"size": list(size), "counts": counts.tolist()}


def _numbers(values: NDArray) -> Any:
    """Return lists of the shortest decimals that give the same float32."""
    return values.astype(np.float32).astype(str).astype(np.float64).tolist()
