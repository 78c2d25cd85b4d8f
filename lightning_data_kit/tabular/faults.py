"""The cells that a check has read past."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids


class Faults:
    """Holds each bad cell of a table once, however often it is read."""

    def __init__(self, columns: Iterable[str]) -> None:
        self._columns: dict[str, dict[str, tuple[str, Ids]]] = {name: {} for name in columns}

    def __iter__(self) -> Iterator[tuple[str, str, Ids]]:
        """Yield a column, the message that a run would stop with, and the rows, for each way that cells are wrong."""
        return ((name, *cells) for name, found in self._columns.items() for cells in found.values())

    def note(self, column: str, wanted: str, rows: Ids, error: Callable[[Ids], DataError]) -> None:
        """Add some rows. The ``error`` for them is made only once, as that reads the file again."""
        found = self._columns[column]
        for _, earlier in found.values():
            rows = np.setdiff1d(rows, earlier)
        if wanted in found:
            found[wanted] = found[wanted][0], np.union1d(found[wanted][1], rows)
        elif len(rows):
            found[wanted] = str(error(rows)), rows
