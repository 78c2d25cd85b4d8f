"""Keep a cache folder from filling its disk."""

import contextlib
import math
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock

from lightning_data_kit.storage.housekeeping import entries

_RECOUNT_AFTER = 1 << 30  # bytes; counting for each new file would take the square of their number


@dataclass(frozen=True)
class Room:
    """What the cached files of a kind may take: ``limit`` bytes, and half of the space that their disk has for them.

    To make room, the least recently changed files go, but none that has changed since ``in_use_since``.
    """

    folder: Path
    kind: str
    in_use_since: float
    limit: float = math.inf

    def lock(self) -> FileLock:
        """Return the lock to hold while room is claimed."""
        return FileLock(self.folder / ".room.lock")

    def claim(self, size: int) -> bool:
        """Make room for ``size`` more bytes, or tell that there is none."""
        note, left = self.folder / ".room", 0
        with contextlib.suppress(OSError, ValueError):
            left = int(note.read_text().removeprefix(f"{self.limit} "))
        if size > left and size > (left := self._free_up(size)):
            return False
        note.write_text(f"{self.limit} {min(left - size, _RECOUNT_AFTER)}")
        return True

    def _free_up(self, size: int) -> int:
        """Remove idle files, if that leaves room for ``size`` bytes. Return the room."""
        files: dict[Path, os.stat_result] = {}
        for path in entries(self.folder, self.kind):
            with contextlib.suppress(FileNotFoundError):
                if path.suffix != ".lock":
                    files[path] = path.stat()
        written = 512 * sum(getattr(status, "st_blocks", 0) for status in files.values())  # a file may have holes
        most = int(min(self.limit, (shutil.disk_usage(self.folder).free + written) // 2))
        left = most - sum(status.st_size for status in files.values())
        idle = [(s.st_mtime, s.st_size, path) for path, s in files.items() if s.st_mtime < self.in_use_since]
        if left + sum(taken for _, taken, _ in idle) >= size:
            for _, taken, path in sorted(idle):
                if left < size:
                    path.unlink(missing_ok=True)
                    left += taken
        return left
