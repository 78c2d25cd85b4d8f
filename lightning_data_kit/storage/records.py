"""Numbered records in one append-only file, which any number of processes fill and read at once.

The file starts with the offset of each number's record, 0 for none, and then counts how often it has shrunk. A record
is a header and some arrays. Its offset is written last, so a writer that dies leaves nothing that a reader would find.
Records are read with ``pread`` rather than mapped, so a worker's memory does not grow with the cache and a full disk
cannot raise SIGBUS. Windows lacks these calls, so nothing opens such a file there.
"""

import contextlib
import functools
import os
import shutil
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.storage.posix import DupFd, fcntl, pread, preadv, pwrite, pwritev

DISK_LEFT_FREE = 1 << 30

_MOST_ARRAYS = 4
_OFFSET = struct.Struct("<Q")
_LAYOUT = struct.Struct("<" + "4sB3Q" * _MOST_ARRAYS)  # each array's type, rank and shape
_HEADER = struct.Struct(f"<QQ{_LAYOUT.size}s")  # number, checksum and layout
_CHECK_ROOM_EVERY = 1 << 22
_FULL_FOR = 1.0  # seconds
_DAMAGE = OSError, struct.error, ValueError, TypeError, OverflowError, MemoryError, IndexError
_threads: dict[int, "threading.RLock"] = {}  # by process, as a POSIX lock keeps out other processes only


class RecordFile:
    """A cache of arrays by number. Whatever goes wrong with it costs only the time to make them again.

    Args:
        descriptor: The open file, which this object now owns.
        length: How many numbers there are.
        folder: Where the file lies, or ``None`` if it is in memory.
    """

    def __init__(self, descriptor: int, length: int, folder: Path | None) -> None:
        self.descriptor, self.length, self._folder = descriptor, length, folder
        self._room_until, self._room_seen_at, self._full_until = 0, 0, 0.0
        weakref.finalize(self, _close, descriptor)

    @classmethod
    def on_disk(cls, path: Path, length: int) -> "RecordFile":
        """Open or make a file in a folder."""
        return cls(os.open(path, os.O_RDWR | os.O_CREAT, 0o600), length, path.parent)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopened, (type(self), DupFd(self.descriptor), self.arguments())

    def arguments(self) -> tuple[object, ...]:
        """Return what a copy in another process is made with, after its descriptor."""
        return self.length, self._folder

    @property
    def size(self) -> int:
        """The file's size in bytes."""
        return os.fstat(self.descriptor).st_size

    def __contains__(self, number: int) -> bool:
        return self._offset(number) != 0

    def get(self, number: int, rows: slice | None = None) -> list[NDArray] | None:
        """Return a record as new arrays, or ``None`` if it is absent or damaged.

        Args:
            rows: The only ones that are needed. The others may be left unread, and then hold anything.
        """
        with contextlib.suppress(*_DAMAGE):
            shrunk = self._times_shrunk()
            if (found := self._unread(number)) is None:
                return None
            arrays, start, checksum = found
            if rows is None or self._folder:  # a checksum takes them all
                is_whole = self._read(arrays, start) and self._checksum(arrays) == checksum
            else:
                is_whole = self._read_rows(arrays, rows, start)
            if is_whole and shrunk == self._times_shrunk():  # else another record may have taken its place
                return arrays
        return None

    def get_deferred(self, number: int, place: int) -> tuple[list[NDArray], Callable[[slice], bool]] | None:
        """Return a record in which the array at one place may be unread, and what reads some of its rows.

        That tells whether it could, as the record may be gone by then.
        """
        if self._folder:
            return None if (whole := self.get(number)) is None else (whole, lambda rows: True)
        with contextlib.suppress(*_DAMAGE):
            shrunk = self._times_shrunk()
            if (found := self._unread(number)) is None:
                return None
            arrays, start, _ = found
            later, own_start = arrays[place], start + sum([array.nbytes for array in arrays[:place]])

            def read(rows: slice) -> bool:
                with contextlib.suppress(OSError):
                    is_read = self._read([later[rows]], own_start + rows.start * later.strides[0])
                    return is_read and shrunk == self._times_shrunk()
                return False

            is_read = self._read(arrays[:place], start) and self._read(arrays[place + 1 :], own_start + later.nbytes)
            if is_read and shrunk == self._times_shrunk():
                return arrays, read
        return None

    @property
    def is_full(self) -> bool:
        """Whether `put` has just found no room, and would not look again yet."""
        return time.monotonic() < self._full_until

    def put(self, number: int, arrays: Sequence[NDArray]) -> None:
        """Keep up to four numeric arrays, of one to three dimensions, if there is room."""
        if self.is_full:
            return
        arrays = [np.ascontiguousarray(array) for array in arrays]
        layout = [item for a in arrays for item in (a.dtype.str.encode(), a.ndim, *(*a.shape, 0, 0)[:3])]
        layout += [b"", 0, 0, 0, 0] * (_MOST_ARRAYS - len(arrays))
        header = _HEADER.pack(number, self._checksum(arrays), _LAYOUT.pack(*layout))
        parts: list[Any] = [header, *(array.data for array in arrays)]
        size = _HEADER.size + sum(array.nbytes for array in arrays)
        with contextlib.suppress(OSError):
            if self._has_room(max(self.size, self._start) + size):
                with self._only_writer():
                    offset = max(self.size, self._start)
                    if pwritev(self.descriptor, parts, offset) == size:
                        pwrite(self.descriptor, _OFFSET.pack(offset), number * _OFFSET.size)
                        return
        self._full_until = time.monotonic() + _FULL_FOR

    def room(self, wanted: int) -> int:
        """Return by how many bytes the file may grow. A subclass may first make room for ``wanted``."""
        return shutil.disk_usage(self._folder).free - DISK_LEFT_FREE if self._folder else 0

    def shrink(self, size: int) -> None:
        """Drop the records that reach past ``size`` bytes, whoever is reading or writing. The file's date stays."""
        with contextlib.suppress(OSError), self._only_writer():
            if (status := os.fstat(self.descriptor)).st_size <= max(size, self._start):
                return
            offsets = np.frombuffer(pread(self.descriptor, self.length * _OFFSET.size, 0), "<u8")
            end = int(offsets[offsets <= max(size, 0)].max(initial=self._start))
            # In this order, a reader that has missed the new count has read its record before the cut.
            pwrite(self.descriptor, np.where(offsets < end, offsets, 0).astype("<u8").data, 0)
            pwrite(self.descriptor, _OFFSET.pack(self._times_shrunk() + 1), self.length * _OFFSET.size)
            os.ftruncate(self.descriptor, end)
            os.utime(self.descriptor, ns=(status.st_atime_ns, status.st_mtime_ns))

    @property
    def _start(self) -> int:
        return (self.length + 1) * _OFFSET.size

    def _unread(self, number: int) -> tuple[list[Any], int, int] | None:
        """Return empty arrays for a record, where their values start, and their checksum."""
        if not (offset := self._offset(number)):
            return None
        owner, checksum, layout = _HEADER.unpack(pread(self.descriptor, _HEADER.size, offset))
        arrays = [np.empty(shape, dtype) for shape, dtype in _shapes_and_types(layout)]
        return (arrays, offset + _HEADER.size, checksum) if owner == number and arrays else None

    def _read(self, arrays: list[Any], offset: int) -> bool:
        return not arrays or preadv(self.descriptor, arrays, offset) == sum([array.nbytes for array in arrays])

    def _read_rows(self, arrays: list[Any], rows: slice, offset: int) -> bool:
        """An array of one row is read whole, as it stands for any."""
        for array in arrays:
            part, skipped = (array[rows], rows.start * array.strides[0]) if len(array) > 1 else (array, 0)
            if not self._read([part], offset + skipped):
                return False
            offset += array.nbytes
        return True

    def _times_shrunk(self) -> int:
        return self._offset(self.length)

    def _offset(self, number: int) -> int:
        return int.from_bytes(pread(self.descriptor, _OFFSET.size, number * _OFFSET.size), "little")

    def _has_room(self, end: int) -> bool:
        if end > self._room_until or self._room_seen_at != self._times_shrunk():
            self._room_seen_at, size = self._times_shrunk(), self.size
            self._room_until = min(size + self.room(end - size), end + _CHECK_ROOM_EVERY)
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
        with _thread_lock():
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX)
            try:
                yield
            finally:
                fcntl.lockf(self.descriptor, fcntl.LOCK_UN)


@functools.lru_cache(4096)
def _shapes_and_types(layout: bytes) -> list[tuple[list[int], np.dtype]]:
    """Return what a header says of its arrays, or nothing if they are not all numeric."""
    items = _LAYOUT.unpack(layout)
    described = [items[i : i + 5] for i in range(0, len(items), 5)]
    found = [(shape[:rank], np.dtype(kind.rstrip(b"\0").decode())) for kind, rank, *shape in described if rank]
    return found if all(dtype.kind in "buif" for _, dtype in found) else []


def _thread_lock() -> "threading.RLock":
    return _threads.get(os.getpid()) or _threads.setdefault(os.getpid(), threading.RLock())


def _close(descriptor: int) -> None:
    with _thread_lock():  # closing any descriptor of a file gives up the POSIX lock that another thread has on it
        os.close(descriptor)


def _reopened(kind: type[RecordFile], descriptor: Any, arguments: tuple[Any, ...]) -> RecordFile:
    return kind(descriptor.detach(), *arguments)
