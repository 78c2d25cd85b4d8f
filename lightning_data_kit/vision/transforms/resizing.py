"""How an image meets ``image_size``: the ``resize`` and ``pad_to`` arguments."""

import numbers
from dataclasses import dataclass
from typing import Any, Literal

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Size, letterbox_terms, scaled

ResizeMode = Literal["letterbox", "stretch", "cover", "crop", "shortest_side"]


@dataclass(frozen=True)
class Resize:
    """Where an image lies on its canvas before `Augment` moves it.

    Attributes:
        is_random: Whether an image that ``"cover"`` or ``"crop"`` leave larger or smaller than the canvas is placed at
            random, and not in the middle.
        zoom: For ``"crop"``, the factor by which ``max_side`` shrinks the image.
    """

    mode: ResizeMode = "letterbox"
    is_random: bool = False
    zoom: float = 1.0

    @property
    def slides(self) -> bool:
        """Whether the canvas is a window onto the image."""
        return self.mode in ("cover", "crop")

    @property
    def settings(self) -> str:
        """All that `needed_zoom` depends on, but for ``max_side``."""
        return self.mode

    def canvas(self, size: Size, image_size: Size, max_side: int | None) -> Size:
        """Return the size of the output for an image."""
        if self.mode != "shortest_side":
            return image_size
        factor = image_size[0] / min(size)
        return scaled(size, min(factor, max_side / max(size)) if max_side else factor)

    def terms(self, size: Size, canvas: Size) -> tuple[float, float, float, float]:
        """Return the factors and offsets, each for x and then y, that put an image in the middle of a canvas."""
        if self.mode == "letterbox":
            return letterbox_terms(size, canvas)
        down, across = canvas[0] / size[0], canvas[1] / size[1]
        if self.slides:
            across = down = self.zoom if self.mode == "crop" else max(across, down)
        return across, down, (canvas[1] - across * size[1]) / 2, (canvas[0] - down * size[0]) / 2

    def needed_zoom(self, size: Size, canvas: Size) -> float:
        """Return the share of an image's resolution that the canvas shows."""
        if self.mode == "letterbox":
            return min(canvas[0] / size[0], canvas[1] / size[1])
        return max(self.terms(size, canvas)[:2])


@dataclass(frozen=True)
class CenterCrop(Resize):
    """Covers a canvas that is ``zoom`` times larger, in the whole pixels of torchvision's ``Resize`` and timm's."""

    @property
    def settings(self) -> str:
        return f"center {self.zoom}"

    def terms(self, size: Size, canvas: Size) -> tuple[float, float, float, float]:
        covered = [_whole(side * self.zoom) for side in canvas]
        factor = max(covered[0] / size[0], covered[1] / size[1])
        height, width = _whole(size[0] * factor), _whole(size[1] * factor)
        return width / size[1], height / size[0], round((canvas[1] - width) / 2), round((canvas[0] - height) / 2)


def _whole(pixels: float) -> int:
    """Round down, but not for an error in the last digits."""
    return int(pixels + 1e-6)


LETTERBOX = Resize()


def checked_size(name: str, size: Any) -> Size | None:
    """Return an argument that is a side, a (height, width) or ``None``, as one of the last two."""
    if size is None:
        return None
    sides = list(size) if isinstance(size, list | tuple) else [size, size]
    if len(sides) != 2 or not all(isinstance(side, numbers.Integral) and int(side) >= 1 for side in sides):
        raise DataError(f"{name}={size!r} must be a whole number of pixels, a (height, width), or None.")
    return int(sides[0]), int(sides[1])


def padded_size(size: Size, pad_to: int | Size | None) -> Size:
    """Return the size of a batch whose largest height and width are these."""
    if pad_to is None:
        return size
    if isinstance(pad_to, numbers.Integral):
        return size[0] + -size[0] % int(pad_to), size[1] + -size[1] % int(pad_to)
    height, width = pad_to  # type: ignore[misc]
    if size[0] > height or size[1] > width:
        raise DataError(
            f"pad_to={pad_to!r} is too small for a batch of {size[0]} by {size[1]} pixels. Raise it, or shrink the "
            "images with image_size or max_side."
        )
    return int(height), int(width)
