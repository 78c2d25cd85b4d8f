"""From what the user passes to a `Table`, whole or in parts."""

import glob
import os
import posixpath
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.files import Entry, Location, redact
from lightning_data_kit.storage.split_names import refuse_mixed_files, refuse_mixed_splits
from lightning_data_kit.storage.tables import frames, limits
from lightning_data_kit.storage.tables.delimited import DelimitedFile
from lightning_data_kit.storage.tables.files import RowFile, TableFile, suffixes
from lightning_data_kit.storage.tables.footers import refuse_footer
from lightning_data_kit.storage.tables.formats import FORMATS, JsonFile
from lightning_data_kit.storage.tables.layout import refuse_second_header
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.sheets import SheetFile
from lightning_data_kit.storage.tables.table import Origin, RowSpan, Table, joined

_PANDAS_INDEX = re.compile(r"__index_level_\d+__")


def read_table(
    data: Any,
    *,
    storage_options: dict[str, Any] | None = None,
    encoding: str | None = None,
    column_names: Sequence[str] | None = None,
    read_options: Mapping[str, Any] | None = None,
) -> Table:
    """Read a whole table.

    Args:
        data: A DataFrame, LazyFrame, Arrow table or dataset, Hugging Face dataset, array or pair ``(X, y)``; or a path,
            glob, folder or URL, or a list of those.
        storage_options: For fsspec.
        encoding: Of text files. UTF-8 by default.
        column_names: The names of the columns of text files and sheets that have no header.
        read_options: Any of the other fields of `ReadOptions`.
    """
    return joined(list(TableData(data, storage_options, ReadOptions.of(encoding, column_names, read_options)).blocks()))


def first_row(
    data: Any,
    *,
    storage_options: dict[str, Any] | None = None,
    encoding: str | None = None,
    read_options: Mapping[str, Any] | None = None,
) -> list[str]:
    """Return the cells that would be taken as the header. They may be empty or repeated."""
    return TableData(data, storage_options, ReadOptions.of(encoding, None, read_options)).first_row()


class _InMemory:
    """The origin of rows that came from no file."""

    def __repr__(self) -> str:
        return "The table"

    def where(self, row: int) -> str:
        return f"row {row}"


class TableData:
    """A table that has been found but not read.

    Attributes:
        files: Its files in order, or none if it is in memory.
        origin: What messages call it.
        is_lazy: Whether it is an object that is read in blocks, and may not give the same rows twice.
        class_names: The classes in order, for the columns that list theirs.
    """

    def __init__(self, data: Any, storage_options: dict[str, Any] | None, options: ReadOptions) -> None:
        self.options = options
        paths = data if isinstance(data, list | tuple) else [data]
        self.files: list[TableFile] = []
        if paths and all(isinstance(path, str | os.PathLike | Location) for path in paths):
            for path in paths:
                location = path if isinstance(path, Location) else Location.of(path, storage_options)
                self.files += _files(location, options)
        self.origin: Origin = self.files[0] if self.files else _InMemory()
        self.is_lazy, self.class_names = frames.is_lazy(data), frames.class_names(data)
        if self.is_lazy:
            self._lazy = data
            if frames.is_instance(data, "pyarrow.dataset", "FileSystemDataset"):
                refuse_mixed_files("The dataset", data.files)
        elif isinstance(data, Table):
            self._table, self.origin = data, data.runs[0].origin
        elif not self.files:
            arrow = _named(frames.exported(data), self.origin)
            self._table = Table(arrow, [RowSpan(self.origin, 0, len(arrow), options.decimal or "point")])

    def first_row(self) -> list[str]:
        """Return the cells that would be taken as the header."""
        return self.files[0].first_row() if self.files else next(self.blocks()).names

    def blocks(self) -> Iterator[Table]:
        """Yield the rows in order, a few megabytes of a file at a time."""
        if self.is_lazy:
            yield from self._lazy_blocks()
        elif not self.files:
            yield self._table
        names: list[str] = []
        for file in self.files:
            for own in _without_footer(file):
                block = Table(file.with_partitions(own.arrow), own.runs)
                names = names or block.names
                yield block if block.names == names else _like(block, names, self.files[0])

    def parts(self, cells_each: int, cells_in_a_row: Callable[[Table], int]) -> Iterator[Table]:
        """Yield parts of about so many cells, cut at the same rows whatever the format and the number of files.

        Args:
            cells_in_a_row: Is asked once, with the first rows.
        """
        waiting: list[Table] = []
        rows = count = 0
        for block in self.blocks():
            if len(block) and not rows:
                rows = max(cells_each // max(cells_in_a_row(block), 1), 1024)
            waiting.append(block)
            if (count := count + len(block)) >= rows > 0:
                table, whole = joined(waiting), count // rows * rows
                yield from (table.slice(start, rows) for start in range(0, whole, rows))
                waiting, count = [table.slice(whole, rows)], count - whole
        if count:
            yield joined(waiting)

    def _lazy_blocks(self) -> Iterator[Table]:
        first = 0
        try:
            for arrow in frames.lazy_blocks(self._lazy):
                span = RowSpan(self.origin, first, len(arrow), self.options.decimal or "point")
                yield Table(_named(arrow, self.origin), [span])
                first += len(arrow)
        except (OSError, pa.ArrowException) as error:
            raise DataError(f"Could not read the {type(self._lazy).__name__}: {redact(str(error))}") from None


def _named(arrow: pa.Table, origin: object) -> pa.Table:
    """Trim the names, and drop the index that pandas stores."""
    limits.check_columns(arrow.num_columns, origin)
    names = [name.strip() for name in arrow.column_names]
    if twice := [name for name, count in Counter(names).items() if count > 1]:
        raise DataError(f"{origin} has more than one column named {twice[0]!r}. Rename one, or pass column_names.")
    return arrow.rename_columns(names).drop_columns(list(filter(_PANDAS_INDEX.fullmatch, names)))


def _without_footer(file: TableFile) -> Iterator[Table]:
    """Yield a file's blocks, each held back until it is known not to be among the last rows."""
    held: list[Table] = []
    first, footer = 0, file.options.skipfooter
    for arrow in file.blocks():
        decimal = file.decimal if isinstance(file, RowFile) else file.options.decimal or file.decimal
        held.append(Table(_named(arrow, file), [RowSpan(file, first, len(arrow), decimal)]))
        first += len(arrow)
        if isinstance(file, RowFile):
            refuse_second_header(held[-1])
        while len(held) > 2 and sum(map(len, held[1:])) > (footer or 0) + 1:  # two hold all of a small file
            yield held.pop(0)
    last = joined(held)
    if footer is None and isinstance(file, RowFile):
        refuse_footer(last, file.rows_set_apart if isinstance(file, SheetFile) else 0)
    yield last.slice(0, max(len(last) - (footer or 0), 0))


def _like(block: Table, names: list[str], first: TableFile) -> Table:
    """Give a later file's columns the spelling that the first file has."""
    folded = {name.casefold(): name for name in names}
    theirs, present = set(names), set(block.names)
    own = [
        name if name in theirs or folded.get(name.casefold()) in present else folded.get(name.casefold(), name)
        for name in block.names
    ]
    if (different := set(own) ^ theirs) and not isinstance(first, JsonFile):
        raise DataError(
            f"{block.runs[0].origin} and {first} are not parts of one table: only one of them has "
            f"{', '.join(map(repr, sorted(different)[:5]))}. Pass the files of one table."
        )
    return Table(block.arrow.rename_columns(own), block.runs)


def _files(location: Location, options: ReadOptions) -> list[TableFile]:
    if options.format is not None and options.format not in FORMATS:
        raise DataError(f"read_options has no format {options.format!r}. {suggestion(options.format, FORMATS)}")
    try:
        entries = _entries(location, options)
        if len(entries) == 1 and entries[0].name == location.path() and _is_archive(entries[0].name, options):
            location, packed = Location.of_folder(location.url, location.options), entries[0]
            entries = _entries(location, options)
            limits.check_expansion(sum(found.size for found in entries), packed.size, location)
    except OSError as error:
        raise DataError(f"Could not read {location}: {redact(str(error))}") from None
    if not entries:
        raise DataError(f"There is no data file at {location}.")
    root = posixpath.dirname(posixpath.commonprefix([found.name for found in entries]))
    return [
        FORMATS.get(options.format or suffixes(found.name)[0][1:], DelimitedFile)(
            location, found, options, found.name[len(root) :].lstrip("/").partition("?")[0]
        )
        for found in entries
    ]


def _is_archive(name: str, options: ReadOptions) -> bool:
    """Tell whether a file is a folder of tables, and not one compressed table like ``train.csv.zip``."""
    inner, outer = suffixes(name)
    return inner in (".tar", ".tgz") or (outer == ".zip" and not options.format and inner[1:] not in FORMATS)


def _entries(location: Location, options: ReadOptions) -> list[Entry]:
    """List the files by their whole paths, without those that programs leave beside them."""
    path = location.path()
    if file := location.info():
        return [file]
    if location.is_folder():
        files = [it for it in location.walk() if not any(part.startswith(("_", "~$")) for part in it.name.split("/"))]
        if not options.format and (path or len(files) > 1):  # an archive's only file may have any name
            files = [found for found in files if suffixes(found.name)[0][1:] in FORMATS]
            refuse_mixed_splits(location, [found.name for found in files])
        return [found._replace(name=location.path(found.name)) for found in files]
    matches = location.glob() if glob.has_magic(path) else []
    matches = [found for found in matches if posixpath.basename(found.name) != "_SUCCESS"]
    refuse_mixed_files(location, [found.name for found in matches])
    return matches
