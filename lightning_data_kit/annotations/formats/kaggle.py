"""Kaggle's tables of run lengths whose first column joins an image and a class, as in ``0a1b.jpg_3``."""

import pyarrow.compute as pc

from lightning_data_kit.annotations.contents import Annotations, Dialect, Request
from lightning_data_kit.storage.tables import Table

_JOINED = ("imageid_classid", "image_label")
_PARTS = r"^(?P<image>.*\.[A-Za-z]{3,4}|.*)_(?P<label>.+)$"


def read(table: Table, request: Request) -> Annotations:
    """Give the image and the class a column each."""
    first = table.names[0]
    parts = pc.extract_regex(table.text(first), _PARTS)
    arrow = table.arrow.drop_columns([first])
    for name in ("image", "label"):
        arrow = arrow.append_column(name, pc.struct_field(parts, name))
    return Annotations(Table(arrow, table.runs), is_users_table=True)


def _recognizes(table: Table) -> bool:
    names = list(map(str.casefold, table.names))
    return len(names) == 2 and names[0] in _JOINED and names[1] == "encodedpixels"


DIALECT = Dialect("Kaggle's CSV of run lengths", _recognizes, read)
