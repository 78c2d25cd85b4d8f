"""What a store is opened with."""

import contextlib
import functools
import os
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import listing
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.files import Location, paths_in
from lightning_data_kit.storage.shards.finding import TAR_ENDING
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.storage.tables.formats import FORMATS


@dataclass
class StoreRequest:
    """One split's data, and the arguments that bear on reading it.

    Attributes:
        pictures: For ``"image"`` and any further role that is a picture, the column or member that the user named.
        values: Further columns to carry into each sample.
        needs_catalog: Whether the labels come from `Store.catalog`.
        may_lack_labels: Whether a sample without its labels or its mask is no error at set-up.
        may_name_files: Whether the data may also be a table that only names its images, and so is no store.
        notes: Gets lines for the set-up summary.
    """

    data: Any
    split: str
    pictures: Mapping[str, str | None]
    values: Sequence[str] = ()
    needs_catalog: bool = False
    may_lack_labels: bool = False
    may_name_files: bool = False
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    cache: Cache = field(default_factory=Cache)
    disk_cache_gb: float = 32
    notes: list[str] = field(default_factory=list)

    @functools.cached_property
    def file_names(self) -> list[str]:
        """The names of the files that the data's paths give, without subfolders. Plain names cost no request."""
        if not (items := paths_in(self.data)):
            return []
        names = [posixpath.basename(os.fspath(item).partition("?")[0]) for item in items]
        if TAR_ENDING.search(names[0]) or (suffixes(names[0])[0][1:] in FORMATS and not os.path.isdir(items[0])):
            return names
        with contextlib.suppress(DataError):  # which whoever reads the data reports
            location = Location.of(items[0], self.storage_options)
            if listing.is_pattern(location):
                return [posixpath.basename(file.name) for file in location.glob()]
            if location.is_folder():
                return [file.name for file in location.files()]
        return []
