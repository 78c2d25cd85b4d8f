"""Tell whether files that are about to be replaced are a DataModule's inputs.

The arguments decide, not what has been read: prediction never opens the training data, which may be gone.
"""

import glob
import os
import re
from collections.abc import Hashable, Iterator, Mapping
from typing import Any

from lightning_data_kit.engine.parts.part import parts_in
from lightning_data_kit.storage.files import Entry, Location
from lightning_data_kit.storage.shards.finding import TAR_ENDING

_SPLITS = ("data", "val", "test", "predict")
_IMAGE_FOLDERS = ("images", "masks")
_LOCAL = ("", "file", "local")


def find_input(module: Any, output: Location, files: list[Entry], *, of_images: bool) -> tuple[str, Location] | None:
    """Return an argument that leads to one of these files, by whichever link or spelling, and that file.

    Args:
        module: The DataModule.
        output: The file, or the folder of the files.
        files: Named by their whole paths.
        of_images: Whether the DataModule reads images, so that most tables in its folders are not data.
    """
    if not files:
        return None
    paths, sizes = {_identity(output, file.name): file.name for file in files}, {file.size for file in files}
    is_table = output.is_file()
    for argument, location in _locations(module, output):
        names_data = argument in _SPLITS or argument.endswith(_IMAGE_FOLDERS)
        if file := location.info():
            found = [file]
        elif names_data and location.is_folder():
            below = _tables(argument, location, of_images) if is_table else _images(argument, location)
            found = [file._replace(name=location.path(file.name)) for file in below]
        else:
            found = location.glob() if names_data and glob.has_magic(location.url) else []
        for file in found:
            if file.size in sizes and (path := paths.get(_identity(output, file.name))):
                return argument, output.at(path)
    return None


def _tables(argument: str, folder: Location, of_images: bool) -> list[Entry]:
    """List the files in a folder that may be read as a table or as annotations."""
    if not of_images:
        return folder.walk()
    if argument not in ("data", "val", "test"):
        return []
    top = folder.files()
    is_one_table = any(file.name.lower().endswith((".csv", ".tsv", ".parquet", ".jsonl")) for file in top)
    return folder.walk() if is_one_table else top


def _images(argument: str, folder: Location) -> list[Entry]:
    """List the files in a folder that may be read as images or masks."""
    top = [file.name.lower() for file in folder.files()] if argument in _SPLITS else []
    holds_shards = any(map(TAR_ENDING.search, top)) and not any(name.endswith(".png") for name in top)
    return [] if holds_shards else folder.walk()


def _locations(module: Any, output: Location) -> Iterator[tuple[str, Location]]:
    """Yield the places that the arguments name in the output's store. No other store is contacted."""
    protocol, _, own = output.url.rpartition("://")
    arguments = {**module.hparams, **vars(module)}
    for argument, url in dict.fromkeys(pair for name, value in arguments.items() for pair in _urls(name, value)):
        scheme, _, path = url.rpartition("://")
        if output.is_local and scheme in _LOCAL:
            yield argument, Location.of(url)
        elif not output.is_local and scheme not in _LOCAL:  # a store has no links, but may have several protocols
            start, whole = re.split(r"[*?\[]", path)[0].strip("/"), own.strip("/")
            if whole.startswith(start) or start.startswith(whole):
                yield argument, Location.of(f"{protocol}://{path}", output.options)


def _urls(argument: str, value: Any) -> Iterator[tuple[str, str]]:
    """Yield an argument's paths and URLs, each with the name of the argument or of the key that holds it."""
    if isinstance(value, str | os.PathLike) and not argument.startswith("_"):
        yield from ((argument, url) for url in os.fsdecode(value).split("::") if url)
    elif argument in _SPLITS and (parts := parts_in(value, plain=True)):
        for part in parts:
            yield from _urls(argument, part.data)
            yield from _urls("images", part.images)
    elif isinstance(value, list | tuple) and argument in (*_SPLITS, *_IMAGE_FOLDERS):
        for item in value:
            yield from _urls(argument, item)
    elif isinstance(value, Mapping) and argument in ("val_sets", "test_sets"):
        for item in value.values():
            yield from _urls(argument.removesuffix("_sets"), item)
    elif isinstance(value, Mapping) and argument in _SPLITS:
        for key in _IMAGE_FOLDERS:
            yield from _urls(key, value.get(key))


def _identity(store: Location, path: str) -> Hashable:
    if not store.is_local:
        return path.strip("/")
    status = os.stat(path)
    return (status.st_dev, status.st_ino) if status.st_ino else os.path.realpath(path)  # some mounts have no inodes
