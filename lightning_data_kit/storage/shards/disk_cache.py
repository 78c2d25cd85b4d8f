"""Keep what has been fetched from a server on a local disk, for all the processes of a machine."""

import contextlib
import os
import struct
import time
import zlib
from collections.abc import Sequence
from pathlib import Path

from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.room import Room
from lightning_data_kit.storage.tars.file import Tar

_SEAL = struct.Struct("<II")
_IN_USE_FOR = 600  # seconds


class DiskCache:
    """A sparse file for each shard, with members at their own offsets.

    A member's size and CRC-32 stand before it, in the place of its tar header. What a crash or another process has
    left half written therefore reads as absent, and neither reads nor writes take a lock.

    A shard counts with its full size from its first byte on. None that this run has used gives way to another: each
    epoch reads everything, so a full cache gains nothing by trading one part for another.

    Args:
        folder: Where the files are kept.
        limit: The most bytes to keep, within the `Room` that the disk has.
    """

    def __init__(self, folder: Path, limit: int) -> None:
        self._room = Room(folder, "shards", time.time() - _IN_USE_FOR, limit)
        self._is_full = False

    @classmethod
    def open(cls, cache: Cache, gibibytes: float) -> "DiskCache | None":
        """Open what the arguments ``cache`` and ``disk_cache_gb`` ask for."""
        with contextlib.suppress(OSError):
            return cls(cache.folder("shards"), int(gibibytes * 2**30)) if cache.enabled and gibibytes else None
        return None

    def get(self, file: Tar, spans: Sequence[tuple[int, int]]) -> list[bytes] | None:
        """Return the members at these (offset, size) spans, if they are all here."""
        found = []
        with contextlib.suppress(OSError), self._path(file).open("rb") as stored:
            for offset, size in spans:
                stored.seek(offset - _SEAL.size)
                seal, data = stored.read(_SEAL.size), stored.read(size)
                if seal != _seal(data):
                    return None
                found.append(data)
            os.utime(stored.name)
        return found if len(found) == len(spans) else None

    def put(self, file: Tar, offsets: Sequence[int], members: Sequence[bytes]) -> None:
        """Keep members, if there is room for their shard."""
        path = self._path(file)
        with contextlib.suppress(OSError):
            if not path.exists() and not self._is_full:
                self._admit(path, file.size)
            with path.open("r+b") as stored:
                for offset, data in zip(offsets, members, strict=True):
                    stored.seek(offset - _SEAL.size)
                    stored.writelines([_seal(data), data])

    def _path(self, file: Tar) -> Path:
        return self._room.folder / f"{file.key}.shard1"

    def _admit(self, path: Path, size: int) -> None:
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with self._room.lock():
            if path.exists():
                return
            if self._room.claim(size):
                with path.open("xb") as new:
                    new.truncate(size)
            else:
                self._is_full = True


def _seal(data: bytes) -> bytes:
    return _SEAL.pack(len(data) + 1, zlib.crc32(data))  # never all zeros, as a hole is
