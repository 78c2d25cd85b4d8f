"""The look of previews, and rows of text or a batch of any form as a table."""

import itertools
import reprlib
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import PIL.ImageDraw
import PIL.ImageFont
import torch

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.wording import aligned, printable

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
    lines = aligned([[" ".join(cell) for cell in row] for row in cells], left=(0, len(header) - 1))
    page.info["text"] = "\n".join(lines)
    return page


def batch_picture(batch: Any) -> PIL.Image.Image:
    """Return a picture with a column for each field and a row for each sample."""
    fields = vars(batch) if isinstance(batch, Batch) else batch
    if not isinstance(fields, Mapping):
        fields = dict(enumerate(batch)) if isinstance(batch, tuple | list) else {"batch": batch}
    columns = [
        [brief(item) for item in value[:MOST_SAMPLES]] if _is_rows(value) else [brief(value)]
        for value in fields.values()
    ]
    rows = [[number, *row] for number, row in enumerate(itertools.zip_longest(*columns, fillvalue=""))]
    return table_picture(["", *(f"{name} {_form(value)}" for name, value in fields.items())], rows)


def _is_rows(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or bool(getattr(value, "ndim", 0))


def _form(value: Any) -> str:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return f"({str(value.dtype).removeprefix('torch.')} {list(value.shape)})" if is_array else ""


def brief(value: Any) -> str:
    """Return a value in a few words: the first numbers of an array, and the first fields of a sample."""
    if isinstance(value, Mapping):
        return ", ".join(f"{name}: {brief(own)}" for name, own in itertools.islice(value.items(), MOST_SAMPLES))
    if isinstance(value, float):
        return f"{value:.6g}"
    if isinstance(value, tuple):
        return f"({', '.join(map(brief, value[:MOST_SAMPLES]))})"
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value if isinstance(value, str) else reprlib.repr(value)
    first = [f"{it:.4g}" if isinstance(it, float) else str(it) for it in value.reshape(-1)[:7].tolist()]
    return " ".join(first[:6] + ["..."] * (len(first) > 6))
