"""Masks are drawn to the same pixels as pycocotools draws them."""

import numpy as np
import pytest
from pycocotools import mask as coco

from lightning_data_kit.vision.rasterizing import encode, rasterize
from lightning_data_kit.vision.shapes import Outlines


@pytest.mark.parametrize("decimals", [0, 1, 2])
def test_polygons_agree_with_pycocotools(decimals):
    rng = np.random.default_rng(decimals)
    for _ in range(100):
        size = tuple(rng.integers(1, 90, 2).tolist())
        objects = [
            [rng.uniform(-15, 100, 2 * rng.integers(3, 9)).round(decimals).tolist() for _ in range(rng.integers(1, 4))]
            for _ in range(4)
        ]
        expected = [coco.decode(coco.merge(coco.frPyObjects(polygons, *size))) for polygons in objects]
        assert np.array_equal(rasterize(Outlines.of(objects, [()] * 4), size), expected)


def test_runs_give_back_their_mask_and_its_box():
    rng = np.random.default_rng(0)
    masks = np.array([rng.random((7, 5)) < share for share in (0, 0.05, 0.1, 0.5, 1) for _ in range(20)], np.uint8)
    outlines = Outlines.of([[]] * len(masks), list(map(encode, masks)))
    assert np.array_equal(rasterize(outlines, (7, 5)), masks)
    boxes = np.nan_to_num(outlines.bounds(np.full(len(masks), 7)))
    for mask, box in zip(masks, boxes, strict=True):
        rows, columns = np.nonzero(mask)
        assert box.tolist() == (
            [columns.min(), rows.min(), columns.max() + 1, rows.max() + 1] if len(rows) else [0] * 4
        )


def test_objects_are_picked_by_slices_and_arrays():
    square = np.array([0, 0, 2, 0, 2, 2, 0, 2])
    outlines = Outlines.of([[square], [], [square + 1, square + 3], []], [(), [(0, 3)], [(4, 5)], ()])
    masks = rasterize(outlines, (5, 5))
    assert masks.sum(axis=(1, 2)).tolist() == [4, 3, 9, 0]
    for picked in (slice(1, 3), slice(2, 2), np.array([2, 0, 2]), np.array([False, True, True, False])):
        assert np.array_equal(rasterize(outlines[picked], (5, 5)), masks[picked])
