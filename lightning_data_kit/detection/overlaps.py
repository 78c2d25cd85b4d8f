"""Find the boxes that mark one object twice."""

import cv2
import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.vision.instances import Instances

LEAST_IOU = 0.9

_LEAST_SHAPE_IOU = 0.7
_MOST_COMPARED = 256  # with each box, of those that begin at nearly the same x
_SCHEME_FROM = 10


def twins(source: BoxSource, images: NDArray, among: NDArray[np.bool_]) -> NDArray[np.int64]:
    """Return a row for each box that lies on an earlier one of its image: its number and the other's.

    A crowd's box is no object's, and things that cross each other share a box but not a shape.
    """
    boxes = source.boxes.astype(float)
    order = np.flatnonzero(among if source.iscrowd is None else among & ~source.iscrowd)
    order = order[np.lexsort((boxes[order, 0], images[order]))]
    reach = boxes[:, 0] + (1 - LEAST_IOU) * (boxes[:, 2] - boxes[:, 0])
    active, found = np.arange(len(order)), [np.empty((0, 2), np.int64)]
    for step in range(1, _MOST_COMPARED + 1):
        active = active[active + step < len(order)]
        one, other = order[active], order[active + step]
        is_near = (images[one] == images[other]) & (boxes[other, 0] <= reach[one])
        active, one, other = active[is_near], one[is_near], other[is_near]
        if not len(active):
            break
        is_twin = _iou(boxes[one], boxes[other]) >= LEAST_IOU
        found.append(np.column_stack([np.maximum(one, other), np.minimum(one, other)])[is_twin])
        active = active[~is_twin]  # a pile of boxes is a chain of pairs
    pairs = np.unique(np.concatenate(found), axis=0)
    return pairs[np.array([_have_one_shape(source, pair, images[pair[0]]) for pair in pairs], bool)]


def by_design(codes: NDArray, pairs: NDArray) -> NDArray[np.bool_]:
    """Tell which pairs have two classes that usually share a box, as "person" and "sitting" may."""
    classes = pd.DataFrame(np.sort(codes[pairs], axis=1), columns=["first", "second"])
    together = classes.groupby(["first", "second"])["first"].transform("size").to_numpy()
    return (together >= _SCHEME_FROM) & (2 * together > np.bincount(codes)[codes[pairs]].min(axis=1))


def _iou(one: NDArray, other: NDArray) -> NDArray:
    shared = (np.minimum(one[:, 2:], other[:, 2:]) - np.maximum(one[:, :2], other[:, :2])).clip(0).prod(axis=1)
    return shared / (sum((own[:, 2:] - own[:, :2]).prod(axis=1) for own in (one, other)) - shared)


def _have_one_shape(source: BoxSource, pair: NDArray, image: int) -> bool:
    shapes = source.shapes
    if shapes.rotated_boxes is not None:
        one, other = ((own[:2], own[2:4], -own[4]) for own in shapes.rotated_boxes[pair].tolist())  # clockwise
        shared = cv2.rotatedRectangleIntersection(one, other)[1]
        area = 0 if shared is None else cv2.contourArea(cv2.convexHull(shared))
        return bool(area >= _LEAST_SHAPE_IOU * (np.prod(one[1]) + np.prod(other[1]) - area))
    if shapes.masks is not None and (masks := shapes.masks[pair]).are_drawn.all():
        first, second = np.asarray(Instances.of_outlines(masks, tuple(source.sizes[image].tolist()))) > 0
        return bool((first & second).sum() >= _LEAST_SHAPE_IOU * (first | second).sum())
    return True
