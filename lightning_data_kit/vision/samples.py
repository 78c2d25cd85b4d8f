"""An image sample: a dict of ``image`` and any of ``boxes``, ``labels``, ``mask`` and ``keypoints``.

Boxes are xyxy in pixels. Keypoints are pixel numbers (x, y), with an optional third value that is 0 for a point out
of sight. Beside ``boxes``, every other array or list of the same length is a per-box field and is kept in step.
"""

from collections.abc import Mapping
from typing import Any

import cv2
import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray
from torchvision import tv_tensors

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image, Matrix, Size, on_pixel_centres, size_of, warp, warp_mask
from lightning_data_kit.vision.spatial import image_size

Sample = dict[str, Any]

_CORNERS = [0, 1, 2, 1, 2, 3, 0, 3]


def is_image_sample(sample: Any) -> bool:
    """Tell whether something is a dict with an image."""
    return isinstance(sample, Mapping) and "image" in sample


def as_image(image: Any) -> Image:
    """Return an array (HWC), a tensor (CHW) or a Pillow image as a uint8 or float32 array, HWC, with its values."""
    if isinstance(image, PIL.Image.Image):
        image = np.array(image if image.mode in ("RGB", "L") or image.mode[0] in "IF" else image.convert("RGB"))
    elif isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
        image = image.transpose(1, 2, 0) if image.ndim == 3 else image
    if isinstance(image, np.ndarray) and image.ndim == 2:
        image = image[..., None]
    if not isinstance(image, np.ndarray) or image.ndim != 3 or not image.size or image.shape[2] > 4:
        found = f"shape {image.shape}" if isinstance(image, np.ndarray) else type(image).__name__
        raise DataError(f"The image must be an array of (height, width, channels) or a CHW tensor, not {found}.")
    if image.dtype != np.uint8 and image.dtype.kind != "f":
        raise DataError(f"The image must be uint8 or floating-point, not {image.dtype}.")
    if image.shape[2] > 1 and image.strides[2] > image.strides[1] and image.dtype in (np.uint8, np.float32):
        return cv2.merge(list(image.transpose(2, 0, 1)))  # many times faster than NumPy at interleaving planes
    return np.ascontiguousarray(image, np.uint8 if image.dtype == np.uint8 else np.float32)


def tidied(sample: Any) -> Sample:
    """Check what a source or a transform gave, and return it as arrays, with its boxes clipped to the image."""
    if not is_image_sample(sample):
        found = f"keys {list(sample)}" if isinstance(sample, Mapping) else f"a {type(sample).__name__}"
        raise DataError(f"A sample must be a dict with an 'image', not {found}.")
    sample = {**sample, "image": as_image(sample["image"])}
    size = size_of(sample["image"])
    if sample.get("mask") is not None:
        sample["mask"] = mask = np.ascontiguousarray(np.asarray(sample["mask"]))
        if mask.shape[:2] != size:
            raise DataError(f"The mask's size is {mask.shape[:2]}, but the image's is {size}.")
    if sample.get("keypoints") is not None:
        sample["keypoints"] = np.array(np.asarray(sample["keypoints"]), np.float32)
    if sample.get("boxes") is None:
        return sample
    if isinstance(sample["boxes"], tv_tensors.BoundingBoxes) and (layout := sample["boxes"].format.name) != "XYXY":
        raise DataError(f"The boxes must be XYXY, not {layout}. Use v2.functional.convert_bounding_box_format.")
    boxes = np.asarray(sample["boxes"]).astype(np.float32)
    if (boxes.size and (boxes.ndim != 2 or boxes.shape[1] != 4)) or not np.isfinite(boxes).all():
        raise DataError(f"The boxes must be finite, with shape (n, 4), but have shape {boxes.shape}.")
    sample["boxes"] = boxes = boxes.reshape(-1, 4)
    for name in sample.keys() & {"labels", "iscrowd"}:
        sample[name] = np.array(np.asarray(sample[name])).reshape(-1)
        if len(sample[name]) != len(boxes):
            raise DataError(f"There are {len(boxes)} boxes but {len(sample[name])} {name}. Filter them together.")
    return _with_boxes(sample, _clipped(boxes, size), 0)


def per_box_fields(sample: Sample) -> list[str]:
    """Return the names of the fields that have a value for each box."""
    count, size = len(sample["boxes"]), image_size(sample.get("image"))
    return [
        name
        for name, value in sample.items()
        if (isinstance(value, list) or (isinstance(value, np.ndarray | torch.Tensor) and value.ndim))
        and len(value) == count
        and name not in ("image", "mask")
        and (name != "keypoints" or np.ndim(value) == 3)
        and (name == "boxes" or not _covers_the_image(value, size))
    ]


def select_boxes(sample: Sample, rows: NDArray[np.intp]) -> Sample:
    """Return a sample with these rows of its boxes and of every per-box field."""
    selected = dict(sample)
    for name in per_box_fields(sample):
        value = sample[name]
        selected[name] = [value[row] for row in rows] if isinstance(value, list) else value[rows]
        if isinstance(value, tv_tensors.TVTensor):
            selected[name] = tv_tensors.wrap(selected[name], like=value)
    return selected


def warped(
    sample: Sample,
    size: Size,
    matrix: Matrix,
    canvas: Size,
    ignore_index: int,
    colour: NDArray | None = None,
    min_visibility: float = 0,
    onto: Image | None = None,
) -> Sample:
    """Move all of a sample from the frame ``size`` onto a canvas. Boxes that leave it are dropped."""
    sample = {**sample, "image": warp(sample["image"], size, matrix, canvas, colour, onto)}
    if sample.get("mask") is not None:
        sample["mask"] = warp_mask(sample["mask"], matrix, canvas, ignore_index)
    return moved_targets(sample, matrix, canvas, min_visibility)


def moved_targets(sample: Sample, matrix: Matrix, canvas: Size, min_visibility: float = 0) -> Sample:
    """Move a sample's boxes and keypoints, and leave its pixels. A box must keep this share of its area."""
    if sample.get("keypoints") is not None:
        sample = {**sample, "keypoints": moved_points(sample["keypoints"], matrix, canvas)}
    if sample.get("boxes") is None or not len(sample["boxes"]):
        return sample
    (a, b, x), (c, d, y), _ = matrix.tolist()
    if b or c:
        corners = moved_corners(sample["boxes"], matrix).astype(np.float32)
        whole = hulls(corners)
    else:
        factors, offsets = np.array([[a, d, a, d], [x, y, x, y]], np.float32)
        ends = [2 * (a < 0), 1 + 2 * (d < 0), 2 * (a > 0), 1 + 2 * (d > 0)]  # a flip swaps them
        whole = sample["boxes"].take(ends, axis=1) * factors + offsets
    boxes = _clipped(whole, canvas)
    if not (b or c or min_visibility) and (boxes[:, 2:] - boxes[:, :2]).min() > 1:
        return {**sample, "boxes": boxes}
    cut = (np.abs(boxes - whole) > 0.01).any(axis=1)
    visible = _areas(boxes)
    if b or c:  # the clipped hull of a turned box can be far larger than what is left of it
        frame = np.array([0, 0, canvas[1], canvas[0]], np.float32)[_CORNERS].reshape(4, 2)
        for row in np.flatnonzero(cut):
            visible[row], left = cv2.intersectConvexConvex(corners[row], frame)
            boxes[row] = _clipped(hulls(left.reshape(1, -1, 2)), canvas) if visible[row] > 0 else 0
    if min_visibility:
        boxes[cut & (visible < min_visibility * abs(a * d - b * c) * _areas(sample["boxes"]))] = 0
    return _with_boxes(sample, boxes, cut)  # of a box that the edge cuts, more than a pixel must be left


def moved_points(points: NDArray, matrix: Matrix, canvas: Size) -> NDArray:
    """Return keypoints after a matrix, with those that leave the canvas marked as hidden."""
    steps, points = on_pixel_centres(matrix), points.copy()
    points[..., :2] = points[..., :2] @ steps[:, :2].T + steps[:, 2]
    return hidden_outside(points, canvas)


def moved_corners(boxes: NDArray, matrix: Matrix) -> NDArray:
    """Return the four corners of each xyxy box after a matrix."""
    return (boxes[:, _CORNERS].reshape(-1, 2) @ matrix[:2, :2].T + matrix[:2, 2]).reshape(-1, 4, 2)


def hulls(corners: NDArray) -> NDArray:
    """Return the xyxy box around each set of points."""
    return np.concatenate([corners.min(axis=1), corners.max(axis=1)], axis=1)


def hidden_outside(points: NDArray, size: Size) -> NDArray:
    """Mark, in place, the keypoints that lie outside an image, if they have a value for that."""
    if points.shape[-1] > 2:
        inside = (points[..., :2] >= -0.5) & (points[..., :2] <= (size[1] - 0.5, size[0] - 0.5))
        points[..., 2] *= inside.all(axis=-1)
    return points


def _covers_the_image(value: Any, size: Size | None) -> bool:
    """Tell a depth map or a second image, whose first side may equal the number of boxes by chance."""
    shape = getattr(value, "shape", ())
    return isinstance(value, tv_tensors.Image) or (shape[:2] == size and shape[1:3] != size)


def _areas(boxes: NDArray) -> NDArray:
    areas: NDArray = (boxes[:, 2] - boxes[:, 0]) * (boxes[:, 3] - boxes[:, 1])
    return areas


def _clipped(boxes: NDArray, size: Size) -> NDArray:
    clipped: NDArray = np.minimum(np.maximum(boxes, 0), np.array([size[1], size[0]] * 2, np.float32))
    return clipped


def _with_boxes(sample: Sample, boxes: NDArray, least: Any) -> Sample:
    kept = np.minimum(boxes[:, 2] - boxes[:, 0], boxes[:, 3] - boxes[:, 1]) > least
    sample = {**sample, "boxes": boxes}
    return sample if kept.all() else select_boxes(sample, np.flatnonzero(kept))
