"""Uncompressed copies, in the cache folder, of the tars that cannot be read by range."""

import errno
import os
from pathlib import Path
from typing import IO

import fsspec.compression

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import working
from lightning_data_kit.storage.addresses import Address
from lightning_data_kit.storage.cache import build_once, cache_folder
from lightning_data_kit.storage.housekeeping import drop_outdated, in_use_since
from lightning_data_kit.storage.ranged import STREAMED_AT_ONCE, downloaded
from lightning_data_kit.storage.room import Room
from lightning_data_kit.storage.tars.file import Tar

MOST_GROWTH = 100
ALWAYS_UNPACKED = 1 << 30
"""A compressed tar may unpack to `MOST_GROWTH` times its size, or to this many bytes if that is more."""

_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}


class _Copy(Tar):
    """Its content never changes, and its date says when a job last took it up."""

    def check_version(self) -> None:
        pass


def uncompressed(tar: Tar) -> Tar:
    """Return a tar, or its `local_copy` if its first bytes show that it is compressed."""
    return local_copy(tar) if tar.size and _compression_of(tar.read(0, 512)) else tar


def local_copy(tar: Tar, serves_ranges: bool = True) -> Tar:
    """Return an uncompressed copy, which is kept until the tar changes or, its jobs ended, its room is needed."""
    folder, origin = cache_folder("unpacked"), Tar(tar.location, 0, "").key[:16]
    path = folder / f"{origin}{tar.key[:16]}.tar"

    def write(temporary: Path) -> None:
        drop_outdated(path, "unpacked")
        with tar.open() if serves_ranges or tar.location.is_local else downloaded(tar, folder) as packed:
            _unpack(tar, packed, temporary)

    return _Copy(Address(str(path)), build_once(path, write, os.path.getsize), tar.key)


def _unpack(tar: Tar, packed: IO[bytes], path: Path) -> None:
    compression = _compression_of(packed.read(512))
    packed.seek(0)
    if compression not in fsspec.compression.compr:
        raise DataError(f"{tar} is compressed with {compression}. Install fsspec's package for that.")
    most = max(ALWAYS_UNPACKED, MOST_GROWTH * tar.size)
    room = Room(path.parent, "unpacked", in_use_since(path.parent))
    try:
        unpacked = fsspec.compression.compr[compression](packed, mode="rb")
        with path.open("wb") as out, working(f"Unpacking {tar}", unit="B") as advance:
            while data := unpacked.read(STREAMED_AT_ONCE):
                if out.tell() + len(data) > most:
                    raise DataError(f"{tar} unpacks to more than {most:,} bytes, its size's limit. Unpack it yourself.")
                with room.lock():
                    if not room.claim(len(data)):
                        raise OSError(errno.ENOSPC, "Copies of tars may take only half of the disk's free space")
                advance(out.write(data))
    except DataError:
        raise
    except Exception as error:  # each decompressor has errors of its own, and none of them has a number
        if getattr(error, "errno", None):
            raise DataError(
                f"Could not copy {tar} to the cache: {error}. Move the cache with LDK_CACHE_DIR, empty it with "
                "`ldk cache clear`, or give unpacked tars on a disk."
            ) from None
        raise DataError(f"{tar} is truncated or damaged: {error}") from None


def _compression_of(head: bytes) -> str | None:
    """Return fsspec's name for the compression of a file that starts with these bytes."""
    is_tar = head[257:262] == b"ustar"
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic) and not is_tar), None)
