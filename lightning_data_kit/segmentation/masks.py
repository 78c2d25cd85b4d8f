"""From a mask's stored values to class numbers, checked."""

import functools
import numbers
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import cv2
import numpy as np

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.segmentation.mask_files import Stored, stored_mask, whole_numbers
from lightning_data_kit.segmentation.palettes import Numbering, check_palette
from lightning_data_kit.vision.no_data import ignoring
from lightning_data_kit.vision.resampling import Image, Size, size_of

WHITE = 255
MOST_CLASSES = 1 << 16

_DARKEST_COLOR = 64  # no palette has a darker red, so one below this is a class number
_TYPES = [(np.iinfo(kind).min, np.iinfo(kind).max, kind) for kind in (np.uint8, np.int16, np.uint16, np.int32)]
_WIDER_THAN_AN_EDGE = np.ones((9, 9), np.uint8)
_LEAST_SCALE, _MOST_SCALE = 1.1, 16  # nearer sizes suggest a crop, and further ones a placeholder


@dataclass(frozen=True)
class MaskRules:
    """What the values in masks mean.

    Attributes:
        palette: Each class's color as 0xRRGGBB, or nothing for masks of numbers.
        mask_map: (stored value, class) pairs. Other values stay as they are.
        num_classes: ``None`` while it is unknown.
        names: The classes' names, if they were given.
        is_binary: Whether the masks hold 0 and 255 for classes 0 and 1, perhaps with soft edges.
        numberings: How some of the masks number their colors, which each palette file must agree with.
        in_parts: Whether masks are read by windows, as those of large scenes are.
    """

    palette: tuple[int, ...]
    mask_map: tuple[tuple[int, int], ...]
    ignore_index: int
    num_classes: int | None
    names: list[str] | None = field(default=None, repr=False)
    is_binary: bool = False
    numberings: tuple[Numbering, ...] = field(default=(), repr=False)
    in_parts: bool = False

    @classmethod
    def of(
        cls,
        num_classes: int | None,
        classes: Sequence[str] | None,
        palette: Sequence[Any] | None,
        mask_map: Mapping[Any, int] | None,
        ignore_index: int,
    ) -> "MaskRules":
        """Check the DataModule's arguments of these names. The first three may each give the number of classes."""
        check_count("num_classes", num_classes)
        names = None if classes is None else [str(name) for name in classes]
        if names and num_classes not in (None, len(names)):
            raise DataError(f"num_classes={num_classes} contradicts the {len(names)} names in classes.")
        if not isinstance(ignore_index, numbers.Integral):
            raise DataError(f"ignore_index={ignore_index!r} must be a whole number.")
        try:
            pairs = {int(stored): int(number) for stored, number in dict(mask_map or {}).items()}
        except (TypeError, ValueError):
            raise DataError(f"mask_map={mask_map!r} must be a dict from stored values to class numbers.") from None
        codes = () if palette is None else _palette_codes(palette)
        made = {pairs.get(number, number) for number in range(len(codes))}
        count = num_classes or len(names or ()) or max(made - {ignore_index}, default=-1) + 1 or None
        for number in {*pairs.values(), *made} - {ignore_index}:
            if not 0 <= number < (count or MOST_CLASSES):
                raise DataError(
                    f"palette and mask_map give class {number}, which is neither ignore_index={ignore_index} nor "
                    f"from 0 to {(count or MOST_CLASSES) - 1}. Change them, or num_classes."
                )
        return cls(codes, tuple(sorted(pairs.items())), int(ignore_index), count, names)

    def relabeled(self, label_map: LabelMap) -> "MaskRules":
        """Return the rules with ``label_map`` folded into ``mask_map``, so that a pixel is still looked up once."""
        if not label_map:
            return self
        if self.num_classes is None:
            raise DataError("label_map renumbers the classes, so pass the masks' own: classes, or num_classes.")
        before = self.names or list(map(str, range(self.num_classes)))
        names, after = label_map.renumbering(before)
        ignored, stored = self.ignore_index, dict(self.mask_map)
        if any(new == ignored != old for old, new in enumerate(after)) or ignored == WHITE < self.num_classes:
            raise DataError(f"With label_map, ignore_index={ignored} would also be a class. Pass ignore_index=-100.")
        new = {old: number for old, number in enumerate(after) if number >= 0 and old != ignored}
        pairs = {value: new.get(stored.get(value, value), ignored) for value in {*range(self.num_classes), *stored}}
        return replace(self, mask_map=tuple(sorted(pairs.items())), num_classes=len(names), names=names)

    @property
    def leaves_white_open(self) -> bool:
        """Whether the arguments leave it to the masks to tell a foreground of 255 from pixels to ignore."""
        return not self.palette and WHITE not in dict(self.mask_map)

    def values(self, data: bytes) -> Image:
        """Return a number for each pixel of a mask file: its stored value, or its color's place in the palette."""
        return self._values(stored_mask(data, {0, WHITE, *dict(self.mask_map)}))

    def _values(self, stored: Stored) -> Image:
        if stored.is_lossy:
            return self._thresholded(stored.values)
        if self.palette:
            return self._by_color(stored)
        check_palette(stored, self.numberings, dict(self.mask_map))
        return stored.values if stored.values.ndim == 2 else _one_channel(stored.values)

    def classes(self, data: bytes) -> Image:
        """Return a mask file's class numbers, in the narrowest type that holds them."""
        stored = stored_mask(data, {0, *dict(self.mask_map), *[WHITE] * self.is_binary})
        if stored.missing is None:
            return self._classes(self._values(stored))
        if stored.missing.all():
            return self.checked(np.full(stored.missing.shape, self.ignore_index))
        return self.checked(ignoring(self._classes(self._values(stored)), stored.missing, self.ignore_index))

    def _classes(self, mask: Image) -> Image:
        if self.is_binary:
            # A part's edge may leave too little of a soft outline for it to be told as one.
            if not (is_black_and_white(mask) or (self.in_parts and is_black_and_white(mask[4:-4, 4:-4]))):
                raise DataError(
                    f"it holds {_grays(mask)[0]}, but other masks held only 0 and 255 and were taken as binary. "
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
        low, high, count = int(mask.min()), int(mask.max()), self.num_classes or MOST_CLASSES
        if low < 0 or high >= count:
            outside = mask >= count if low >= 0 else (mask < 0) | (mask >= count)
            if (bad := outside & (mask != self.ignore_index)).any():
                raise DataError(
                    f"it holds {', '.join(map(str, np.unique(mask[bad])[:5]))}, but classes go from 0 to {count - 1} "
                    f"and ignore_index is {self.ignore_index}. Change num_classes or ignore_index, "
                    "or renumber with mask_map."
                )
        return mask.astype(_narrowest(low, high), copy=False)

    def _mapped(self, mask: Image) -> Image:
        if mask.dtype == np.uint8:
            return cv2.LUT(mask, self._mapped_bytes)
        values, lengths = runs_of(mask)
        return self._renumbered(values).repeat(lengths).reshape(mask.shape)

    @functools.cached_property
    def _mapped_bytes(self) -> Image:
        return self._renumbered(np.arange(256))

    def _renumbered(self, values: Image) -> Image:
        stored, classes = np.array(self.mask_map).T
        places = np.searchsorted(stored, values).clip(max=len(stored) - 1)
        return _narrowed(np.where(stored[places] == values, classes[places], values))

    def _by_color(self, stored: Stored) -> Image:
        values, shape = stored.values, stored.values.shape[:2]
        if values.dtype != np.uint8 and not 0 <= values.min() <= values.max() <= WHITE:
            raise DataError("it holds values that are not 8-bit colors. Leave palette out for masks of numbers.")
        if stored.colors is None:
            codes, lengths = runs_of(_color_codes(values.astype(np.uint8, copy=False)))
            is_void = np.zeros(len(codes), bool)
        else:
            indexes, lengths = runs_of(values)
            codes = _color_codes(stored.colors[None])[indexes]
            is_void = indexes == WHITE  # a palette file's own, such as the borders in Pascal VOC
        palette, codes = np.array(self.palette, np.uint32), codes & 0xFFFFFF
        order = np.argsort(palette)
        classes = order[np.searchsorted(palette[order], codes).clip(max=len(order) - 1)]
        is_known = palette[classes] == codes
        if len(unknown := np.flatnonzero(~is_known & ~is_void)):
            y, x = divmod(int(lengths[: unknown[0]].sum()), shape[1])
            raise DataError(
                f"its color {tuple(int(codes[unknown[0]]).to_bytes(3))} at x={x}, y={y} is not in palette. Add it, "
                "and send its number to ignore_index with mask_map if it is no class."
            )
        return _narrowed(np.where(is_known, classes, self.ignore_index)).repeat(lengths).reshape(shape)

    def _thresholded(self, values: Image) -> Image:
        gray = values if values.ndim == 2 else values.max(axis=2)
        if self.num_classes != 2 or self.palette or 0 < gray.max() < 32 or _has_area(gray, 32, WHITE - 32):
            raise DataError(
                "it is a JPEG or lossy WebP, whose compression has changed its values. Save masks as PNG. Only black "
                "and white ones can be read from such files, with num_classes=2."
            )
        return (gray > WHITE // 2).view(np.uint8) * np.uint8(WHITE)


def at_image_size(mask: Image, size: Size, place: str) -> Image:
    """Return a mask at its image's size. One of the same shape at another resolution is scaled, by nearest pixel."""
    if (own := size_of(mask)) == size:
        return mask
    (short, long), (big_short, big_long) = (
        sides if size[0] <= size[1] else sides[::-1] for sides in sorted((own, size), key=sum)
    )
    scale = big_long / long
    if _LEAST_SCALE <= scale <= _MOST_SCALE and abs(short - big_short / scale) <= 1:
        return cv2.resize(mask, size[::-1], interpolation=cv2.INTER_NEAREST_EXACT)
    raise DataError(
        f"its image is {size[1]}x{size[0]} but its mask in {place} is {own[1]}x{own[0]}. "
        + ("Is one of them rotated by EXIF?" if own == size[::-1] else "Crop, pad or resize one of them to fit.")
    )


def runs_of(mask: Image) -> tuple[Image, Image]:
    """Return the value and the length of each stretch of equal pixels, of which a mask has far fewer than pixels."""
    flat = mask.ravel()
    ends = np.append(np.flatnonzero(flat[1:] != flat[:-1]), len(flat) - 1)
    return flat[ends], np.diff(ends, prepend=-1)


def is_black_and_white(mask: Image) -> bool:
    """Tell whether a mask holds only 0 and 255, but for thin lines of several grays, as smoothing leaves."""
    if np.count_nonzero(mask) == np.count_nonzero(mask == WHITE):
        return True
    if mask.dtype != np.uint8 or (mask.min(), mask.max()) != (0, WHITE):
        return False
    grays = _grays(mask)
    return len(grays) > 2 and grays[0] <= WHITE // 2 < grays[-1] and not _has_area(mask, 1, WHITE - 1)


def _grays(mask: Image) -> Image:
    return np.unique(mask[(mask != 0) & (mask != WHITE)])


def _one_channel(colors: Image) -> Image:
    """Return the numbers of a mask that has them in all three channels, or in red alone as simulators write them."""
    red, green, blue = cv2.split(colors)
    if np.array_equal(green, blue):
        if np.array_equal(red, green):
            return red
        if not green.any():
            if red.max() < _DARKEST_COLOR:
                return red
            raise DataError(
                f"it has values up to {red.max()} in its red channel alone. If they are class numbers, pass "
                "palette=[(n, 0, 0) for n in range(num_classes)]. If they are colors, list them in palette."
            )
    color = tuple(colors[(red != green) | (red != blue)][0].tolist())
    raise DataError(f"it has colors, such as {color}. Pass palette=, the RGB triple of each class.")


def _color_codes(pixels: Image) -> Image:
    """Return each pixel of an 8-bit gray or RGB image as 0xFFRRGGBB."""
    return cv2.cvtColor(pixels, cv2.COLOR_RGB2BGRA if pixels.ndim == 3 else cv2.COLOR_GRAY2BGRA).view("<u4").ravel()


def _has_area(gray: Any, low: Any, high: Any) -> bool:
    return bool(cv2.erode(cv2.inRange(gray, low, high), _WIDER_THAN_AN_EDGE).any())


def _narrowest(low: int, high: int) -> type[np.integer]:
    return next(kind for least, most, kind in _TYPES if least <= low and high <= most)


def _narrowed(values: Image) -> Image:
    return values.astype(_narrowest(values.min(), values.max()))


def _palette_codes(palette: Sequence[Any]) -> tuple[int, ...]:
    try:
        codes = tuple(int.from_bytes(bytes([red, green, blue])) for red, green, blue in palette)
    except (TypeError, ValueError):
        raise DataError("palette must be a list of (red, green, blue) from 0 to 255, in class order.") from None
    if not codes or len(set(codes)) < len(codes):
        raise DataError("palette must give each class a color of its own.")
    return codes
