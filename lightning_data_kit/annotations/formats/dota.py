"""DOTA: a text file for each image, with four corners in pixels, a class and whether it is difficult on each line."""

import re
from collections.abc import Sequence

from lightning_data_kit.annotations.contents import Annotations, Request
from lightning_data_kit.annotations.documents import Document, Format
from lightning_data_kit.annotations.label_files import NUMBER, read_lines

_LINE = re.compile(rf"((?:{NUMBER}[ \t]+){{8}})(\S.*?)(?:[ \t]+(\d))?")
_HEADERS = ("imagesource:", "gsd:")
_COLUMNS = ("x1", "y1", "x2", "y2", "x3", "y3", "x4", "y4", "label", "difficult")


def read(documents: list[Document], request: Request) -> Annotations:
    """Read the quadrilaterals. The tools that cut scenes into tiles mark a cut object as difficult with a 2."""
    return read_lines(documents, _recognizes, _cells, _COLUMNS, "eight numbers and a class", ("images",))


def _cells(line: str) -> Sequence[str] | None:
    if line.startswith(_HEADERS):
        return ()
    match = _LINE.fullmatch(line)
    return match and (*match[1].split(), match[2], "0" if match[3] in (None, "0") else "1")


def _recognizes(document: Document) -> bool:
    line = document.first_line
    match = _LINE.fullmatch(line)
    return line.startswith(_HEADERS) or bool(match and not re.match(rf"{NUMBER}\s", f"{match[2]} "))


FORMAT = Format("DOTA's label files", ".txt", _recognizes, read, is_nested=True)
