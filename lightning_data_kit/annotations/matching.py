"""Find the folder of a table's images, and the file that each row names."""

import contextlib
import itertools
import os
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping

from lightning_data_kit.annotations.contents import Annotations
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage import watching
from lightning_data_kit.storage.files import Entry, Location
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.storage.remote import RefusedError, concurrently
from lightning_data_kit.vision.folders import Listing

_ENOUGH_NAMES = 100
_LEADS_OUT = re.compile(r"^/|^[a-zA-Z]+:(/|$)|//|(^|/)\.\.?(/|$)")


def find_files(
    annotations: Annotations, images: Location | None, written: list[str], where: Callable[[int], str]
) -> tuple[Listing, list[str], bool]:
    """Return the folder of the images, and in it the file that each name means, or "" for one that was refused.

    The third value tells whether that folder is just the one that the images happen to share.

    Args:
        annotations: What a reader gave.
        images: The folder that the user gave.
        written: The distinct names in the table.
        where: Gives the first line that has one of them.
    """
    as_written = written
    if annotations.images:
        listing = _searched(annotations.images, written)
    elif images:
        listing = Listing(images, images.walk())
    else:
        listing, written = _own_folder(annotations.folder, written)
    is_common = bool(annotations.images) or written is not as_written
    found = [listing.matches(name) for name in written]
    if annotations.other_names and not all(found):
        written = _with_other_names(listing, written, annotations.other_names)
        found = [listing.matches(name) for name in written]
    files = _matched(listing, written, found, where)
    if folder := _unwritten_folder(written, files):
        return listing.below(folder), [name.removeprefix(folder) for name in files], is_common
    return listing, files, is_common


def split_names(names: list[str], written: Mapping[str, str], is_common: bool) -> list[str]:
    """Return the ending of each file's path that splits go by, which stays the same when the shared folder changes.

    Args:
        names: The files below their folder.
        written: What the annotations call those that they name. A file's ending is as long as that.
        is_common: As `find_files` says. Then it is the file's name, or more where most files have the same few.
    """
    if not is_common:
        depths = {name: _depth(own) for name, own in written.items() if name}
        least = min(depths.values(), default=1)
        return [_ending(name, depths.get(name, least)) for name in names]
    enough = min(_ENOUGH_NAMES, max(len(names) // 4, min(len(names), 10)))
    endings = ([_ending(name, depth) for name in names] for depth in itertools.count(1))
    return next(found for found in endings if len(set(found)) >= enough)


def _depth(written: str) -> int:
    return posixpath.normpath(written.replace("\\", "/")).count("/") + 1 if "/" in written or "\\" in written else 1


def _ending(name: str, depth: int) -> str:
    return name if name.count("/") < depth else "/".join(name.split("/")[-depth:])


def _own_folder(beside: Location | None, written: list[str]) -> tuple[Listing, list[str]]:
    """Return the files to look among when the user gave none, and the names as seen from their folder.

    That is the folder that the table lies in, unless its names are paths that lead to files elsewhere.
    """
    base = beside or Location.of(".")

    def whole(name: str) -> str:
        return os.path.normpath(os.path.join(base.path(), name.replace("\\", os.sep)))

    if base.is_local and written:
        leads_out = beside is None or not whole(written[0]).startswith(os.path.join(base.path(), ""))
        watching.note_path(whole(written[0]))
        if leads_out and os.path.isfile(whole(written[0])):
            paths = list(map(whole, written))
            folders = {os.path.dirname(path) for path in paths if os.path.isfile(path)}
            if beside is None or folders != set(map(os.path.dirname, paths)):
                watching.give_up()  # the working folder decides, or files that are not there
            root = os.path.commonpath(folders)
            names = [path.removeprefix(os.path.join(root, "")).replace(os.sep, "/") for path in paths]
            return _named_folders(Location.of(root), names), names  # all that they share may be the whole disk
    if beside is None:
        raise DataError("Pass images=, the folder of the images that the annotations name.")
    return _searched(beside, written), written


def _searched(root: Location, written: list[str]) -> Listing:
    """List a folder that the user did not give, but only as far as needed if every name is a path below it."""
    with contextlib.suppress(RefusedError):  # a wrong guess at a folder
        if written and "." in written[0] and (listing := _named_folders(root, written)).entries.keys() >= set(written):
            return listing
    return Listing(root, root.walk())


def _named_folders(root: Location, names: list[str]) -> Listing:
    """List just the folders below the root that some paths lie in."""
    folders = sorted(folder for folder in set(map(posixpath.dirname, names)) if not _LEADS_OUT.search(folder))
    listed = zip(folders, concurrently(root.files, folders, threads=not root.is_local), strict=True)
    return Listing(root, (_below(folder, it) for folder, some in listed for it in some))


def _below(folder: str, file: Entry) -> Entry:
    return Entry(f"{folder}/{file.name}", file.size, file.version) if folder else file


def _with_other_names(listing: Listing, written: list[str], other_names: Mapping[str, str]) -> list[str]:
    """Replace each name that fits no file by its other one, unless that would make two images one."""
    names = [name if listing.matches(name) else other_names.get(name, name) for name in written]
    files = [tuple(listing.matches(name)) for name in names]
    counts = Counter(files)
    return [name if counts[own] == 1 else first for first, name, own in zip(written, names, files, strict=True)]


def _matched(listing: Listing, written: list[str], found: list[list[str]], where: Callable[[int], str]) -> list[str]:
    if missing := [i for i, files in enumerate(found) if not files]:
        lines = first_few((f"{where(i)}: {written[i]!r}" for i in missing), len(missing))
        error = DataError(
            f"{len(missing):,} of the {len(written):,} images are missing from {listing.root}:{lines}\n"
            "Pass their folder as images= (or val_images=, test_images=), or remove those rows."
        )
        if len(missing) == len(written):
            raise error
        refuse(error)
    if unclear := [i for i, files in enumerate(found) if len(files) > 1]:
        lines = first_few(
            (f"{where(i)}: {written[i]!r} could be {' or '.join(found[i][:3])}" for i in unclear), len(unclear)
        )
        advice = "Pass the right folder as images=, or write the names in full."
        refuse(DataError(f"Some names fit several files in {listing.root}:{lines}\n{advice}"))
    files = [files[0] if len(files) == 1 else "" for files in found]
    if len(set(files)) < len(files):
        _refuse_lookalikes(written, files, listing, where)
    return files


def _unwritten_folder(written: list[str], files: list[str]) -> str:
    """Return the folder, with its slash, that stands in front of every name but that the table leaves out.

    Names are counted from there, so that they and the splits are the same however far up ``images`` points.
    """
    depths = map(_depth, written)
    folders = {"/".join([*file.split("/")[:-depth], ""]) for file, depth in zip(files, depths, strict=True) if file}
    return folders.pop() if len(folders) == 1 else ""


def _refuse_lookalikes(written: list[str], files: list[str], listing: Listing, where: Callable[[int], str]) -> None:
    """Several spellings of one path are fine. Names from different folders must not end up at one file."""
    folders: dict[str, dict[str, int]] = defaultdict(dict)
    for i, (name, file) in enumerate(zip(written, files, strict=True)):
        folder = posixpath.dirname(posixpath.normpath("/" + name.replace("\\", "/").casefold().lstrip("/"))).rstrip("/")
        for other, j in folders[file].items() if file else ():
            if not (other.endswith(folder) or folder.endswith(other)):
                raise DataError(
                    f"{written[j]!r} ({where(j)}) and {name!r} ({where(i)}) are different images, but "
                    f"{listing.root} has only {file!r}. Pass the folder that holds both as images=."
                )
        folders[file].setdefault(folder, i)
