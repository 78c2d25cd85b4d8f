"""A table's texts and labels as a source."""

import functools
from collections.abc import Collection, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.kept import table_columns
from lightning_data_kit.engine.selection.identities import Basis, hash_numbers
from lightning_data_kit.engine.selection.sources import LazyColumns
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import working
from lightning_data_kit.order.hashing import Hashes, derive, digest, hash_contents, keyed
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.cache import cached_arrays
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.text.bucketing import buckets_of
from lightning_data_kit.text.targets import Targets
from lightning_data_kit.text.tokenizing import Framing, Tokenizer
from lightning_data_kit.text.tokens import Lexicon, Tokens

_BYTES_AT_ONCE = 1 << 21
_ROWS_AT_ONCE = 1 << 12
_CACHED_FROM = 1 << 23  # bytes of text


class Texts:
    """Some rows of a table: one text or a pair in each, and perhaps targets.

    Args:
        table: What was read.
        text: The names of the one or two columns of text.
        targets: The target columns, if any, which say what rows are samples.
        names: A distinct name for each row, if they have any.
        tokenizer: Splits the texts, which ``framing`` then makes sequences.
        may_cache: Whether the tokens may be kept for other ranks and runs.
    """

    def __init__(
        self,
        table: Table,
        text: Sequence[str],
        targets: Targets,
        names: pa.ChunkedArray | None,
        tokenizer: Tokenizer,
        framing: Framing,
        may_cache: bool,
    ) -> None:
        self._table, self._tokenizer, self._framing, self._may_cache = table, tokenizer, framing, may_cache
        if lists := [name for name in (*text, *targets.names) if pa.types.is_nested(table.column(name).type)]:
            raise DataError(
                f"Column {lists[0]!r} holds lists or records. Join a text's tokens with spaces, and give each of "
                "several labels a column of 0 and 1."
            )
        self.targets, self.text_names = targets, list(text)
        self._rows = self.targets.rows
        self.skipped = len(table) - len(self._rows)
        self.text = [self._kept(table.text(name).fill_null("").cast(pa.large_string())) for name in text]
        self.names = None if names is None else self._kept(names).to_pylist()
        self.columns = LazyColumns(table.names, self._column)

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, index: int) -> str | tuple[str, ...]:
        texts = tuple(column[index].as_py() for column in self.text)
        return texts if len(texts) > 1 else texts[0]

    def table_as(self, names: Sequence[str]) -> Table:
        """Return all rows of the texts and then the targets, as columns of these names."""
        columns = [*map(self._table.text, self.text_names), *map(self.targets.table.text, self.targets.names)]
        return Table(pa.table(columns, list(names)), self._table.runs)

    def as_read(self, names: Sequence[str]) -> pa.Table:
        """Return any columns of the samples, untouched."""
        return table_columns([self._table], names).take(self._rows)

    def where(self, index: int) -> str:
        """Name a sample's file or line."""
        return self._table.where(self._rows[index])

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with the texts and the targets."""
        return digest(*(part for column in self._cells() for part in _content(column)))

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        """Know a sample by its texts, and by its targets however they are spelled: 4.0 as 4, and TRUE as True."""
        return {"targets": "values"}

    def identities(self, basis: Basis) -> Hashes:
        """Hash each sample's texts and targets."""
        total = np.zeros(len(self), np.uint64)
        by_value = self.targets.names if basis.get("targets") == "values" else ()
        for column in self.text if by_value else self._cells():
            blocks = (column[start : start + _ROWS_AT_ONCE] for start in range(0, len(self), _ROWS_AT_ONCE))
            total = keyed(0, total + hash_contents(text for block in blocks for text in block.to_numpy()))
        for name in by_value:
            numbers = self._table.try_numbers(name)[0][self._rows]
            codes, words = pd.factorize(self._kept(pc.utf8_lower(self._table.text(name).fill_null(""))).to_pandas())
            total = keyed(0, total + np.where(np.isnan(numbers), hash_contents(words)[codes], hash_numbers(numbers)))
        return total

    @functools.cached_property
    def labels(self) -> NDArray | None:
        """What ``stratify=True`` and ``sampler="balanced"`` go by."""
        if len(self.targets.names) != 1:
            return None
        if self.targets.label_map:
            return self.targets.labels()
        numbers = self._table.try_numbers(name := self.targets.names[0])[0][self._rows]
        return self.columns[name].to_numpy() if np.isnan(numbers).any() else numbers

    @functools.cached_property
    def tokens(self) -> Tokens:
        """All texts, tokenized once. Of several processes with much text, one does the work."""
        ends = np.cumsum(sum(pc.binary_length(column).to_numpy() + 1 for column in self.text))
        if not (self._may_cache and self._tokenizer.key and ends[-1] >= _CACHED_FROM):
            return self._tokenized(ends)
        key = f"texts-1-{derive(self.fingerprint, len(self.text), self._tokenizer.key, repr(self._framing)):016x}"
        return Tokens.from_arrays(cached_arrays("text", key, lambda: self._tokenized(ends).to_arrays()))

    @functools.cached_property
    def buckets(self) -> NDArray:
        """Each text's length, rounded up."""
        return buckets_of(self.tokens.lengths)

    def _tokenized(self, ends: Ids) -> Tokens:
        """Tokenize the texts, which end at these bytes, a block at a time."""
        edges = np.unique([*np.searchsorted(ends, np.arange(0, ends[-1], _BYTES_AT_ONCE)), len(self)])
        lexicon, parts = Lexicon(), []
        with working("Tokenizing", len(self), "text") as advance:
            for block in map(slice, edges, edges[1:]):
                columns = [column[block].to_numpy() for column in self.text]
                part = self._tokenizer.texts(columns, self._framing, lexicon)
                narrowest = np.min_scalar_type(len(self._tokenizer.vocab or lexicon))
                parts.append(part._replace(codes=part.codes.astype(narrowest, copy=False)))
                advance(len(columns[0]))
        return Tokens.joined(parts, self._tokenizer.types(lexicon))

    def _column(self, name: str) -> pd.Series:
        return self._table.column(name).to_pandas().iloc[self._rows].reset_index(drop=True)

    def _cells(self) -> list[pa.ChunkedArray]:
        return [*self.text, *(self._kept(self._table.text(name).fill_null("")) for name in self.targets.names)]

    def _kept(self, column: pa.ChunkedArray) -> pa.ChunkedArray:
        return column.take(self._rows) if self.skipped else column


def _content(column: pa.ChunkedArray) -> tuple[NDArray, NDArray]:
    """Return the lengths and the bytes of strings, however they lie in chunks."""
    flat = pa.concat_arrays(column.cast(pa.large_string()).chunks)
    lengths = pc.binary_length(flat).to_numpy()
    return lengths, np.frombuffer(flat.buffers()[2], np.uint8)[: lengths.sum()]
