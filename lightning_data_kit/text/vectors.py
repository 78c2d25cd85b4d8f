"""Word vectors in the text format of GloVe, word2vec and fastText."""

import contextlib
import itertools
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import inform, progress
from lightning_data_kit.storage.files import PathLike
from lightning_data_kit.storage.tables.files import suffixes
from lightning_data_kit.text.files import numbered_lines, text_files

_MOST_DIMENSIONS = 1 << 14
_HEADER = re.compile(r"\s*\d+\s+(\d{1,18})\s*")  # word2vec's count of words and dimensions
_WORD = re.compile(r"[^ \t]*")  # other white space, such as a no-break space, can be part of a word


def read_vectors(
    path: PathLike, tokens: Sequence[str], encoding: str | None, storage_options: dict[str, Any] | None
) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
    """Return the vector of each token, or zeros, and which tokens have one. Other words' numbers are never parsed."""
    file, *others = text_files(path, encoding, storage_options)
    if others or suffixes(str(file))[0] == ".bin":
        raise DataError(f"{file} is not one text file of vectors. Name one, saved with binary=False.")
    wanted = {token: row for row, token in enumerate(tokens)}
    found = np.zeros(len(tokens), bool)
    with contextlib.closing(numbered_lines(file)) as lines:
        first = next(lines, (1, ""))
        header = _HEADER.fullmatch(first[1])
        size = int(header[1]) if header else len(first[1].split()) - 1
        if size > _MOST_DIMENSIONS:
            raise DataError(f"{file} has vectors of {size:,} numbers, past the limit of {_MOST_DIMENSIONS:,}.")
        matrix = np.zeros((len(tokens), max(size, 0)), np.float32)
        rest = lines if header else itertools.chain([first], lines)
        for number, line in progress(rest, "Reading word vectors", unit="word"):
            word = _WORD.match(line)[0]  # type: ignore[index]
            if word not in wanted:
                continue
            values = line[len(word) :].split()
            if len(values) > size and not _are_numbers(values[:1]):
                continue  # a phrase that starts with the word
            if len(values) != size or not _are_numbers(values):
                raise DataError(f"{file} line {number} must be a word and {size} numbers, but is {line[:60]!r}.")
            row = wanted.pop(word)
            matrix[row], found[row] = values, True
    if not found.any():
        raise DataError(
            f"{file} has no vector for any of the {len(tokens):,} tokens. It must have a word on each line."
        )
    inform(f"{file} has vectors for {found.sum():,} of {len(tokens):,} tokens.")
    return matrix, found


def _are_numbers(values: list[str]) -> bool:
    try:
        return bool(np.isfinite(np.array(values, np.float32)).all())
    except ValueError:
        return False
