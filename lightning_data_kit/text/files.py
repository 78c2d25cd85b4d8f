"""Text that is not a table: plain files, lines that follow a pattern, and a folder for each class."""

import os
import posixpath
import re
from collections.abc import Collection, Generator, Iterable, Iterator
from typing import Any

import pyarrow as pa

from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.messages import inform, progress
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.limits import free_memory
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.split_names import refuse_mixed_splits
from lightning_data_kit.storage.tables import Table, TableData, limits
from lightning_data_kit.storage.tables.files import TableFile, suffixes
from lightning_data_kit.storage.tables.formats import FORMATS
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import RowSpan

_NOT_TEXT = re.compile(r"(^|/)(desktop\.ini|thumbs\.db|(readme|licen[cs]e)(\.\w+)?)$", re.IGNORECASE)
_FIRST_LABEL = r"__label__(?P<label>\S+)(?:\s+__label__\S+)*\s+(?P<text>.*)"


class Places(list[str]):
    """The origin of a table that is made here: the place of each row."""

    def __repr__(self) -> str:
        return "The data"

    def where(self, row: int) -> str:
        return self[row]


class Documents(Table):
    """A file in each row, with the columns ``text``, ``file``, and ``label`` if there is a folder for each class."""


def folder_of(data: Any, storage_options: dict[str, Any] | None) -> Location | None:
    """Return the folder that ``data`` names, if it does. An archive is one, but a zip of a single file is that file."""
    if not isinstance(data, str | os.PathLike):
        return None
    location = Location.of_folder(data, storage_options)
    if location.is_file() or not location.is_folder():
        return None
    names = [entry.name for entry in location.walk()] if not location.path() and "zip://" in location.url else []
    return None if len(names) == 1 and "/" not in names[0] else location


def text_files(data: Any, encoding: str | None, storage_options: dict[str, Any] | None) -> list[TableFile]:
    """Find the files of a path, glob, folder or URL, or of a list of them."""
    if not isinstance(data, str | os.PathLike | list | tuple):
        raise DataError(f"Text must be given as a path, glob, folder or URL, not as {type(data).__name__}.")
    folder = folder_of(data, storage_options)
    files = TableData(folder or data, storage_options, ReadOptions.of(encoding, None, {"format": "csv"})).files
    if folder:
        files = [file for file in files if not _NOT_TEXT.search(str(file))]
        refuse_mixed_splits(folder, {str(file).partition("/")[0] for file in files})
        used = {file.entry.name for file in files}
        unused = [entry.name for entry in folder.walk() if folder.path(entry.name) not in used]
        _name_left_out(folder, unused, "To read such a file, pass a list of paths that includes it.")
    return files


def numbered_lines(file: TableFile) -> Generator[tuple[int, str], None, None]:
    """Yield the lines that are not blank, with their numbers."""
    with file.open_text() as stream:
        yield from ((number, line) for number, line in enumerate(file.lines(stream), 1) if not line.isspace())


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
        for number, line in numbered_lines(file):
            places.append(f"{file} line {number}")
            if not (match := compiled.fullmatch(line.strip())):
                raise DataError(f"{places[-1]} does not match line_pattern={pattern!r}: {line.strip()[:80]!r}")
            if line.count("__label__") > 1 and _has_label_among_words(match):
                raise DataError(
                    f"{places[-1]} has several labels, and line_pattern would read one as text: {line.strip()[:80]!r}. "
                    f"To keep the first of the labels that start a line, pass line_pattern=r'{_FIRST_LABEL}'. To learn "
                    "them all, give a table with a column of 0 and 1 for each label, and list those in target=."
                )
            rows.append(match.groupdict())
    arrow = pa.Table.from_pylist(rows, pa.schema(dict.fromkeys(compiled.groupindex, pa.string())))
    return Table(arrow, [RowSpan(places, 0, len(rows), "point")])


def _has_label_among_words(match: re.Match[str]) -> bool:
    """Tell whether a group holds both a fastText label and plain words."""
    for name in match.re.groupindex:
        start, end = match.span(name)
        words = [word[0] for word in re.finditer(r"\S+", match.string) if word.end() > start and word.start() < end]
        if len({word.startswith("__label__") for word in words}) > 1:
            return True
    return False


def read_documents(folder: Location, encoding: str | None) -> Documents | None:
    """Return a folder's files, or ``None`` if they are tables. Beside folders for classes, loose files are left out."""
    found = folder.walk()
    sizes = {entry.name: entry.size for entry in found if not _NOT_TEXT.search(entry.name)}
    tables = [name for name in sizes if suffixes(name)[0][1:] in FORMATS]
    if 2 * len(tables) >= len(sizes):
        texts = [name for name in sizes if suffixes(name)[0] == ".txt"]
        _name_left_out(folder, texts, "The folder is read as a table, since at least half of its files are tables.")
        return None
    labels = _classes_of(list(sizes))
    names = list(labels or sizes)
    refuse_mixed_splits(folder.at(folder.path(posixpath.commonpath(names))), set(labels.values()) or set(names))
    unused = sorted({entry.name for entry in found} - set(names))
    _name_left_out(folder, unused, "READMEs, licenses and files outside the class folders are not samples.")
    if sizes[largest := max(names, key=sizes.__getitem__)] > limits.MOST_CHARACTERS:
        raise DataError(f"{largest} in {folder} is past the limit of {limits.MOST_CHARACTERS:,} bytes for one text.")
    if (total := sum(sizes[name] for name in names)) > free_memory():
        raise DataError(f"{folder} holds {total:,} bytes of text, which is more than the free memory.")
    codec, texts = ReadOptions.of(encoding, None, None).encoding, []
    for name, content in zip(names, _contents(folder, names), strict=True):
        try:
            texts.append(content.decode(codec).replace("\r\n", "\n"))
        except UnicodeError as error:
            raise DataError(
                f"{name} in {folder} is not {encoding or 'UTF-8'} text ({error}). Remove it, or pass the files' "
                "encoding, such as encoding='latin-1'."
            ) from None
    columns = {"text": pa.array(texts, pa.string()), "file": list(map(folder.unescaped, names))}
    if labels:
        columns["label"] = list(map(folder.unescaped, labels.values()))
    return Documents(pa.table(columns), [RowSpan(Places(names), 0, len(names), "point")])


def _contents(folder: Location, names: list[str]) -> Iterator[bytes]:
    try:
        contents = concurrently(folder.read, names, threads=not folder.is_local)
        yield from progress(contents, "Reading texts", len(names), "file")
    except OSError as error:
        raise DataError(f"Could not read a text in {folder}: {error}") from None


def _name_left_out(folder: Location, names: Collection[str], why: str) -> None:
    if names:
        inform(f"Left out {len(names):,} of the files in {folder}. {why}{first_few(names, len(names))}")


def _classes_of(names: list[str]) -> dict[str, str]:
    """Return the class of each file in a class's folder. Those may lie inside another, as they do in most archives."""
    nested = [name for name in names if "/" in name]
    if 2 * len(nested) < len(names):
        return {}
    top = posixpath.commonpath(list(map(posixpath.dirname, nested)))
    below = {name: name[len(top) :].lstrip("/") for name in nested}
    classes = {name: rest.partition("/")[0] for name, rest in below.items() if "/" in rest}
    return classes if len(set(classes.values())) > 1 else dict.fromkeys(nested, posixpath.basename(top))
