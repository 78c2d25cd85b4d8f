"""One shard's bytes, wherever it lies."""

import hashlib
import io
import os
import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import fsspec.compression
from filelock import FileLock

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import atomic, cache_folder
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.remote import ask, with_retries

INDEX_SUFFIX = ".ldk"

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
            raise DataError(f"{self} has been cut short since it was indexed.")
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
        """Return the shard as an uncompressed file in the cache folder, which is made once."""
        path = cache_folder("unpacked") / f"{self.key}.tar"
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                packed = self.open() if serves_ranges or self.location.is_local else self._downloaded(path.parent)
                with packed, atomic(path) as temporary, temporary.open("wb") as out:
                    self._unpack(packed, out)
        return ShardFile(Location(str(path)), path.stat().st_size, self.key)

    def _request(self, start: int, stop: int) -> bytes:
        data: bytes = ask(self.location, "cat_file", start=start, end=stop)
        if len(data) == self.size:  # the server has ignored the range
            data = data[start:stop]
        if len(data) != stop - start:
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

    def _unpack(self, packed: IO[bytes], out: IO[bytes]) -> None:
        compression = _compression_of(packed.read(512))
        packed.seek(0)
        if compression not in fsspec.compression.compr:
            raise DataError(f"{self} is compressed with {compression}. Install fsspec's package for that.")
        try:
            shutil.copyfileobj(fsspec.compression.compr[compression](packed, mode="rb"), out, _STREAMED_AT_ONCE)
        except Exception as error:  # each decompressor has errors of its own
            raise DataError(f"{self} is truncated or damaged, or could not be copied to the cache: {error}") from None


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
