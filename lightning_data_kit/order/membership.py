"""Which split each sample was in, stored in a few bytes and found again by the samples' identities."""

import base64
import zlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import Hashes

UNKNOWN = -1
TRAINED = 0

_BYTES = 6
_MASK = np.uint64((1 << 8 * _BYTES) - 1)

Codes = NDArray[np.int8]


class Membership(NamedTuple):
    """The split of some samples, as a code: `TRAINED`, or higher the less a split may have been looked at.

    Equal samples have one identity, and may lie in different splits, so each copy has its own code.

    Attributes:
        identities: Distinct and in rising order, cut to 48 bits.
        copies: How many samples have each.
        codes: For each identity in turn, those of its copies in the order of the source.
    """

    identities: Hashes
    copies: NDArray[np.uint32]
    codes: Codes

    @classmethod
    def of(cls, identities: Hashes, codes: Codes, wanted: NDArray[np.bool_]) -> "Membership":
        """Record the wanted samples, and all their copies."""
        identities = identities & _MASK
        distinct = np.unique(identities[wanted])
        samples, places = _found(identities, distinct)
        return cls(distinct, np.bincount(places, minlength=len(distinct)).astype(np.uint32), codes[samples])

    def lookup(self, identities: Hashes) -> Codes:
        """Return each sample's recorded code, or `UNKNOWN`.

        Where copies are gone, nobody can tell which, so those that are left take the lowest codes: a trained sample
        is never taken for a held-out one. Further copies take the lowest code too.
        """
        samples, places = _found(identities & _MASK, self.identities)
        copies = self.copies.astype(np.int64)
        now = np.bincount(places, minlength=len(copies))
        copy = np.arange(len(samples)) - (np.cumsum(now) - now)[places]
        rising = self.codes[np.lexsort((self.codes, np.repeat(np.arange(len(copies)), copies)))]
        is_extra = copy >= copies[places]
        at = (np.cumsum(copies) - copies)[places] + np.where(is_extra, 0, copy)
        codes = np.full(len(identities), UNKNOWN, np.int8)
        codes[samples] = np.where(is_extra | (now < copies)[places], rising[at], self.codes[at])
        return codes

    def dumps(self) -> str:
        """Return the record as text, about eight characters for each identity."""
        columns = self.identities.astype("<u8").view(np.uint8).reshape(-1, 8)[:, :_BYTES].T  # so that they compress
        content = b"".join(array.tobytes() for array in (columns, self.copies.astype("<u4"), self.codes))
        return f"{len(self.identities)}:{base64.b64encode(zlib.compress(content, 1)).decode()}"

    @classmethod
    def loads(cls, text: str) -> "Membership":
        """Read what `dumps` gave."""
        head, _, body = text.partition(":")
        count, content = int(head), np.frombuffer(zlib.decompress(base64.b64decode(body)), np.uint8)
        columns, copies, codes = np.split(content, [count * _BYTES, count * (_BYTES + 4)])
        identities = np.zeros((count, 8), np.uint8)
        identities[:, :_BYTES] = columns.reshape(_BYTES, count).T
        return cls(identities.view("<u8").ravel(), copies.copy().view("<u4"), codes.view(np.int8))


def lowest(identities: Hashes, among: NDArray[np.bool_], count: int) -> NDArray[np.bool_]:
    """Mark a fair sample of about ``count`` of some samples: those with the lowest identities."""
    if len(values := identities[among]) <= count:
        return among
    return among & (identities < np.partition(values, count)[count])


def _found(identities: Hashes, distinct: Hashes) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """Return the samples that have one of some sorted identities, by identity and then by id, and which each has."""
    by_identity = np.argsort(identities, kind="stable")
    ordered = identities[by_identity]
    places = np.searchsorted(distinct, ordered)
    is_found = np.append(distinct, ~np.uint64(0))[places] == ordered
    return by_identity[is_found], places[is_found]
