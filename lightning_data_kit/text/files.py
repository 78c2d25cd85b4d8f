"""Text that is not a table: plain files, lines that follow a pattern, and a folder for each class."""

import os
import re
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.tables import Table, TableData
from lightning_data_kit.storage.tables.files import TableFile, suffixes
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import Run

_NOT_TEXT = re.compile(r"(^|/)(desktop\.ini|thumbs\.db|(readme|licen[cs]e)(\.\w+)?)$", re.IGNORECASE)
_SPLIT_WORD = re.compile(r"(?<![a-z])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])", re.IGNORECASE)


class Places(list[str]):
    """The origin of a table that is made here: the place of each row."""

    def __repr__(self) -> str:
        return "The data"

    def where(self, row: int) -> str:
        return self[row]


class Documents(Table):
    """A file in each row, with the columns ``text``, ``file``, and ``label`` if there is a folder for each class."""


def folder_of(data: Any, storage_options: dict[str, Any] | None) -> Location | None:
    """Return the folder that ``data`` names, if it does."""
    if not isinstance(data, str | os.PathLike):
        return None
    location = Location.of(data, storage_options)
    try:
        fs, path = location.connect()
        return location if not fs.isfile(path) and location.is_folder() else None
    except OSError:
        return None  # reading it as a file will say why


def text_files(data: Any, encoding: str | None, storage_options: dict[str, Any] | None) -> list[TableFile]:
    """Find the files of a path, glob, folder or URL, or of a list of them."""
    if not isinstance(data, str | os.PathLike | list | tuple):
        raise DataError(f"Text must be given as a path, glob, folder or URL, not as {type(data).__name__}.")
    files = TableData(data, storage_options, ReadOptions.of(encoding, None, {"format": "csv"})).files
    if folder := folder_of(data, storage_options):
        files = [file for file in files if not _NOT_TEXT.search(str(file))]
        _refuse_mixed_splits(folder, {str(file).partition("/")[0] for file in files})
    return files


def read_lines(files: Iterable[TableFile], pattern: str) -> Table:
    """Return a row for each line that is not blank, with a column for each named group of the pattern."""
    try:
        compiled = re.compile(pattern)
    except re.error as error:
        raise DataError(f"line_pattern={pattern!r} is not a regular expression: {error}.") from None
    if not compiled.groupindex:
        raise DataError(f"line_pattern={pattern!r} must name its columns, as in '(?P<label>\\S+) (?P<text>.*)'.")
    rows, places = [], Places()
    for file in files:
        with file.open_text() as stream:
            for number, line in enumerate(stream, 1):
                if line := line.strip():
                    places.append(f"{file} line {number}")
                    if not (match := compiled.fullmatch(line)):
                        raise DataError(f"{places[-1]} does not match line_pattern={pattern!r}: {line[:80]!r}")
                    rows.append(match.groupdict())
    arrow = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(compiled.groupindex, pa.string())))
    return Table(arrow, [Run(places, 0, len(rows), "point")])


def read_documents(folder: Location, encoding: str | None) -> Documents | None:
    """Return a folder's files, or ``None`` if they are tables. Beside folders for classes, loose files are left out."""
    names = [entry.name for entry in folder.walk() if not _NOT_TEXT.search(entry.name)]
    tables = [name for name in names if (suffix := suffixes(name)[0][1:]) != "txt" and suffix in FORMATS]
    if 2 * len(tables) >= len(names):
        return None
    names = [name for name in names if "/" in name] or names
    labels = [name.partition("/")[0] for name in names]
    _refuse_mixed_splits(folder, set(labels))
    codec, texts = ReadOptions.of(encoding, None, None).encoding, []
    for name, content in zip(names, concurrently(folder.read, names, threads=not folder.is_local), strict=True):
        try:
            texts.append(content.decode(codec).replace("\r\n", "\n"))
        except UnicodeError as error:
            raise DataError(
                f"{name} in {folder} is not {encoding or 'UTF-8'} text ({error}). Remove it, or pass the files' "
                "encoding, such as encoding='latin-1'."
            ) from None
    columns = {"text": pa.array(texts, pa.string()), "file": names} | ({"label": labels} if "/" in names[0] else {})
    return Documents(pa.table(columns), [Run(Places(names), 0, len(names), "point")])


def _refuse_mixed_splits(folder: Location, names: set[str]) -> None:
    """Refuse a dataset's top folder, which would train on its test set."""
    marked = [(match[1].lower(), name) for name in sorted(names) if (match := _SPLIT_WORD.search(name))]
    if "train" in (splits := dict(marked)) and len(splits) > 1 and 2 * len(marked) >= len(names):
        raise DataError(
            f"{folder} holds several splits: {', '.join(splits.values())}. Pass the one to train on as the data, and "
            "the others as val= and test=."
        )
