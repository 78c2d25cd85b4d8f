"""Tell from a column's cells what kind of column it is."""

import re
from collections import Counter
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.storage.tables.layout import UNNAMED
from lightning_data_kit.tabular.columns import Column, ColumnPart, Mask

ColumnKind = Literal["numeric", "boolean", "date", "categorical", "nested", "empty"]

_STRAY_SHARE = 0.05
_FEW_WORDS = 3
_MANY_NUMBERS = 10
_DATE_SHARE = 0.6
_LOOKED_AT = 1 << 10  # distinct words of each part that are matched against patterns
_WITH_UNIT = (
    r"^[(+-]?([$€£¥]? ?-?\d[\d.,]*( ?[%$€£)-]| [A-Za-z°µ/²³]{1,5}|[a-z°µ/]{1,5})?|\p{Sc} ?\d[\d.,]* ?[KMB]\)?)$"
)
_CATEGORY = (  # what stands beside numbers in a list of categories
    r"^([<>≤≥].*\d.*|.*\d ?\+|.*\d ?(\p{Pd}|to|/) ?\p{Sc}?\d.*"  # >5, 3+, 1-2
    r"|(.*[^A-Za-z])?(?i:more|less|over|under|above|below|plus|others?)(\W.*)?"  # 5more, under 18
    r"|[A-Z]|\d?X+[SL]|\d+[A-Za-z]|\d+[A-Z]+|[A-Za-z]+[^a-z ]*\d.*|[A-Z][^a-z]* .*\d.*)$"  # B, XL, 4a, A12, PC 17599
)
_NOT_NEGATIVE = r"^(\(\d\d?\)|\(?(19|20)\d\d[)\p{Pd}]?)$"  # (1), (2019) and 2019-, if a column has nothing else
_ID = re.compile(rf".*id|id .+|.*identifier|(.+ )?(idx|key|pk|no|nr)|index|row( ?(no|num|number))?|{UNNAMED[:-1]} \d+")
_NO_ID = re.compile(r".*(paid|acid|humid|valid|liquid|solid|fluid|lipid|grid|covid|hybrid|\b(bid|mid|aid|kid))")


def kind_of(column: Column, training: Mask | None = None, *, labels: bool = False) -> ColumnKind:
    """Infer a column's kind. Like the decimal mark, it is part of how the file is written, so every row counts.

    A column that is numbers but for a few stray cells is numeric, so that reading it fails at those cells. So is one
    whose words all lie outside ``training``: held-out rows do not turn a number into a category.

    Args:
        labels: The column is known to hold classes, so a frequent word beside a few numbers is one of them.
    """
    if column.name in column.store.declared:
        return "categorical"
    tally = _Tally()
    for part in column:
        kind = part.array.type
        if pa.types.is_nested(kind) or "binary" in str(kind):
            return "nested"
        if dates.is_date(kind):
            return "date"
        if part.is_text and not cells.has_padded_integer(part.array.dictionary):
            tally.add_text(part, training)
        elif pa.types.is_boolean(kind):
            tally.rows["boolean"] += len(part.array) - part.array.null_count
        elif _holds_numbers(kind):
            tally.add_numbers(part.array)
        else:  # codes like 007, times of day, intervals, UUIDs
            return "categorical"
    return tally.kind(labels)


def is_named_like_id(name: str) -> bool:
    """Tell whether a column's name says that it numbers the rows."""
    words = " ".join(re.findall(r"[a-z]+|\d+", name.casefold()))
    return bool(_ID.fullmatch(words) and not _NO_ID.fullmatch(words))


def _holds_numbers(kind: pa.DataType) -> bool:
    kind = getattr(kind, "storage_type", kind)  # pandas stores a period as its number
    tests = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_duration, pa.types.is_null)
    return any(test(kind) for test in tests)


class _Tally:
    """A column's filled rows by what they look like, and some of its distinct words and numbers."""

    def __init__(self) -> None:
        self.rows: Counter[str] = Counter()
        self._words: set[str] = set()
        self._numbers: set[Any] = set()
        self._has_text = self._trains_on_text = False

    def add_numbers(self, array: pa.Array) -> None:
        self.rows["number"] += len(array) - array.null_count
        if len(self._numbers) <= _MANY_NUMBERS:
            self._numbers.update(array[:_LOOKED_AT].drop_null().to_pylist())

    def add_text(self, part: ColumnPart, training: Mask | None) -> None:
        self._has_text = True
        distinct, codes = part.words()
        counts = np.bincount(codes, minlength=len(distinct))
        trained = counts if training is None else np.bincount(codes[training[part.rows]], minlength=len(distinct))
        looked_at = np.linspace(0, len(distinct) - 1, min(len(distinct), _LOOKED_AT)).astype(int)
        text = cells.without_missing_words(cells.as_text(distinct.take(looked_at)))
        weight = counts[looked_at] * (counts.sum() / max(counts[looked_at].sum(), 1))
        number = cells.looks_numeric(text) | cells.matching(text, cells.INFINITY)
        boolean = cells.matching(text, "^(True|False)$")
        date = dates.looks_like_date(text) & ~number
        word = np.asarray(text.is_valid()) & ~(number | boolean | date)
        for look, found in {"number": number, "boolean": boolean, "date": date, "word": word}.items():
            self.rows[look] += round(weight[found].sum())
        for kept, found in ((self._numbers, number), (self._words, word)):
            if len(kept) < _LOOKED_AT:
                kept.update(text.filter(found).to_pylist())
        self._trains_on_text |= bool(trained[looked_at][boolean | date | word].any())

    def kind(self, labels: bool) -> ColumnKind:
        filled, numbers = self.rows.total(), self.rows["number"]
        if not filled:
            return "empty"
        if numbers == filled and not self._has_text:
            return "numeric"
        if self.rows["boolean"] == filled:
            return "boolean"
        if self.rows["date"] >= _DATE_SHARE * filled:
            return "date"
        written = pa.array([it for it in self._numbers if isinstance(it, str)], pa.string())
        only_text = len(written) == len(self._numbers)
        if only_text and cells.matching(written, _NOT_NEGATIVE).all() and cells.matching(written, r"\D").any():
            return "categorical"
        few_strays = filled - numbers <= max(_STRAY_SHARE * filled, numbers > 1)
        if few_strays or (numbers > _MANY_NUMBERS and not self._trains_on_text):
            return "numeric"
        words, distinct = pa.array(self._words, pa.string()), len(self._numbers)
        markers = len(words) <= _FEW_WORDS and (distinct > _MANY_NUMBERS or not cells.matching(words, r"\w").any())
        with_units = len(words) + distinct > 2 * _MANY_NUMBERS and cells.matching(words, _WITH_UNIT).all()
        mostly_numbers = 2 * numbers >= filled and distinct >= len(words)
        strays = mostly_numbers and not labels and not cells.matching(words, _CATEGORY).any()
        return "numeric" if len(words) and ((numbers and markers) or with_units or strays) else "categorical"
