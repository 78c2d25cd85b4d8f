"""A tar as a folder whose files can be read in any order, from any thread."""

import contextlib
import io
import posixpath
from typing import Any

from fsspec.implementations.tar import TarFileSystem

from lightning_data_kit.storage.files import Location, entry
from lightning_data_kit.storage.remote import ask, with_retries
from lightning_data_kit.storage.shards.file import ShardFile


class TarFolder(TarFileSystem):
    """Reads a member as one range. fsspec would search all members for it, and unpack all those before it."""

    index: dict[str, Any]  # each file's details, and where its bytes start
    tar: Any

    def __init__(self, archive: Location) -> None:
        found = entry("", with_retries(archive, lambda: ask(archive, "info")))
        file = ShardFile(archive, found.size, found.version)
        self._file = file.local_copy() if file.is_compressed() else file
        with self._file.open() as stream:
            super().__init__(stream)
            self.index = {}
            for member in self.tar:
                with contextlib.suppress(KeyError, RecursionError):  # a link that leads nowhere
                    if content := self.tar.extractfile(member):
                        name, size = posixpath.normpath(member.name).lstrip("/"), content.raw.size
                        info = {"name": name, "size": size, "type": "file", "mtime": member.mtime}
                        self.index[name] = info, content.raw.offset
        folders = {name: {"name": name, "size": 0, "type": "directory"} for name in self._all_dirnames(self.index)}
        self.dir_cache = folders | {name: info for name, (info, _) in self.index.items()}

    def _open(self, path: str, mode: str = "rb", **options: Any) -> Any:
        if mode != "rb" or path not in self.index:
            raise FileNotFoundError(path)
        info, start = self.index[path]
        return io.BytesIO(self._file.read(start, start + info["size"]))
