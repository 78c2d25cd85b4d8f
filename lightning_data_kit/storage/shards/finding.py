"""Turn a file, folder, glob, brace pattern, URL or a list of those into shard files."""

import collections
import glob
import os
import re
from collections.abc import Sequence
from typing import Any

from braceexpand import braceexpand

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location, PathLike, entry, is_hidden
from lightning_data_kit.storage.remote import CONCURRENCY, ask, concurrently, with_retries
from lightning_data_kit.storage.shards.index import INDEX_SUFFIX
from lightning_data_kit.storage.tars.file import Tar

ShardsArgument = PathLike | Sequence[PathLike]

TAR_ENDING = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$", re.IGNORECASE)


class NoShardsError(DataError):
    """A folder or pattern holds no tars."""


def find_shards(shards: ShardsArgument, storage_options: dict[str, Any] | None = None) -> list[Tar]:
    """Return the shards in the order given. Those of one folder or glob come by name, with numbers in order."""
    given: Sequence[Any] = shards if isinstance(shards, list | tuple) else [shards]
    if not given or not all(isinstance(item, str | os.PathLike) for item in given):
        raise DataError(f"Shards must be a path, a URL or a list of them, not this {type(shards).__name__}.")
    urls = [one for url in map(os.fspath, given) for one in _expanded(url)]
    locations = [Location.of(url, _with_connections(url, storage_options or {})) for url in urls]
    files = [file for found in concurrently(_found, locations, not locations[0].is_local) for file in found]
    url, times = collections.Counter(file.location.url for file in files).most_common(1)[0]
    if times > 1:
        raise DataError(f"The shard {Location(url)} is given {times} times, so an epoch would repeat its samples.")
    return files


def _expanded(url: str) -> list[str]:
    """Expand braces, and WebDataset's ``a.tar::b.tar``. Between different protocols ``::`` is fsspec's chain."""
    if os.path.exists(url):
        return [url]
    parts = url.split("::")
    is_list = len({part.rpartition("://")[0] for part in parts}) == 1 and all(map(TAR_ENDING.search, parts))
    return [one for part in (parts if is_list else [url]) for one in braceexpand(part, escape=False)]


def _with_connections(url: str, options: dict[str, Any]) -> dict[str, Any]:
    """Lift botocore's limit of 10 connections, behind which concurrent requests would queue."""
    if not url.startswith("s3://"):
        return options
    return {**options, "config_kwargs": {"max_pool_connections": CONCURRENCY, **options.get("config_kwargs", {})}}


def _found(location: Location) -> list[Tar]:
    fs, path = location.connect()
    fs.invalidate_cache()
    is_http = location.url.startswith(("http://", "https://"))
    pattern = path.partition("?")[0] if is_http else path
    if glob.has_magic(pattern) and not os.path.exists(location.url):
        listed = with_retries(location, lambda: ask(location, "glob", detail=True)).values()
        listed = [info for info in listed if not info["name"].endswith(INDEX_SUFFIX)]
        listed = [info for info in listed if TAR_ENDING.search(info["name"])] or listed
    else:
        info = {} if is_http and path.endswith("/") else with_retries(location, lambda: ask(location, "info"))
        if info.get("type") == "file" and info.get("mimetype") != "text/html":
            return [_file(location, info)]
        listed = with_retries(location, lambda: ask(location, "ls", detail=True))
        listed = [info for info in listed if TAR_ENDING.search(info["name"])]
    listed = [info for info in listed if info["type"] != "directory" and not is_hidden(os.path.basename(info["name"]))]
    if not listed:
        raise NoShardsError(f"There are no tars at {location}. For tars in folders below, use a glob: '**/*.tar'.")
    listed.sort(key=lambda info: re.sub(r"\d+", lambda number: number[0].zfill(20), info["name"]))
    return list(concurrently(lambda info: _listed(location, info), listed, is_http))


def _listed(where: Location, info: dict[str, Any]) -> Tar:
    """Make a shard of an entry in a listing, which may be a link or have no size."""
    location = where.at(info["name"])
    if info.get("size") is None or info.get("islink"):
        info = with_retries(location, lambda: ask(location, "info"))
    return _file(location, info)


def _file(location: Location, info: dict[str, Any]) -> Tar:
    if info.get("size") is None:
        raise DataError(f"The server does not tell the size of {location}. Download the shard, or stream it.")
    return Tar(location.at(location.path()) if location.is_local else location, *entry("", info)[1:])
