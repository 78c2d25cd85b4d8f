"""A tar as a folder whose files can be read in any order, from any thread."""

import io
import posixpath
from typing import Any

from fsspec.implementations.tar import TarFileSystem

from lightning_data_kit.storage.files import Location, entry
from lightning_data_kit.storage.remote import ask, with_retries
from lightning_data_kit.storage.shards.file import ShardFile


class TarFolder(TarFileSystem):
    """Reads a member as one range. fsspec would search all members for it, and unpack all those before it."""

    index: dict[str, Any]

    def __init__(self, archive: Location) -> None:
        found = entry("", with_retries(archive, lambda: ask(archive, "info")))
        file = ShardFile(archive, found.size, found.version)
        self._file = file.local_copy() if file.is_compressed() else file
        super().__init__(self._file.open())
        members = {posixpath.normpath(name).lstrip("/"): member for name, member in self.index.items()}
        self.index = {name: ({**info, "name": name}, *rest) for name, (info, *rest) in members.items() if name != "."}
        folders = {name: {"name": name, "size": 0, "type": "directory"} for name in self._all_dirnames(self.index)}
        self.dir_cache = folders | {name: info for name, (info, *_) in self.index.items()}

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb" or path not in self.index or self.index[path][0]["linkname"]:
            return super()._open(path, mode, **options)
        info, start, *_ = self.index[path]
        return io.BytesIO(self._file.read(start, start + info["size"]))
