"""Know a table's rows by their cells, however the table was saved. Checkpoints hold these hashes."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import Hashes, derive, hash_contents, keyed
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.tabular.columns import Column, ColumnPart

_NUMBER = r"^[+-]?(\d{1,15}(\.\d*)?|\.\d+)([eE][+-]?\d{1,2})?$"


def row_hashes(columns: list[Column], rows: int) -> Hashes:
    """Return a hash of each row that does not depend on the order of the columns."""
    total = np.zeros(rows, np.uint64)
    for column in columns:
        key = derive("column", column.name.casefold())
        for part in column:
            total[part.rows] += keyed(key, _cell_hashes(part))
    return total


def _cell_hashes(part: ColumnPart) -> Hashes:
    """Hash a number by its value, whether or not a stray word has made text of its column, and every gap as 0."""
    kind = part.array.type
    if pa.types.is_floating(kind) or (pa.types.is_integer(kind) and kind.bit_width < 64):
        return _number_hashes(cells.as_numbers(part.array, ".", part.column.missing)[0])
    words, codes = part.words()
    words = cells.without_gap_words(words).fill_null("")
    is_number, hashes = cells.matching(words, _NUMBER), np.zeros(len(words), np.uint64)
    is_word = ~is_number & (np.asarray(pc.binary_length(words)) > 0)
    hashes[is_number] = _number_hashes(np.asarray(words.filter(is_number).cast(pa.float64())))
    hashes[is_word] = hash_contents(words.filter(is_word).to_numpy(zero_copy_only=False))
    return hashes[codes]


def _number_hashes(values: NDArray[np.float64]) -> Hashes:
    """Take fractions at float32's precision, since writing and parsing a file may change their last digits."""
    with np.errstate(over="ignore"):
        rounded = np.where(values == np.rint(values), values, values.astype(np.float32)) + 0.0
    return np.where(np.isnan(values), np.uint64(0), keyed(1, rounded.view(np.uint64)))
