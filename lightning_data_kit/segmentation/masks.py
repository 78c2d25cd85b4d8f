"""From a mask's stored values to class numbers, checked."""

import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cv2
import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.mask_files import Stored, stored_mask, whole_numbers
from lightning_data_kit.vision.resampling import Image

WHITE = 255

_MOST_CLASSES = 1 << 16
_WIDER_THAN_AN_EDGE = np.ones((9, 9), np.uint8)


@dataclass(frozen=True)
class MaskRules:
    """What the values in masks mean.

    Attributes:
        palette: Each class's colour as 0xRRGGBB, or nothing for masks of numbers.
        mask_map: (stored value, class) pairs. Other values stay as they are.
        num_classes: ``None`` while it is unknown.
        is_binary: Whether the masks hold 0 and 255 for classes 0 and 1, perhaps with soft edges.
    """

    palette: tuple[int, ...]
    mask_map: tuple[tuple[int, int], ...]
    ignore_index: int
    num_classes: int | None
    is_binary: bool = False

    @classmethod
    def of(
        cls, palette: Sequence[Any] | None, mask_map: Mapping[Any, int] | None, ignore_index: int, count: int | None
    ) -> "MaskRules":
        """Check the arguments of these names. A palette gives the number of classes, if ``count`` does not."""
        if not isinstance(ignore_index, numbers.Integral):
            raise DataError(f"ignore_index={ignore_index!r} must be a whole number.")
        try:
            pairs = {int(stored): int(number) for stored, number in dict(mask_map or {}).items()}
        except (TypeError, ValueError):
            raise DataError(f"mask_map={mask_map!r} must be a dict from stored values to class numbers.") from None
        codes = () if palette is None else _palette_codes(palette)
        made = {pairs.get(number, number) for number in range(len(codes))}
        count = count or max(made - {ignore_index}, default=-1) + 1 or None
        for number in {*pairs.values(), *made} - {ignore_index}:
            if not 0 <= number < (count or _MOST_CLASSES):
                raise DataError(
                    f"palette and mask_map give class {number}, which is neither ignore_index={ignore_index} nor "
                    f"from 0 to {(count or _MOST_CLASSES) - 1}. Change them, or num_classes."
                )
        return cls(codes, tuple(sorted(pairs.items())), int(ignore_index), count)

    @property
    def leaves_white_open(self) -> bool:
        """Whether the arguments leave it to the masks to tell a foreground of 255 from pixels to ignore."""
        return not self.palette and WHITE not in dict(self.mask_map)

    def values(self, data: bytes) -> Image:
        """Return a number for each pixel of a mask file: its stored value, or its colour's place in the palette."""
        stored = stored_mask(data, bool(self.palette))
        if stored.is_lossy:
            return self._thresholded(stored.values)
        if self.palette:
            return self._by_colour(stored)
        if stored.values.ndim == 2:
            return stored.values
        red, green, blue = cv2.split(stored.values)
        if len(coloured := stored.values[(red != green) | (red != blue)]):
            raise DataError(
                f"it has colours, such as {tuple(coloured[0].tolist())}. Pass palette=, the RGB triple of each class."
            )
        return red

    def classes(self, data: bytes) -> Image:
        """Return a mask file's class numbers, in the narrowest type that holds them."""
        mask = self.values(data)
        if self.is_binary:
            if len(others := greys(mask)) and not has_soft_edges(mask):
                raise DataError(
                    f"it holds {others[0]}, but the masks before it held only 0 and 255 and were taken as binary. "
                    f"Pass mask_map={{255: 1}} if 255 is a class, or {{255: {self.ignore_index}}} to ignore it."
                )
            mask = (mask > WHITE // 2).view(np.uint8)
        elif self.ignore_index == WHITE < (self.num_classes or 0) and self.leaves_white_open and (mask == WHITE).any():
            raise DataError(
                f"it holds 255, which is both one of the {self.num_classes} classes and ignore_index. Pass "
                "ignore_index=-100 for the class, or mask_map={255: 255} to ignore it."
            )
        return self.checked(self._mapped(mask) if self.mask_map else mask)

    def checked(self, mask: Image) -> Image:
        """Return a mask in its narrowest type, or refuse one whose values would break a loss."""
        if (mask := whole_numbers(np.asarray(mask))).ndim != 2:
            raise DataError(f"its shape is {list(mask.shape)}, not (height, width).")
        low, high, count = int(mask.min()), int(mask.max()), self.num_classes or _MOST_CLASSES
        if (low < 0 or high >= count) and (bad := ((mask < 0) | (mask >= count)) & (mask != self.ignore_index)).any():
            raise DataError(
                f"it holds {', '.join(map(str, np.unique(mask[bad])[:5]))}, but classes go from 0 to {count - 1} and "
                f"ignore_index is {self.ignore_index}. Change num_classes or ignore_index, or renumber with mask_map."
            )
        return mask.astype(_narrowest(low, high), copy=False)

    def _mapped(self, mask: Image) -> Image:
        stored, classes = np.array(self.mask_map).T
        low, high = min(int(mask.min()), 0), max(int(mask.max()), WHITE)
        if high - low > _MOST_CLASSES:
            places = np.searchsorted(stored, mask).clip(max=len(stored) - 1)
            return np.where(stored[places] == mask, classes[places], mask)
        table, inside = np.arange(low, high + 1), (low <= stored) & (stored <= high)
        table[stored[inside] - low] = classes[inside]
        table = table.astype(_narrowest(table.min(), table.max()))
        return cv2.LUT(mask, table) if mask.dtype == np.uint8 else table[mask - low]

    def _by_colour(self, stored: Stored) -> Image:
        values = stored.values
        if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= WHITE:
            raise DataError("it holds values that are not 8-bit colours. Leave palette out for masks of numbers.")
        pixels = values.astype(np.uint8, copy=False) if stored.colours is None else stored.colours[values]
        padded = cv2.cvtColor(pixels, cv2.COLOR_RGB2BGRA if pixels.ndim == 3 else cv2.COLOR_GRAY2BGRA)
        codes = padded.view("<u4").ravel() & 0xFFFFFF
        # A mask is mostly long stretches of one colour, so only the first pixel of each is looked up.
        starts = np.flatnonzero(np.append(True, codes[1:] != codes[:-1]))
        order, met = np.argsort(self.palette), codes[starts]
        classes = order[np.searchsorted(self.palette, met, sorter=order).clip(max=len(order) - 1)]
        unknown = np.array(self.palette)[classes] != met
        if stored.colours is not None:  # a palette file's own void, such as the borders in Pascal VOC
            void = unknown & (values.flat[starts] == WHITE)
            classes[void], unknown[void] = self.ignore_index, False
        if unknown.any():
            first = starts[unknown][0]
            y, x = divmod(int(first), values.shape[1])
            raise DataError(
                f"its colour {tuple(int(codes[first]).to_bytes(3))} at x={x}, y={y} is not in palette. Add it, and "
                "send its number to ignore_index with mask_map if it is no class."
            )
        classes = classes.astype(_narrowest(classes.min(), classes.max()))
        return classes.repeat(np.diff(starts, append=len(codes))).reshape(values.shape[:2])

    def _thresholded(self, values: Image) -> Image:
        grey = values if values.ndim == 2 else values.max(axis=2)
        if self.num_classes != 2 or self.palette or 0 < grey.max() < 32 or _has_area(grey, 32, WHITE - 32):
            raise DataError(
                "it is a JPEG or lossy WebP, whose compression has changed its values. Save masks as PNG. Only black "
                "and white ones can be read from such files, with num_classes=2."
            )
        return (grey > WHITE // 2).view(np.uint8) * np.uint8(WHITE)


def greys(mask: Image) -> Image:
    """Return the values of a mask's pixels that are neither 0 nor 255."""
    return mask[(mask != 0) & (mask != WHITE)]


def has_soft_edges(mask: Image) -> bool:
    """Tell whether a mask is black and white but for thin lines of several greys, as smoothing or resizing leaves."""
    if mask.dtype != np.uint8 or (mask.min(), mask.max()) != (0, WHITE):
        return False
    found = np.unique(greys(mask))
    return len(found) > 2 and found[0] <= WHITE // 2 < found[-1] and not _has_area(mask, 1, WHITE - 1)


def _has_area(grey: Any, low: Any, high: Any) -> bool:
    return bool(cv2.erode(cv2.inRange(grey, low, high), _WIDER_THAN_AN_EDGE).any())


def _narrowest(low: int, high: int) -> type[np.integer]:
    kinds = (np.uint8, np.int16, np.uint16, np.int32)
    return next(kind for kind in kinds if np.iinfo(kind).min <= low and high <= np.iinfo(kind).max)


def _palette_codes(palette: Sequence[Any]) -> tuple[int, ...]:
    try:
        codes = tuple(int.from_bytes(bytes([red, green, blue])) for red, green, blue in palette)
    except (TypeError, ValueError):
        raise DataError("palette must be a list of (red, green, blue) from 0 to 255, in class order.") from None
    if not codes or len(set(codes)) < len(codes):
        raise DataError("palette must give each class a colour of its own.")
    return codes
