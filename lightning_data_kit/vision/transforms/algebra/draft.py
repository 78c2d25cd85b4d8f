"""`Draft`: a sample, and the operations that have not been applied to it yet."""

import copy
from collections.abc import Callable, Sequence
from typing import NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import STANDARD_SCHEMA, Schema, Warp
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import (
    Image,
    Matrix,
    Size,
    filled,
    inverse,
    scaled,
    scaling,
    shown_part,
    size_of,
    translation,
    warp_image,
    warp_mask,
)
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.transforms.algebra import geometry
from lightning_data_kit.vision.transforms.algebra.colors import Colors, stored, white_of

Fill = float | Sequence[float]

MOST_DETAIL_REGAINED = 1.5
"""An image that is shrunk and then enlarged by more than this is resampled twice, so that it does lose its detail."""

_STILL = translation(0, 0)
_THUMBNAIL = 64  # the side of the picture that a mean is taken from


class _Border(NamedTuple):
    """A frame around which an operation has padded."""

    matrix: Matrix  # from the image to that frame
    size: Size
    color: Image  # one pixel
    later: Colors  # the changes since, which the padding gets too


class Draft:
    """Collects a sample's operations, and gives what they would give one after another, in one resample.

    What a crop has cut off stays cut off, and padding gets only the color changes that come after it.

    Args:
        sample: A valid sample. It is never changed. Its image may have any resolution, and be deferred.
        size: The frame of its fields.

    Attributes:
        size: The frame after the operations so far.
        matrix: From the first frame to that one.
        normalization: Set once an operation has made the values floats. The pixels are left as they are stored.
        is_cubic: Whether to resample bicubically.
        measured: Where to take statistics, as a uint8 mask of the frame, if not everywhere.
    """

    def __init__(self, sample: Sample, size: Size, schema: Schema = STANDARD_SCHEMA) -> None:
        self.size, self.matrix = size, _STILL
        self.normalization: Normalization | None = None
        self.is_cubic = False
        self.measured: Image | None = None
        self._sample, self._schema, self._fields = sample, schema, schema.fields_in(sample)
        self._fields_size, self._fields_matrix = size, _STILL
        self._image_matrix: Matrix = _STILL
        self._start_from(sample["image"])

    def move(self, matrix: Matrix, size: Size | None = None, fill: Fill = 0, mask_fill: float = 0) -> None:
        """Map the frame onto one of this size. A ``mask_fill`` of 0 stands for each field's own."""
        size = size or self.size
        if min(geometry.zoom_of(matrix), 1 / self._density()) > MOST_DETAIL_REGAINED:
            self.pixels()
        pads = not geometry.covers(self.size, matrix, size)
        if pads:
            self._borders.append(_Border(self._image_matrix, self.size, self.color(fill), self._no_colors()))
        other_fills = self._with_mask_fill(mask_fill) if pads and mask_fill else None
        if self._fields and (other_fills or self._would_show_in_fields(matrix, pads)):
            self._move_fields(self._schema)
        self.size, self.matrix = size, matrix @ self.matrix
        self._image_matrix, self._fields_matrix = matrix @ self._image_matrix, matrix @ self._fields_matrix
        if other_fills:
            self._move_fields(other_fills)

    def recolor(self, add: Callable[[Colors], None]) -> None:
        """Add a color change, given the call that adds it to `Colors`."""
        add(self._colors)
        for border in self._borders:
            add(border.later)

    def filter(self, function: Callable[[Image], Image]) -> None:
        """Apply a function that needs the pixels as they are now, and that leaves its argument as it is."""
        pixels = self.pixels()
        self._start_from(function(pixels).reshape(*self.size, -1))

    def pixels(self) -> Image:
        """Return the image as it is now, for reading only. Later geometry resamples it again."""
        image = self._drawn(self._image, self._image_matrix, self.size)
        self._start_from(image)
        return image

    def mean(self) -> list[float]:
        """Return each channel's mean as it is now, estimated from some thousands of pixels."""
        canvas = scaled(self.size, min(_THUMBNAIL / (self.size[0] * self.size[1]) ** 0.5, 1))
        image, matrix = self._image[:, :], scaling(self.size, canvas)
        if (share := self._density() * geometry.zoom_of(matrix)) < 1:
            image = _picked(image, scaled(size_of(image), share))
        if self._borders or not geometry.lies_within(self._image_size, self._image_matrix, self.size):
            small = self._drawn(image, matrix @ self._image_matrix, canvas)
        else:
            small = self._colors(image)  # all of it is shown, and nothing else
        where = None if self.measured is None else _picked(self.measured, size_of(small))
        parts = (small[..., first : first + 4] for first in range(0, self.channels, 4))
        return [mean for part in parts for mean in cv2.mean(part, where)][: self.channels]

    def color(self, value: Fill) -> Image:
        """Return, as one pixel, what an operation at this point means by a number, or by one for each channel."""
        if not (self.normalization or np.count_nonzero(value)):
            return np.zeros((1, 1, self.channels), self.dtype)
        if np.size(value) not in (1, self.channels) and np.ptp(value):
            raise DataError(f"The color {value} needs one value, or one for each of {self.channels} channels.")
        values = np.resize(np.asarray(value, float), (1, 1, self.channels))
        if self.normalization:
            values = self.normalization.to_stored(values, self.dtype)
        return stored(values, self.dtype) if self.dtype == np.uint8 else values.astype(self.dtype)

    def boxes(self) -> NDArray | None:
        """Return the boxes as they are now. One that has left the frame has no area."""
        if "boxes" not in self._fields:
            return None
        boxes: NDArray = self._fields["boxes"].warp(self._sample["boxes"], self._fields_warp())
        return boxes

    def keep(self, objects: NDArray[np.bool_]) -> None:
        """Keep only these of the `boxes`, and their objects' other rows."""
        if not objects.all():
            self._sample = self._schema.select(self._sample, objects.nonzero()[0])

    def finished(self) -> Sample:
        """Return the sample after all the operations, but for the `normalization`."""
        self._move_fields(self._schema)
        return {**self._sample, "image": self.pixels()}

    def normalized(self) -> Sample:
        """Return the sample after all the operations."""
        sample = self.finished()
        return {**sample, "image": self.normalization.on_image(sample["image"])} if self.normalization else sample

    def _start_from(self, image: Image) -> None:
        self._image, self._image_size, self._image_matrix = image, self.size, _STILL
        self.dtype, self.channels, self.white = image.dtype, image.shape[2], white_of(image.dtype)
        self._colors = self._no_colors()
        self._borders: list[_Border] = []

    def _no_colors(self) -> Colors:
        return Colors(self.dtype, self.channels)

    def _density(self) -> float:
        """Return how many pixels of the frame there are along one of the image."""
        area = self._image_size[0] * self._image_size[1] / (self._image.shape[0] * self._image.shape[1])
        return float(geometry.zoom_of(self._image_matrix) * area**0.5)

    def _drawn(self, image: Image, matrix: Matrix, canvas: Size) -> Image:
        size = self._image_size
        if matrix is _STILL and size_of(image) == canvas:
            return self._colors(image[:, :])
        colors = [border.later(border.color) for border in self._borders]
        fill = colors[0] if colors and np.count_nonzero(colors[0]) else None
        flags = cv2.INTER_CUBIC if self.is_cubic else cv2.INTER_LINEAR
        out = warp_image(*shown_part(image, size, matrix, canvas), canvas, self._colors or None, None, fill, flags)
        for border, color in zip(self._borders, colors, strict=True):
            if border is self._borders[0] and geometry.lies_within(size, border.matrix, border.size):
                continue  # all that is outside the image has this color already
            to_canvas = matrix @ inverse(border.matrix)
            if not geometry.covers(border.size, to_canvas, canvas):
                inside = warp_mask(np.ones(border.size, np.uint8), to_canvas, canvas, 0)
                out = cv2.copyTo(out, inside, filled(canvas, color)).reshape(out.shape)
        return out

    def _would_show_in_fields(self, matrix: Matrix, pads: bool) -> bool:
        """Tell whether a move would bring back what was cut off, or rotate boxes that are not yet upright and cut."""
        rotates = Warp(matrix, self.size, self.size).rotates
        if rotates and self._fields_warp().rotates:
            return True
        return (pads or rotates) and not geometry.lies_within(self._fields_size, self._fields_matrix, self.size)

    def _fields_warp(self) -> Warp:
        return Warp(self._fields_matrix, self._fields_size, self.size, None)

    def _move_fields(self, schema: Schema) -> None:
        if self._fields and self._fields_matrix is not _STILL:
            self._sample = schema.warp(self._sample, self._fields_warp())
        self._fields_size, self._fields_matrix = self.size, _STILL

    def _with_mask_fill(self, fill: float) -> Schema | None:
        """Return the schema with masks that are padded with this value, or ``None`` if they are already."""
        changed = {}
        for name, field in self._fields.items():
            if field.primitive(self._sample[name]) == "mask" and field.fill != fill:
                changed[name] = copy.copy(field)
                changed[name].fill = fill
        return self._schema.with_fields(changed) if changed else None


def _picked(image: Image, size: Size) -> Image:
    return cv2.resize(image, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT).reshape(*size, -1)
