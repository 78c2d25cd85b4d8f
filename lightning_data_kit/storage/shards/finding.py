"""Turn a file, folder, glob, brace pattern, URL or a list of those into shard files."""

import collections
import os
import re
from collections.abc import Sequence
from typing import Any

from braceexpand import braceexpand

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage import listing
from lightning_data_kit.storage.addresses import entry
from lightning_data_kit.storage.files import Entry, Location, PathLike
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.shards.index import INDEX_SUFFIX
from lightning_data_kit.storage.split_names import refuse_mixed_files
from lightning_data_kit.storage.tars.file import Tar

ShardsArgument = PathLike | Sequence[PathLike]

TAR_ENDING = re.compile(r"\.(tar(\.(gz|bz2|xz|zst))?|tgz|tbz2?|txz)$", re.IGNORECASE)


class NoShardsError(DataError):
    """A folder or pattern holds no tars."""


def find_shards(
    shards: ShardsArgument, storage_options: dict[str, Any] | None = None, *, any_splits: bool = False
) -> list[Tar]:
    """Return the shards in the order given. Those of one folder or glob come by name, with numbers in order.

    Args:
        any_splits: Whether one folder or glob may hold the shards of several splits.
    """
    given: Sequence[Any] = shards if isinstance(shards, list | tuple) else [shards]
    if not given or not all(isinstance(item, str | os.PathLike) for item in given):
        raise DataError(f"Shards must be a path, a URL or a list of them, not this {type(shards).__name__}.")
    urls = [one for url in map(os.fspath, given) for one in _expanded(url)]
    locations = [Location.of(url, storage_options) for url in urls]
    files: list[Tar] = []
    for location, found in zip(locations, concurrently(_found, locations, not locations[0].is_local), strict=True):
        if not any_splits:
            refuse_mixed_files(location, [file.location.path() for file in found])
        files += found
    url, times = collections.Counter(file.location.identity for file in files).most_common(1)[0]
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


def _found(location: Location) -> list[Tar]:
    if listing.is_pattern(location):
        listed = [file for file in location.glob() if not file.name.endswith(INDEX_SUFFIX)]
        listed = [file for file in listed if TAR_ENDING.search(file.name)] or listed
    elif (info := listing.details(location))["type"] != "directory":
        return [_file(location, info)]
    else:
        listed = [file._replace(name=location.path(file.name)) for file in location.files()]
        listed = [file for file in listed if TAR_ENDING.search(file.name)]
    if not listed:
        raise NoShardsError(f"There are no tars at {location}. For tars in folders below, use a glob: '**/*.tar'.")
    listed.sort(key=lambda file: re.sub(r"\d+", lambda number: number[0].zfill(20), file.name))
    return list(concurrently(lambda file: _listed(location, file), listed, not location.is_local))


def _listed(where: Location, file: Entry) -> Tar:
    """Make a shard of an entry in a listing, which may be a link to nothing or have no size."""
    location = where.at(file.name)
    return Tar(location, file.size, file.version) if file.size else _file(location, listing.details(location))


def _file(location: Location, info: dict[str, Any]) -> Tar:
    if info.get("size") is None:
        raise DataError(f"The server does not tell the size of {location}. Download the shard, or stream it.")
    return Tar(location.at(location.path()) if location.is_local else location, *entry("", info)[1:])
