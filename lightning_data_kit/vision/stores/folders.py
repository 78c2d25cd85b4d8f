"""Images, and whatever goes with them, as files in folders or archives."""

import functools
import os
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa

from lightning_data_kit.order.hashing import digest, hash_names
from lightning_data_kit.storage.files import Entry, Location
from lightning_data_kit.storage.ranged import RangedFile
from lightning_data_kit.storage.shards.table import Names
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.folders import files_key


class Folders(Store):
    """Reads a file for each sample and role.

    Args:
        files: For each role, the folder and each sample's file below it. Every sample has an ``"image"``.
    """

    def __init__(self, files: Mapping[str, tuple[Location, Sequence[Entry | None]]]) -> None:
        self.roots = {role: root for role, (root, _) in files.items()}
        self._files = {
            role: Names(pa.array([file and os.fsencode(file.name) for file in some], pa.large_binary()))
            for role, (_, some) in files.items()
        }
        self.sizes = {
            role: np.array([file.size if file else -1 for file in some], np.int64) for role, (_, some) in files.items()
        }
        self.key = "".join(files_key(root, [file for file in some if file]) for root, some in files.values())

    @functools.cached_property
    def names(self) -> Names:
        return Names(pa.array([name.decode(errors="replace") for name in self._files["image"][:]], pa.string()))

    @functools.cached_property
    def fingerprint(self) -> str:
        return digest(hash_names(self.names), *(sizes[sizes >= 0] for sizes in self.sizes.values()))

    @property
    def is_local(self) -> bool:
        return all(root.is_local for root in self.roots.values())

    @property
    def slot(self) -> str:
        return digest(hash_names(list(map(repr, self.roots.values()))), hash_names(self.names))

    def name(self, index: int, role: str) -> str | None:
        """Return the name of a sample's file below its folder."""
        name = self._files[role][index]
        return name and os.fsdecode(name)

    def read(self, index: int, role: str) -> bytes | None:
        root, name = self.roots[role], self.name(index, role)
        return None if name is None else root.read(name)

    def ranged(self, index: int, role: str) -> RangedFile | None:
        name = self.name(index, role)
        return None if name is None else self.roots[role].ranged(name)

    def origins(self) -> list[str]:
        """Return one spelling for each sample's image."""
        return self.roots["image"].resolved(map(os.fsdecode, self._files["image"][:]))

    def place(self, index: int) -> str:
        return " and ".join(dict.fromkeys(map(str, self.roots.values())))


FOLDER_CLASSES = (Folders, Names)
"""What `parsed_once` needs to keep such a store."""
