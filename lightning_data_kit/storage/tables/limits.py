"""How much a table's files may hold. Each limit is far above real data, and is checked before the work is done."""

import io
import re
import zipfile
from typing import IO, Any

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables.sheet_xml import column_number

MOST_CHARACTERS = 1 << 25  # in a row
MOST_BLANK_LINES = 1 << 21  # one after the other
MOST_COLUMNS = 200_000
MOST_CELLS = 1 << 26  # of a sheet or some JSON objects, with the empty ones
MOST_NESTING = 32
MOST_EXPANSION = 500
EXPANSION_FROM = 1 << 27  # bytes

_CHUNK = 1 << 22
_FILLED_CELL = re.compile(rb"""<(?:\w+:)?c\s(?:[^<>]*?\s)?r=["']([A-Z]{1,7})(\d{1,12})["'][^<>/]*>""")


def check_columns(count: int, place: object) -> None:
    """Refuse too many columns."""
    if count > MOST_COLUMNS:
        raise DataError(f"{place} has {count:,} columns, and the limit is {MOST_COLUMNS:,}.")


def check_expansion(unpacked: int, packed: int, file: object) -> None:
    """Refuse a compression bomb."""
    if unpacked > max(EXPANSION_FROM, MOST_EXPANSION * packed):
        raise DataError(
            f"{file} unpacks to over {MOST_EXPANSION} times its size, which is the limit. If you trust it, save it "
            "without compression."
        )


def check_workbook(content: IO[bytes], file: object) -> None:
    """Refuse a zipped workbook that expands too far, declares XML entities, or has a cell far from the others.

    The parser makes room for the whole rectangle of a sheet, and ends the process if there is none.
    """
    with zipfile.ZipFile(content) as book:
        check_expansion(sum(member.file_size for member in book.filelist), content.seek(0, io.SEEK_END), file)
        for member in book.filelist:
            width = height = 0
            with book.open(member) as stream:
                text = b""
                while chunk := stream.read(_CHUNK):
                    text = text[-1024:] + chunk.replace(b"\0", b"")  # which leaves the markup of UTF-16 as ASCII
                    if b"<!ENTITY" in text:
                        raise DataError(f"{file} declares XML entities, which no spreadsheet program writes.")
                    if found := _FILLED_CELL.findall(text):
                        width = max(width, *map(column_number, {letters for letters, _ in found}))
                        height = max(height, *map(int, {row for _, row in found}))
            if width * height > MOST_CELLS:
                raise DataError(
                    f"{file} has a sheet of {height:,} rows by {width:,} columns, and the limit is {MOST_CELLS:,} "
                    "cells. Delete stray cells far from the table, or save it as CSV."
                )


class Unpacking(io.RawIOBase):
    """The bytes that come out of a packed stream, for as long as they stay in proportion to those that went in."""

    def __init__(self, unpacked: Any, packed: IO[bytes], file: object) -> None:
        self._unpacked, self._packed, self._file, self._count = unpacked, packed, file, 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self._unpacked.readinto(buffer)
        self._count += count
        check_expansion(self._count, self._packed.tell(), self._file)
        return count
