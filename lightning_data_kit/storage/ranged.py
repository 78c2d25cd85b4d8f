"""A file's bytes, wherever it lies: by range, or from start to end, and never fewer than it has."""

import contextlib
import io
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import IO, Any

from lightning_data_kit.messages import working
from lightning_data_kit.storage.addresses import Address, entry
from lightning_data_kit.storage.listing import details
from lightning_data_kit.storage.remote import RefusedError, ask, with_retries
from lightning_data_kit.storage.urls import is_web
from lightning_data_kit.storage.versions import has_same_mtime

STREAMED_AT_ONCE = 4 << 20

_STREAMED_AHEAD = 1 << 18
_TAR_HEADER = 512


@dataclass
class RangedFile:
    """A file as it was when it was listed.

    Attributes:
        version: Changes when the file does, where its file system can tell.
    """

    location: Address
    size: int
    version: str

    def __str__(self) -> str:
        return str(self.location)

    def read(self, start: int, stop: int) -> bytes:
        """Return a range of the bytes, whole or not at all."""
        return self.read_ranges([(start, min(stop, self.size))])[0]

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        """Return some (start, stop) ranges. A server is asked once, for all that they span."""
        if not self.location.is_local:
            first, last = min(start for start, _ in ranges), max(stop for _, stop in ranges)
            data = with_retries(self.location, lambda: self._request(first, last))
            return [data[start - first : stop - first] for start, stop in ranges]
        found = []
        with open(self.location.path(), "rb", buffering=0) as file:
            if sys.platform == "linux":  # the kernel's own read-ahead would fetch other ranks' samples
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for start, stop in ranges:
                file.seek(start)
                found.append(file.read(stop - start))
                if len(found[-1]) != stop - start:
                    raise self._changed("has been cut short")
        return found

    def open(self, at_once: int = STREAMED_AT_ONCE) -> IO[bytes]:
        """Open the file, of which a server is asked for at least so many bytes at a time."""
        if self.location.is_local:
            return open(self.location.path(), "rb")
        return io.BufferedReader(_Ranged(self), at_once)

    def serves_ranges(self) -> bool:
        """Tell whether a request for a part of the file gets just that."""
        return not is_web(self.location.url) or bool(ask(self.location, "serves_ranges"))

    def check_version(self) -> None:
        """Refuse a file that has another date or ETag than it was listed with."""
        if self.location.is_local:
            is_same = has_same_mtime(os.stat(self.location.path()), self.version)
        else:  # an ETag may lack its quotes in a listing
            is_same = entry("", details(self.location)).version.strip('"') == self.version.strip('"')
        if not is_same:
            raise self._changed("has been replaced or changed")

    def _request(self, start: int, stop: int) -> bytes:
        try:
            data: bytes = self.location.connect()[0].cat_file(self.location.path(), start=start, end=stop)
            if len(data) == self.size:  # the server has ignored the range
                data = data[start:stop]
            if len(data) != stop - start:
                raise OSError(f"got {len(data):,} of {stop - start:,} bytes")
        except (TimeoutError, RefusedError):
            raise
        except Exception:  # each file system has an error of its own for a range past the end
            if (size := self._size_now()) != self.size:
                raise self._changed(f"has gone from {self.size:,} to {size:,} bytes") from None
            raise
        return data

    def _size_now(self) -> int:
        fs, path = self.location.connect()
        fs.invalidate_cache(path)
        return entry("", fs.info(path)).size

    def _changed(self, how: str) -> RefusedError:
        return RefusedError(f"{self} {how} since this run began. Start again, and it will be read anew.")


class PartOfFile(RangedFile):
    """A member of a tar, as a file of its own."""

    def __init__(self, whole: RangedFile, start: int, size: int) -> None:
        super().__init__(whole.location, size, whole.version)
        self._whole, self._start = whole, start
        self._header: bytes | None = None

    def read_ranges(self, ranges: Sequence[tuple[int, int]]) -> list[bytes]:
        inside = [(min(start, self.size), min(stop, self.size)) for start, stop in ranges]
        return self._whole.read_ranges([(self._start + start, self._start + stop) for start, stop in inside])

    def open(self, at_once: int = STREAMED_AT_ONCE) -> IO[bytes]:
        return io.BufferedReader(_Ranged(self), at_once)

    def check_version(self) -> None:
        """Refuse a member whose header is not what it was at the first call. A cached tar's date says nothing."""
        header = self._whole.read(self._start - _TAR_HEADER, self._start)
        if self._header not in (None, header):
            raise self._changed("has been replaced or changed")
        self._header = header


def read_whole(place: Address, size: int = 0) -> bytes:
    """Return all of a remote file, which has that size if it is known."""
    if not is_web(place.url):
        return bytes(ask(place, "cat_file"))  # other clients notice a body that is cut short
    with _Streamed(place, size) as stream:
        return stream.readall()


def downloaded(file: RangedFile, folder: os.PathLike[str] | None = None) -> IO[bytes]:
    """Return a temporary copy of a file on an HTTP server."""
    with contextlib.ExitStack() as on_failure, _Streamed(file.location, file.size) as stream:
        copy = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
        with working("Downloading", file.size, "B") as advance:
            while data := stream.read(STREAMED_AT_ONCE):
                advance(copy.write(data))
        on_failure.pop_all()
    copy.seek(0)
    return copy


@contextlib.contextmanager
def open_remote(place: Address, size: int, seekable: bool) -> Iterator[IO[bytes]]:
    """Open a remote file. One that is replaced between two requests is refused at the end of the block."""
    if is_web(place.url) and not seekable:
        with io.BufferedReader(_Streamed(place, size), _STREAMED_AHEAD) as stream:
            yield stream
        return
    file = RangedFile(place, *entry("", details(place))[1:])
    if file.size <= STREAMED_AT_ONCE and (file.size or not is_web(place.url)):
        yield io.BytesIO(read_whole(place, file.size))
    elif file.size and file.serves_ranges():
        with file.open() as stream:
            yield stream
        file.check_version()
    else:
        with downloaded(file) as stream:
            yield stream


class _Streamed(io.RawIOBase):
    """One HTTP download. Each piece of it has its own attempts."""

    def __init__(self, place: Address, size: int) -> None:
        fs, path = place.connect()
        self._place, self._download, self._position = place, fs.download(path, size), 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        data = self._next(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def tell(self) -> int:
        return self._position

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._next(STREAMED_AT_ONCE), b""))

    def close(self) -> None:
        self._download.close()
        super().close()

    def _next(self, size: int) -> bytes:
        data: bytes = with_retries(self._place, lambda: self._download.read(size))
        self._position += len(data)
        return data


class _Ranged(io.RawIOBase):
    """A seekable file over ranged requests."""

    def __init__(self, file: RangedFile) -> None:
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
