"""Numbered records in one append-only file, which any number of processes fill and read at once.

The file starts with the offset of each number's record, 0 for none. A record is a header and some arrays. Its offset
is written last, so a writer that dies leaves nothing that a reader would find. Records are read with ``pread`` rather
than mapped, so a worker's memory does not grow with the cache and a full disk cannot raise SIGBUS. Windows lacks
these calls, so nothing opens such a file there.
"""

import contextlib
import glob
import os
import shutil
import struct
import sys
import tempfile
import threading
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.storage.cache import cache_folder
from lightning_data_kit.storage.limits import free_memory
from lightning_data_kit.storage.memory import memory_file

if sys.platform != "win32":
    import fcntl
    from multiprocessing.reduction import DupFd

MEMORY_SHARE = 1 / 3
"""A file in memory grows to this share of what would be free without it."""
DISK_LEFT_FREE = 1 << 30

_MOST_ARRAYS = 4
_OFFSET = struct.Struct("<Q")
_HEADER = struct.Struct("<QQ" + "4sB3Q" * _MOST_ARRAYS)  # number, checksum, and each array's type, rank and shape
_CHECK_ROOM_EVERY = 1 << 22
_threads = threading.Lock()  # a POSIX lock keeps out other processes only


class RecordFile:
    """A cache of arrays by number. Whatever goes wrong with it costs only the time to make them again.

    Args:
        descriptor: The open file, which this object now owns.
        length: How many numbers there are.
        folder: Where the file lies, or ``None`` if it is in memory.
    """

    def __init__(self, descriptor: int, length: int, folder: Path | None) -> None:
        self._descriptor, self._length, self._folder = descriptor, length, folder
        self._room_until, self._is_full = 0, False
        weakref.finalize(self, os.close, descriptor)

    @classmethod
    def in_memory(cls, key: str, length: int) -> "RecordFile":
        """Open the file of this key that one of the user's processes holds, or make it."""
        if sys.platform != "linux":  # shared with this process's workers only
            with tempfile.TemporaryFile() as file:
                return cls(os.dup(file.fileno()), length, None)
        name = f"ldk-cache-{os.getuid()}-{key}"
        with _only_process_looking():
            for link in glob.iglob("/proc/[0-9]*/fd/*"):
                with contextlib.suppress(OSError):
                    if os.readlink(link) == f"/memfd:{name} (deleted)" and os.stat(link).st_uid == os.getuid():
                        return cls(os.open(link, os.O_RDWR), length, None)
            return cls(memory_file(name), length, None)

    @classmethod
    def on_disk(cls, path: Path, length: int) -> "RecordFile":
        """Open or make a file in a folder."""
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), length, path.parent)

    def __reduce__(self) -> tuple[Any, ...]:
        assert sys.platform != "win32"
        return _reopened, (DupFd(self._descriptor), self._length, self._folder)

    @property
    def size(self) -> int:
        """The file's size in bytes."""
        return os.fstat(self._descriptor).st_size

    def __contains__(self, number: int) -> bool:
        return self._offset(number) != 0

    def get(self, number: int) -> list[NDArray] | None:
        """Return a record as new arrays, or ``None`` if it is absent or damaged."""
        assert sys.platform != "win32"
        with contextlib.suppress(OSError, struct.error, ValueError, TypeError, OverflowError, MemoryError):
            if not (offset := self._offset(number)):
                return None
            owner, checksum, *layout = _HEADER.unpack(os.pread(self._descriptor, _HEADER.size, offset))
            described = [layout[i : i + 5] for i in range(0, len(layout), 5)]
            arrays = [np.empty(shape[:rank], kind.rstrip(b"\0").decode()) for kind, rank, *shape in described if rank]
            if owner != number or not arrays or any(array.dtype.kind not in "buif" for array in arrays):
                return None
            read = os.preadv(self._descriptor, [array.data for array in arrays], offset + _HEADER.size)
            if read == sum(array.nbytes for array in arrays) and self._checksum(arrays) == checksum:
                return arrays
        return None

    def put(self, number: int, arrays: Sequence[NDArray]) -> None:
        """Keep up to four numeric arrays, of one to three dimensions, if there is room."""
        assert sys.platform != "win32"
        if self._is_full:
            return
        arrays = [np.ascontiguousarray(array) for array in arrays]
        layout = [item for a in arrays for item in (a.dtype.str.encode(), a.ndim, *(*a.shape, 0, 0)[:3])]
        layout += [b"", 0, 0, 0, 0] * (_MOST_ARRAYS - len(arrays))
        parts: list[Any] = [_HEADER.pack(number, self._checksum(arrays), *layout), *(array.data for array in arrays)]
        size = _HEADER.size + sum(array.nbytes for array in arrays)
        try:
            with self._only_writer():
                offset = max(self.size, self._length * _OFFSET.size)
                self._is_full = not self._has_room(offset + size) or os.pwritev(self._descriptor, parts, offset) < size
                if not self._is_full:
                    os.pwrite(self._descriptor, _OFFSET.pack(offset), number * _OFFSET.size)
        except OSError:
            self._is_full = True

    def _offset(self, number: int) -> int:
        assert sys.platform != "win32"
        return int.from_bytes(os.pread(self._descriptor, _OFFSET.size, number * _OFFSET.size), "little")

    def _has_room(self, end: int) -> bool:
        if end > self._room_until:
            size = self.size
            if self._folder:
                most = size + shutil.disk_usage(self._folder).free - DISK_LEFT_FREE
            else:
                most = int(MEMORY_SHARE * (size + free_memory()))
            self._room_until = min(most, end + _CHECK_ROOM_EVERY)
        return end <= self._room_until

    def _checksum(self, arrays: Sequence[NDArray]) -> int:
        """Add up a record on disk, which a power cut can leave with holes. One in memory cannot have any."""
        if self._folder is None:
            return 0
        total = 0
        for array in arrays:
            flat = array.reshape(-1).view(np.uint8)
            words = len(flat) // 8 * 8
            total += int(flat[:words].view(np.uint64).sum()) + int(flat[words:].sum()) + hash(array.shape)
        return total % (1 << 64)

    @contextlib.contextmanager
    def _only_writer(self) -> Iterator[None]:
        assert sys.platform != "win32"
        with _threads:
            fcntl.lockf(self._descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self._descriptor, fcntl.LOCK_UN)


def _reopened(descriptor: Any, length: int, folder: Path | None) -> RecordFile:
    return RecordFile(descriptor.detach(), length, folder)


@contextlib.contextmanager
def _only_process_looking() -> Iterator[None]:
    """Keep ranks that start together from each making a file. The lock is on a folder, so that it leaves none."""
    assert sys.platform != "win32"
    descriptor = os.open(cache_folder("decoded"), os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)
