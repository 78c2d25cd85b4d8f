"""Know image files again after they have been moved, renamed or packed anew."""

import contextlib
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.selection.identities import Basis, distinct_depth, hash_endings
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.order.hashing import Hashes, derive, hash_contents
from lightning_data_kit.storage.cache import cached_arrays
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.store import Store

MOST_BYTES = 1 << 30
MOST_FILES = 50_000
"""Local files are known by their bytes up to these limits, and all others by their names and sizes."""

_UNREAD = 0
_READ_WHOLE_UP_TO, _PIECES, _PIECE = 1 << 24, 16, 1 << 15
_WITNESSES = 32
_CHANCE_OF_ONE_SIZE = 1e-3


@dataclass
class ImageFiles:
    """The identities of some files.

    Attributes:
        read: Returns a sample's bytes, or what `identifying_bytes` leaves of them.
        key: Changes when any of the files does.
    """

    names: Sequence[str]
    sizes: NDArray[np.integer]
    read: Callable[[int], bytes | None]
    key: str
    is_local: bool

    def basis(self) -> Basis:
        """Choose bytes, or names with sizes. Where sizes say little, a few files' bytes vouch for the names."""
        count = len(self.sizes)
        if self.is_local and count <= MOST_FILES and self.sizes.sum(dtype=np.int64) <= MOST_BYTES:
            return {"by": "bytes"}
        depth, alike = distinct_depth(self.names, self.sizes), np.unique(self.sizes, return_counts=True)[1]
        witnesses = {}
        if (alike * (alike - 1.0)).sum() > _CHANCE_OF_ONE_SIZE * count**2:
            ids = np.unique(np.linspace(0, count - 1, _WITNESSES).astype(int))
            pairs = zip(hash_endings(self.names, depth, self.sizes)[ids], self._contents(ids.tolist()), strict=True)
            witnesses = {f"{identity:x}": f"{content:x}" for identity, content in pairs if content != _UNREAD}
        return {"by": "names", "depth": depth, "witnesses": witnesses}

    def identities(self, basis: Basis) -> Hashes:
        """Return a hash for each file."""
        if basis.get("by") == "bytes":
            key = f"2-{derive(self.key):016x}"
            hashes = cached_arrays("image-hashes", key, lambda: {"all": self._contents(range(len(self.sizes)))})["all"]
            return self._completed(hashes)
        identities = hash_endings(self.names, basis.get("depth", 0), self.sizes)
        witnesses = {int(name, 16): int(content, 16) for name, content in basis.get("witnesses", {}).items()}
        ids = np.flatnonzero(np.isin(identities, np.array(list(witnesses), np.uint64))).tolist()
        found = set(zip(identities[ids].tolist(), self._contents(ids).tolist(), strict=True))
        for index in ids:
            identity = int(identities[index])
            if found.isdisjoint([(identity, witnesses[identity]), (identity, _UNREAD)]):
                raise DataError(f"{self.names[index]!r} now names another image of the same size")
        return identities

    def _completed(self, hashes: Hashes) -> Hashes:
        """Try once more what could not be read, perhaps in an earlier run. What still fails is known by its name."""
        unread = np.flatnonzero(hashes == _UNREAD).tolist()
        again = self._contents(unread)
        hashes[unread] = np.where(again == _UNREAD, hash_contents([self.names[index] for index in unread]), again)
        return hashes

    def _contents(self, ids: Iterable[int]) -> Hashes:
        def content(index: int) -> np.uint64:
            with contextlib.suppress(OSError, DataError):  # which the loader reports, or skips
                return hash_contents([self.read(index) or b""])[0]
            return np.uint64(_UNREAD)

        hashes = concurrently(content, ids, threads=not self.is_local)
        return np.fromiter(progress(hashes, "Hashing images", operator.length_hint(ids), "image"), np.uint64)


def identifying_bytes(store: Store, index: int) -> bytes | None:
    """Return a sample's image, or of a large one its length and some pieces from all over it."""
    if store.sizes["image"][index] <= _READ_WHOLE_UP_TO:
        return store.read(index, "image")
    file = store.ranged(index, "image")
    whole = b"" if file else store.read(index, "image") or b""
    size = file.size if file else len(whole)
    starts = [(size - _PIECE) * number // (_PIECES - 1) for number in range(_PIECES)]
    pieces = (file.read(at, at + _PIECE) if file else whole[at : at + _PIECE] for at in starts)
    return b"".join([str(size).encode(), *pieces])
