"""Draw the images of a batch side by side, with their names and whatever their kind puts on top."""

import colorsys
import math
from collections.abc import Callable, Sequence

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from lightning_data_kit.vision.batch import ImageBatch

Overlay = Callable[[PIL.Image.Image, int, float], None]
"""Draws on the picture of the batch's sample of this number, which is so many times the size of its image."""

MOST_PICTURES = 32

_TILE = 256
_CAPTION = 18
_GAP = 6
_PAPER, _INK = (250, 250, 250), (40, 40, 40)


def colour(number: int) -> tuple[int, int, int]:
    """Return a bright colour for a class, far from those of the neighbouring numbers."""
    red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * 0.618034 % 1, 0.7, 1))
    return red, green, blue


def sheet(batch: ImageBatch, overlay: Overlay) -> PIL.Image.Image:
    """Return the first images of a batch in a grid, as the model gets them but with normalisation undone."""
    images = batch._normalization.undo(batch.images[:MOST_PICTURES].detach().float().cpu())
    if images.min() < -0.01 or images.max() > 1.01:  # a transform has normalised them
        images = (images - images.min()) / (images.max() - images.min())
    pixels = (images[:, :3].expand(-1, 3, -1, -1).clamp(0, 1) * 255).round().byte().permute(0, 2, 3, 1).numpy()
    zoom = _TILE / max(pixels.shape[1:3])
    width, height = max(round(pixels.shape[2] * zoom), 1), max(round(pixels.shape[1] * zoom), 1)
    columns = min(len(pixels), max(4, math.ceil(math.sqrt(len(pixels)))))
    across, down = width + _GAP, height + _CAPTION + _GAP
    page = PIL.Image.new("RGB", (columns * across + _GAP, math.ceil(len(pixels) / columns) * down + _GAP), _PAPER)
    for number, image in enumerate(pixels):
        picture = PIL.Image.fromarray(np.ascontiguousarray(image)).resize((width, height))
        overlay(picture, number, zoom)
        x, y = _GAP + number % columns * across, _GAP + number // columns * down
        page.paste(picture, (x, y))
        PIL.ImageDraw.Draw(page).text((x, y + height + 2), batch.names[number][-(width // 7) :], _INK, font())
    return page


def draw_boxes(picture: PIL.Image.Image, boxes: np.ndarray, labels: Sequence[int], names: Sequence[str]) -> None:
    """Outline xyxy boxes in their classes' colours, each with its name."""
    pen = PIL.ImageDraw.Draw(picture)
    for box, label, name in zip(boxes.tolist(), labels, names, strict=True):
        pen.rectangle(box, outline=colour(label), width=2)
        corner = box[0] + 1, max(box[1] - 13, 0)
        pen.rectangle(pen.textbbox(corner, name, font()), colour(label))
        pen.text(corner, name, (0, 0, 0), font())


def font() -> PIL.ImageFont.FreeTypeFont | PIL.ImageFont.ImageFont:
    """Return the font of captions and labels."""
    return PIL.ImageFont.load_default(12)
