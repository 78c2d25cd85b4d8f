"""Many texts' tokens in flat arrays, and their way into padded batches."""

import json
from collections.abc import Sequence
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from numpy.lib.stride_tricks import sliding_window_view
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import Hashes, keyed
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.cache import Arrays
from lightning_data_kit.text.vocab import Vocab

Types = list[str | int]

TOKENS_AT_ONCE = 1 << 21


class Padding(NamedTuple):
    """The side on which a batch is padded, the segment of the padding, and whether the model takes segments."""

    side: str = "right"
    segment: int = 0
    has_segments: bool = True


class Lexicon(dict[str | int, int]):
    """Gives each distinct token a code when it is first looked up."""

    def __missing__(self, token: str | int) -> int:
        return self.setdefault(token, len(self))


class Tokens(NamedTuple):
    """Tokenized texts. They do not depend on a vocabulary, so one from a checkpoint costs no second tokenizing."""

    codes: NDArray  # of all texts, end to end
    lengths: Ids
    segments: NDArray[np.uint8] | None = None  # for pairs: the text that each token belongs to
    types: Types | None = None  # the token of each code, unless the codes are the tokenizer's own ids

    @classmethod
    def joined(cls, parts: Sequence["Tokens"], types: Types | None) -> Self:
        """Put the texts of several parts one after the other."""
        codes, lengths, segments, _ = zip(*parts, strict=True)
        paired = segments[0] is not None
        return cls(np.concatenate(codes), np.concatenate(lengths), np.concatenate(segments) if paired else None, types)

    @classmethod
    def from_arrays(cls, arrays: Arrays) -> Self:
        """Undo `to_arrays`."""
        return cls(arrays["codes"], arrays["lengths"], arrays.get("segments"), json.loads(arrays["types"].tobytes()))

    def to_arrays(self) -> Arrays:
        """Return the form that the cache holds."""
        arrays = {name: value for name, value in self._asdict().items() if value is not None}
        return {**arrays, "types": np.frombuffer(json.dumps(self.types).encode(), np.uint8)}

    def ids(self, vocab: Vocab) -> NDArray:
        """Return the id of every token."""
        return self.codes if self.types is None else vocab.ids_of(self.types)[self.codes]


def counts_of(codes: NDArray, count: int) -> Ids:
    """Count each of so many codes, a block at a time, since NumPy counts a copy of them as int64."""
    counts = np.zeros(count, np.int64)
    for start in range(0, len(codes), TOKENS_AT_ONCE):
        counts += np.bincount(codes[start : start + TOKENS_AT_ONCE], minlength=count)
    return counts


def hashes_of(types: Types | None, count: int) -> Hashes:
    """Hash each code's token, or the code itself where it is a tokenizer's own id."""
    return keyed(0, np.arange(count)) if types is None else pd.util.hash_array(np.array(list(map(str, types)), object))


def starts_of(lengths: Ids) -> Ids:
    """Return where runs of these lengths start when they lie end to end."""
    return np.cumsum(lengths) - lengths


class TokenRows:
    """Runs of a flat array, to be copied into the rows of batches."""

    def __init__(self, values: NDArray, lengths: Ids, fill: int, side: str) -> None:
        self._starts, self._lengths, self._longest = starts_of(lengths), lengths, int(lengths.max())
        self._pads_left, margin = side == "left", np.zeros(self._longest, values.dtype)
        self._values = np.concatenate([margin, values, margin])
        self._starts += self._longest
        self._fill = values.dtype.type(fill)
        self._values ^= self._fill  # so that whatever is set to zero comes out as padding
        self._mask = np.repeat(np.array([0, 1] if self._pads_left else [1, 0], values.dtype), self._longest)

    def __getitem__(self, index: int) -> Ids:
        return (self._values[self._starts[index] :][: self._lengths[index]] ^ self._fill).astype(np.int64)

    def padded(self, ids: Ids, sizes: Ids, widths: Ids) -> Ids:
        """Return batches of so many rows and columns, flat and end to end.

        Each row is copied whole at its batch's width, with whatever lies beside it, and then masked in the same way.
        """
        starts, lengths, firsts = self._starts[ids], self._lengths[ids], starts_of(sizes)
        windows, masks = (sliding_window_view(flat, self._longest) for flat in (self._values, self._mask))
        ragged, shifts, blocks = np.minimum.reduceat(lengths, firsts) < widths, self._longest - lengths, []
        if self._pads_left:
            gaps = np.repeat(widths, sizes) - lengths
            starts, shifts = starts - gaps, self._longest - gaps
        for first, size, width, is_ragged in np.stack([firsts, sizes, widths, ragged], axis=1).tolist():
            blocks.append(windows[starts[first : first + size], :width])
            if is_ragged:
                blocks[-1] *= masks[shifts[first : first + size], :width]
        flat = np.concatenate(blocks, axis=None)
        flat ^= self._fill
        return flat.astype(np.int64)
