"""The version of a local file, by which every cache notices that the file has changed.

Size and modification time are not enough, since ``cp -p``, ``rsync -t`` and ``tar`` set that time. No program can set
the change time, and the inode tells apart two files that were written at once.
"""

import os
import time

_SECOND = 1_000_000_000
_TICK, _COARSE_TICK = 25_000_000, 2 * _SECOND  # the most nanoseconds between two file times; the second is FAT's
_MOST_SKEW = _SECOND  # a file server whose clock is further ahead is not waited for


def version_of(status: os.stat_result) -> str:
    """Return a file's version. If it has only just changed, wait until a further change would give it another."""
    changed = status.st_ctime_ns
    tick = _TICK if changed % _SECOND else _COARSE_TICK
    if 0 < (wait := changed + tick - time.time_ns()) <= tick + _MOST_SKEW:
        time.sleep(wait / _SECOND)
    return f"{status.st_mtime_ns} {changed} {status.st_ino} {status.st_size}"


def has_same_mtime(status: os.stat_result, version: str) -> bool:
    """Tell whether a file still has the modification time of a version.

    A running job goes by this alone, or ``chmod`` and a backup by hard links would stop it.
    """
    return version.startswith(f"{status.st_mtime_ns} ")
