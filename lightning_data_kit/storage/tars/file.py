"""A tar's bytes, wherever it lies."""

import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import IO, Any

from lightning_data_kit.storage.addresses import Address, Entry, entry
from lightning_data_kit.storage.remote import RefusedError, ask, with_retries

STREAMED_AT_ONCE = 4 << 20


@dataclass
class Tar:
    """A tar as it was when it was listed.

    Attributes:
        version: Changes when the file does, where its file system can tell.
    """

    location: Address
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
            if hasattr(os, "posix_fadvise"):  # the kernel's own read-ahead would fetch other ranks' samples
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
            for start, stop in ranges:
                file.seek(start)
                found.append(file.read(stop - start))
                if len(found[-1]) != stop - start:
                    raise self._changed("has been cut short")
        return found

    def open(self) -> IO[bytes]:
        """Open the file to go through it from start to end."""
        if self.location.is_local:
            return open(self.location.path(), "rb")
        return io.BufferedReader(_Ranged(self), STREAMED_AT_ONCE)

    def serves_ranges(self) -> bool:
        """Tell whether a request for a part of the file gets just that."""
        return len(with_retries(self.location, lambda: ask(self.location, "cat_file", start=0, end=1))) <= 1

    def check_version(self) -> None:
        """Refuse a file that has another date or ETag than it was listed with."""
        if self.location.is_local:
            version = str(os.stat(self.location.path()).st_mtime)
        else:
            version = with_retries(self.location, self._entry_now).version
        if version.strip('"') != self.version.strip('"'):  # an ETag may lack its quotes in a listing
            raise self._changed("has been replaced or changed")

    def _request(self, start: int, stop: int) -> bytes:
        try:
            data: bytes = ask(self.location, "cat_file", start=start, end=stop)
            if len(data) == self.size:  # the server has ignored the range
                data = data[start:stop]
            if len(data) != stop - start:
                raise OSError(f"got {len(data):,} of {stop - start:,} bytes")
        except TimeoutError:
            raise
        except Exception:  # each file system has an error of its own for a range past the end
            if (size := self._entry_now().size) != self.size:
                raise self._changed(f"has gone from {self.size:,} to {size:,} bytes") from None
            raise
        return data

    def _entry_now(self) -> Entry:
        self.location.connect()[0].invalidate_cache(self.location.path())
        return entry("", ask(self.location, "info"))

    def _changed(self, how: str) -> RefusedError:
        return RefusedError(f"{self} {how} since this run began. Start again, and it will be read anew.")


class _Ranged(io.RawIOBase):
    """A seekable file over ranged requests, which unlike fsspec's have time-outs and retries."""

    def __init__(self, tar: Tar) -> None:
        self._tar, self._position = tar, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._tar.size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start = self._position
        data = self._tar.read(start, start + len(buffer)) if start < self._tar.size else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
