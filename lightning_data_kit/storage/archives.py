"""A zip or tar as a folder whose files can be read in any order, from any thread."""

import hashlib
import io
import posixpath
import zipfile
from collections import defaultdict
from typing import IO, Any

import fsspec

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.addresses import Address, entry
from lightning_data_kit.storage.listing import DANGLING, details
from lightning_data_kit.storage.ranged import STREAMED_AT_ONCE, PartOfFile, RangedFile, downloaded
from lightning_data_kit.storage.tars.copies import local_copy, uncompressed
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.storage.tars.listing import list_members
from lightning_data_kit.storage.urls import is_web

_ZIP_AT_ONCE = 1 << 19


class Archive(fsspec.AbstractFileSystem):
    """Members by name. fsspec's archives search all of them for each folder, and outlive a change of their file."""

    cachable = False

    def __init__(self, files: dict[str, dict[str, Any]]) -> None:
        super().__init__()
        self._folders: dict[str, dict[str, dict[str, Any]]] = defaultdict(dict, {"": {}})
        for name, file in files.items():
            self._folders[folder := posixpath.dirname(name)][name] = {"name": name, "type": "file", **file}
            while folder and folder not in (siblings := self._folders[posixpath.dirname(folder)]):
                siblings[folder] = {"name": folder, "type": "directory", "size": 0}
                folder = posixpath.dirname(folder)

    def info(self, path: str, **_: Any) -> dict[str, Any]:
        """Describe a member."""
        if (found := self._folders.get(posixpath.dirname(path), {}).get(path)) is None:
            raise FileNotFoundError(path)
        return found

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[dict[str, Any]]:
        """Describe the members in a folder."""
        if path not in self._folders:
            raise FileNotFoundError(path)
        return list(self._folders[path].values())

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        """Return a range of a member."""
        with self.member(path) as file:
            file.seek(start or 0)
            return file.read(-1 if end is None else end - (start or 0))

    def member(self, path: str) -> IO[bytes]:
        """Open a member."""
        if (found := self.info(path))["type"] == "directory":
            raise IsADirectoryError(path)
        return self._opened(found)

    def ranged(self, path: str) -> RangedFile | None:
        """Return a member, if parts of it can be read without the rest."""
        return None

    def _opened(self, member: dict[str, Any]) -> IO[bytes]:
        raise NotImplementedError


class TarFolder(Archive):
    """Reads a member as one range. fsspec's own would unpack all those before it."""

    def __init__(self, file: Tar, shown: str) -> None:
        self._tar = uncompressed(file)
        members, lost = list_members(self._tar, shown)
        files = {
            it.name: {"size": it.size, "offset": it.offset, "etag": f"{file.version} {it.check}"} for it in members
        }
        super().__init__({name: {"size": 0, "etag": DANGLING} for name in lost} | files)

    def ranged(self, path: str) -> RangedFile | None:
        member = self.info(path)
        return PartOfFile(self._tar, member["offset"], member["size"]) if "offset" in member else None

    def _opened(self, member: dict[str, Any]) -> IO[bytes]:
        if "offset" not in member:
            raise FileNotFoundError("it is a link to a file outside the tar: pack with tar --dereference")
        return io.BytesIO(self._tar.read(member["offset"], member["offset"] + member["size"]))


class ZipFolder(Archive):
    """A member's version is its checksum, so it changes with the content whatever the sizes and dates."""

    def __init__(self, file: Tar, shown: str) -> None:
        try:
            self._zip = zipfile.ZipFile(file.location.path() if file.location.is_local else file.open(_ZIP_AT_ONCE))
        except zipfile.BadZipFile as error:
            raise DataError(f"{shown} is damaged, or not a zip: {error}") from None
        members = {posixpath.normpath(it.filename).lstrip("/"): it for it in self._zip.infolist() if not it.is_dir()}
        super().__init__(
            {name: {"size": it.file_size, "etag": f"crc {it.CRC}", "zip": it} for name, it in members.items()}
        )

    def _opened(self, member: dict[str, Any]) -> IO[bytes]:
        return self._zip.open(member["zip"])


def archive_file(archive: Address, keep_copy: bool) -> Tar:
    """Return an archive's file, or a copy in the cache if that is asked for or its server ignores ``Range``."""
    file = Tar(archive, *entry("", details(archive))[1:])
    if not is_web(archive.url):
        return local_copy(file) if keep_copy else file
    if not keep_copy and file.size and file.serves_ranges():
        return file
    if not file.version:  # only the content can tell whether an earlier copy still fits
        content = hashlib.sha256()
        with downloaded(file) as stream:
            while data := stream.read(STREAMED_AT_ONCE):
                content.update(data)
            file = Tar(archive, stream.tell(), content.hexdigest())
    return local_copy(file, serves_ranges=False)
