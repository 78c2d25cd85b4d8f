"""The one origin of randomness in orders and splits.

Everything here is integer arithmetic or BLAKE2, so no result depends on the NumPy or torch version. Checkpoints rely
on these values: changing one changes what a saved position and a saved split mean.
"""

import hashlib
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

Hashes = NDArray[np.uint64]

_NAMES_AT_ONCE = 1 << 16


def derive(*parts: int | str) -> int:
    """Return a 64-bit key that depends on every part and on their order."""
    return int.from_bytes(hashlib.blake2b("\0".join(map(str, parts)).encode(), digest_size=8).digest(), "little")


def keyed(key: int, values: ArrayLike) -> Hashes:
    """Hash an array of integers under a key. Distinct values get distinct hashes."""
    x = np.asarray(values).astype(np.uint64)
    x *= np.uint64(0x9E3779B97F4A7C15)
    x += np.uint64(key)
    return _mix(x)


def uniform(hashes: Hashes) -> NDArray[np.float64]:
    """Turn hashes into numbers strictly between 0 and 1."""
    return ((hashes >> np.uint64(12)) + 0.5) * 2.0**-52


def hash_names(names: Sequence[str] | NDArray) -> Hashes:
    """Hash each name on its own, so that a name's hash does not depend on its neighbors."""
    hashes = np.zeros(len(names), np.uint64)
    for start in range(0, len(names), _NAMES_AT_ONCE):
        part = hashes[start : start + _NAMES_AT_ONCE]
        some = names[start : start + len(part)]
        some = some.tolist() if isinstance(some, np.ndarray) and some.dtype.kind in "TU" else some
        text = np.array([str(name).encode("utf-8", "surrogatepass") for name in some])
        words = text.astype(f"S{-(-text.itemsize // 8) * 8}").view("<u8").reshape(len(part), -1)
        for word in words.T:
            np.copyto(part, _mix(part ^ word), where=word != 0)  # a zero word is padding
    return hashes


def hash_contents(contents: Iterable[str | bytes]) -> Hashes:
    """Hash texts or files of any length. `hash_names` is faster for short ones, but pads all to the longest."""
    raw = (item.encode(errors="surrogatepass") if isinstance(item, str) else item for item in contents)
    return np.fromiter((hashlib.sha256(item).digest()[:8] for item in raw), "S8").view("<u8")


def digest(*arrays: ArrayLike) -> str:
    """Return a short fingerprint of the shapes and contents of numeric arrays."""
    state = hashlib.sha256()
    for array in map(np.ascontiguousarray, arrays):
        state.update(str(array.shape).encode())
        state.update(array.reshape(-1).view(np.uint8).data)
    return state.hexdigest()[:16]


def _mix(x: Hashes) -> Hashes:
    """Apply the SplitMix64 finalizer, a bijection, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
        x ^= x >> np.uint64(shift)
        x *= np.uint64(factor)
    x ^= x >> np.uint64(31)
    return x
