"""Tell palette files whose indexes are class numbers from those that number their colors anew in each file."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import cv2
import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.mask_files import Stored

_GRAY = 0x010101
_MOST_SHOWN = 32


class Numbering(NamedTuple):
    """The numbers that a mask uses, and the color of each as 0xRRGGBB."""

    name: str
    numbers: list[int]
    colors: list[int]
    palette: str  # all of it in hex, or "" for a gray file
    is_fitted: bool  # whether the palette holds no color but those in use, as an optimizer leaves it

    @classmethod
    def of(cls, stored: Stored, name: str) -> "Numbering":
        """Look at a mask. Only palette and 8-bit gray ones have any numbers."""
        if stored.is_lossy or stored.values.ndim > 2 or stored.values.dtype != np.uint8:
            return cls(name, [], [], "", False)
        numbers = np.flatnonzero(cv2.calcHist([stored.values], [0], None, [256], [0, 256]))
        if stored.colors is None:
            return cls(name, numbers.tolist(), (numbers * _GRAY).tolist(), "", False)
        codes = stored.colors @ np.array([1 << 16, 1 << 8, 1])
        colors = codes[numbers].tolist()
        return cls(name, numbers.tolist(), colors, stored.colors.tobytes().hex(), {*codes.tolist()} <= {0, *colors})

    @property
    def is_fitted_gray(self) -> bool:
        """Whether it may have been a gray file until it was optimized."""
        return self.is_fitted and not any(color % _GRAY for color in self.colors)


def check_palette(stored: Stored, known: Sequence[Numbering], mask_map: Mapping[int, int]) -> None:
    """Refuse a palette file that numbers its colors otherwise than the known masks do."""
    if stored.colors is not None:
        palette = stored.colors.tobytes().hex()
        if others := [other for other in known if other.palette != palette]:
            check_agreement(Numbering.of(stored, "this one"), others, mask_map, known)


def check_agreement(
    own: Numbering, others: Sequence[Numbering], mask_map: Mapping[int, int], known: Sequence[Numbering]
) -> None:
    """Refuse a mask that contradicts one of the others, and list the colors of all the known ones."""
    for other in others:
        if own.palette != other.palette and (conflict := _conflict(own, other, mask_map)):
            colors = sorted({color for mask in (own, *known) for color in mask.colors})
            listing = ", ".join(map(_rgb, colors[:_MOST_SHOWN])) + ", ..." * (len(colors) > _MOST_SHOWN)
            raise DataError(
                f"the masks' palettes differ, as PNG optimizers leave them: {conflict}. To read them by color, pass "
                f"each class's in class order, such as palette=[{listing}]. If their indexes are the class numbers, "
                "save those as gray files."
            )


def _conflict(a: Numbering, b: Numbering, mask_map: Mapping[int, int]) -> str | None:
    if not (a.palette and b.palette) and not (a.is_fitted_gray or b.is_fitted_gray):
        return None  # class numbers, of which some files show theirs in color
    own, theirs = (
        {(mask_map.get(number, number), color): number for number, color in zip(m.numbers, m.colors, strict=True)}
        for m in (a, b)
    )
    recoloring_counts = a.palette and b.palette and (a.is_fitted or b.is_fitted)
    for label, color in own.keys() - theirs.keys():
        for other_label, other_color in theirs.keys() - own.keys():
            number, other_number = own[label, color], theirs[other_label, other_color]
            if color == other_color:
                return f"{_rgb(color)} is number {number} in {a.name} but {other_number} in {b.name}"
            if number == other_number and recoloring_counts:
                return f"number {number} is {_rgb(color)} in {a.name} but {_rgb(other_color)} in {b.name}"
    return None


def _rgb(color: int) -> str:
    return str(tuple(color.to_bytes(3)))
