"""Tables with a row for each image, whose cells hold the image files: what Parquet and Hugging Face data share."""

import functools
import os
import posixpath
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.messages import progress
from lightning_data_kit.order.hashing import derive, digest, hash_contents, hash_names
from lightning_data_kit.storage.cache import Arrays, cached_arrays
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.shards.table import Names
from lightning_data_kit.storage.store import Catalog, Store
from lightning_data_kit.vision.sources import header_of
from lightning_data_kit.vision.stores.request import StoreRequest

_SCAN_FORMAT = 2
_USUAL = {
    "image": "image img pixel_values image_bytes image_data jpg jpeg photo rgb input",
    "mask": "mask masks annotation label labels segmentation segmentation_mask seg semantic_mask mask_bytes gt target",
}


def holds_files(kind: pa.DataType) -> bool:
    """Tell whether a column is binary, or a struct of ``bytes`` and ``path``."""
    if pa.types.is_struct(kind):
        return "bytes" in kind.names
    return bool(pa.types.is_binary(kind) or pa.types.is_large_binary(kind) or pa.types.is_binary_view(kind))


def has_images(schema: pa.Schema, request: StoreRequest) -> bool:
    """Tell a table of images from one that only names them, and may have a binary column of something else."""
    names = [*_USUAL["image"].split(), (request.pictures["image"] or "").casefold()]
    return any(holds_files(it.type) and (pa.types.is_struct(it.type) or it.name.casefold() in names) for it in schema)


def picture_columns(schema: pa.Schema, request: StoreRequest, origin: object) -> dict[str, str]:
    """Return each picture's column: the one that the user named, else the one with a usual name, else the last left."""
    free = [field.name for field in schema if holds_files(field.type)]
    chosen = {}
    for role, given in sorted(request.pictures.items(), key=lambda item: item[1] is None):
        usual = [name for name in free if name.casefold() in _USUAL.get(role, "").split()]
        found = [name for name in free if name == given] if given else usual or free
        if len(found) != 1:
            argument = f"columns={{{role!r}: ...}}" if request.needs_catalog else f"{role}_key="
            raise DataError(
                f"Cannot tell which column of {origin} holds the {role} files. Of its columns {schema.names}, those "
                f"left with bytes or an Image feature are {free}. Name one with {argument}"
                + (", or cast a column of paths to datasets.Image()." if not found else ".")
            )
        chosen[role] = found[0]
        free.remove(found[0])
    for name in request.values:
        if name not in schema.names or holds_files(schema.field(name).type):
            raise DataError(f"{origin} has no column of values called {name!r}. {suggestion(name, schema.names)}")
    request.notes += [f"columns of files that are not read: {', '.join(map(repr, free))}"] * bool(free)
    return chosen


def class_names_in(feature: Any, name: str = "") -> dict[str, list[str]]:
    """Find each ``ClassLabel`` in Hugging Face's features as JSON, by the name of the innermost field."""
    if isinstance(feature, list):
        return class_names_in(feature[0], name) if feature else {}
    if not isinstance(feature, dict):
        return {}
    if isinstance(kind := feature.get("_type"), str):
        return {name: feature["names"]} if kind == "ClassLabel" else class_names_in(feature.get("feature"), name)
    return {key: names for own, inner in feature.items() for key, names in class_names_in(inner, own).items()}


class CellStore(Store):
    """A subclass gives the cells and the other columns, and calls this constructor once it can.

    Args:
        key: Changes when any cell does.
        pictures: Each role's column.
        features: Hugging Face's, as JSON.
        folder: What a cell's path is relative to, or ``None`` if paths are not followed.

    Attributes:
        image_hashes: Of each image's bytes, or of its path if the cell has none.
    """

    def __init__(
        self, request: StoreRequest, key: str, count: int, pictures: dict[str, str], features: Any, folder: str | None
    ) -> None:
        if not count:
            raise DataError(f"{self.place(0)} has no rows.")
        self._folder, self._values, self._class_names = folder, request.values, class_names_in(features)
        self.key = f"{derive(key, str(pictures)):016x}"
        found = cached_arrays("image-sizes", f"{_SCAN_FORMAT}-{self.key}", lambda: self._scan(count, list(pictures)))
        if len(found["links"]):
            self.key = f"{derive(self.key, *map(self._state_of, found['links'].tolist())):016x}"
            found = cached_arrays("image-sizes", f"{_SCAN_FORMAT}-{self.key}", lambda: self._with_links(found))
        self._headers, self.sizes = found["headers"], {role: found[role] for role in pictures}
        self.image_hashes = found["hashes"]
        self._names = Names(pa.array(found["names"].tolist(), pa.string()))
        for role in pictures.keys() - {"image"}:
            if len(lacking := np.flatnonzero(self.sizes[role] < 0)) and not request.may_lack_labels:
                raise DataError(
                    f"In {self.place(lacking[0])}, {len(lacking):,} of {count:,} samples have no {role}, such as "
                    f"sample {lacking[0]}. Remove them, or pass on_error='skip' if they are few."
                )

    @abstractmethod
    def cell(self, index: int, role: str) -> Any:
        """Return a cell as it is stored: bytes, a dict of ``bytes`` and ``path``, or ``None``."""

    @abstractmethod
    def other_columns(self) -> pa.Table:
        """Read all rows of the columns that hold no files."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("_others", "columns")}

    @property
    def names(self) -> Names:
        """The names of the image files if they are all distinct, and else the numbers of the rows."""
        return self._names

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(hash_names(self.names), *self.sizes.values())

    @functools.cached_property
    def columns(self) -> Mapping[str, Any]:
        flat = [field.name for field in self._others.schema if not pa.types.is_nested(field.type)]
        return {name: self._others[name].to_pandas() for name in flat}

    def read(self, index: int, role: str) -> bytes | None:
        data, path = _parts(self.cell(index, role))
        return self._linked(path).read() if data is None and path else data

    def values(self, index: int) -> dict[str, Any]:
        return {name: self._others[name][index].as_py() for name in self._values}

    def catalog(self) -> Catalog:
        return Catalog(self._headers.copy(), self._records(), self._class_names, {})

    @functools.cached_property
    def _others(self) -> pa.Table:
        return self.other_columns()

    def _records(self) -> Iterator[Any]:
        if not self._others.num_columns:
            yield from [None] * len(self.names)
            return
        for batch in self._others.to_batches(1024):
            yield from batch.to_pylist()

    def _linked(self, path: str) -> Location:
        """Locate the file of a cell without bytes. A table never makes this machine ask a server."""
        member, file = path.split("::", 1) if path.startswith("zip://") and "::" in path else ("", path)
        if self._folder is None or "://" in file or "::" in file:
            raise DataError(f"{self.place(0)} has a path in place of an image's bytes. Only local paths are read.")
        file = os.path.join(self._folder, file)
        return Location.of(f"{member}::{file}" if member else file)

    def _state_of(self, path: str) -> str:
        return f"{(location := self._linked(path))} {location.info()}"

    def _scan(self, count: int, roles: list[str]) -> Arrays:
        """Go through the cells once, in order."""
        sizes, headers = np.full((len(roles), count), -1), np.zeros((count, 3), np.int32)
        names, links, hashes = [], [], np.zeros(count, np.uint64)
        for index in progress(range(count), "Reading image sizes", unit="image"):
            for role, own in zip(roles, sizes, strict=True):
                data, path = _parts(self.cell(index, role))
                if data is not None:
                    own[index] = len(data)
                elif path:
                    links.append(path)
                if role == "image":
                    headers[index] = header_of(data or b"")
                    hashes[index] = hash_contents([data or path or ""])[0]
                    names.append(posixpath.basename((path or "").partition("::")[0]))
        if not all(names) or len(set(names)) < count:
            names = list(map(str, range(count)))
        found: Arrays = {"headers": headers, "hashes": hashes, "names": np.array(names), "links": np.array(links, str)}
        return found | dict(zip(roles, sizes, strict=True))

    def _with_links(self, found: Arrays) -> Arrays:
        """Complete a scan with the files that cells only name."""
        for role in found.keys() - {"headers", "hashes", "names", "links"}:
            for index in progress(np.flatnonzero(found[role] < 0).tolist(), "Reading linked files", unit="file"):
                if (path := _parts(self.cell(index, role))[1]) and (location := self._linked(path)).is_file():
                    found[role][index] = len(data := location.read())
                    if role == "image":
                        found["headers"][index] = header_of(data)
        return found


def _parts(cell: Any) -> tuple[bytes | None, str | None]:
    return (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
