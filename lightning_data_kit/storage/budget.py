"""One budget for all the caches that a user's processes hold in memory, on the machine and in each control group.

Nothing is registered, so nothing is left after a kill: the caches are found among the open files in ``/proc``.
"""

import contextlib
import glob
import math
import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from lightning_data_kit.storage.limits import free_memories, memory_groups
from lightning_data_kit.storage.posix import getuid
from lightning_data_kit.storage.records import RecordFile

PREFIX = "ldk-cache"
RESERVE = 512 << 20
GROW_TO = 1 / 3
"""The caches grow to this share of what would be free without them, less `RESERVE`."""
SHRINK_FROM = 1 / 2
"""Once other uses of memory have made their share this large, they go back to `GROW_TO`."""

_SEARCH_COSTS = 0.01  # of a process's time, at most


@dataclass
class SharedFile:
    """A cache in memory, as the processes that have it open show it."""

    name: str
    inode: int
    links: list[str] = field(default_factory=list)
    groups: set[Path] = field(default_factory=set)

    def open(self) -> int | None:
        """Return a new descriptor, or ``None`` if those processes have closed the file."""
        for link in self.links:
            with contextlib.suppress(OSError):
                if _name(link) == self.name:
                    descriptor = os.open(link, os.O_RDWR)
                    if _name(f"/proc/self/fd/{descriptor}") == self.name:  # the number may have been used again
                        return descriptor
                    os.close(descriptor)
        return None

    def status(self) -> os.stat_result | None:
        """Return the file's size and, as its date, its last use."""
        for link in self.links:
            with contextlib.suppress(OSError):
                if (status := os.stat(link)).st_ino == self.inode and _name(link) == self.name:
                    return status
        return None

    def shrink(self, size: int) -> None:
        """Drop the records that reach past ``size`` bytes."""
        if (descriptor := self.open()) is not None:
            RecordFile(descriptor, int(self.name.rpartition("-")[2]), None).shrink(size)


_known: list[SharedFile] = []
_search_again = 0.0


def file_name(key: str, length: int) -> str:
    """Return the name by which other processes know a cache of ``length`` records."""
    return f"{PREFIX}-{getuid()}-{key}-{length}"


def search() -> list[SharedFile]:
    """Find the user's caches."""
    global _known, _search_again
    started, found = time.thread_time(), dict[int, SharedFile]()
    for link in glob.iglob("/proc/[0-9]*/fd/*"):
        with contextlib.suppress(OSError):
            name = _name(link)
            is_cache = name.startswith(f"{PREFIX}-{getuid()}-") and name.count("-") == PREFIX.count("-") + 3
            if is_cache and (status := os.stat(link)).st_uid == getuid():
                file = found.setdefault(status.st_ino, SharedFile(name, status.st_ino))
                file.links.append(link)
                file.groups.update(memory_groups(link.split("/")[2]))
    _known, _search_again = list(found.values()), time.monotonic() + (time.thread_time() - started) / _SEARCH_COSTS
    return _known


def remember(name: str, descriptor: int) -> None:
    """Count a cache that this process has opened since its last `search`."""
    inode = os.fstat(descriptor).st_ino
    if (file := next((file for file in _known if file.inode == inode), None)) is None:
        _known.append(file := SharedFile(name, inode))
    file.links.append(f"/proc/{os.getpid()}/fd/{descriptor}")
    file.groups.update(memory_groups("self"))


def allowance(free: int, held: int = 0, share: float = GROW_TO) -> int:
    """Return what all caches may take, if they now hold ``held`` bytes and ``free`` more are free."""
    return max(int(share * (free + held - RESERVE)), 0)


def attainable() -> int:
    """Return the bytes that would be free once the caches that this process knows of had given way."""
    return min(free + sum(status.st_size for status, _ in files) for free, files in _groups())


def room_for(own: os.stat_result, wanted: int, unused_since: float) -> int:
    """Return the bytes that a cache may add. Caches unused since a time give way, until it may add ``wanted``."""
    if time.monotonic() > _search_again:
        search()
    rooms = []
    for free, files in _groups():
        others = [(status, file) for status, file in files if status.st_ino != own.st_ino]
        held = own.st_size + sum(status.st_size for status, _ in others)
        room = allowance(free, held) - held
        idle = [(status, file) for status, file in others if status.st_mtime <= unused_since]
        rooms.append(room + _release(idle, wanted - room))
    return min(rooms)


def relieve_pressure() -> float:
    """Give memory back if the caches have become too large a share of it. Return the bytes that were free."""
    least = math.inf
    for free, files in _groups():
        held, least = sum(status.st_size for status, _ in files), min(least, free)
        if held > allowance(free, held, SHRINK_FROM):
            _release(files, held - allowance(free, held))
            return 0  # which has changed what the other groups have
    return least


def _groups() -> Iterator[tuple[int, list[tuple[os.stat_result, SharedFile]]]]:
    """Yield the free bytes and the caches of the machine, and of each control group that limits this process."""
    files = [(status, file) for file in _known if (status := file.status())]
    for group, free in free_memories().items():
        yield free, [(status, file) for status, file in files if group in file.groups]


def _release(files: list[tuple[os.stat_result, SharedFile]], wanted: int) -> int:
    """Shrink caches, the least recently used first, by ``wanted`` bytes in all. Return the bytes that are freed."""
    freed = 0
    for status, file in sorted(files, key=lambda it: it[0].st_mtime):
        if freed < wanted and status.st_size:
            file.shrink(status.st_size - max(wanted - freed, status.st_size // 8))  # each time costs a pass
            freed += status.st_size - getattr(file.status(), "st_size", 0)
    return freed


def _name(link: str) -> str:
    target = os.readlink(link)
    return target.removeprefix("/memfd:").removesuffix(" (deleted)") if target.startswith("/memfd:") else ""
