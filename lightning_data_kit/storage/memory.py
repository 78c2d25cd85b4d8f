"""Files in memory that have no name in any folder. Linux only."""

import ctypes
import os

_CLOSE_ON_EXEC = 1


def memory_file(label: str) -> int:
    """Return the descriptor of a new, empty one. ``/dev/shm`` does not bind it, and it ends with its last holder."""
    # Through the C library, because conda's Python is built without os.memfd_create.
    descriptor: int = ctypes.CDLL(None, use_errno=True).memfd_create(label.encode(), _CLOSE_ON_EXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
