"""What a reader is asked, and what it gives: a table of boxes, and the facts that a table has no place for."""

import json
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import Origin, RowSpan
from lightning_data_kit.vision.shapes import Shapes

CORNERS = ("xmin", "ymin", "xmax", "ymax")
SIZE = ("image_width", "image_height")

K = TypeVar("K")
V = TypeVar("V")


@dataclass(frozen=True)
class Request:
    """The arguments that bear on reading one split's annotations.

    Attributes:
        images: The folder that the user gave for this very split.
        label: The column, or attribute, that the user named as the class.
        targets: Which of ``"masks"``, ``"keypoints"`` and ``"rotated_boxes"`` to read beside the boxes.
        classes: The class names that the user gave, without the background, for a format that has only numbers.
        in_layers: The objects are to be painted into one mask. Order them from back to front, where a format says so,
            and keep the regions that are only there to be ignored.
    """

    split: str = "train"
    storage_options: dict[str, Any] | None = field(default=None, repr=False)
    options: ReadOptions = field(default_factory=ReadOptions)
    images: Location | None = None
    label: str | None = None
    box_format: str | None = None
    targets: Collection[str] = ()
    classes: Sequence[str] = ()
    in_layers: bool = False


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
        has_degrees: Whether the format fixes the table's angles to be degrees, clockwise about each box's center.
        has_customs: Whether pixels that fit as centers too may be taken for corners, as is the custom in tables.
        is_users_table: Whether the columns are the user's own, and not made by a reader.
        shapes: Each row's outlines and keypoints, as far as the request needs them, in the units of the boxes. Rows
            without a box may be left off the end.
        held: The targets that the annotations have, whether or not they were read.
        run_sizes: The (height, width) that each row's runs count in, or zeros. By default the table's size columns.
    """

    table: Table
    folder: Location | None = None
    box_format: str | None = None
    images: Location | None = None
    categories: dict[str, int] = field(default_factory=dict)
    image_ids: dict[str, int | str] = field(default_factory=dict)
    other_names: dict[str, str] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    roles: dict[str, str | None] = field(default_factory=dict)
    usual_format: str | None = None
    has_degrees: bool = False
    has_customs: bool = True
    is_users_table: bool = False
    shapes: Shapes = field(default_factory=Shapes)
    held: set[str] = field(default_factory=set)
    run_sizes: NDArray | None = None


class Dialect(NamedTuple):
    """A table that a labeling tool writes in a form of its own. Its name is for the list of what is read."""

    name: str
    recognizes: Callable[[Table], bool]
    read: Callable[[Table, Request], Annotations]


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
    padding = (None,) * len(columns)
    whole = [row if len(row) > len(columns) else row + padding for row in rows]
    places, *cells = (list(map(itemgetter(place), whole)) for place in range(len(columns) + 1))
    return column_table(places, dict(zip(columns, cells, strict=True)), origin, decimal)


def column_table(places: Any, columns: Mapping[str, Any], origin: Any, decimal: Any = "point") -> Table:
    """Make a table as `box_table` does, of whole columns."""
    if isinstance(origin, Table):
        return table_of(columns, _RowsOf(origin, places), len(places), decimal)
    places = places if isinstance(places, pa.Array) else pa.array(places)
    return table_of(columns, _Places(str(origin), places), len(places), decimal)


def table_of(columns: Mapping[str, Any], origin: Origin, length: int, decimal: Any = "point") -> Table:
    """Make a table of arrays or lists, whose origin names the rows."""
    arrays = [own if isinstance(own, pa.Array) else pa.array(own) for own in columns.values()]
    arrays = [array.cast(pa.string()) if pa.types.is_null(array.type) else array for array in arrays]
    return Table(pa.table(arrays, list(columns)), [RowSpan(origin, 0, length, decimal)])


def sentences(*parts: Any) -> pa.Array:
    """Join texts and arrays to one text for each row, such as its place."""
    texts = (part if isinstance(part, str) else pc.cast(part, pa.string()) for part in parts)
    return pc.binary_join_element_wise(*texts, "")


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


def parsed_each(items: Iterable[K], parse: Callable[[K], V], where: Callable[[K], str], tool: str) -> dict[K, V]:
    """Parse the rows or images of a labeling tool's export, and refuse those that are not as it writes them."""
    parsed, faults = {}, {}
    for item in items:
        try:
            parsed[item] = parse(item)
        except DataError as error:
            faults[item] = str(error)
        except KeyError as error:
            faults[item] = f"a region has no {error}"
        except (json.JSONDecodeError, RecursionError):
            faults[item] = "a cell is not valid JSON, and may have been cut short"
        except (ValueError, IndexError, TypeError, AttributeError, ArithmeticError, OSError):
            faults[item] = "a region has a value that is empty or of the wrong type"
    if faults:
        lines = first_few((f"{where(item)}: {fault}" for item, fault in faults.items()), len(faults))
        refuse(DataError(f"Some regions are not in the format of {tool}:{lines}\nFix or remove them."))
    return parsed
