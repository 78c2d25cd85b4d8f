"""The cells that a check has read past."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids


class BadCells(NamedTuple):
    """The cells of a column that are wrong in one way."""

    message: str  # of the error that a run would stop with
    rows: Ids


class Faults:
    """Holds each bad cell once, however often it is read.

    Attributes:
        columns: By column, and then by what its cells should have been.
    """

    def __init__(self) -> None:
        self.columns: dict[str, dict[str, BadCells]] = {}

    def note(self, column: str, wanted: str, rows: Ids, error: Callable[[Ids], DataError]) -> None:
        """Add some rows. The ``error`` for them is made only once, as that reads the file again."""
        found = self.columns.setdefault(column, {})
        for earlier in found.values():
            rows = np.setdiff1d(rows, earlier.rows)
        if wanted in found:
            found[wanted] = BadCells(found[wanted].message, np.union1d(found[wanted].rows, rows))
        elif len(rows):
            found[wanted] = BadCells(str(error(rows)), rows)
