"""A sequence of color changes, composed into as few passes over the pixels as give the same values."""

from collections.abc import Callable
from typing import Literal, NamedTuple

import cv2
import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.resampling import Image, recolored

Recoloring = Callable[[Image], Image]
"""Returns a new image of the same shape and type."""

_LEVELS = np.arange(256, dtype=np.uint8)


def white_of(dtype: np.dtype) -> float:
    """Return the value of white."""
    return 255 if dtype == np.uint8 else 1


def stored(values: NDArray, dtype: np.dtype) -> Image:
    """Return values in an image's type, cut off at black and white."""
    values = np.minimum(np.maximum(values, 0), white_of(dtype))
    return (np.rint(values) if dtype == np.uint8 else values).astype(dtype)


class _Pass(NamedTuple):
    kind: Literal["matrix", "table", "function"]
    values: NDArray = _LEVELS
    function: Recoloring = np.copy


class Colors:
    """Color changes for images of one type and number of channels. Each cuts off at black and white."""

    def __init__(self, dtype: np.dtype, channels: int) -> None:
        self._dtype, self._channels = dtype, channels
        self.passes: list[_Pass] = []

    def __bool__(self) -> bool:
        return bool(self.passes)

    def __call__(self, image: Image) -> Image:
        """Return an image with all the changes, and leave the given one as it is."""
        for kind, values, function in self.passes:
            if kind == "matrix":
                image = recolored(image, values)
                if self._dtype != np.uint8 and not _only_averages(values):
                    image.clip(0, 1, out=image)
            else:
                image = (cv2.LUT(image, values) if kind == "table" else function(image)).reshape(image.shape)
        return image

    def add_matrix(self, matrix: NDArray) -> None:
        """Add an affine map of [C, C + 1]. It joins the one before, unless that one cuts off some colors."""
        if self.passes and self.passes[-1].kind == "matrix" and self._stays_in_range(self.passes[-1].values):
            offsets, matrix = matrix[:, -1], matrix[:, :-1] @ self.passes.pop().values
            matrix[:, -1] += offsets
        self.passes.append(_Pass("matrix", matrix))

    def add_curve(self, curve: Recoloring) -> None:
        """Add a change in which each value depends on itself alone. For uint8, any run of these is one table."""
        if self._dtype != np.uint8:
            self.add_function(curve)
            return
        if self.passes and self.passes[-1].kind == "table":
            table = self.passes.pop().values
        else:
            table = _LEVELS.repeat(self._channels).reshape(1, 256, self._channels)
        self.passes.append(_Pass("table", np.ascontiguousarray(curve(table)).reshape(table.shape)))

    def add_function(self, function: Recoloring) -> None:
        """Add any other change in which each pixel depends on itself alone."""
        self.passes.append(_Pass("function", function=function))

    def _stays_in_range(self, matrix: NDArray) -> bool:
        white = white_of(self._dtype)
        for *factors, offset in matrix.tolist():
            least = offset + white * sum(factor for factor in factors if factor < 0)
            most = offset + white * sum(factor for factor in factors if factor > 0)
            if least < -0.002 * white or most > 1.002 * white:
                return False
        return True


def _only_averages(matrix: NDArray) -> bool:
    """Tell grayscale and new orders of channels, which suit values of any range, such as normalized ones."""
    return bool(matrix.min() >= 0 and not matrix[:, -1].any() and abs(matrix.sum(axis=1) - 1).max() < 1e-6)
