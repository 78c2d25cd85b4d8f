"""The CSV of Vertex AI and AutoML Vision: no header, and perhaps a split before the image, class and four corners."""

from lightning_data_kit.annotations.contents import CORNERS, Annotations, box_table, refuse_all
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables.files import RowFile
from lightning_data_kit.storage.tables.layout import top_row
from lightning_data_kit.vision.folders import is_image_name

NAME = "the CSV of Vertex AI"

_SPLITS = {"validation": "val", "validate": "val", "test": "test"} | dict.fromkeys(
    ["train", "training", "unassigned", ""], "train"
)


def recognizes(file: RowFile) -> bool:
    """Tell whether a file is such an export, and not RetinaNet's, whose rows are shorter and have no split."""
    rows = [row.cells for row in file.head[top_row(file.head, file.options) :]]
    return any(map(is_image_name, rows[0][:2])) and any(
        len(row) > 8 and all(row[first + place] for place in (0, 1, 2, 3, 6, 7)) and is_image_name(row[first])
        for row in rows
        for first in [int(row[0].casefold() in _SPLITS)]
    )


def read(files: list[RowFile], folder: Location | None) -> Annotations:
    """Read the boxes, and the splits as the column ``split``."""
    rows, faults, is_rotated = [], [], False
    for file in files:
        first = file.head[top_row(file.head, file.options)].line
        for line, cells in (row for row in file.rows() if row.line >= first):
            split, image, *rest = cells if cells[0].casefold() in _SPLITS and len(cells) > 1 else ["", *cells]
            label, *numbers = [*rest, *[""] * 9]
            if any(numbers[8:]) or (label and not any(numbers)):
                faults.append(f"{file} line {line} must hold an image, a class and the eight cells of a box.")
                continue
            x1, y1, x2, y2, x3, y3, x4, y4 = numbers[:8]
            corners = x1, y1, x3, y3, x2 or x3, y2 or y1, x4 or x1, y4 or y3
            is_rotated |= corners[4:] != (x3, y1, x1, y3)
            rows.append((f"{file} line {line}", image, _SPLITS[split.casefold()], label, *corners))
    refuse_all(faults)
    box = ("x1", "y1", "x3", "y3", "x2", "y2", "x4", "y4") if is_rotated else CORNERS
    table = box_table(rows, ("filename", "split", "label", *box), files[0], files[0].decimal)
    names = {row[1]: row[1].rpartition("/")[2] for row in rows}  # a download need not keep the folders
    notes = ["the file defines its own splits. To use them, pass split_column='split'"] * any(
        row[2] != "train" for row in rows
    )
    return Annotations(table, folder, "xyxyn", other_names=names, notes=notes)
