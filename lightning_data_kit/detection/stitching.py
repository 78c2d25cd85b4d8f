"""Merge the detections in a scene's tiles into one for each object."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.detection.batch import DetectionBatch
from lightning_data_kit.detection.merging import are_cut, merged, same_objects
from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.tiles.stitching import SceneStitcher, TilePrediction
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.fields.rotated_boxes import corners_of
from lightning_data_kit.vision.rasterizing import paint

_FRACTION_BITS = 4

Shape = dict[str, NDArray]
Writing = Callable[[DetectionBatch, Any], Predicted]


class _Found(NamedTuple):
    """A tile's detections in its scene's pixels, and what is written of that scene."""

    boxes: NDArray
    labels: NDArray
    scores: NDArray
    shapes: list[Shape]
    window: tuple[int, int, int, int]  # xyxy
    outputs: list[str]  # the names that ``predict_step`` gave
    scene: dict[str, Any]  # the attributes of a batch of that scene alone


class BoxStitcher(SceneStitcher):
    """Has each scene written as an image without tiles is.

    Args:
        template: A batch without data.
        writing: Returns what is written for a batch and its detections.
    """

    def __init__(self, subset: Split, template: DetectionBatch, writing: Writing) -> None:
        super().__init__(subset)
        self._template, self._writing = template, writing

    def contents(self, batch: DetectionBatch, output: Any) -> list[_Found]:
        assert batch.windows is not None
        (images, boxes, labels, scores), shapes = batch.detections(output), batch.shapes(output)
        found = []
        for index, place in enumerate(batch.windows.tolist()):
            left, top, right, bottom = window = Window(*place).box
            inside = boxes.clip((left, top, left, top), (right, bottom, right, bottom))  # a tile may be padded
            rows = np.flatnonzero((images == index) & (inside[:, 2:] > inside[:, :2]).all(axis=1))
            size, image_id = batch.original_sizes[index].tolist(), batch.image_ids[index]
            scene = {"names": [batch.names[index]], "original_sizes": np.array([size]), "_image_ids": [image_id]}
            own = [shapes[row] for row in rows]
            found.append(_Found(inside[rows], labels[rows], scores[rows], own, window, list(output[index]), scene))
        return found

    def begin(self, first: TilePrediction) -> "_SceneBoxes":
        return _SceneBoxes(first.scene, self._template, self._writing)


class _SceneBoxes:
    def __init__(self, scene: int, template: DetectionBatch, writing: Writing) -> None:
        self._scene, self._template, self._writing = scene, template, writing
        self._tiles: list[_Found] = []

    def add(self, piece: TilePrediction) -> None:
        self._tiles.append(piece.content)

    def finished(self) -> Predicted:
        tiles, first = self._tiles, self._tiles[0]
        boxes, labels, scores = (np.concatenate([tile[field] for tile in tiles]) for field in range(3))
        shapes, windows = [own for tile in tiles for own in tile.shapes], np.array([tile.window for tile in tiles])
        owners = np.arange(len(tiles)).repeat([len(tile.boxes) for tile in tiles])
        size = first.scene["original_sizes"][0]
        is_cut = are_cut(boxes, windows[owners], size)
        has_outlines = all(shape.keys() & {"masks", "rotated_boxes"} for shape in shapes)
        outlines = functools.partial(_painted, shapes, size[0]) if has_outlines else None
        objects = []
        for rows in same_objects(boxes, labels, owners, windows, outlines):
            best, box = merged(boxes[rows], scores[rows], is_cut[rows])
            pieces = [shapes[row] for row in rows] if is_cut[rows[best]] else []
            objects.append(_Object(box, labels[rows[0]], scores[rows].max(), _joined(shapes[rows[best]], pieces)))
        batch = _Merged.of(self._template, objects).replace(ids=torch.tensor([self._scene]), **first.scene)
        return self._writing(batch, [dict.fromkeys(first.outputs)])


class _Object(NamedTuple):
    box: NDArray
    label: int
    score: float
    shape: Shape


class _Merged(DetectionBatch):
    """A batch of one scene, whose detections are known."""

    _objects: list[_Object]

    @classmethod
    def of(cls, template: DetectionBatch, objects: list[_Object]) -> "_Merged":
        batch = object.__new__(cls)
        vars(batch).update(vars(template), _objects=objects)
        return batch

    def detections(self, outputs: Sequence[Any], box_format: Any = None) -> tuple[NDArray, ...]:
        objects = self._objects
        boxes, labels = np.array([it.box for it in objects]).reshape(-1, 4), np.array([it.label for it in objects], int)
        return np.zeros(len(objects), int), boxes, labels, np.array([it.score for it in objects])

    def shapes(self, outputs: Sequence[Any]) -> list[Shape]:
        return [it.shape for it in self._objects]


def _painted(shapes: list[Shape], height: int, row: int, window: Window) -> NDArray[np.uint8]:
    pixels, shape = np.zeros(window.size, np.uint8), shapes[row]
    if "masks" in shape:
        paint(pixels, window.runs_within(shape["masks"], height), 1)
    else:
        centers = corners_of(shape["rotated_boxes"])[0] - (window.left + 0.5, window.top + 0.5)
        cv2.fillConvexPoly(
            pixels, (centers * (1 << _FRACTION_BITS)).round().astype(np.int32), (1,), shift=_FRACTION_BITS
        )
    return pixels


def _joined(best: Shape, pieces: list[Shape]) -> Shape:
    """Return an object's shape, with the masks and the visible keypoints of all the pieces that it was cut into."""
    shape = dict(best)
    if pieces and "masks" in best:
        shape["masks"] = _union(np.concatenate([piece["masks"] for piece in pieces]))
    if pieces and "keypoints" in best and best["keypoints"].shape[-1] > 2:
        points = np.array([own["keypoints"] for own in (best, *pieces)])
        shape["keypoints"] = points[points[..., 2].argmax(axis=0), np.arange(points.shape[1])]
    return shape


def _union(runs: NDArray) -> NDArray:
    """Return (start, stop) runs in order, with those that overlap or touch as one."""
    if not len(runs):
        return runs
    starts, stops = runs[runs[:, 0].argsort()].T
    stops = np.maximum.accumulate(stops)
    is_new = np.append(True, starts[1:] > stops[:-1])
    return np.column_stack([starts[is_new], stops[np.roll(is_new, -1)]])
