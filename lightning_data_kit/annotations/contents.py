"""What a reader is asked, and what it gives: a table of boxes, and the facts that a table has no place for."""

import json
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.inspection import refuse
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import RowSpan

CORNERS = ("xmin", "ymin", "xmax", "ymax")
SIZE = ("image_width", "image_height")


@dataclass(frozen=True)
class Request:
    """The arguments that bear on reading one split's annotations.

    Attributes:
        images: The folder that the user gave for this very split.
        label: The column, or attribute, that the user named as the class.
    """

    split: str = "train"
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    options: ReadOptions = field(default_factory=ReadOptions)
    images: Location | None = None
    label: str | None = None
    box_format: str | None = None


@dataclass
class Annotations:
    """A row for each box, and one with an empty box for each image that has none.

    Attributes:
        folder: Where to look for the images unless the user says.
        box_format: What a box's four numbers are, if the format fixes it.
        images: Where the images are, if the format says.
        categories: The format's id for each class, in its order, if it lists them.
        image_ids: The format's id for each image, by its name in the table.
        other_names: What an image's file is called if it is not found under its name in the table.
        notes: Lines for the set-up summary.
        roles: The columns by role, where their names do not tell. The user's ``columns`` win.
        usual_format: What a box's four numbers are unless the user says.
        has_degrees: Whether the format fixes the table's angles to be degrees about each box's centre.
        is_users_table: Whether the columns are the user's own, and not made by a reader.
    """

    table: Table
    folder: Location | None
    box_format: str | None = None
    images: Location | None = None
    categories: dict[str, int] = field(default_factory=dict)
    image_ids: dict[str, int | str] = field(default_factory=dict)
    other_names: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    roles: dict[str, str] = field(default_factory=dict)
    usual_format: str | None = None
    has_degrees: bool = False
    is_users_table: bool = False


@dataclass(repr=False)
class _Places:
    name: str
    places: pa.Array

    def __repr__(self) -> str:
        return self.name

    def where(self, row: int) -> str:
        return str(self.places[row])


@dataclass(repr=False)
class _RowsOf:
    """The origin of rows that were each made of a row of another table."""

    table: Table
    rows: Sequence[Any]

    def __repr__(self) -> str:
        return repr(self.table.runs[0].origin)

    def where(self, row: int) -> str:
        return self.table.where(self.rows[row])


def box_table(rows: Sequence[tuple], columns: Sequence[str], origin: Any, decimal: Any = "point") -> Table:
    """Make a table of rows that each hold a place and then the columns. Cells that a row lacks at its end are empty.

    Args:
        rows: The place is words for a message or, if the origin is a table, the number of one of its rows.
        columns: The names of the columns.
        origin: The file, folder or table that the rows were read from.
        decimal: The decimal mark of numbers that are still text.
    """
    places, *cells = ([row[i] if i < len(row) else None for row in rows] for i in range(len(columns) + 1))
    arrays = [array.cast(pa.string()) if pa.types.is_null(array.type) else array for array in map(pa.array, cells)]
    source = _RowsOf(origin, places) if isinstance(origin, Table) else _Places(str(origin), pa.array(places))
    return Table(pa.table(arrays, list(columns)), [RowSpan(source, 0, len(rows), decimal)])


def around(xs: Any, ys: Any) -> list[float]:
    """Return the corners of the box around some points."""
    xs, ys = np.asarray(xs, float), np.asarray(ys, float)
    return [float(xs.min()), float(ys.min()), float(xs.max()), float(ys.max())]


def listed(what: str, names: Sequence[str]) -> str:
    """Return a line for the summary that counts some files, and names the first few."""
    return f"{len(names):,} {what}:{first_few(names, len(names))}"


def not_read(what: str, names: Collection[str]) -> list[str]:
    """Return a line for the summary that names the fields which were left out, if there are any."""
    shown = ", ".join(map(repr, sorted(names)[:20])) + ", ..." * (len(names) > 20)
    return [f"{what} that are not read: {shown}"] if names else []


def refuse_all(faults: Sequence[str]) -> None:
    """Refuse, with one error, the lines or files that a reader could not use."""
    if faults:
        refuse(DataError(f"Some annotations cannot be read:{first_few(faults, len(faults))}"))


def parsed_rows(table: Table, rows: Iterable[int], parse: Callable[[int], Any], tool: str) -> dict[int, Any]:
    """Parse some rows of a labelling tool's export, and refuse those whose JSON is not what it writes."""
    parsed, faults = {}, {}
    for row in rows:
        try:
            parsed[row] = parse(row)
        except DataError as error:
            faults[row] = str(error)
        except KeyError as error:
            faults[row] = f"a region has no {error}"
        except (json.JSONDecodeError, RecursionError):
            faults[row] = "a cell is not valid JSON, and may have been cut short"
        except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError):
            faults[row] = "a region has a value that is empty or of the wrong type"
    if faults:
        lines = first_few((f"{table.where(row)}: {fault}" for row, fault in faults.items()), len(faults))
        refuse(DataError(f"Some rows do not hold regions as {tool} writes them:{lines}\nFix or remove those rows."))
    return parsed
