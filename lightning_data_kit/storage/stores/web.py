"""One HTTP server as a file system. Its paths have no host in them, so none of them can lead to another."""

import contextlib
import html
import posixpath
import re
from collections.abc import AsyncIterator
from typing import Any
from urllib.parse import unquote, urljoin, urlsplit

import aiohttp
import fsspec
import yarl
from fsspec.asyn import sync
from fsspec.implementations.http import HTTPFileSystem

from lightning_data_kit.storage import remote
from lightning_data_kit.storage.stores.download import AS_STORED, Download, StatusError, size_of
from lightning_data_kit.storage.urls import redact

_LINK = re.compile(r"""<a\s(?:[^>]*?\s)?href\s*=\s*(?:"([^"]*)"|'([^']*)'|([^\s>]+))""", re.IGNORECASE)
_REDIRECTS = (301, 302, 303, 307, 308)
_MOST_REDIRECTS = 10
_PUBLIC_HEADERS = ("range", "user-agent", "accept", "accept-encoding")
_PRIVATE_OPTIONS = ("auth", "cookies", "params")


def stall_timeout() -> aiohttp.ClientTimeout:
    """Return a limit on silence. aiohttp's default is on the whole transfer."""
    return aiohttp.ClientTimeout(total=None, sock_connect=remote.TIMEOUT, sock_read=remote.TIMEOUT)


class WebServer(fsspec.AbstractFileSystem):
    """Takes the ``storage_options`` of fsspec's HTTP file system. Every request carries the given URL's query."""

    protocol = ("http", "https")
    root_marker = "/"
    cachable = False

    def __init__(self, url: str, options: dict[str, Any]) -> None:
        super().__init__()
        parts = urlsplit(url)
        self._origin, self.given_path, self._query = f"{parts.scheme}://{parts.netloc}", parts.path or "/", parts.query
        options = dict(options)
        options |= options.pop(parts.scheme, {})
        session = dict(options.pop("client_kwargs", None) or {})
        # What the session holds, it would send to any host.
        self._options = {name: session.pop(name) for name in (*_PRIVATE_OPTIONS, "timeout") if name in session}
        self._headers = {**(session.pop("headers", None) or {}), **(options.pop("headers", None) or {})}
        self._http = HTTPFileSystem(client_kwargs=session, **options)
        self._options |= self._http.kwargs

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """Describe a file, or a folder: a page whose address ends in a slash, or that links to what lies below it."""
        found: dict[str, Any] = self.run(self._info, path)
        return found

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        """List what a folder's page links to below it. Names stay escaped, and have no size."""
        folder = f"{path.rstrip('/')}/"
        with contextlib.closing(Download(self, folder, is_page=True)) as page:
            if (start := page.read(1)) and not page.is_html:
                raise NotADirectoryError(path)
            text = (start + page.read()).decode(errors="replace")
        url = re.sub(r"/index\.html?$", "/", str(page.url).partition("?")[0])
        if not url.endswith(("/", self._http.encode_url(folder).raw_path[:-1])):
            raise remote.DeniedError(f"{self.shown(folder)} leads to {redact(url)}, which may ask to log in.")
        kinds = {name: "directory" if name.endswith("/") else "file" for name in _links(url, text)}
        return [{"name": folder + name, "size": None, "type": kind} for name, kind in kinds.items()]

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return a range of a file, also if the server sends all of it."""
        with contextlib.closing(Download(self, path, start or 0, end)) as download:
            return download.read(None if end is None else end - (start or 0))

    def download(self, path: str, least: int) -> Download:
        """Return the bytes of a file that is known to have at least so many."""
        return Download(self, path, least=least)

    def pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        """Upload a file with PUT."""
        self.run(self._status, "PUT", path, {}, value)

    def serves_ranges(self, path: str) -> bool:
        """Tell whether a request for a part of a file gets just that."""
        return bool(self.run(self._status, "GET", path, {**AS_STORED, "Range": "bytes=0-0"}) == 206)

    def run(self, function: Any, *arguments: Any) -> Any:
        """Wait for a coroutine function in fsspec's event loop."""
        return sync(self._http.loop, function, *arguments)

    @contextlib.asynccontextmanager
    async def request(
        self, method: str, path: str, headers: dict[str, str], data: bytes | None = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """Yield the response. Where it redirects to another host, the user's headers and credentials stay behind."""
        session = await self._http.set_session()
        url = self._http.encode_url(f"{self._origin}{path}{'?' * bool(self._query)}{self._query}")
        headers, options = {**self._headers, **headers}, {"timeout": stall_timeout(), **self._options}
        options["allow_redirects"] = False
        for _ in range(_MOST_REDIRECTS):
            async with session.request(method, url, headers=headers, data=data, **options) as response:
                if response.status >= 400:
                    raise StatusError(response)
                if response.status not in _REDIRECTS or "Location" not in response.headers:
                    yield response
                    return
            target = url.join(yarl.URL(response.headers["Location"]))
            options.pop("params", None)
            if target.host != url.host or (target.port != url.port and (url.port, target.port) != (80, 443)):
                headers = {name: value for name, value in headers.items() if name.lower() in _PUBLIC_HEADERS}
                options = {name: value for name, value in options.items() if name not in _PRIVATE_OPTIONS}
            elif url.user and not target.user:
                target = target.with_user(url.user).with_password(url.password)
            url = target
        raise remote.RefusedError(f"{self.shown(path)} redirects more than {_MOST_REDIRECTS} times.")

    def shown(self, path: str) -> str:
        """Name a file in a message."""
        return redact(self._origin + path)

    async def head(self, path: str) -> aiohttp.ClientResponse | None:
        """Return the response to HEAD, if it tells a size. A URL that is signed for GET refuses it."""
        with contextlib.suppress(StatusError, aiohttp.ServerDisconnectedError):
            async with self.request("HEAD", path, AS_STORED) as response:
                return response if size_of(response) else None
        return None

    async def _status(self, method: str, path: str, headers: dict[str, str], data: bytes | None = None) -> int:
        async with self.request(method, path, headers, data) as response:
            return response.status

    async def _info(self, path: str) -> dict[str, Any]:
        if (response := await self.head(path)) is None:
            async with self.request("GET", path, AS_STORED) as response:
                pass
        is_folder, has_slash = False, response.url.path.endswith("/")
        if response.content_type == "text/html" and (has_slash or "." not in posixpath.basename(path)):
            async with self.request("GET", path, {}) as page:  # some servers call any file HTML
                if (start := await page.content.readany()).lstrip(b"\xef\xbb\xbf \t\r\n")[:1] in (b"<", b""):
                    text = (start + await page.content.read()).decode(errors="replace")
                    is_folder = has_slash or bool(_links(str(page.url), text))
        versions = {name: response.headers.get(name) for name in ("ETag", "Last-Modified")}
        return {"name": path, "size": size_of(response), "type": "directory" if is_folder else "file", **versions}


def _links(url: str, page: str) -> list[str]:
    """Return the paths below a folder that its page links to. Other hosts, parents and sort orders are left out."""
    here = urlsplit(url := f"{url.partition('?')[0].rstrip('/')}/")
    depth, names = here.path.count("/"), set()
    for link in _LINK.findall(page):
        with contextlib.suppress(ValueError):  # not a URL
            there = urlsplit(urljoin(url, html.unescape("".join(link))))
            if there.hostname == here.hostname and unquote(there.path).startswith(unquote(here.path)):
                names.add("/".join(there.path.split("/")[depth:]))
    return sorted(names - {""})
