"""The samples of a set of shards, as one memory-mapped table that all of a machine's processes share."""

import contextlib
import hashlib
import json
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from filelock import FileLock
from numpy.typing import NDArray
from tqdm.auto import tqdm

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import atomic, cache_folder
from lightning_data_kit.storage.remote import RefusedError, concurrently
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.shards.file import ShardFile
from lightning_data_kit.storage.shards.finding import TAR_ENDING
from lightning_data_kit.storage.shards.index import FORMAT, HEADER, distrust_index, index_of
from lightning_data_kit.storage.shards.pairing import Members, pair

RUN_BYTES = 5 << 18
"""The least that a run of samples holds, on average, unless its shard is smaller. Orders and splits depend on it."""

_LAYOUT = 3
_COLUMNS: dict[str, Any] = {"offset": np.int64, "size": np.int32, "check": np.uint32}


class Names(Sequence[str]):
    """Strings that become Python objects only when they are asked for."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index].to_pylist() if isinstance(index, slice) else self.array[index].as_py()


class Shards:
    """Reads the members of any sample of some shards. It holds no file open, and pickles without its table.

    Args:
        files: The shards.
        members: Which members make a sample.
        cache: Keeps what is read from a server.
        fingerprint: What a copy in another process must find.

    Attributes:
        names: Each sample's key. A key that several shards have is given as ``shard/key``.
        edges: Shard ``i`` holds the samples from ``edges[i]`` up to ``edges[i + 1]``.
        run_starts: The first sample of each run: neighbours in one shard that are worth one request.
        offsets, sizes: By role, where each sample's member lies in its shard. A missing one has size -1.
        fingerprint: Follows the samples' names and sizes, and not where the shards are.
        key: Follows the files and their dates too.
    """

    def __init__(
        self, files: list[ShardFile], members: Members, cache: DiskCache | None = None, fingerprint: str | None = None
    ) -> None:
        self.files, self.members, self.cache = files, members, cache
        recipe = (FORMAT, _LAYOUT, RUN_BYTES, members, [file.key for file in files])
        self.key = hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]
        self._map()
        if fingerprint not in (None, self.fingerprint):
            self._path.unlink(missing_ok=True)
            raise DataError(f"{files[0]} or a shard given with it has changed since this run began. Start again.")

    def __len__(self) -> int:
        return len(self.names)

    def __reduce__(self) -> tuple[Any, ...]:
        return Shards, (self.files, self.members, self.cache, self.fingerprint)

    @property
    def size(self) -> int:
        """The size of all the shards, uncompressed."""
        return sum(file.size for file in self.readable)

    def shard_of(self, index: Any) -> Any:
        """Return the number of the shard that holds a sample, or of each that holds one of an array of samples."""
        return self.edges.searchsorted(index, side="right") - 1

    def place(self, index: int) -> str:
        """Name the shard that holds a sample, for a message."""
        return str(self.files[self.shard_of(index)])

    def origins(self) -> list[str]:
        """Return one spelling for each shard, by whichever folder or link it was reached."""
        return [
            os.path.realpath(file.location.url) if file.location.is_local else file.location.url for file in self.files
        ]

    def read(self, index: int, role: str) -> bytes | None:
        """Return the bytes of one member, or ``None`` if the sample lacks it."""
        return None if self.sizes[role][index] < 0 else self.read_together([(index, role)])[0]

    def read_together(self, wanted: Sequence[tuple[int, str]]) -> list[bytes]:
        """Return the bytes of some (sample, role) members of one shard, which one request is to span."""
        shard = self.shard_of(wanted[0][0])
        file = self.readable[shard]
        spans = [(int(self.offsets[role][index]), int(self.sizes[role][index])) for index, role in wanted]
        cache = None if file.location.is_local else self.cache
        if cache and (found := cache.get(file, spans)):
            return found
        start = min(offset for offset, _ in spans) - HEADER
        data = file.read(start, max(offset + size for offset, size in spans))
        found = []
        for (index, role), (offset, size) in zip(wanted, spans, strict=True):
            at = offset - start
            if zlib.crc32(data[at - HEADER : at]) != self._checks[role][index]:
                distrust_index(self.files[shard])
                self._path.unlink(missing_ok=True)
                raise RefusedError(
                    f"{file} does not hold {self.names[index]!r} where its index says: it has changed since it was "
                    "indexed. Start again, and it will be indexed anew."
                )
            found.append(data[at : at + size])
        if cache:
            cache.put(file, [offset for offset, _ in spans], found)
        return found

    @property
    def _path(self) -> Path:
        return cache_folder("shard-tables") / f"{self.key}.arrow"

    def _map(self) -> None:
        table = self._stored_table()
        facts = json.loads(table.schema.metadata[b"facts"])
        self.names, self.fingerprint = Names(table["name"]), str(facts["fingerprint"])
        self.edges = np.cumsum([0, *facts["counts"]])
        self.run_starts = np.flatnonzero(table["starts_run"].to_numpy(zero_copy_only=False))
        self.offsets, self.sizes, self._checks = (
            {role: table[f"{role} {column}"].to_numpy() for role in self.members.roles} for column in _COLUMNS
        )
        self.readable = [
            file.local_copy(facts["serves_ranges"]) if copied else file
            for file, copied in zip(self.files, facts["copied"], strict=True)
        ]

    def _stored_table(self) -> pa.RecordBatch:
        path = self._path

        def mapped() -> pa.RecordBatch:
            with pa.memory_map(str(path)) as file:
                return pa.ipc.open_file(file).get_batch(0)

        with FileLock(path.with_suffix(".lock")):
            with contextlib.suppress(OSError, pa.ArrowException):
                return mapped()
            table = _built(self.files, self.members)
            with contextlib.suppress(OSError):  # a full disk costs only memory and time
                with atomic(path) as temporary, pa.ipc.new_file(str(temporary), table.schema) as writer:
                    writer.write_batch(table)
                table = mapped()
            pa.default_memory_pool().release_unused()
            return table


def _built(files: list[ShardFile], members: Members) -> pa.RecordBatch:
    remote = next((file for file in files if not file.location.is_local), None)
    serves_ranges = remote is None or remote.serves_ranges()

    def samples_of(file: ShardFile) -> tuple[pa.RecordBatch, bool]:
        index, copied = index_of(file, serves_ranges or file.location.is_local)
        part = _samples(index, members, str(file))
        return pa.concat_batches([part]), copied  # a copy in Arrow's memory, which unlike NumPy's can be given back

    found = concurrently(samples_of, files, threads=remote is not None)
    parts, copied = zip(*tqdm(found, "Indexing shards", len(files), unit="shard", delay=0.5), strict=True)
    _refuse_twins(files, parts)
    counts = [len(part) for part in parts]
    table = pa.concat_batches(parts)
    del parts
    names = _distinct(table["name"], files, counts)
    table = table.set_column(0, "name", names.cast(pa.string()) if names.nbytes < 1 << 31 else names)
    del names
    state = hashlib.sha256(repr(counts).encode())
    for buffer in (table["name"].buffers()[2] or b"", *(table[f"{role} size"].to_numpy() for role in members.roles)):
        state.update(buffer)
    facts = {"counts": counts, "copied": copied, "serves_ranges": serves_ranges, "fingerprint": state.hexdigest()[:16]}
    return table.replace_schema_metadata({"facts": json.dumps(facts)})


def _refuse_twins(files: list[ShardFile], parts: Sequence[pa.RecordBatch]) -> None:
    """Refuse a compressed shard that lies beside its own unpacked copy."""
    firsts: dict[str, int] = {}
    for number, file in enumerate(files):
        first = firsts.setdefault(TAR_ENDING.sub("", file.location.url), number)
        if first != number and len(parts[first]) and parts[first].equals(parts[number]):
            raise DataError(f"{files[first]} and {file} hold the same samples. Choose one kind with a glob: '*.tar'.")


def _samples(index: pa.RecordBatch, members: Members, shard: str) -> pa.RecordBatch:
    """Return one shard's part of the table."""
    keys, rows = pair(index, members, shard)
    columns: dict[str, Any] = {"name": keys.cast(pa.large_string())}
    for column, dtype in _COLUMNS.items():
        values = np.append(index[column].to_numpy(), -1 if column == "size" else 0)[rows]
        if values.max(initial=0) > np.iinfo(dtype).max:
            raise DataError(f"{shard} has a member of more than 2 GiB, which is too large for one sample.")
        columns |= {f"{role} {column}": values[:, at].astype(dtype) for at, role in enumerate(members.roles)}
    size = int(index.schema.metadata[b"size"])
    runs: NDArray = columns[f"{members.roles[0]} offset"] // -(-size // max(size // RUN_BYTES, 1))
    return pa.record_batch({**columns, "starts_run": np.diff(runs, prepend=-1) > 0})


def _distinct(keys: pa.Array, files: list[ShardFile], counts: list[int]) -> pa.Array:
    """Put the shard's name before each key that more than one shard has."""
    codes = keys.dictionary_encode().indices.to_numpy()
    if not (repeated := np.bincount(codes)[codes] > 1).any():
        return keys
    names = [file.name for file in files]
    names = names if len(set(names)) == len(names) else [f"{number}/{name}" for number, name in enumerate(names)]
    shards = pa.array(names, keys.type).take(np.repeat(np.arange(len(files)), counts))
    return pc.if_else(repeated, pc.binary_join_element_wise(shards, keys, pa.scalar("/", keys.type)), keys)
