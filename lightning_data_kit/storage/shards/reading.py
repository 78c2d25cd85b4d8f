"""Read the members of any sample of some shards."""

import functools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import digest
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.runs import shuffled_in_runs
from lightning_data_kit.storage.ranged import PartOfFile, RangedFile
from lightning_data_kit.storage.remote import RefusedError
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.shards.index import distrust_index
from lightning_data_kit.storage.shards.pairing import Members
from lightning_data_kit.storage.shards.table import Names, forget_table, stored_table, table_key
from lightning_data_kit.storage.store import Store
from lightning_data_kit.storage.tars.copies import local_copy
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.storage.tars.listing import HEADER, is_undated


class Shards(Store):
    """The samples of some shards. It holds no file open, and pickles without its table.

    Args:
        files: The shards.
        members: Which members make a sample.
        cache: Keeps what is read from a server.
        fingerprint: What a copy in another process must find.

    Attributes:
        readable: Each shard, or the local copy that is read in its place.
        edges: Shard ``i`` holds the samples from ``edges[i]`` up to ``edges[i + 1]``.
        run_starts: The first sample of each run: neighbors in one shard that are worth one request.
        offsets, sizes: By role, where each sample's member lies in its shard. A missing one has size -1.
        size: The size of all the shards, uncompressed.
    """

    def __init__(
        self, files: list[Tar], members: Members, cache: DiskCache | None = None, fingerprint: str | None = None
    ) -> None:
        self.files, self.members, self.cache, self.key = files, members, cache, table_key(files, members)
        table, facts = stored_table(self.key, files, members)
        if fingerprint not in (None, facts.fingerprint):
            forget_table(self.key)
            raise DataError(f"{files[0]} or a shard given with it has changed since this run began. Start again.")
        self._names, self._fingerprint = Names(table["name"]), facts.fingerprint
        self.edges = np.cumsum([0, *facts.counts])
        self.run_starts = np.flatnonzero(table["starts_run"].to_numpy(zero_copy_only=False))
        self.offsets, self.sizes, self._checks = (
            {role: table[f"{role} {column}"].to_numpy() for role in members.roles}
            for column in ("offset", "size", "check")
        )
        self.readable = [
            local_copy(file, facts.serves_ranges) if copied else file
            for file, copied in zip(files, facts.copied, strict=True)
        ]
        self.size = sum(file.size for file in self.readable)

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.files, self.members, self.cache, self.fingerprint)

    @property
    def names(self) -> Names:
        """Each sample's key. A key that several shards have is given as ``shard/key``."""
        return self._names

    @property
    def fingerprint(self) -> str:
        """Follows the samples' names and sizes, and not where the shards are."""
        return self._fingerprint

    @property
    def catalog_key(self) -> str:
        """Also follows the members' headers, by which a read finds a change that the server has not told of."""
        return self.key + digest(*self._checks.values())

    @functools.cached_property
    def columns(self) -> Mapping[str, Any]:
        """``"shard"``, the file name of each sample's shard."""
        return {"shard": pd.Categorical([file.name for file in self.files]).repeat(np.diff(self.edges))}

    def shuffled(self, ids: Order, batch_size: int, key: int) -> Order:
        """Return the ids so that each rank reads whole runs."""
        return shuffled_in_runs(ids, self.run_starts, batch_size, key)

    @property
    def is_local(self) -> bool:
        """Whether every shard is read from this machine."""
        return all(file.location.is_local for file in self.readable)

    def shard_of(self, index: int) -> int:
        """Return the number of the shard that holds a sample."""
        return int(self.edges.searchsorted(index, "right")) - 1

    def members_in(self, number: int) -> tuple[NDArray, NDArray]:
        """Return the offset and the header's checksum of each member that is read of one shard."""
        own = slice(*self.edges[number : number + 2])
        sizes, offsets, checks = (
            np.concatenate([values[own] for values in by_role.values()])
            for by_role in (self.sizes, self.offsets, self._checks)
        )
        return offsets[sizes >= 0], checks[sizes >= 0]

    def place(self, index: int) -> str:
        """Name the shard that holds a sample, for a message."""
        return str(self.files[self.shard_of(index)])

    def origins(self) -> list[str]:
        """Return one spelling for each shard, by whichever folder or link it was reached."""
        return [file.location.origin for file in self.files]

    def read(self, index: int, role: str) -> bytes | None:
        """Return the bytes of one member, or ``None`` if the sample lacks it."""
        return None if self.sizes[role][index] < 0 else self.read_together([(index, role)])[0]

    def ranged(self, index: int, role: str) -> RangedFile | None:
        """Return one member, once its header has shown that it lies where the index says."""
        if (size := self.sizes[role].item(index)) < 0:
            return None
        file, offset = self.readable[self.shard_of(index)], self.offsets[role].item(index)
        if zlib.crc32(file.read(offset - HEADER, offset)) != self._checks[role].item(index):
            raise self._moved(index)
        return PartOfFile(file, offset, size)

    def read_if_local(self, index: int, roles: Sequence[str]) -> dict[tuple[int, str], bytes]:
        """Return the members that a sample has in these roles, opening a local shard once. A server is not asked."""
        if not self.readable[self.shard_of(index)].location.is_local:
            return {}
        wanted = [(index, role) for role in roles if self.sizes[role].item(index) >= 0]
        return dict(zip(wanted, self.read_together(wanted), strict=True))

    def read_together(self, wanted: Sequence[tuple[int, str]]) -> list[bytes]:
        """Return the bytes of some (sample, role) members of one shard, which one request is to span."""
        file = self.readable[self.shard_of(wanted[0][0])]
        spans = [(self.offsets[role].item(index), self.sizes[role].item(index)) for index, role in wanted]
        cache = None if file.location.is_local else self.cache
        if cache and (found := cache.get(file, spans)):
            return found
        parts = file.read_ranges([ends for at, size in spans for ends in ((at - HEADER, at), (at, at + size))])
        headers, found = parts[::2], parts[1::2]
        for (index, role), header in zip(wanted, headers, strict=True):
            if zlib.crc32(header) != self._checks[role].item(index):
                raise self._moved(index)
        if any(map(is_undated, headers)):
            file.check_version()
        if cache:
            cache.put(file, [offset for offset, _ in spans], found)
        return found

    def _moved(self, index: int) -> RefusedError:
        """Give up the index that has misled a read, and return the error."""
        distrust_index(self.files[self.shard_of(index)])
        forget_table(self.key)
        return RefusedError(
            f"{self.place(index)} does not hold {self.names[index]!r} where its index says: it has changed since it "
            "was indexed. Start again, and it will be indexed anew."
        )
