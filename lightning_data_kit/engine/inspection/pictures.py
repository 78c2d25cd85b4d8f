"""The look of previews, and rows of text as a picture."""

import textwrap
from collections.abc import Sequence

import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont

from lightning_data_kit.engine.inspection.findings import printable
from lightning_data_kit.engine.inspection.report import aligned

MOST_SAMPLES = 32
PAPER, INK = (250, 250, 250), (40, 40, 40)

_STRIPE = (234, 238, 244)
_LINE, _GAP = 16, 8
_CHARACTERS_ACROSS, _MOST_LINES = 140, 6


def font() -> PIL.ImageFont.FreeTypeFont | PIL.ImageFont.ImageFont:
    """Return the font of captions and labels."""
    return PIL.ImageFont.load_default(12)


def table_picture(header: Sequence[object], rows: Sequence[Sequence[object]]) -> PIL.Image.Image:
    """Draw a table, whose long cells are wrapped. ``info["text"]`` holds it as text."""
    cells = [
        [textwrap.wrap(printable(cell), _CHARACTERS_ACROSS, max_lines=_MOST_LINES) or [""] for cell in row]
        for row in (header, *rows)
    ]
    face, columns = font(), zip(*cells, strict=True)
    widths = [int(max(face.getlength(line) for cell in column for line in cell)) + 2 * _GAP for column in columns]
    heights = [max(map(len, row)) * _LINE + _GAP for row in cells]
    page = PIL.Image.new("RGB", (sum(widths), sum(heights)), PAPER)
    pen, top = PIL.ImageDraw.Draw(page), 0
    for number, (row, height) in enumerate(zip(cells, heights, strict=True)):
        pen.rectangle((0, top, page.width, top + height), PAPER if number % 2 else _STRIPE if number else INK)
        left = _GAP
        for cell, width in zip(row, widths, strict=True):
            for place, line in enumerate(cell):
                pen.text((left, top + _GAP // 2 + place * _LINE), line, INK if number else PAPER, face)
            left += width
        top += height
    starts = aligned([[" ".join(cell) for cell in row[:-1]] for row in cells])
    page.info["text"] = "\n".join(f"{start}  {' '.join(row[-1])}" for start, row in zip(starts, cells, strict=True))
    return page
