"""Keep a cache folder from filling its disk."""

import contextlib
import math
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from lightning_data_kit.storage.housekeeping import entries, evict, usages

_RECOUNT_AFTER = 1 << 30  # bytes; counting for each new file would take the square of their number


@dataclass(frozen=True)
class Room:
    """What the cached files of a kind may take: ``limit`` bytes, and a ``share`` of the space that their disk has.

    To make room, the least recently used go, but none that has been used since ``in_use_since``.
    """

    folder: Path
    kind: str
    in_use_since: float
    limit: float = math.inf
    share: float = 0.5

    def lock(self) -> FileLock:
        """Return the lock to hold while room is claimed."""
        return FileLock(self.folder / ".room.lock")

    def claim(self, size: int) -> bool:
        """Make room for ``size`` more bytes, or tell that there is none."""
        note, left = self.folder / ".room", 0
        with contextlib.suppress(OSError, ValueError):
            left = int(note.read_text().removeprefix(f"{self.limit} "))
        if size > left and size > (left := self.free_up(size)):
            return False
        note.write_text(f"{self.limit} {min(left - size, _RECOUNT_AFTER)}")
        return True

    def free_up(self, size: int = 0) -> int:
        """Remove idle entries until ``size`` more bytes fit, unless they never can. Return the room."""
        found = usages(path for path in entries(self.folder, self.kind) if path.suffix != ".lock")
        most = min(self.limit, self.share * (shutil.disk_usage(self.folder).free + sum(it.on_disk for it in found)))
        left = int(most) - sum(it.size for it in found)
        if size and size > left + sum(it.size for it in found if it.last_used < self.in_use_since):
            return left
        return left + evict(found, self.in_use_since, size - left)
