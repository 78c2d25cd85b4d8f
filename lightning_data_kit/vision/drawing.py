"""Draw the images of a batch side by side, with their names and whatever their kind puts on top."""

import colorsys
import math
from collections.abc import Callable, Mapping, Sequence

import numpy as np
import PIL.Image
import PIL.ImageDraw
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.wording import printable
from lightning_data_kit.inspection.pictures import INK, MOST_SAMPLES, PAPER, font

DrawTargets = Callable[[PIL.Image.Image, int, float], None]
"""Draws on the picture of the batch's sample of this number, which is so many times the size of its image."""

CROWD, MOST_CROWDED = 30, 8
"""An image with more objects is crowded, and so many of those fit on a sheet."""

_TILE, _CROWDED_TILE = 256, 896
_PAGE = 2048  # larger images than a tile keep as much of their size as this width allows
_CAPTION = 18
_GAP = 6
_SWATCH = 14
_HATCH = 8
_SMALL = 16


def color(number: int) -> tuple[int, int, int]:
    """Return a bright color for a class, far from those of the neighboring numbers."""
    shade = 1 - 0.3 * (number // 8 % 2)  # the hues of numbers that are 8 or 13 apart come close
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.7, shade))
    return red, green, blue


def line_width(width: float, height: float) -> int:
    """Return how thick to draw an outline of this size, so that a small object still shows."""
    return 1 if min(width, height) < _SMALL else 2


def sheet(
    images: torch.Tensor,
    captions: Sequence[str],
    overlay: DrawTargets | None = None,
    crowded: bool = False,
    in_pairs: bool = False,
) -> PIL.Image.Image:
    """Return the first of some [B, C, H, W] images in a grid. Those that are not within 0 to 1 are scaled to it.

    Args:
        crowded: Draw them large, two to a row.
        in_pairs: Keep each second image beside the one before it.
    """
    images = images[:MOST_SAMPLES].detach().float().cpu().nan_to_num()
    if images.min() < -0.01 or images.max() > 1.01:
        images = (images - images.min()) / (images.max() - images.min())
    planes = images[:, :3] if images.shape[1] > 2 else images[:, :1].expand(-1, 3, -1, -1)
    pixels = (planes.clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()
    columns, side = min(len(pixels), max(4, math.ceil(math.sqrt(len(pixels))))), max(pixels.shape[1:3])
    columns = min(columns, 2) if crowded else columns + columns % 2 * in_pairs
    zoom = max(_CROWDED_TILE if crowded else _TILE, min(side, _PAGE // columns)) / side
    width, height = max(round(pixels.shape[2] * zoom), 1), max(round(pixels.shape[1] * zoom), 1)
    across, down = width + _GAP, height + _CAPTION + _GAP
    page = PIL.Image.new("RGB", (columns * across + _GAP, math.ceil(len(pixels) / columns) * down + _GAP), PAPER)
    for number, (image, caption) in enumerate(zip(pixels, captions, strict=False)):
        picture = PIL.Image.fromarray(np.ascontiguousarray(image)).resize((width, height))
        if overlay:
            overlay(picture, number, zoom)
        x, y = _GAP + number % columns * across, _GAP + number // columns * down
        page.paste(picture, (x, y))
        PIL.ImageDraw.Draw(page).text((x, y + height + 2), printable(caption)[-(width // 7) :], INK, font())
    return page


def banner(picture: PIL.Image.Image, lines: Sequence[str], fill: tuple[int, int, int]) -> None:
    """Write across the top of a picture."""
    pen = PIL.ImageDraw.Draw(picture)
    pen.rectangle((0, 0, picture.width, len(lines) * _CAPTION), fill)
    for number, line in enumerate(lines):
        pen.text((_GAP, 2 + number * _CAPTION), printable(line), PAPER, font())


def with_note(page: PIL.Image.Image, note: str) -> PIL.Image.Image:
    """Return a page with a line of text below it."""
    longer = PIL.Image.new("RGB", (page.width, page.height + _CAPTION), PAPER)
    longer.paste(page)
    PIL.ImageDraw.Draw(longer).text((_GAP, page.height), note, INK, font())
    return longer


def stacked(upper: PIL.Image.Image, lower: PIL.Image.Image) -> PIL.Image.Image:
    """Return two sheets of the same width, one below the other."""
    return PIL.Image.fromarray(np.vstack([np.asarray(upper), np.asarray(lower)]))


def with_legend(page: PIL.Image.Image, names: Mapping[int, str], ignore_index: int | None) -> PIL.Image.Image:
    """Return a page with the colors of these classes below it."""
    face, x, y, entries = font(), _GAP, page.height, []
    for number, name in names.items():
        width = _SWATCH + 3 * _GAP + int(face.getlength(name := printable(name)))
        x, y = (_GAP, y + _CAPTION) if x > _GAP and x + width > page.width else (x, y)
        entries.append((x, y, number, name))
        x += width
    longer = PIL.Image.new("RGB", (page.width, y + _CAPTION + _GAP), PAPER)
    longer.paste(page)
    for x, y, number, name in entries:
        swatch = PIL.Image.fromarray(hatched((_SWATCH, _SWATCH))) if number == ignore_index else color(number)
        longer.paste(swatch, (x, y, x + _SWATCH, y + _SWATCH))
        PIL.ImageDraw.Draw(longer).text((x + _SWATCH + _GAP, y), name, INK, face)
    return longer


def hatched(size: tuple[int, ...]) -> NDArray[np.uint8]:
    """Return the RGB stripes that mark ignored pixels."""
    stripes = np.indices(size).sum(axis=0) % _HATCH < _HATCH // 2
    return np.repeat(stripes[..., None] * np.uint8(255), 3, axis=2)
