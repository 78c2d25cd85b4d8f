"""A table that names images: which columns hold the names and the targets, and which file each row means."""

import os
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_data_kit.annotations import matching
from lightning_data_kit.annotations.contents import Annotations
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.folders import is_image_or_array
from lightning_data_kit.vision.stores.folders import Folders

_IMAGE_NAMES = (
    *("filename", "filepath", "imagepath", "imagename", "imagefile", "image", "img", "path", "file", "fname"),
    *("imageid", "imgid", "imgname", "id", "idcode", "name"),
)
_TARGET_NAMES = ("label", "labels", "class", "classes", "classname", "cls", "category", "target", "tags")


class Matched(NamedTuple):
    """The files that a table names.

    Attributes:
        samples: Each row's sample, or -1 where a check has gone on without its file.
        endings: What splits go by.
    """

    store: Folders
    samples: Ids
    endings: list[str]


def image_column(table: Table, given: str | None, targets: Collection[str]) -> str:
    """Return the column of names: the one that was given, else the one of file names, else one with a usual name."""
    if header := next(filter(is_image_or_array, table.names), None):
        raise DataError(
            f"The table has no header: its first line holds {header!r}. Pass column_names=['image', 'label'], and for "
            "columns that a space separates read_options={'sep': ' '}."
        )
    if given:
        return table.find(given)
    free = [name for name in table.names if name not in targets]
    of_files = [name for name in free if len(table) and is_image_or_array(table.text(name)[0].as_py() or "")]
    found = of_files or free
    usual = [name for word in _IMAGE_NAMES for name in found if _plain(name) == word]
    if len(found) != 1 and not usual:
        raise DataError(f"Cannot tell which of the columns {table.names} names the images. Pass it as image_key=.")
    return (usual or found)[0]


def target_column(candidates: Sequence[str], with_names: Collection[str], origin: object) -> str:
    """Return the one column that is left, that has class names, or that has a usual name."""
    usual = [name for name in candidates if _plain(name) in _TARGET_NAMES]
    for found in (candidates, [name for name in candidates if name in with_names], usual):
        if len(found) == 1:
            return found[0]
    raise DataError(
        f"Cannot tell which column of {origin} holds the labels. Pass target=, one or a list of {list(candidates)}, "
        "or target=False for images without labels."
    )


def match_files(
    table: Table, column: str, images: Location | None, beside: Location | None, notes: list[str]
) -> Matched:
    """Find each row's image, in a given folder or else beside the table. The samples are in the table's order."""
    text = table.text(column)
    if len(empty := np.flatnonzero(text.is_null())):
        raise table.error(column, empty, "an image's name in every row")
    codes, distinct = pd.factorize(text.to_pandas())
    written = distinct.tolist()
    listing, files, is_common = matching.find_files(
        Annotations(table, beside), images, written, lambda name: table.where(np.argmax(codes == name))
    )
    samples, names = pd.factorize(np.array([name or None for name in files], object))
    if repeated := int(np.count_nonzero(samples[codes] >= 0)) - len(names):
        notes.append(f"{counted(repeated, 'row')} joined with an earlier one of the same image")
    if images and (others := len(set(listing.images()) - set(names))):
        notes.append(f"{counted(others, 'image')} of {listing.root} not in the table")
    store = Folders({"image": (listing.root, [listing.entries[name] for name in names])})
    endings = matching.split_names(names.tolist(), dict(zip(files, written, strict=True)), is_common)
    return Matched(store, samples[codes], endings)


def folder_of(data: Any, storage_options: dict[str, Any] | None) -> Location | None:
    """Return the folder that a table's file lies in."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    if not isinstance(first, str | os.PathLike):
        return None
    location = Location.of_folder(first, storage_options)
    return location if location.is_folder() else location.parent


def _plain(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.casefold())
