"""The file system for a URL: fsspec's, set up or replaced so that it hides no failure and waits out no stall."""

import inspect
import os
import types
from typing import Any

import fsspec
from fsspec.implementations.memory import MemoryFileSystem

from lightning_data_kit.storage import remote
from lightning_data_kit.storage.urls import is_web

_S3_ATTEMPTS = 3  # botocore's own, so that one bad page does not restart a long listing


class _Memory(MemoryFileSystem):
    """fsspec's files in memory, each with the time of its writing as its version."""

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        return list(map(self._dated, super().ls(path)))

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        return self._dated(super().info(path))

    def _dated(self, info: dict[str, Any]) -> dict[str, Any]:
        return {**info, "mtime": self.created(info["name"]).timestamp()} if info["type"] == "file" else info


def file_system(url: str, options: dict[str, Any]) -> tuple[fsspec.AbstractFileSystem, str]:
    """Return the file system of a path or URL, and the path inside it."""
    protocol = url.partition("://")[0]
    if is_web(url):
        from lightning_data_kit.storage.stores.web import WebServer  # aiohttp is slow to import

        return (server := WebServer(url, options)), server.given_path
    if protocol == "ftp":
        from lightning_data_kit.storage.stores.ftp import ftp_server

        return ftp_server(url, options, os.getpid())
    if protocol == "memory":
        return _Memory(), fsspec.url_to_fs(url)[1]
    if protocol in ("s3", "s3a"):
        fs, path = fsspec.url_to_fs(url, **_s3_options(options))
        fs.retries = 1  # s3fs nests two loops of so many attempts around botocore's
        return fs, path
    if protocol in ("gs", "gcs"):
        fs, path = fsspec.url_to_fs(url, **_gcs_options(options))
        # gcsfs has no setting for its retries, which take half a minute for each request with expired credentials.
        fs._request = types.MethodType(inspect.unwrap(type(fs)._request), fs)
        return fs, path
    fs, path = fsspec.url_to_fs(url, **options)
    return fs, path


def _gcs_options(options: dict[str, Any]) -> dict[str, Any]:
    from lightning_data_kit.storage.stores.web import stall_timeout

    has_timeout = "timeout" in (options.get("session_kwargs") or {})
    return options if has_timeout else {"requests_timeout": stall_timeout(), **options}


def _s3_options(options: dict[str, Any]) -> dict[str, Any]:
    options = {**fsspec.config.conf.get("s3", {}), **options}
    config = {
        "max_pool_connections": remote.CONCURRENCY,  # requests would queue behind botocore's 10
        "read_timeout": remote.TIMEOUT / _S3_ATTEMPTS,
        "retries": {"total_max_attempts": _S3_ATTEMPTS},
        **(options.get("config_kwargs") or {}),
    }
    return {"max_concurrency": 1, **options, "config_kwargs": config}  # or each read would first ask for the size
