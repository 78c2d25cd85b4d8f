"""One shard's bytes, wherever it lies."""

import hashlib
import io
import os
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec.compression
from filelock import FileLock

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import atomic, cache_folder
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.remote import RefusedError, ask, with_retries

INDEX_SUFFIX = ".ldk"
MOST_GROWTH = 100
ALWAYS_UNPACKED = 1 << 30
"""A compressed tar may unpack to `MOST_GROWTH` times its size, or to this many bytes if that is more."""

_COMPRESSIONS = {b"\x1f\x8b\x08": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "xz", b"\x28\xb5\x2f\xfd": "zstd"}
_STREAMED_AT_ONCE = 4 << 20


@dataclass
class ShardFile:
    """A tar as it was when it was listed.

    Attributes:
        version: Changes when the file does, where its file system can tell.
    """

    location: Location
    size: int
    version: str

    def __str__(self) -> str:
        return str(self.location)

    @property
    def name(self) -> str:
        """The file's name, without its folder."""
        return os.path.basename(self.location.url.partition("::")[0].partition("?")[0])

    @property
    def key(self) -> str:
        """Names this state of this file in caches."""
        server = [self.location.options.get(name) for name in ("endpoint_url", "client_kwargs")]
        return hashlib.sha256(repr((self.location.url, server, self.size, self.version)).encode()).hexdigest()[:32]

    @property
    def index_location(self) -> Location:
        """Where an index beside the shard lies."""
        folder, _, rest = self.location.url.rpartition(self.name)
        return Location(folder + self.name + INDEX_SUFFIX + rest, self.location.options)

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of the bytes, whole or not at all."""
        stop = min(stop, self.size)
        if not self.location.is_local:
            return with_retries(self.location, lambda: self._request(start, stop))
        with open(self.location.url, "rb", buffering=0) as file:
            if hasattr(os, "posix_fadvise"):  # the kernel's own read-ahead would fetch other ranks' samples
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            file.seek(start)
            data = file.read(stop - start)
        if len(data) != stop - start:
            raise RefusedError(f"{self} has been cut short since it was indexed.")
        return data

    def open(self) -> IO[bytes]:
        """Open the file to go through it from start to end."""
        if self.location.is_local:
            return open(self.location.url, "rb")
        return io.BufferedReader(_Ranged(self), _STREAMED_AT_ONCE)

    def is_compressed(self) -> bool:
        """Tell by its first bytes, not by its name, whether the tar is compressed."""
        return bool(self.size and _compression_of(self.read(0, 512)))

    def serves_ranges(self) -> bool:
        """Tell whether a request for a part of the file gets just that."""
        return len(with_retries(self.location, lambda: ask(self.location, "cat_file", start=0, end=1))) <= 1

    def local_copy(self, serves_ranges: bool = True) -> "ShardFile":
        """Return the shard as an uncompressed file in the cache folder, made once and kept until the shard changes."""
        folder, origin = cache_folder("unpacked"), ShardFile(self.location, 0, "").key[:16]
        path = folder / f"{origin}{self.key[:16]}.tar"
        with FileLock(folder / f"{origin}.lock"):
            if not path.exists():
                for outdated in folder.glob(f"*{origin}?*.tar*"):  # also what a killed process has left
                    outdated.unlink(missing_ok=True)
                packed = self.open() if serves_ranges or self.location.is_local else self._downloaded(path.parent)
                with packed, atomic(path) as temporary:
                    self._unpack(packed, temporary)
        return ShardFile(Location(str(path)), path.stat().st_size, self.key)

    def _request(self, start: int, stop: int) -> bytes:
        data: bytes = ask(self.location, "cat_file", start=start, end=stop)
        if len(data) == self.size:  # the server has ignored the range
            data = data[start:stop]
        if len(data) != stop - start:
            if ask(self.location, "info").get("size") not in (None, self.size):
                raise RefusedError(f"{self} has changed its size since it was indexed.")
            raise OSError(f"got {len(data):,} of {stop - start:,} bytes")
        return data

    def _downloaded(self, folder: Path) -> IO[bytes]:
        """Fetch the whole file in one request."""
        out = tempfile.TemporaryFile(dir=folder)  # noqa: SIM115

        def download() -> None:
            out.seek(0)
            self.location.connect()[0].get_file(self.location.path(), out)
            if out.tell() < self.size:
                raise OSError(f"got {out.tell():,} of {self.size:,} bytes")

        with_retries(self.location, download)
        out.seek(0)
        return out

    def _unpack(self, packed: IO[bytes], path: Path) -> None:
        compression = _compression_of(packed.read(512))
        packed.seek(0)
        if compression not in fsspec.compression.compr:
            raise DataError(f"{self} is compressed with {compression}. Install fsspec's package for that.")
        most = max(ALWAYS_UNPACKED, MOST_GROWTH * self.size)
        try:
            unpacked = fsspec.compression.compr[compression](packed, mode="rb")
            with path.open("wb") as out:
                while out.tell() <= most and (data := unpacked.read(_STREAMED_AT_ONCE)):
                    out.write(data)
        except DataError:
            raise
        except Exception as error:  # each decompressor has errors of its own, and none of them has a number
            if getattr(error, "errno", None):
                raise DataError(f"Could not copy {self} to the cache: {error}. LDK_CACHE_DIR moves it.") from None
            raise DataError(f"{self} is truncated or damaged: {error}") from None
        if path.stat().st_size > most:
            raise DataError(f"{self} unpacks to more than {most:,} bytes, the limit for its size. Unpack it yourself.")


def _compression_of(head: bytes) -> str | None:
    """Return fsspec's name for the compression of a file that starts with these bytes."""
    is_tar = head[257:262] == b"ustar"
    return next((name for magic, name in _COMPRESSIONS.items() if head.startswith(magic) and not is_tar), None)


class _Ranged(io.RawIOBase):
    """A seekable file over ranged requests."""

    def __init__(self, file: ShardFile) -> None:
        self._file, self._position = file, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._file.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        data = self._file.read(start, start + len(buffer)) if start < self._file.size else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
