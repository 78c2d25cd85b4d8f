"""Find the affine map that someone else's transform applies, so that predictions can be mapped back.

Three marker boxes near the middle of the image go through the transform, and their centres give the map.
"""

import contextlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.resampling import Matrix, Size, size_of
from lightning_data_kit.vision.samples import Sample, select_boxes

UNKNOWN = np.full((3, 3), np.nan)
"""The matrix of a sample whose way back to the file is not known."""

_MARKERS = np.array([[0.4, 0.4, 0.5, 0.5], [0.5, 0.4, 0.6, 0.5], [0.4, 0.5, 0.5, 0.6]])


def trace_along(run: Callable[[Sample], Sample], sample: Sample) -> tuple[Sample, Matrix]:
    """Run a transform that reads no per-box field, with the markers among the sample's own boxes."""
    markers, own = _markers(size_of(sample["image"])), sample.get("boxes")
    boxes = markers if own is None else np.vstack([own, markers])
    count = len(boxes) - len(markers)
    geometry = {name: sample[name] for name in sample.keys() & {"image", "mask", "keypoints"}}
    if np.ndim(points := geometry.get("keypoints")) == 3:  # keep them from being taken for a per-box field
        geometry["keypoints"] = np.reshape(points, (-1, np.shape(points)[-1]))  # type: ignore[arg-type]
    moved = run({**geometry, "boxes": boxes, "rows": np.arange(len(boxes))})
    rows, boxes = moved.pop("rows"), moved.pop("boxes")
    if points is not None:
        moved["keypoints"] = moved["keypoints"].reshape(points.shape)
    sample, real = {**sample, **moved}, rows < count
    if own is not None:
        sample = {**select_boxes(sample, rows[real]), "boxes": boxes[real]}
    return sample, _fitted(markers, boxes[~real]) if (rows[~real] - count).tolist() == [0, 1, 2] else UNKNOWN


def trace_apart(run: Callable[[Sample], Sample], sample: Sample) -> tuple[Sample, Matrix]:
    """Run the user's function, and run it again on the markers alone, which it must not mix with real boxes."""
    size, probe = size_of(sample["image"]), None
    if sample.get("boxes") is not None:
        probe = {**select_boxes(sample, np.arange(0)), "image": sample["image"].copy(), "boxes": _markers(size)}
        probe.update({name: np.ones(len(_MARKERS), np.int64) for name in probe.keys() & {"labels", "iscrowd"}})
    sample = run(sample)
    with contextlib.suppress(Exception):  # it may want more of a box than a marker has
        if probe and len((probe := run(probe))["boxes"]) == len(_MARKERS):
            return sample, _fitted(_markers(size), probe["boxes"])
    return sample, np.eye(3) if size_of(sample["image"]) == size else UNKNOWN


def _markers(size: Size) -> NDArray:
    return (_MARKERS * (size[1], size[0], size[1], size[0])).astype(np.float32)


def _fitted(before: NDArray, after: NDArray) -> Matrix:
    source, target = (np.column_stack([(b[:, :2] + b[:, 2:]) / 2, np.ones(3)]) for b in (before, after))
    return np.linalg.solve(source, target).T.astype(np.float64)
