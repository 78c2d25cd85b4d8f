"""Lists of different lengths, in flat arrays that processes can share."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray


def offsets_of(lengths: Any) -> NDArray[np.int64]:
    """Return where lists of these lengths start, and where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: NDArray, lengths: NDArray) -> NDArray[np.int64]:
    """Return ``range(start, start + length)`` for each pair, one after the other."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


@dataclass(frozen=True, eq=False)
class Ragged:
    """List ``i`` is ``values[offsets[i]:offsets[i + 1]]``. The values are an array, or again a `Ragged`.

    It is indexed like an array: a number gives one list, and a slice or an array of numbers gives another `Ragged`.
    """

    values: Any
    offsets: NDArray[np.int64]

    @classmethod
    def of_pairs(cls, lists: Sequence[Any], dtype: DTypeLike) -> "Ragged":
        """Join lists or arrays of pairs, which may be flat, as in ``[x, y, x, y]``."""
        arrays = [np.asarray(own, dtype).reshape(-1, 2) for own in lists]
        return cls(np.concatenate([np.empty((0, 2), dtype), *arrays]), offsets_of(list(map(len, arrays))))

    @classmethod
    def joined(cls, parts: Sequence["Ragged"]) -> "Ragged":
        """Put the lists of one or more parts one after the other."""
        if len(parts) == 1:
            return parts[0]
        values = [part.values for part in parts]
        join: Any = cls.joined if isinstance(values[0], Ragged) else np.concatenate
        return cls(join(values), offsets_of(np.concatenate([part.lengths for part in parts])))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __iter__(self) -> Iterator[Any]:
        return (self.values[start:stop] for start, stop in itertools.pairwise(self.offsets.tolist()))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return self.values[self.offsets[index] : self.offsets[index + 1]]
        if isinstance(index, slice):
            start, stop, _ = index.indices(len(self))
            offsets = self.offsets[start : stop + 1]
            return Ragged(self.values[offsets[0] : offsets[-1]], offsets - offsets[0])
        starts = self.offsets[:-1][index]
        lengths = self.offsets[1:][index] - starts
        return Ragged(self.values[ranges(starts, lengths)], offsets_of(lengths))

    @property
    def lengths(self) -> NDArray[np.int64]:
        """The length of each list."""
        return np.diff(self.offsets)

    def flattened(self) -> "Ragged":
        """Join the inner lists of each list."""
        return Ragged(self.values.values, self.values.offsets[self.offsets])

    def repeated(self, values: NDArray) -> NDArray:
        """Given a value for each list, return it for each of that list's items."""
        return np.repeat(values, self.lengths, axis=0)

    def reduced(self, function: np.ufunc, empty: float = np.nan) -> NDArray[np.float64]:
        """Reduce each list, as with ``np.minimum``."""
        found = np.full((len(self), *self.values.shape[1:]), empty)
        filled = self.lengths > 0
        found[filled] = function.reduceat(self.values, self.offsets[:-1][filled])
        return found
