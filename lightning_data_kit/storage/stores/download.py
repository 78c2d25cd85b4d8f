"""The body of an HTTP response, made whole with further requests where it breaks off."""

import re
import zlib
from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from typing import Any, Protocol

import aiohttp
import yarl

from lightning_data_kit.storage import remote

AS_STORED = {"Accept-Encoding": "identity"}

_PAGE = re.compile(rb"(\xef\xbb\xbf)?\s*<(!doctype html|html)", re.IGNORECASE)
_AT_ONCE = 1 << 20


class HttpClient(Protocol):
    """What a download needs of a `WebServer`, which describes these methods."""

    def request(
        self, method: str, path: str, headers: dict[str, str]
    ) -> AbstractAsyncContextManager[aiohttp.ClientResponse]: ...

    async def head(self, path: str) -> aiohttp.ClientResponse | None: ...

    def run(self, function: Any, *arguments: Any) -> Any: ...

    def shown(self, path: str) -> str: ...


class StatusError(OSError):
    """A status of 400 or more."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        super().__init__(f"{response.status} {response.reason}")
        self.status = response.status


class Download:
    """A file's bytes in order, and all of them. After a failure, the next `read` goes on where that one stopped."""

    def __init__(
        self,
        server: HttpClient,
        path: str,
        start: int = 0,
        stop: int | None = None,
        *,
        least: int = 0,
        is_page: bool = False,
    ) -> None:
        self._server, self._path, self._start, self._stop, self._least = server, path, start, stop, least
        self._is_page = is_page or path.lower().endswith((".html", ".htm"))
        self._position, self._checksum = start, 0  # of all that has come, whether or not it has been read
        self._waiting, self._is_complete = bytearray(), start == stop
        self._first: aiohttp.ClientResponse | None = None
        self._chunks: Any = None

    @property
    def url(self) -> yarl.URL | None:
        """Where the redirects have led."""
        return self._first.url if self._first else None

    @property
    def is_html(self) -> bool:
        """Whether the server calls it a page, or does not say."""
        return self._first is not None and "text/html" in self._first.headers.get("Content-Type", "text/html")

    def read(self, size: int | None = None) -> bytes:
        """Return so many bytes, or all that are left. Fewer come only at the true end."""
        if not self._has(size):
            self._server.run(self._fill, size)
        data = bytes(memoryview(self._waiting)[:size])
        del self._waiting[:size]
        return data

    def close(self) -> None:
        """Hang up, without waiting for it: the garbage collector may call this in any thread."""
        self._chunks = None  # the event loop closes a generator that is dropped

    def _has(self, size: int | None) -> bool:
        return self._is_complete or (size is not None and len(self._waiting) >= size)

    async def _fill(self, size: int | None) -> None:
        try:
            while not self._has(size):
                self._chunks = self._chunks or self._rest()
                if (chunk := await anext(self._chunks, None)) is None:
                    self._chunks = None
                else:
                    self._waiting += chunk
                    self._position += len(chunk)
                    if self._stop is None:
                        self._checksum = zlib.crc32(chunk, self._checksum)
        except BaseException:
            self._chunks = None
            raise

    async def _rest(self) -> AsyncIterator[bytes]:
        """Yield what one more request adds, and find out whether that was all."""
        start, headers = self._position, {}
        if (start or self._stop is not None) and not (self._first and _is_encoded(self._first)):
            headers = {**AS_STORED, "Range": f"bytes={start}-{'' if self._stop is None else self._stop - 1}"}
        try:
            async with self._server.request("GET", self._path, headers) as response:
                await self._skip_to(start, response)
                while chunk := await response.content.read(_AT_ONCE):
                    if not self._position and not self._is_page:
                        self._refuse_page(response, chunk)
                    yield chunk
        except StatusError as error:
            if error.status != 416:  # nothing lies past that position
                raise
            is_complete = True
        else:
            is_complete = await self._shows_end(response) or self._position == start
        if self._position < self._least:
            raise OSError(f"got {self._position:,} of {self._least:,} bytes")
        self._is_complete = is_complete

    async def _shows_end(self, response: aiohttp.ClientResponse) -> bool:
        """Tell whether a body's end is beyond doubt. If not, only a further request that adds nothing shows it."""
        if self._stop is None and (total := response.headers.get("Content-Range", "").rpartition("/")[2]).isdigit():
            self._least = int(total)
        if response.content_length is not None or "chunked" in response.headers.get("Transfer-Encoding", ""):
            return True  # aiohttp raises if such a body is cut
        if not self._least and self._stop is None and not _is_encoded(response):
            self._least = (size_of(head) or 0) if (head := await self._server.head(self._path)) else 0
        return bool(self._least)

    async def _skip_to(self, start: int, response: aiohttp.ClientResponse) -> None:
        """Pass over what has come already, and refuse to join two versions of the file."""
        first = self._first = self._first or response
        if response.status == 206:
            is_same = all(response.headers.get(it) == first.headers.get(it) for it in ("ETag", "Last-Modified"))
        else:
            left, checksum = start, 0
            while left:
                skipped = await response.content.readexactly(min(left, _AT_ONCE))
                left, checksum = left - len(skipped), zlib.crc32(skipped, checksum)
            is_same = bool(self._start) or checksum == self._checksum
        if not is_same:
            raise remote.RefusedError(f"{self._server.shown(self._path)} changed while it was read. Start again.")

    def _refuse_page(self, response: aiohttp.ClientResponse, start: bytes) -> None:
        if response.content_type == "text/html" and _PAGE.match(start):
            raise remote.RefusedError(
                f"{self._server.shown(self._path)} is a web page, not the data. Give the URL of the raw file. If the "
                "page asks to log in, pass credentials, as in storage_options={'headers': {'Authorization': ...}}."
            )


def _is_encoded(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "identity") not in ("identity", "")


def size_of(response: aiohttp.ClientResponse) -> int | None:
    """Return the size of the file, if the response tells it."""
    return None if _is_encoded(response) else response.content_length
