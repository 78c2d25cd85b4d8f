"""torchvision's ``RandomIoUCrop``, with all of a round's trials at once. One by one they take milliseconds."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields.boxes import areas
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.transforms.algebra import operations
from lightning_data_kit.vision.transforms.algebra.draft import Draft

_MOST_ROUNDS = 1000  # without an option of 1, torchvision would search for ever


def iou_crop(draft: Draft, transform: Any, rng: np.random.Generator) -> None:
    """Crop to a window that overlaps some box enough, and drop the objects whose centers lie outside it."""
    if (boxes := draft.boxes()) is None:
        raise DataError("RandomIoUCrop needs samples with boxes.")
    if not len(boxes):
        return
    smallest = int(draft.size[0] * transform.min_scale) * int(draft.size[1] * transform.min_scale)
    largest_box = float(areas(boxes).max())
    for _ in range(_MOST_ROUNDS):
        overlap = transform.options[int(rng.random() * len(transform.options))]
        if overlap >= 1:
            return
        if largest_box >= overlap * smallest and (found := _first_fit(boxes, draft.size, transform, overlap, rng)):
            (left, top, right, bottom), inside = found
            draft.keep(inside)
            operations.crop(draft, top, left, bottom - top, right - left)
            return


def _first_fit(
    boxes: NDArray, size: Size, transform: Any, overlap: float, rng: np.random.Generator
) -> tuple[list[int], NDArray] | None:
    """Return the first of a round's windows that fits, and which boxes it holds. Axes are (xy, trial, box)."""
    shares, places = rng.random((2, 2, transform.trials, 1))
    frame = np.array(size[::-1]).reshape(2, 1, 1)
    sides = np.floor(frame * (transform.min_scale + (transform.max_scale - transform.min_scale) * shares))
    starts = np.floor((frame - sides) * places)
    stops, lows, highs = starts + sides, boxes.T[:2, None], boxes.T[2:, None]
    centers = (lows + highs) / 2
    within = (starts < centers) & (centers < stops)
    shared = np.minimum(stops, highs) - np.maximum(starts, lows)
    shared, inside, (width, height) = shared[0] * shared[1], within[0] & within[1], sides
    fits = inside & (shared >= overlap * (areas(boxes) + width * height - shared))
    fits &= (transform.min_aspect_ratio * height <= width) & (width <= transform.max_aspect_ratio * height)
    if not len(trials := fits.nonzero()[0]):
        return None
    first = trials[0]
    return [int(edge) for corner in (starts, stops) for edge in corner[:, first, 0]], inside[first]
