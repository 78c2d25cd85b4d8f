"""What all table files share, and the formats that come as rows of text below a header."""

import contextlib
import functools
import io
import itertools
import lzma
import posixpath
import re
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Generator, Iterable, Iterator
from typing import IO, Any
from urllib.parse import unquote

import fsspec.compression
import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Entry, Location, is_hidden, redact
from lightning_data_kit.storage.tables import cells, limits
from lightning_data_kit.storage.tables.layout import Row, TableLayout, find_layout, top_row
from lightning_data_kit.storage.tables.options import ReadOptions

COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".xz": "xz", ".zip": "zip", ".zst": "zstd", ".lz4": "lz4"}

_HEAD_ROWS = 100
# zipfile raises a RuntimeError for a password or a method that it lacks.
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, pa.ArrowException)


def suffixes(path: str) -> tuple[str, str]:
    """Return the suffix of a file's format and of its compression, in lower case. Either may be empty."""
    stem, last = posixpath.splitext(path.partition("?")[0].lower())
    return (posixpath.splitext(stem)[1], last) if last in COMPRESSIONS else (last, "")


class TableFile(ABC):
    """One file of a table.

    Args:
        location: The file, or the folder or pattern that led to it.
        entry: The file, named by its whole path in the location's file system.
    """

    def __init__(self, location: Location, entry: Entry, options: ReadOptions, label: str) -> None:
        self.location, self.entry, self.options, self._label = location, entry, options, label

    def __repr__(self) -> str:
        return self._label

    @functools.cached_property
    def decimal(self) -> cells.Decimal:
        """The decimal mark of numbers that are held as text."""
        return "point"

    @abstractmethod
    def blocks(self) -> Generator[pa.Table, None, None]:
        """Yield the data rows, a few megabytes at a time, in at least one block."""

    def first_row(self) -> list[str]:
        """Return the cells that would be taken as the header."""
        with contextlib.closing(self.blocks()) as blocks:
            return list(self.with_partitions(next(blocks)).column_names)

    def with_partitions(self, block: pa.Table) -> pa.Table:
        """Add a column for each folder named ``key=value`` below the given one, as in a partitioned data set."""
        below = self.entry.name.removeprefix(re.sub(r"[^/]*[*?\[].*", "", self.location.path()))
        for key, value in re.findall(r"([^/=]+)=([^/]*)(?=/)", self.location.unescaped(below.partition("?")[0])):
            if key not in block.column_names:
                cell = None if value == "__HIVE_DEFAULT_PARTITION__" else unquote(value)
                block = block.append_column(key, pa.repeat(pa.scalar(cell, pa.string()), len(block)))
        return block

    def where(self, row: int) -> str:
        """Name the place of a data row."""
        return f"{self} row {row}"

    @contextlib.contextmanager
    def open(self, *, seekable: bool = True) -> Iterator[IO[bytes]]:
        """Open the file's bytes, unpacked. A failure to read them becomes an error that names the file."""
        codec = COMPRESSIONS.get(suffixes(self.entry.name)[1])
        try:
            with self.location.open(self.entry, seekable=codec == "zip" or (seekable and not codec)) as file:
                if codec:
                    file = io.BufferedReader(limits.Unpacking(self._unpacked(file, codec), file, self))
                yield io.BytesIO(file.read()) if codec and seekable else file
        except UnicodeError as error:
            raise DataError(
                f"{self} is not {self.options.encoding.removesuffix('-sig').upper()} text ({error}). Pass its "
                "encoding, such as encoding='cp1252' or encoding='utf-16'."
            ) from None
        except _UNREADABLE as error:
            raise DataError(f"Could not read {self}: {redact(str(error))}") from None

    @contextlib.contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """Open the file as text, with its line ends as they are."""
        with self.open(seekable=False) as file:
            yield io.TextIOWrapper(file, self.options.encoding, newline="")

    def lines(self, stream: IO[str]) -> Iterator[str]:
        """Yield the next lines of the open file, and read no further than each."""
        blank = 0
        while line := stream.readline(limits.MOST_CHARACTERS + 1):
            if len(line) > limits.MOST_CHARACTERS:
                raise DataError(f"{self} has a line of over {limits.MOST_CHARACTERS:,} characters, the limit.")
            if (blank := blank + 1 if line.isspace() else 0) > limits.MOST_BLANK_LINES:
                raise DataError(f"{self} has a run of over {limits.MOST_BLANK_LINES:,} blank lines, the limit.")
            yield line

    def _unpacked(self, file: IO[bytes], codec: str) -> Any:
        if codec in ("zstd", "lz4"):
            return pa.input_stream(file, compression=codec)
        if codec != "zip":
            return fsspec.compression.compr[codec](file, mode="r")
        archive = zipfile.ZipFile(file)
        names = [name for name in archive.namelist() if name[-1:] != "/" and not any(map(is_hidden, name.split("/")))]
        if len(names) != 1:
            raise DataError(f"{self} holds {len(names)} files. Name one, as in 'zip://train.csv::{self}'.")
        return archive.open(names[0])


class RowFile(TableFile):
    """A file of rows of text, with perhaps a title and a header above them."""

    @abstractmethod
    def rows(self) -> Generator[Row, None, None]:
        """Yield the rows that are not blank or skipped."""

    @functools.cached_property
    def head(self) -> list[Row]:
        """The first rows."""
        with contextlib.closing(self.rows()) as rows:
            if not (head := list(itertools.islice(rows, _HEAD_ROWS))):
                raise DataError(f"{self} is empty.")
        return head

    @functools.cached_property
    def layout(self) -> TableLayout:
        """Where the header and the columns are."""
        return find_layout(self.head, self.options, self)

    def first_row(self) -> list[str]:
        row = self.head[top_row(self.head, self.options)].cells
        return row[: max(place for _, others in self.head for place, cell in enumerate(others) if cell) + 1]

    def where(self, row: int) -> str:
        with contextlib.closing(self.rows()) as rows:
            return f"{self} line {next(itertools.islice(rows, self.layout.first + row, None)).line}"

    def blocks(self) -> Generator[pa.Table, None, None]:
        yield self._block_of(itertools.islice(self.rows(), self.layout.first, None))

    def _shown_decimal(self, default: cells.Decimal, *, points_expected: bool = False) -> cells.Decimal:
        """Return the decimal mark that is given, or else the one that the first rows agree on.

        Args:
            points_expected: Only a cell with a comma speaks for a decimal comma, and 192.168.100.200 does not.
        """
        text = pa.array([cell for row in self.head for cell in row.cells], pa.string())
        points, commas = cells.marks_shown(text)
        if points_expected:
            commas &= cells.matching(text, ",")
        if points.any() and commas.any():  # each column must show its own
            return self.options.decimal or ("point" if points_expected else "unsure")
        return self.options.decimal or ("," if commas.any() else "." if points.any() else default)

    def _block_of(self, rows: Iterable[Row]) -> pa.Table:
        """Make columns of rows."""
        names, columns, _ = self.layout
        kept = list(self._checked(rows))
        return pa.table([pa.array([row[place] or None for row in kept], pa.string()) for place in columns], names)

    def _checked(self, rows: Iterable[Row]) -> Iterator[list[str]]:
        """Yield the cells of rows, which must have one for each name and nothing beside them."""
        names, columns, _ = self.layout
        width = columns[-1] + 1
        unnamed = sorted(set(range(width)) - set(columns))
        for line, row in rows:
            if len(row) < width or any(row[width:]) or (unnamed and any(row[place] for place in unnamed)):
                raise DataError(
                    f"{self} line {line} does not fit the {len(names)} columns: it has {len(row)} cells, "
                    f"{str(row)[:120]}. Quote cells that hold the separator. Leave out notes at the end with "
                    "read_options={'skipfooter': n}, where n counts their lines. If the separator or the header was "
                    "mistaken, pass read_options with 'sep' or 'skiprows'."
                )
            yield row
