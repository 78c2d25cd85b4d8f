"""The ``channels`` and ``value_range`` arguments, and the types in which pixels are carried.

An image is carried in one of three types until it becomes float32 on the batch's device. In each, black is 0.

- uint8, whose white is 255.
- uint16: the stored whole numbers, clipped to ``value_range`` and counted from its low end, up to `PixelFormat.white`.
- float32, whose white is 1. Only this and uint8 reach the user's code.
"""

import numbers
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image

ChannelsArgument = Literal["all", 1] | Sequence[int] | None
ValueRangeArgument = Sequence[float] | Sequence[Sequence[float]] | None

_MOST_LEVELS = 65535


@dataclass(frozen=True)
class PixelFormat:
    """Which of a file's bands become channels, and which of its values become 0 and 1."""

    channels: Literal["all", 1] | tuple[int, ...] | None = None
    value_range: tuple[tuple[float, float], ...] | None = None

    @classmethod
    def of(cls, channels: Any, value_range: Any) -> "PixelFormat":
        """Check the two arguments."""
        own = cls(_checked_channels(channels), _checked_range(value_range))
        if own.channels != "all":
            own.check_pairs(len(own.channels) if isinstance(own.channels, tuple) else own.channels or 3)
        return own

    def __str__(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in self.arguments().items())

    def arguments(self) -> dict[str, Any]:
        """Return the arguments as plain values, which `of` takes again."""
        pairs = self.value_range and [list(pair) for pair in self.value_range]
        channels = list(self.channels) if isinstance(self.channels, tuple) else self.channels
        return {"channels": channels, "value_range": pairs[0] if pairs and len(pairs) == 1 else pairs}

    @property
    def picks_bands(self) -> bool:
        """Whether bands are taken as they are stored, and not as the colors of a picture."""
        return self.channels not in (None, 1)

    @property
    def white(self) -> tuple[float, ...]:
        """The value that stands for 1 in a uint16 image, for all channels or for each."""
        return tuple(high - low for low, high in self.value_range or [(0, _MOST_LEVELS)])

    def check_pairs(self, channels: int) -> None:
        """Refuse a ``value_range`` for another number of channels."""
        if self.value_range and len(self.value_range) not in (1, channels):
            raise DataError(
                f"value_range has {len(self.value_range)} pairs, but channels={self.arguments()['channels']!r} gives "
                f"{channels} channels. Give one (low, high), or one for each."
            )

    def carried(self, values: Image) -> Image:
        """Return stored values of (height, width, channels) in the narrowest type that keeps every level."""
        if self.value_range is None:
            return values
        low, high = np.array(self.value_range).T
        is_from_zero = values.dtype == np.uint16 and not low.any() and high.max() <= _MOST_LEVELS
        if is_from_zero and not np.mod(high, 1).any() and values.max() <= high.min():
            return values  # looking takes a fifth of the time of clipping
        if values.dtype.kind in "iu" and values.itemsize <= 4 and max(self.white) <= _MOST_LEVELS:
            least, most = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
            if not np.any(np.mod(self.value_range, 1)) and low.max() <= most and high.min() >= least:
                rows = np.minimum(_rows(values), _along(np.minimum(high, most), values, values.dtype))
                if low.max() > least:
                    np.maximum(rows, _along(np.maximum(low, least), values, values.dtype), out=rows)
                rows = rows.astype(np.uint16, copy=False)
                if low.any():  # both wrap around, and the difference is right
                    rows -= _along(low % (_MOST_LEVELS + 1), values, np.uint16)
                return rows.reshape(values.shape)
        exact = np.promote_types(values.dtype, np.float32)
        with np.errstate(over="ignore"):
            rows = (_rows(values) - _along(low, values, exact)) / _along(high - low, values, exact)
        return rows.clip(0, 1, out=rows).astype(np.float32, copy=False).reshape(values.shape)

    def clipped(self, image: Image) -> Image:
        """Return a uint16 image without what a color change has taken past white."""
        return np.minimum(_rows(image), _along(self.white, image, np.uint16)).reshape(image.shape)

    def for_user(self, image: Image) -> Image:
        """Return a carried image as uint8, or as float32 from 0 to 1."""
        return self.as_float(image) if image.dtype == np.uint16 else image

    def as_float(self, image: Image) -> Image:
        """Return a carried image of (height, width, channels) as float32 from 0 to 1."""
        if image.dtype.kind == "f":
            return image
        white = self.white if image.dtype == np.uint16 else (255,)
        return (_rows(image) / _along(white, image, np.float32)).reshape(image.shape)


RGB = PixelFormat()
"""What is read without either argument."""


def _rows(image: Image) -> Image:
    """Join the last two axes. NumPy is many times slower at broadcasting along a few channels."""
    return image.reshape(len(image), -1)


def _along(values: Any, image: Image, dtype: Any) -> Image:
    """Return one value, or one for each channel, as an operand for `_rows`."""
    return np.tile(np.asarray(values).astype(dtype), image.shape[1] * image.shape[2] // len(values))


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _checked_channels(channels: Any) -> Any:
    if channels is None or (isinstance(channels, str) and channels == "all"):
        return channels
    if _is_whole(channels) and channels == 1:
        return 1
    bands = list(channels) if isinstance(channels, list | tuple | range) or np.ndim(channels) == 1 else []
    if not bands or not all(_is_whole(band) and band >= 0 for band in bands):
        raise DataError(
            f"channels={channels!r} must be 'all', 1 for gray, a list of bands from 0 such as [3, 2, 1], or None."
        )
    return tuple(map(int, bands))


def _checked_range(value_range: Any) -> Any:
    if value_range is None:
        return None
    try:
        pairs = np.array(value_range, float, ndmin=2)
    except (TypeError, ValueError):
        pairs = np.empty(0)
    if pairs.shape[1:] != (2,) or not np.isfinite(pairs).all() or not (pairs[:, 0] < pairs[:, 1]).all():
        raise DataError(
            f"value_range={value_range!r} must be a (low, high) with low below high, or one such pair for each channel."
        )
    return tuple(map(tuple, (pairs[:1] if (pairs == pairs[0]).all() else pairs).tolist()))
