"""Cells that hold lists: typed ones, and text as JSON, Python, NumPy, torch and Postgres print it."""

import ast
import contextlib
import json
import re
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import Hashes, keyed
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular.columns import Column, ColumnPart, Mask, canonical

ListKind = Literal["vectors", "tags", "integers", "ragged"]

BRACKETED = r"(?s)^(\[.*\]|\{.*\}|\(.*,.*\)|\(\)|set\(\))$"

_LOOKED_AT = 256  # cells
_MOST = 0.8
_WRAPPING = r"^(array|tensor)\(|,\s*(dtype|device|grad_fn|requires_grad)=[^\]]*$|np\.\w+\(|[()\"']"
_OPENING = r"^(array\(|tensor\()?[\[{]"
_QUOTED_ITEMS = r"""(?s)^\[\s*((np\.str_\()?['"].*['"]\)?,?\s*)?\]$"""
_ITEM = re.compile(r"""(?s)[\s,]*(?:(?:np\.str_\()?("(?:[^"\\]|\\.)*"|'(?:[^'\\]|\\.)*')\)?|([^,\s][^,]*))""")
_BARE_NUMBERS = re.compile(r"[-\d.\s]*")


class NumberLists(NamedTuple):
    """Lists of numbers, end to end. A missing list has the length 0, and a missing number is NaN."""

    values: NDArray[np.float32]
    lengths: Ids
    is_unread: Mask  # whether a list has anything but numbers
    rows: NDArray[np.integer]  # which list each row has

    def matrix(self, width: int) -> NDArray[np.float32]:
        """Return a row for each row, which is NaN unless its list has this length."""
        starts = np.where(self.lengths == width, np.cumsum(self.lengths) - self.lengths, len(self.values))
        values = np.concatenate([self.values, np.full(width, np.nan, np.float32)])
        return sliding_window_view(values, width)[starts[self.rows]]

    def hashes(self) -> Hashes:
        """Return a hash of each row's numbers, or 0 where it has none."""
        ends = np.cumsum(self.lengths)
        places = np.arange(len(self.values), dtype=np.uint64) - np.repeat(ends - self.lengths, self.lengths).view(
            np.uint64
        )
        bits = np.where(np.isnan(self.values), np.inf, self.values + 0).view(np.uint32)
        sums = np.append(np.uint64(0), np.cumsum(keyed(3, places << np.uint64(32) | bits)))
        return (sums[ends] - sums[ends - self.lengths])[self.rows]


class WordLists(NamedTuple):
    """Lists of words, end to end."""

    words: pa.Array  # distinct
    items: Ids  # the place of each item in ``words``
    owners: Ids  # the list that each item is in
    rows: NDArray[np.integer]  # which list each row has
    length: int  # the number of lists


def list_kind(column: Column) -> ListKind | None:
    """Tell from its first filled cells what lists a column holds. Text that is not clearly one of them is none."""
    for part in column:
        if part.array.null_count < len(part.array):
            if part.is_text:
                return None if column.name in column.store.declared else _printed_kind(part)
            return _typed_kind(part.array)
    return None


def number_lists(part: ColumnPart) -> NumberLists:
    """Read cells as lists of numbers."""
    if cells.item_type(part.array.type) is not None:
        return _number_lists(part.array, np.arange(len(part.array)))
    words, rows = part.words()
    return _number_lists(_split_numbers(words), rows)


def word_lists(part: ColumnPart, separator: str | None) -> WordLists:
    """Read cells as lists of words. Text without brackets is cut at the separator."""
    rows: NDArray[np.integer]
    if cells.item_type(part.array.type) is not None:
        lists, rows = getattr(part.array, "storage", part.array), np.arange(len(part.array))
    else:
        words, rows = part.words(as_written=True)
        written = zip(words.to_pylist(), cells.matching(words, BRACKETED).tolist(), strict=True)
        items = [_items(word) if listed else word.split(separator) if separator else [word] for word, listed in written]
        lists = pa.array(items, pa.list_(pa.string()))
    coded = cells.without(cells.as_text(pc.list_flatten(lists)), part.column.missing).dictionary_encode()
    distinct = canonical(coded.dictionary).dictionary_encode()
    owners = np.repeat(np.arange(len(lists)), _lengths(lists))[np.asarray(coded.is_valid())]
    places = np.asarray(distinct.indices, np.int64)[np.asarray(coded.indices.drop_null())]
    return WordLists(distinct.dictionary, places, owners, rows, len(lists))


def _typed_kind(array: pa.Array) -> ListKind | None:
    if (item := cells.item_type(array.type)) is None:
        return None
    if cells.is_text(item) or pa.types.is_dictionary(item):
        return "vectors" if _text_kind(cells.as_text(array.drop_null()[:_LOOKED_AT])) == "vectors" else "tags"
    if not cells.is_number(item):
        return None
    array = getattr(array, "storage", array)
    if pa.types.is_integer(item) and not pa.types.is_fixed_size_list(array.type):
        return "integers"
    return "vectors" if _usual_length(_lengths(array)) else "ragged"


def _printed_kind(part: ColumnPart) -> ListKind | None:
    if not any(mark in cells.characters(part.array.dictionary[:_LOOKED_AT]).tobytes() for mark in (b"[", b"{")):
        return None
    words = cells.as_text(part.array.drop_null()[:_LOOKED_AT])
    return _text_kind(cells.without_missing_words(cells.without(words, part.column.missing)).drop_null())


def _text_kind(words: pa.Array) -> ListKind | None:
    words = words.filter(~cells.matching(words, r"^\[\s*\]$"))
    if not len(words) or cells.matching(words, _OPENING).mean() < _MOST:
        return None
    lists = _number_lists(_split_numbers(words), np.arange(len(words)))
    is_readable = ~lists.is_unread | cells.matching(words, r"\d,?\s+\.\.\.[\s,]")  # so that a shortened one is refused
    are_numbers = is_readable.mean() >= _MOST and _usual_length(lists.lengths) > 1
    if are_numbers and cells.matching(words, r"\.|\d[eE]").any():
        return "vectors"
    if cells.matching(words, _QUOTED_ITEMS).mean() >= _MOST:
        return "tags"
    return "integers" if are_numbers else None


def _usual_length(lengths: Ids) -> int:
    """Return the length that most filled lists have, or 0."""
    counts = np.bincount(lengths, minlength=2)[1:]
    return int(counts.argmax() + 1) if counts.max() >= _MOST * counts.sum() else 0


def _lengths(lists: pa.Array) -> Ids:
    return np.asarray(pc.list_value_length(lists).fill_null(0), np.int64)


def _split_numbers(words: pa.Array) -> pa.Array:
    """Cut printed lists of numbers into their items."""
    text = cells.without_missing_words(words)
    present = cells.characters(text).tobytes()
    if any(mark in present for mark in (b"(", b'"', b"'")):
        text = pc.replace_substring_regex(text, _WRAPPING, "")
    if separator := next((mark for mark in ",;|" if mark.encode() in present), None):
        text = pc.replace_substring(text, separator, " ")
    return pc.ascii_split_whitespace(cells.as_text(pc.ascii_trim(text, "[]{} \t\r\n")))


def _number_lists(lists: pa.Array, rows: NDArray[np.integer]) -> NumberLists:
    lists = getattr(lists, "storage", lists)
    items, lengths = pc.list_flatten(lists), _lengths(lists)
    values, unread = cells.as_numbers(items, ".")
    is_unread = np.zeros(len(lists), bool)
    is_unread[np.searchsorted(np.cumsum(lengths), unread, "right")] = True
    with np.errstate(over="ignore"):
        return NumberLists(values.astype(np.float32), lengths, is_unread, rows)


def _items(text: str) -> list[str | None]:
    """Return the items of a list, set or tuple in brackets."""
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(items := json.loads(text), list):
            return list(map(cells.cell_text, items))
    inside = text.removeprefix("set")[1:-1]
    if _BARE_NUMBERS.fullmatch(inside):
        return list(inside.split())
    found = _ITEM.findall(inside)
    return [
        _unquoted(quoted) if quoted else None if bare.strip() in ("None", "nan", "NULL") else bare
        for quoted, bare in found
    ]


def _unquoted(text: str) -> str:
    with contextlib.suppress(ValueError, SyntaxError):
        if "\\" in text:
            return str(ast.literal_eval(text))
    return text[1:-1]
