"""How a column of lists becomes features: a vector as it is, and tags as multi-hot."""

import functools
from collections import Counter
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular import lists
from lightning_data_kit.tabular.columns import Column, ColumnPart, Mask
from lightning_data_kit.tabular.features import CategoryColumn

MOST_TAGS = 10_000
MOST_TAGS_UNASKED = 1000

_SEPARATORS = "|;,"


@dataclass
class VectorColumn:
    """A column of vectors of one length. They are not scaled, so an embedding keeps its angles and distances.

    Attributes:
        fill: The mean of the training rows, for missing vectors and numbers.
        gaps: Whether a missing indicator follows the numbers.
    """

    name: str
    fill: list[float]
    gaps: bool

    @property
    def suffixes(self) -> list[str]:
        """What each feature's name adds to the column's."""
        return [f"[{place}]" for place in range(len(self.fill))] + [":missing"] * self.gaps

    def encode(self, part: ColumnPart) -> NDArray:
        """Return the features, a row for each suffix."""
        vectors = _vectors(part, lists.number_lists(part), len(self.fill))
        absent = ~np.isfinite(vectors)
        np.copyto(vectors, np.array(self.fill, np.float32), where=absent)
        return (np.column_stack([vectors, absent.any(axis=1)]) if self.gaps else vectors).T


@dataclass
class TagColumn:
    """A column of any number of tags a row. Feature 0 is for unseen and rare tags, and tag ``i`` has ``i + 1``.

    Attributes:
        separator: What stands between tags that are not in brackets. ``None`` if the training data had no such cell.
    """

    name: str
    values: list[str]
    separator: str | None

    @property
    def suffixes(self) -> list[str]:
        """What each feature's name adds to the column's."""
        return [f"={value}" for value in ("<other>", *self.values)]

    def encode(self, part: ColumnPart) -> NDArray[np.uint8]:
        """Return the features as bits, a row for each eight of them."""
        found = lists.word_lists(part, self.separator or _separator(part.column, among=part))
        codes = self._categories.codes(found.words)[found.items]
        packed = np.zeros((found.length, len(self.values) // 8 + 1), np.uint8)
        np.bitwise_or.at(packed, (found.owners, codes // 8), (128 >> codes % 8).astype(np.uint8))
        return packed[found.rows].T

    @functools.cached_property
    def _categories(self) -> CategoryColumn:
        return CategoryColumn(self.name, self.values)


def fitted_vectors(column: Column, training: Mask) -> VectorColumn | str:
    """Take the length and the mean of the training rows, or say why the column is left out."""
    sums, counts = np.zeros(0), np.zeros(0, np.int64)
    for part in column:
        found, own = lists.number_lists(part), training[part.rows]
        if not len(sums):
            lengths = np.bincount(found.lengths[found.rows[own]], minlength=1)
            lengths[0] = 0
            sums, counts = np.zeros(lengths.argmax()), np.zeros(lengths.argmax(), np.int64)
        if len(sums):
            vectors = _vectors(part, found, len(sums))[own]
            present = np.isfinite(vectors)
            sums += vectors.sum(axis=0, dtype=np.float64, where=present)
            counts += present.sum(axis=0)
    if not len(sums):
        return "empty"
    fill = sums / np.maximum(counts, 1)
    return VectorColumn(column.name, fill.tolist(), bool(counts.min() < np.count_nonzero(training)))


def fitted_tags(column: Column, training: Mask, separator: str | None, least: int, asked_for: bool) -> TagColumn | str:
    """List the tags that ``least`` training rows have, or say why the column is left out."""
    separator, counts = separator or _separator(column), Counter[str]()
    for part in column:
        found = lists.word_lists(part, separator)
        uses = np.bincount(found.rows[training[part.rows]], minlength=found.length)
        owners, items = np.divmod(np.unique(found.owners * len(found.words) + found.items), len(found.words) or 1)
        rows = np.bincount(items, uses[owners], len(found.words)).astype(int)
        counts.update(dict(zip(found.words.to_pylist(), rows.tolist(), strict=True)))
    values = sorted(word for word, count in counts.items() if count >= least)
    if not asked_for and not values:
        return "no tag recurs" if counts.total() else "empty"
    if not asked_for and len(values) > MOST_TAGS_UNASKED:
        return f"{len(values):,} tags: name it in tags= to use it"
    if len(values) > MOST_TAGS:
        raise DataError(
            f"Column {column.name!r} has {len(values):,} tags, and tags= takes up to {MOST_TAGS:,}. Raise min_count, "
            "or drop the column."
        )
    return TagColumn(column.name, values, separator)


def _vectors(part: ColumnPart, found: lists.NumberLists, width: int) -> NDArray[np.float32]:
    """Return a part's vectors with NaN for what is missing, and refuse any other cell."""
    advice = (
        "Fix these cells or, if they mark missing values, list them in missing=. If NumPy has shortened them with "
        f"'...', save the table as Parquet. To leave the column out, pass drop=[{part.column.name!r}]."
    )
    part.refuse(found.is_unread[found.rows], "lists of numbers", advice)
    is_misfit = (found.lengths != width) & (found.lengths > 0)
    advice = f"Give all vectors one length. To leave the column out, pass drop=[{part.column.name!r}]."
    part.refuse(is_misfit[found.rows], f"{width:,} numbers in every list", advice)
    return found.matrix(width)


def _separator(column: Column, among: ColumnPart | None = None) -> str | None:
    """Find what stands between the tags of cells without brackets, and ask where that could be more than one thing."""
    found: set[str] = set()
    for part in [among] if among else column:
        if part.is_text:
            words = part.words()[0]
            text = cells.characters(words.filter(~cells.matching(words, lists.BRACKETED))).tobytes()
            found.update(mark for mark in _SEPARATORS + " " if mark.encode() in text)
    marks = [mark for mark in _SEPARATORS if mark in found]
    if len(marks) > 1 or (found == {" "} and not among):
        choices = " or ".join(map(repr, marks)) if marks else "' ', or by '|' if each cell is one tag"
        raise DataError(
            f"The tags in column {column.name!r} of {column.store.data.origin} could be separated by {choices}. "
            f"Say which, as in tags={{{column.name!r}: {[*marks, ' '][0]!r}}}."
        )
    return marks[0] if marks else None
