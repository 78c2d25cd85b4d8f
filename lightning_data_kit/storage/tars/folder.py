"""A tar as a folder whose files can be read in any order, from any thread."""

import io
from typing import Any

from fsspec.archive import AbstractArchiveFileSystem

from lightning_data_kit.storage.addresses import Address, entry
from lightning_data_kit.storage.remote import ask, with_retries
from lightning_data_kit.storage.tars.copies import uncompressed
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.storage.tars.listing import list_members


class TarFolder(AbstractArchiveFileSystem):
    """Reads a member as one range. fsspec's own would search all members for it, and unpack all those before it."""

    protocol = "tar"
    cachable = False

    def __init__(self, archive: Address) -> None:
        super().__init__()
        _, size, version = entry("", with_retries(archive, lambda: ask(archive, "info")))
        self._tar = uncompressed(Tar(archive, size, version))
        files = {
            name: {"name": name, "type": "file", "size": size, "offset": offset, "etag": f"{version} {check}"}
            for name, offset, size, check in list_members(self._tar, str(archive))[0]
        }
        folders = {name: {"name": name, "type": "directory", "size": 0} for name in self._all_dirnames(files)}
        self.dir_cache: dict[str, dict[str, Any]] = folders | files

    def _get_dirs(self) -> None:
        """Leave ``dir_cache`` as it is. The base class calls this before each look at it."""

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb" or "offset" not in (file := self.dir_cache.get(path, {})):
            raise FileNotFoundError(path)
        return io.BytesIO(self._tar.read(file["offset"], file["offset"] + file["size"]))
