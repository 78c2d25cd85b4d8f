"""Find the affine map that someone else's transform applies, so that predictions can be mapped back.

Marker boxes all over the image go through the transform. The centers of those that stay whole give the map, and their
corners confirm it.
"""

import contextlib
from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.fields import Schema
from lightning_data_kit.vision.fields.boxes import clip_boxes, hulls, move_corners, shorter_sides
from lightning_data_kit.vision.fields.values import OBJECT_LABELS
from lightning_data_kit.vision.resampling import Matrix, Size, size_of
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.primitives import from_primitives, to_primitives

UNKNOWN = np.full((3, 3), np.nan)
"""The matrix of a sample that cannot be mapped back to the file."""

_PLACES = (0.05, 0.15, 0.25, 0.36, 0.46, 0.54, 0.64, 0.75, 0.85, 0.95)
# Each marker's center and side. Small ones survive a crop, and large ones a filter on the size of boxes.
_MARKERS = np.array(
    [(x, y, 0.03) for x in _PLACES for y in _PLACES] + [(x, y, 0.1) for x in (0.45, 0.55) for y in (0.45, 0.55)]
)


def trace_along(
    transform: LibraryTransform, sample: Sample, schema: Schema, rng: np.random.Generator
) -> tuple[Sample, Matrix]:
    """Run a library's transform on the schema's fields, with the markers among the sample's own boxes."""
    markers = _markers(size_of(sample["image"]))
    given = to_primitives(sample, schema, transform.may_fill, transform.moves)
    own = given["boxes"][1] if "boxes" in given else markers[:0]
    moved, _ = transform.move(sample["image"], {**given, "boxes": ("boxes", np.vstack([own, markers]))}, {}, rng)
    rows, boxes = np.asarray(moved["rows"], np.intp), np.asarray(moved["boxes"], np.float32)
    real = rows < len(own)
    sample = from_primitives(sample, schema, given, {**moved, "rows": rows[real], "boxes": boxes[real]})
    boxes = clip_boxes(boxes, size_of(sample["image"]))
    shown = ~real & (shorter_sides(boxes) > 0)
    return schema.validate(sample), _solve(markers, rows[shown] - len(own), boxes[shown])


def trace_apart(run: Callable[[Sample], Sample], sample: Sample, schema: Schema) -> tuple[Sample, Matrix]:
    """Run the user's function, and run it again on the markers alone, which it must not mix with real boxes."""
    size, probe, rows = size_of(sample["image"]), None, np.arange(len(_MARKERS))
    if sample.get("boxes") is not None:
        probe = {**schema.select(sample, np.arange(0)), "image": sample["image"].copy(), "boxes": _markers(size)}
        probe.update({name: np.ones(len(_MARKERS), np.int64) for name in probe.keys() & OBJECT_LABELS}, rows=rows)
        for name, field in schema.fields_in(sample).items():
            if field.per_object and name != "boxes":  # a row for each marker, or none if there is none to copy
                probe[name] = field.blank(len(rows), size)
                if probe[name] is None and len(sample[name]):
                    probe[name] = field.select(sample[name], rows * 0)
    sample = run(sample)
    with contextlib.suppress(Exception):  # it may want more of a box than a marker has
        if probe:
            probe = run(probe)
            rows = probe.get("rows", rows)
            kept_in_step = len(rows) == len(probe["boxes"])
            return sample, _solve(_markers(size), rows, probe["boxes"]) if kept_in_step else UNKNOWN
    return sample, np.eye(3) if size_of(sample["image"]) == size else UNKNOWN


def _markers(size: Size) -> NDArray:
    """Return the markers as squares on whole pixels."""
    sides = np.ceil(_MARKERS[:, 2:] * min(size))
    corners = np.floor(np.maximum(_MARKERS[:, :2] * size[::-1] - sides / 2, 0))
    return np.hstack([corners, corners + sides]).astype(np.float32)


def _solve(markers: NDArray, rows: NDArray, after: NDArray) -> Matrix:
    """Return the map that takes these rows of the markers to where they are afterward."""
    once = np.bincount(rows)[rows] == 1  # a mirrored border makes copies
    before, after = markers[rows[once]].astype(float), after[once].astype(float)
    growth = np.prod(after[:, 2:] - after[:, :2], axis=1) / np.prod(before[:, 2:] - before[:, :2], axis=1)
    whole = growth > 0.995 * growth.max(initial=0)  # an edge has cut the others
    before, after = before[whole], after[whole]
    source, target = (np.column_stack([(b[:, :2] + b[:, 2:]) / 2, np.ones(len(b))]) for b in (before, after))
    solution, _, rank, _ = np.linalg.lstsq(source, target)
    matrix: Matrix = solution.T.astype(float)
    return matrix if rank == 3 and np.allclose(hulls(move_corners(before, matrix)), after, atol=0.1) else UNKNOWN
