"""KITTI's object labels: a text file for each image, with a class and fourteen numbers on each line."""

import re
from collections.abc import Sequence

from lightning_data_kit.annotations.contents import CORNERS, Annotations, Request
from lightning_data_kit.annotations.documents import Document, Format
from lightning_data_kit.annotations.label_files import NUMBER, read_lines

_LINE = re.compile(rf"([^\W\d][^:\n]*?)(?:[ \t]+{NUMBER}){{3}}((?:[ \t]+{NUMBER}){{4}})(?:[ \t]+{NUMBER}){{7,8}}")
_UNLABELED = "dontcare"


def read(documents: list[Document], request: Request) -> Annotations:
    """Read the 2D boxes. A ``DontCare`` region marks objects that nobody labeled, and is no object itself."""
    unlabeled = 0

    def parse(line: str) -> Sequence[str] | None:
        nonlocal unlabeled
        if not (match := _LINE.fullmatch(line)):
            return None
        if match[1].casefold() == _UNLABELED:
            unlabeled += 1
            return ()
        return match[1], *match[2].split()

    wanted = "a class and KITTI's 14 numbers"
    found = read_lines(documents, _recognizes, parse, ("label", *CORNERS), wanted, ("image_2", "images", "image"))
    found.notes.append("truncation, occlusion and the 3D boxes are not read")
    if unlabeled:
        found.notes.append(f"left out {unlabeled:,} DontCare regions")
    return found


def _recognizes(document: Document) -> bool:
    return bool(_LINE.fullmatch(document.first_line))


FORMAT = Format("KITTI's label files", ".txt", _recognizes, read, is_nested=True)
