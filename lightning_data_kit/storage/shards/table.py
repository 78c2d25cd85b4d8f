"""The samples of a set of shards, as one memory-mapped table that all of a machine's processes share.

A row has a sample's ``name``, whether it ``starts_run``, and for each role its member's ``{role} offset``,
``{role} size`` (-1 if there is none) and ``{role} check``, as in the index.
"""

import hashlib
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.storage.cache import cache_folder, cached_value
from lightning_data_kit.storage.remote import concurrently
from lightning_data_kit.storage.shards.finding import TAR_ENDING
from lightning_data_kit.storage.shards.index import FORMAT, index_of
from lightning_data_kit.storage.shards.pairing import Members, pair
from lightning_data_kit.storage.tars.file import Tar

RUN_BYTES = 5 << 18
"""The least that a run of samples holds, on average, unless its shard is smaller. Orders and splits depend on it."""

_LAYOUT = 3
_COLUMNS: dict[str, Any] = {"offset": np.int64, "size": np.int32, "check": np.uint32}


class Facts(NamedTuple):
    """What a table says of its shards."""

    counts: Sequence[int]  # the number of samples in each
    copied: Sequence[bool]  # whether each is read from a local copy
    serves_ranges: bool
    fingerprint: str


class Names(Sequence[str]):
    """Strings that become Python objects only when they are asked for."""

    def __init__(self, array: pa.Array) -> None:
        self.array = array

    def __len__(self) -> int:
        return len(self.array)

    def __getitem__(self, index: Any) -> Any:
        return self.array[index].to_pylist() if isinstance(index, slice) else self.array[index].as_py()


def table_key(files: list[Tar], members: Members) -> str:
    """Return a name that changes with the files, their dates, and what makes a sample."""
    recipe = (FORMAT, _LAYOUT, RUN_BYTES, members, [file.key for file in files])
    return hashlib.sha256(repr(recipe).encode()).hexdigest()[:32]


def stored_table(key: str, files: list[Tar], members: Members) -> tuple[pa.RecordBatch, Facts]:
    """Map the table of this `table_key`. If there is none, one process builds it and the others wait."""
    stored = cached_value(_path(key), lambda: _built(files, members), _save, _mapped)
    pa.default_memory_pool().release_unused()
    return stored


def forget_table(key: str) -> None:
    """Make the next `stored_table` build this one anew."""
    _path(key).unlink(missing_ok=True)


def _path(key: str) -> Path:
    return cache_folder("shard-tables") / f"{key}.arrow"


def _save(built: tuple[pa.RecordBatch, Facts], path: Path) -> None:
    table, facts = built
    with pa.ipc.new_file(str(path), table.schema.with_metadata({"facts": json.dumps(facts._asdict())})) as writer:
        writer.write_batch(table)


def _mapped(path: Path) -> tuple[pa.RecordBatch, Facts]:
    with pa.memory_map(str(path)) as file:
        table = pa.ipc.open_file(file).get_batch(0)
    return table, Facts(**json.loads(table.schema.metadata[b"facts"]))


def _built(files: list[Tar], members: Members) -> tuple[pa.RecordBatch, Facts]:
    remote = next((file for file in files if not file.location.is_local), None)
    serves_ranges = remote is None or remote.serves_ranges()

    def samples_of(file: Tar) -> tuple[pa.RecordBatch, bool]:
        index, copied = index_of(file, serves_ranges or file.location.is_local)
        part = _samples(index, members, str(file))
        return pa.concat_batches([part]), copied  # a copy in Arrow's memory, which unlike NumPy's can be given back

    found = concurrently(samples_of, files, threads=remote is not None)
    parts, copied = zip(*progress(found, "Indexing shards", len(files), unit="shard"), strict=True)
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
    return table, Facts(counts, copied, serves_ranges, state.hexdigest()[:16])


def _refuse_twins(files: list[Tar], parts: Sequence[pa.RecordBatch]) -> None:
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


def _distinct(keys: pa.Array, files: list[Tar], counts: list[int]) -> pa.Array:
    """Put the shard's name before each key that more than one shard has."""
    codes = keys.dictionary_encode().indices.to_numpy()
    if not (repeated := np.bincount(codes)[codes] > 1).any():
        return keys
    names = [file.name for file in files]
    names = names if len(set(names)) == len(names) else [f"{number}/{name}" for number, name in enumerate(names)]
    shards = pa.array(names, keys.type).take(np.repeat(np.arange(len(files)), counts))
    return pc.if_else(repeated, pc.binary_join_element_wise(shards, keys, pa.scalar("/", keys.type)), keys)
