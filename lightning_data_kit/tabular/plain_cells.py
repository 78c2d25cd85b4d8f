"""Read single cells of the usual forms in plain Python, where Arrow's cost for each call would outweigh the work.

A reader returns what the table reader would, or ``None`` for a cell that it leaves to that.
"""

import datetime
import math
import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lightning_data_kit.storage.tables.cells import MISSING_WORDS
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular.features import CategoryColumn, NumberColumn

CellReader = Callable[[Any], float | None]

_NAN = math.nan
_NUMPY_NUMBERS = (np.float64, np.float32, np.int64, np.int32, np.bool_)
_EXACT = 2**53
_EMPTY = dict.fromkeys(("", *MISSING_WORDS), _NAN)
_TRUTHS = {spell(word): word for word in ("True", "False") for spell in (str, str.lower, str.upper)}
_NUMBER = re.compile(r"-?\d{1,15}(\.\d+)?([eE][+-]?\d\d?)?", re.ASCII).fullmatch
_COMMA_NUMBER = re.compile(r"-?\d{1,15}(,\d+)?", re.ASCII).fullmatch
_ISO = re.compile(r"(19|20)\d\d-\d\d-\d\d([T ]([01]\d|2[0-3]):\d\d(:\d\d(\.\d{1,6})?)?(Z|[+-]\d\d:\d\d)?)?").fullmatch
_YEAR_LAST = re.compile(r"(\d\d?)([./-])(\d\d?)\2(\d{4})( \d\d:\d\d(?::\d\d)?)?", re.ASCII).fullmatch
_CLOCK = re.compile(r"([01]?\d|2[0-3]):([0-5]\d)(?::([0-5]\d))?", re.ASCII).fullmatch
_START = datetime.datetime(1970, 1, 1)


def reader(column: NumberColumn | CategoryColumn, missing: Sequence[str], options: ReadOptions) -> CellReader:
    """Return what gives a cell's category code, or else its number, seconds or hours, and NaN where it is missing."""
    if isinstance(column, CategoryColumn):
        return _category_reader(column, set(missing))
    if column.kind == "date":
        dayfirst = column.date_format.dayfirst if options.dayfirst is None else options.dayfirst
        return _text_reader(lambda text: _seconds(text, dayfirst), set(missing))
    if column.kind == "time":
        return _text_reader(_hours, set(missing))
    return _number_reader(set(missing), options.decimal == ",")


def _number_reader(missing: set[str], has_comma: bool) -> CellReader:
    marked = {float(marker) for marker in missing if re.fullmatch(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?", marker)}
    is_number = _COMMA_NUMBER if has_comma else _NUMBER

    def read(cell: Any) -> float | None:
        if (kind := type(cell)) is str:
            if cell in missing:
                return _NAN
            if not is_number(cell):
                return float(_TRUTHS[cell] == "True") if cell in _TRUTHS else _EMPTY.get(cell.lower())
            cell = float(cell.replace(",", ".") if has_comma else cell)
        elif cell is None:
            return _NAN
        elif kind is not float and kind is not int and kind is not bool:
            if kind not in _NUMPY_NUMBERS:
                return None
            cell = float(cell)
        if cell in marked or cell != cell:
            return _NAN
        return cell if -_EXACT < cell < _EXACT else None

    return read


def _text_reader(parse: Callable[[str], float | None], missing: set[str]) -> CellReader:
    def read(cell: Any) -> float | None:
        if type(cell) is not str:
            if isinstance(cell, datetime.date):
                return _NAN if cell != cell else parse(cell.isoformat())
            return _NAN if _is_null(cell) else None
        return _NAN if cell in missing or cell.lower() in _EMPTY else parse(cell)

    return read


def _seconds(text: str, dayfirst: bool | None) -> float | None:
    if dayfirst is not None and (found := _YEAR_LAST(text)):
        first, _, second, year, time = found.groups("")
        day, month = (first, second) if dayfirst else (second, first)
        text = f"{year}-{month:0>2}-{day:0>2}{time}"
    if not _ISO(text):
        return None
    try:
        moment = datetime.datetime.fromisoformat(text)
    except ValueError:
        return None
    return moment.timestamp() if moment.tzinfo else (moment - _START).total_seconds()


def _hours(text: str) -> float | None:
    if not (found := _CLOCK(text)):
        return None
    hour, minute, second = map(int, found.groups("0"))
    return hour + minute / 60 + second / 3600


def _category_reader(column: CategoryColumn, missing: set[str]) -> CellReader:
    if column.unordered:
        return lambda cell: None
    codes = {value: code for code, value in enumerate(column.values, 1)}
    lower = {value: code for code, value in enumerate(column.lower.to_pylist(), 1)} if column.ignores_case else {}
    empty, is_padded = codes.get("", 0), any(re.fullmatch(r"0\d+", value) for value in codes)
    is_ascii = all(value.isascii() for value in codes)

    def read(cell: Any) -> float | None:
        if not (is_text := type(cell) is str):
            if _is_null(cell):
                return empty
            if type(cell) not in (int, bool, float) or cell % 1 or not abs(cell) < _EXACT:
                return None
            cell = str(cell).lower() if type(cell) is bool else str(int(cell))
        if cell in missing:
            return empty
        if (code := codes.get(_TRUTHS.get(cell, cell))) is not None:
            return code
        may_be_respelt = cell.endswith(".0") or cell.startswith("-0") or (is_padded and not is_text)
        if cell != cell.strip() or not cell.isprintable() or may_be_respelt:
            return None
        if cell.isascii() and (is_ascii or not lower):
            return lower.get(cell.lower(), 0)
        is_simple = unicodedata.is_normalized("NFKC", cell) and cell.lower() == "".join(map(str.lower, cell))
        return lower.get(cell.lower(), 0) if is_simple and len(cell.lower()) == len(cell) else None

    return read


def _is_null(cell: Any) -> bool:
    return cell is None or (type(cell) is float and cell != cell)
