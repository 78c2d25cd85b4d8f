"""An FTP server for many threads. fsspec's own has one unguarded connection, and takes failures for empty folders."""

import contextlib
import ftplib
import io
import posixpath
import threading
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote

import fsspec
from fsspec.implementations.ftp import FTPFileSystem
from fsspec.utils import infer_storage_options, tokenize

_SERVERS: dict[str, "FtpServer"] = {}


def ftp_server(url: str, options: dict[str, Any], process: int) -> tuple["FtpServer", str]:
    """Return a process's one connection to a URL's server, and the URL's path."""
    parts = infer_storage_options(url)
    login = {name: unquote(parts[name]) for name in ("username", "password") if name in parts}
    options = {name: parts[name] for name in ("host", "port") if name in parts} | login | options
    return _SERVERS.setdefault(tokenize(options, process), FtpServer(options)), f"/{parts['path'].strip('/')}"


class FtpServer(fsspec.AbstractFileSystem):
    """Logs in at the first request, and again after a failure."""

    protocol = "ftp"
    root_marker = "/"
    cachable = False

    def __init__(self, options: dict[str, Any]) -> None:
        super().__init__()
        self._options, self._lock = options, threading.RLock()
        self._client: FTPFileSystem | None = None

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        """List a folder as it is now."""
        with self._session() as client:
            try:
                client.ftp.cwd(path)
            except ftplib.error_perm:  # the same for a folder that is missing and one that is refused
                if self.info(path)["type"] != "directory":
                    raise NotADirectoryError(path) from None
                raise
            client.invalidate_cache()
            with contextlib.suppress(FileNotFoundError):
                listed: list[dict[str, Any]] = client.ls(path)
                if path in client.dircache:  # only a listing that has worked is kept there
                    return listed
            client.ftp.dir(path, lambda line: None)  # raises what was swallowed, if that lasts
            raise OSError("the listing failed")

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """Describe a file or folder from the listing of its parent."""
        listed = [{"name": "/", "size": 0, "type": "directory"}] if path == "/" else self.ls(posixpath.dirname(path))
        if (found := next((info for info in listed if info["name"] == path), None)) is None:
            raise FileNotFoundError(path)
        return found

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return a range of a file."""
        with self._session() as client:
            client.ftp.voidcmd("TYPE I")
            with client.ftp.transfercmd(f"RETR {path}", start or None) as channel, channel.makefile("rb") as stream:
                data: bytes = stream.read(-1 if end is None else end - (start or 0))
            try:
                client.ftp.voidresp()
            except ftplib.error_temp:
                if end is None or len(data) < end - (start or 0):  # else it was we who hung up
                    raise
            return data

    def pipe_file(self, path: str, value: bytes, **_: Any) -> None:
        """Write a file."""
        with self._session() as client:
            client.makedirs(posixpath.dirname(path), exist_ok=True)
            client.ftp.storbinary(f"STOR {path}", io.BytesIO(value))

    @contextlib.contextmanager
    def _session(self) -> Iterator[FTPFileSystem]:
        with self._lock:
            try:
                self._client = self._client or FTPFileSystem(**self._options, skip_instance_cache=True)
                yield self._client
            except ftplib.error_perm as error:
                is_missing = "no such" in str(error).lower() or "not found" in str(error).lower()
                raise (FileNotFoundError if is_missing else PermissionError)(str(error)) from None
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                raise
            except BaseException:
                self._client = None
                raise
