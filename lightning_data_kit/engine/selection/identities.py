"""What a sample is known by when its id, its neighbors or its folder have changed.

Checkpoints hold these hashes, so a change to how one is made needs a new format version.
"""

from collections.abc import Collection, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lightning_data_kit.engine.selection.sources import Source, names_of
from lightning_data_kit.order.hashing import Hashes, hash_names, keyed

Basis = dict[str, Any]
"""Plain values that say what identities are made of. A checkpoint's are used on changed data, so that both agree."""


@runtime_checkable
class Identified(Protocol):
    """A source that knows its samples by their content."""

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        """Choose what to make identities of, leaving out the columns that only say which split a sample is in."""
        ...

    def identities(self, basis: Basis) -> Hashes:
        """Return a hash for each sample, or raise a `DataError` that says why this basis does not fit."""
        ...


class _Named:
    def __init__(self, names: Sequence[str]) -> None:
        self._names = names

    def identity_basis(self, ignored: Collection[str]) -> Basis:
        return {"depth": distinct_depth(self._names)}

    def identities(self, basis: Basis) -> Hashes:
        return hash_endings(self._names, basis.get("depth", 0))


def identified(source: Source) -> Identified | None:
    """Return what knows a source's samples, by their content or else by their names, if anything does."""
    if isinstance(source, Identified):
        return source
    names = names_of(source)
    return None if names is None else _Named(names)


def hash_numbers(values: NDArray[np.float64]) -> Hashes:
    """Hash NaN as 0, and fractions at float32's precision, since saving a file may change their last digits."""
    with np.errstate(over="ignore"):
        rounded = np.where(values == np.rint(values), values, values.astype(np.float32)) + 0.0
    return np.where(np.isnan(values), np.uint64(0), keyed(1, rounded.view(np.uint64)))


def hash_endings(names: Sequence[str], depth: int, sizes: ArrayLike = 0) -> Hashes:
    """Hash the last ``depth`` parts of each path, with the file's size if that is given."""
    endings = ["/".join(str(name).rsplit("/", depth)[-depth:]) for name in names[:]]
    return keyed(0, hash_names(endings) + np.asarray(sizes).astype(np.uint64))


def distinct_depth(names: Sequence[str], sizes: ArrayLike = 0) -> int:
    """Return how few last parts of these paths tell them apart, so that the folders above them may change."""
    deepest = 1 + max(str(name).count("/") for name in names[:])
    most = len(np.unique(hash_endings(names, deepest, sizes))) if deepest > 1 else 0
    enough = (depth for depth in range(1, deepest) if len(np.unique(hash_endings(names, depth, sizes))) == most)
    return next(enough, deepest)
