"""A folder of predicted masks, with the list that tells them from the user's own files."""

import io
import re
from typing import IO

import pandas as pd

from lightning_data_kit.engine.prediction_files import as_text
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location

LISTING = "predictions.csv"
"""Lists the masks in a folder of predictions, which are all that a later run may replace."""

_HEADER = b"id,name,mask"
_LISTED_PER_WAITING = 64  # the list is rewritten whole, so a long one waits for more masks


class MaskFolder:
    """Adds a run's masks to those of earlier runs. Each is listed before it is written, so a crash orphans none.

    Attributes:
        files: What the folder held before this run.

    Raises:
        DataError: If it holds files, but no earlier run's list.
    """

    def __init__(self, location: Location) -> None:
        self._location = location
        self.files = location.walk() if location.is_folder() else []
        names = {file.name for file in self.files}
        listing = location.read(LISTING) if LISTING in names else b"" if names else _HEADER
        if not re.match(_HEADER + rb'(\r?\n|$|,"?input_)', listing):  # kept columns may follow
            raise DataError(f"{location} holds files that masks could replace. Give PredictionWriter a new folder.")
        earlier = pd.read_csv(io.BytesIO(listing), dtype=str, keep_default_na=False)
        self._earlier = earlier[earlier["mask"].isin(names)]
        self._foreign = {name.casefold() for name in names.difference(earlier["mask"])}  # many disks ignore case
        self._rows: list[pd.DataFrame] = []
        self._taken: set[str] = set()
        self._waiting: list[tuple[str, bytes | IO[bytes]]] = []

    def add(self, rows: pd.DataFrame, files: list[tuple[str, bytes | IO[bytes]]]) -> None:
        """Take some masks, by their names in the folder, and their rows for the list, indexed by id."""
        for name, _ in files:
            if name.casefold() in self._foreign:
                raise DataError(
                    f"{name!r} in {self._location} was not written by an earlier run, so it is not "
                    "overwritten. Remove it, or give a new folder."
                )
            if name in self._taken:
                raise DataError(f"Two masks would be written to {name!r} in {self._location}. Rename one image.")
            self._taken.add(name)
        self._rows.append(rows)
        self._waiting += files
        if len(self._waiting) * _LISTED_PER_WAITING >= len(self._taken) + len(self._earlier):
            self.flush()

    def flush(self) -> None:
        """Write the list, with this run's masks first, and then the masks that are waiting."""
        if not self._waiting:
            return
        self._rows = [pd.concat(self._rows).sort_index(kind="stable")]
        self._earlier = self._earlier[~self._earlier["mask"].isin(self._taken)]
        columns = self._rows[0].columns.union(self._earlier.columns, sort=False)
        earlier = self._earlier.reindex(columns=columns).to_csv(index=False, header=False)
        listing = as_text(self._rows[0].reindex(columns=columns)) + earlier
        self._location.write(LISTING, listing.encode())
        for name, content in self._waiting:
            self._location.write(name, content)
        self._waiting = []
