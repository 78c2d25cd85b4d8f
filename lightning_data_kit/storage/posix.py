"""System calls that Windows lacks. There they are ``None``, and no cache that needs them is opened."""

import ctypes
import os
import sys
from typing import Any, cast

if sys.platform == "win32":
    DupFd = fcntl = getuid = pread = preadv = pwrite = pwritev = cast(Any, None)
else:
    import fcntl
    from multiprocessing.reduction import DupFd
    from os import getuid, pread, preadv, pwrite, pwritev

__all__ = ["DupFd", "fcntl", "getuid", "memory_file", "pread", "preadv", "pwrite", "pwritev"]

_CLOSE_ON_EXEC = 1


def memory_file(label: str) -> int:
    """Return a descriptor of a new file in memory. ``/dev/shm`` does not bind it, and it ends when closed."""
    # Through the C library, because conda's Python is built without os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
