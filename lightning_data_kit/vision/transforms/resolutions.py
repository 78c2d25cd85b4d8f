"""Second images that albumentations and torchvision cannot take along, as they count in the first image's pixels.

The transforms then run one at a time. One that only changes colors is repeated on each second image with the same
draws. One that moves pixels gets a further image of coordinates, which shows the map to warp the second images by.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import Schema, Warp
from lightning_data_kit.vision.fields.second_image import SecondImage
from lightning_data_kit.vision.resampling import Image, Size, size_of

COORDINATES = "coordinates of the pixels"

_UNTOUCHED = np.float32(0.618)  # a level that no fill is likely to have
_POINTS_A_SIDE = 32
_MOST_ERROR = 0.1  # pixels


def with_coordinates(schema: Schema) -> Schema:
    """Return a schema in which the coordinates move as an image does."""
    return schema.with_fields({COORDINATES: SecondImage()})


def at_other_resolutions(sample: Mapping[str, Any], schema: Schema) -> list[str]:
    """Return the names of a valid sample's second images whose size is not the first's."""
    return [name for name in schema.images_in(sample) if size_of(sample[name]) != size_of(sample["image"])]


def coordinates_of(size: Size) -> Image:
    """Return an image whose channels are each pixel's x and y, as shares of its size, and a constant."""
    image = np.full((*size, 3), _UNTOUCHED)
    image[..., 0] = (np.arange(size[1]) + 0.5) / size[1]
    image[..., 1] = (np.arange(size[0])[:, None] + 0.5) / size[0]
    return image


def warp_shown_by(moved: Image, size: Size, transform: Any) -> Warp:
    """Return the affine map that has made this of `coordinates_of`."""
    is_real = np.abs(moved[..., 2] - _UNTOUCHED) < 1e-5
    rows, columns = (_spread(np.flatnonzero(is_real.any(axis=axis))) for axis in (1, 0))
    y, x = (grid[is_real[np.ix_(rows, columns)]] for grid in np.meshgrid(rows, columns, indexing="ij"))
    before = np.column_stack([moved[y, x, :2] * size[::-1], np.ones(len(x))])
    after = np.column_stack([x + 0.5, y + 0.5, np.ones(len(x))])
    solution, _, rank, _ = np.linalg.lstsq(after, before)
    if rank == 3:
        errors = np.abs(after @ solution - before).max(axis=1)
        inner = errors <= np.quantile(errors, 0.75) + 1e-3  # interpolation bends the coordinates at the borders
        solution = np.linalg.lstsq(after[inner], before[inner])[0]
    if rank < 3 or np.median(np.abs(after @ solution - before).max(axis=1)) > _MOST_ERROR:
        raise DataError(
            f"A second image of another resolution cannot follow {transform}. It follows crops, flips, resizes, "
            "rotations and constant padding, and color transforms that are listed on their own."
        )
    matrix = np.linalg.inv(solution.T)
    whole = matrix.round()
    return Warp(np.where(np.abs(matrix - whole) < [1e-5, 1e-5, 2e-3], whole, matrix), size, size_of(moved))


def _spread(places: NDArray[np.intp]) -> NDArray[np.intp]:
    return places[:: max(len(places) // _POINTS_A_SIDE, 1)]
