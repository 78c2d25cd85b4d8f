"""A table's texts and labels as a source."""

import functools
import re
import unicodedata
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import derive, digest
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.cache import cached_arrays
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.text.bucketing import buckets_of
from lightning_data_kit.text.tokenizing import Framing, Tokenizer
from lightning_data_kit.text.tokens import Lexicon, Tokens

_BYTES_AT_ONCE = 1 << 21
_CACHED_FROM = 1 << 23  # bytes of text
_WHOLE = re.compile(r"(-?(?:0|[1-9]\d*))(?:\.0*)?")
_MOST_SPARSE_CLASSES = 20
_MEND = "Mend these rows, or leave them out with skip_labels (an empty cell is '')."


class Texts:
    """Some rows of a table: one text or a pair in each, and perhaps targets.

    Args:
        table: What was read.
        text: The names of the one or two columns of text.
        target: The names of the target columns, if any.
        skip: Rows with one of these labels are left out.
        names: A distinct name for each row, if they have any.
        how: The tokenizer, its framing, and whether its results may be cached.
    """

    def __init__(
        self,
        table: Table,
        text: Sequence[str],
        target: Sequence[str],
        skip: Sequence[Any],
        names: pa.ChunkedArray | None,
        how: tuple[Tokenizer, Framing, bool],
    ) -> None:
        self._table, self.target, self._how = table, [table.find(name) for name in target], how
        if lists := [name for name in (*text, *target) if pa.types.is_nested(table.column(name).type)]:
            raise DataError(
                f"Column {lists[0]!r} holds lists or records. Join a text's tokens with spaces, and give each of "
                "several labels a column of 0 and 1."
            )
        self.rows = np.arange(len(table))
        skipped = {label_of(label) for label in skip}
        for name in self.target if skipped else ():
            codes, labels = _factorized(table, name)
            self.rows = self.rows[np.array([label not in skipped for label in labels], bool)[codes[self.rows]]]
        self.skipped = len(table) - len(self.rows)
        self.text = [self._kept(table.text(name).fill_null("").cast(pa.large_string())) for name in text]
        self.names = None if names is None else self._kept(names).to_pylist()
        self.columns = _Columns(table, self.rows)

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> str | tuple[str, ...]:
        texts = tuple(column[index].as_py() for column in self.text)
        return texts if len(texts) > 1 else texts[0]

    def where(self, index: int) -> str:
        """Name a sample's file or line."""
        return self._table.where(self.rows[index])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the texts and the targets."""
        targets = [self._kept(self._table.text(name).fill_null("")) for name in self.target]
        return digest(*(part for column in (*self.text, *targets) for part in _content(column)))

    @functools.cached_property
    def labels(self) -> NDArray | None:
        """What ``stratify=True`` and ``sampler="balanced"`` go by."""
        if len(self.target) != 1:
            return None
        numbers = self._table.try_numbers(self.target[0])[0][self.rows]
        return self.columns[self.target[0]].to_numpy() if np.isnan(numbers).any() else numbers

    @functools.cached_property
    def tokens(self) -> Tokens:
        """All texts, tokenised once. Of several processes with much text, one does the work."""
        tokenizer, framing, may_cache = self._how
        sizes = np.cumsum(sum(pc.binary_length(column).to_numpy() + 1 for column in self.text))

        def tokenized() -> Tokens:
            edges = np.unique([*np.searchsorted(sizes, np.arange(0, sizes[-1], _BYTES_AT_ONCE)), len(self)])
            lexicon, blocks = Lexicon(), map(slice, edges, edges[1:])
            parts = [tokenizer.texts([c[block].to_numpy() for c in self.text], framing, lexicon) for block in blocks]
            return Tokens.joined(parts, tokenizer.types(lexicon))

        if not (may_cache and tokenizer.key and sizes[-1] >= _CACHED_FROM):
            return tokenized()
        key = f"texts-1-{derive(self.fingerprint, len(self.text), tokenizer.key, repr(framing)):016x}"
        return Tokens.from_arrays(cached_arrays("text", key, lambda: tokenized().to_arrays()))

    @functools.cached_property
    def buckets(self) -> NDArray:
        """Each text's length, rounded up."""
        return buckets_of(self.tokens.lengths)

    def find_classes(self, ids: Ids, task: str | None) -> list[str] | None:
        """Return the sorted classes of these samples, or ``None`` if their targets are numbers."""
        if task == "regression" or len(self.target) != 1:
            return None
        name, rows = self.target[0], self.rows[ids]
        codes, labels = _factorized(self._table, name)
        classes = [labels[code] for code in np.unique(codes[rows]) if labels[code]]
        if task is None and self._are_amounts(name, rows, classes):
            return None
        return sorted(classes, key=int if all(map(_WHOLE.fullmatch, classes)) else str)

    def _are_amounts(self, name: str, rows: Ids, classes: list[str]) -> bool:
        """Tell whether a column holds amounts rather than classes, or say why that is unclear."""
        values, unread = self._table.try_numbers(name)
        is_number = np.isfinite(values[rows])
        numbers, others = values[rows[is_number]], rows[~is_number]
        fractional, advice = bool((numbers % 1).any()), "If they are classes, pass task='classification'."
        if len(numbers) and len(others) and (fractional or len(others) < len(rows) / 10 or not len(unread)):
            advice = f"{_MEND} {advice}"
            raise self._table.error(name, others, "a number in every row, as it does in others", advice)
        if fractional:
            return True
        if not len(others) and len(classes) > _MOST_SPARSE_CLASSES and np.ptp(numbers) >= 2 * len(classes):
            raise DataError(
                f"Column {name!r} holds {len(classes):,} whole numbers far apart. If they are amounts, pass "
                f"task='regression'. {advice}"
            )
        spellings: dict[str, str] = {}
        for label in classes:
            if (
                twin := spellings.setdefault(unicodedata.normalize("NFKC", label).casefold().rstrip("."), label)
            ) != label:
                raise DataError(f"Column {name!r} has both {twin!r} and {label!r}. Spell each label one way. {advice}")
        return False

    def targets(self, ids: Ids, classes: Sequence[str] | None) -> NDArray | None:
        """Return every sample's class or numbers. Those of ``ids`` must be known."""
        if not self.target:
            return None
        if classes is None:
            values = np.stack([self._table.numbers(name)[self.rows] for name in self.target], 1).astype(np.float32)
            for name, column in zip(self.target, values.T, strict=True):
                if len(unknown := ids[~np.isfinite(column[ids])]):
                    raise self._table.error(name, self.rows[unknown], "finite numbers", _MEND)
            return values if len(self.target) > 1 else values[:, 0]
        codes, labels = _factorized(self._table, self.target[0])
        values = pd.Index(classes).get_indexer(pd.Index(labels)).astype(np.int64)[codes[self.rows]]
        if len(unknown := ids[values[ids] < 0]):
            wanted = f"one of the {len(classes):,} classes, {str(list(classes))[1:-1]:.200}"
            advice = f"{_MEND} For a class that the training split lacks, pass classes= or stratify=True."
            raise self._table.error(self.target[0], self.rows[unknown], wanted, advice)
        return values

    def _kept(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        return column.take(self.rows) if self.skipped else column


class _Columns(Mapping[str, pd.Series]):
    """A table's columns, each converted when a split asks for it."""

    def __init__(self, table: Table, rows: Ids) -> None:
        self._table, self._rows = table, rows

    def __getitem__(self, name: str) -> pd.Series:
        return self._table.column(name).to_pandas().iloc[self._rows].reset_index(drop=True)

    def __iter__(self) -> Iterator[str]:
        return iter(self._table.names)

    def __len__(self) -> int:
        return len(self._table.names)


def label_of(value: Any) -> str:
    """Spell a label in one way, whether a file has 1 or 1.0."""
    text = "" if value is None else unicodedata.normalize("NFC", str(value).strip())
    return (
        whole[1] if (whole := _WHOLE.fullmatch(text)) else text.lower() if text.title() in ("True", "False") else text
    )


def shown_classes(classes: list[str]) -> list[Any]:
    """Return classes as the user wrote them: as numbers, if they all are."""
    return list(map(int, classes)) if all(map(_WHOLE.fullmatch, classes)) else list(classes)


def _factorized(table: Table, name: str) -> tuple[Ids, list[str]]:
    """Return each row's code, and the distinct labels."""
    encoded = table.text(name).fill_null("").combine_chunks().dictionary_encode()
    codes, labels = pd.factorize(np.array([label_of(text) for text in encoded.dictionary.to_pylist()], object))
    return codes[encoded.indices.to_numpy()], labels.tolist()


def _content(column: pa.ChunkedArray) -> tuple[NDArray, NDArray]:
    """Return the lengths and the bytes of strings, however they lie in chunks."""
    flat = pa.concat_arrays(column.cast(pa.large_string()).chunks)
    lengths = pc.binary_length(flat).to_numpy()
    return lengths, np.frombuffer(flat.buffers()[2], np.uint8)[: lengths.sum()]
