"""Records in memory, one copy for a machine's processes, which grow and shrink within the `budget`."""

import contextlib
import functools
import gc
import os
import sys
import tempfile
import threading
import time
import weakref
from collections.abc import Callable, Collection, Iterator

from numpy.typing import NDArray

from lightning_data_kit.storage import budget
from lightning_data_kit.storage.cache import cache_folder
from lightning_data_kit.storage.posix import fcntl, memory_file
from lightning_data_kit.storage.records import RecordFile

IDLE_AFTER = 600  # seconds
COLLECT_FROM = 16 << 20  # bytes that are worth a pass of the garbage collector

_FASTEST_GROWTH = 20e9  # bytes a second, at which a program may take memory
_PAUSES = (0.02, 1.0)

_owned: "weakref.WeakValueDictionary[tuple[int, str], MemoryCache]" = weakref.WeakValueDictionary()


class MemoryCache(RecordFile):
    """A `RecordFile` in memory. It is emptied when the last process that has called `open` drops it.

    Workers only borrow it. A fork inherits every open file, so it would otherwise last as long as any worker does.

    Args:
        opened: A time. When the budget is spent, caches that have not been used since then give way to this one.
    """

    def __init__(self, descriptor: int, length: int, opened: float) -> None:
        super().__init__(descriptor, length, None)
        self.opened = opened

    @classmethod
    def open(cls, key: str, length: int, in_use: Collection[object] = ()) -> "MemoryCache":
        """Open the cache of this key that one of the user's processes holds, or make it.

        Args:
            in_use: The caller's other caches. Any besides may belong to a DataModule that only a cycle keeps alive.
        """
        if sys.platform != "linux":  # shared with this process's workers only
            with tempfile.TemporaryFile() as file:
                return cls(os.dup(file.fileno()), length, time.time())
        name = budget.file_name(key, length)
        if (cache := _owned.get((os.getpid(), name))) is None:
            cache = _owned[os.getpid(), name] = cls(descriptor := _found_or_made(name), length, 0)
            fcntl.flock(descriptor, fcntl.LOCK_SH)
            # The finalizer's own descriptor shares the lock, and does not depend on which finalizer runs first.
            weakref.finalize(cache, _disown, os.dup(descriptor), length, os.getpid())
            budget.remember(name, descriptor)
        cache.opened = time.time()
        if sum(other.size for other in _owned.values() if other is not cache and other not in in_use) >= COLLECT_FROM:
            gc.collect()
        _start_watching(os.getpid())
        return cache

    def get(self, number: int, rows: slice | None = None) -> list[NDArray] | None:
        os.utime(self.descriptor)
        return super().get(number, rows)

    def get_deferred(self, number: int, place: int) -> tuple[list[NDArray], Callable[[slice], bool]] | None:
        os.utime(self.descriptor)
        return super().get_deferred(number, place)

    def room(self, wanted: int) -> int:
        return budget.room_for(os.fstat(self.descriptor), wanted, max(self.opened, time.time() - IDLE_AFTER))

    def arguments(self) -> tuple[object, ...]:
        return self.length, self.opened


def _found_or_made(name: str) -> int:
    with _only_process_looking():
        for file in budget.search():
            if file.name == name and (descriptor := file.open()) is not None:
                return descriptor
        return memory_file(name)


@contextlib.contextmanager
def _only_process_looking() -> Iterator[None]:
    """Keep ranks that start together from each making a file. The lock is on a folder, so that it leaves none."""
    descriptor = os.open(cache_folder("decoded"), os.O_RDONLY)
    try:
        with contextlib.suppress(OSError):  # some network file systems cannot lock a folder
            fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _disown(descriptor: int, length: int, owner: int) -> None:
    """Give up an owner's shared lock, and empty the file if no other process has one."""
    if os.getpid() != owner:
        return
    file = RecordFile(descriptor, length, None)
    fcntl.flock(descriptor, fcntl.LOCK_UN)  # closing would leave it locked by the forks
    with contextlib.suppress(BlockingIOError):
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        file.shrink(0)
        fcntl.flock(descriptor, fcntl.LOCK_UN)


@functools.cache
def _start_watching(process: int) -> None:
    """Start, once in each process, the thread that gives memory back, also while no loader runs."""

    def watch() -> None:
        while True:
            free = budget.relieve_pressure() if _owned else 0
            time.sleep(min(max(free / _FASTEST_GROWTH, _PAUSES[0]), _PAUSES[1]) if _owned else _PAUSES[1] / 4)

    threading.Thread(target=watch, name="lightning_data_kit memory", daemon=True).start()
