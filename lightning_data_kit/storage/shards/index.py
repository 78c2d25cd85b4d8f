"""A tar's index: where each member's bytes lie.

Format 1 is an Arrow IPC file inside gzip, whose checksum shows any damage. It has a row for each file of the tar:

- ``key``, ``field``: the member's name before and after the first dot of its base name, as WebDataset splits it.
- ``offset``, ``size``: its bytes in the uncompressed tar.
- ``check``: the CRC-32 of the 512-byte header before those bytes, by which every read notices a stale index.

Its metadata holds ``format`` and the ``size`` and ``version`` that the tar had.
"""

import contextlib
import gzip
import os
import posixpath
import shutil
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.addresses import Address
from lightning_data_kit.storage.cache import atomic, cache_folder
from lightning_data_kit.storage.files import is_hidden
from lightning_data_kit.storage.remote import RefusedError, ask
from lightning_data_kit.storage.tars.copies import local_copy, uncompressed
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.storage.tars.listing import HEADER, MOST_HEADER_BYTES, list_members

FORMAT = "lightning_data_kit tar index 1"
INDEX_SUFFIX = ".ldk"

_TEXT = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema({"key": _TEXT, "field": _TEXT, "offset": pa.int64(), "size": pa.int64(), "check": pa.uint32()})
_GZIP = 16 + zlib.MAX_WBITS


def index_of(file: Tar, serves_ranges: bool = True) -> tuple[pa.RecordBatch, bool]:
    """Return a shard's index, and whether the shard must be read from its `local_copy`.

    The index is the one in the cache or beside the shard, if it fits, and else a new one.
    """
    cached, beside, stored = _cached(file), _beside(file), b""
    with contextlib.suppress(RefusedError):
        stored = cached.read_bytes() if cached.exists() else ask(beside, "cat_file")
    if serves_ranges and (index := _parsed(stored, file)):
        return index, False
    plain = uncompressed(file) if serves_ranges else local_copy(file, serves_ranges)
    copied = plain is not file
    if copied and (index := _parsed(stored, plain)):
        return index, True
    index = scan(plain, str(file))
    with contextlib.suppress(OSError), atomic(cached) as temporary:
        temporary.write_bytes(_serialized(index))
    return index, copied


def distrust_index(file: Tar) -> None:
    """Make the next `index_of` index this shard anew."""
    with contextlib.suppress(OSError):
        _cached(file).write_bytes(b"")


def write_index(file: Tar) -> int:
    """Index a shard anew and put the index beside it. Return the number of members."""
    index, beside = scan(uncompressed(file), str(file)), _beside(file)
    try:
        if beside.is_local:
            with atomic(Path(beside.url)) as temporary:
                temporary.write_bytes(_serialized(index))
                shutil.copymode(file.location.url, temporary)
        else:
            ask(beside, "pipe_file", _serialized(index))
    except (OSError, DataError) as error:
        raise DataError(f"Could not write {beside}: {error} Read-only shards are indexed in the cache.") from None
    return len(index)


def scan(file: Tar, shown: str) -> pa.RecordBatch:
    """Index an uncompressed tar, which messages call ``shown``."""
    members, lost = list_members(file, shown)
    rows = [(*_key_and_field(name), *place) for name, *place in members if not _is_side_file(name)]
    fields = {field for _, field, *_ in rows}
    for name in lost:  # what looks like part of a sample must not be left out in silence
        if not _is_side_file(name) and (not fields or _key_and_field(name)[1] in fields - {""}):
            raise DataError(f"In {shown}, {name!r} is a link to a file outside the tar. Pack with tar --dereference.")
    metadata = {"format": FORMAT, "size": str(file.size), "version": file.version}
    return pa.record_batch(list(zip(*rows, strict=True)) or [()] * 5, schema=_SCHEMA.with_metadata(metadata))


def _beside(file: Tar) -> Address:
    return file.location.at(file.location.path() + INDEX_SUFFIX)


def _cached(file: Tar) -> Path:
    return cache_folder("tar-indexes") / f"{file.key}.arrow"


def _key_and_field(name: str) -> tuple[str, str]:
    field = posixpath.basename(name).partition(".")[2]
    return name.removesuffix(f".{field}"), field


def _is_side_file(name: str) -> bool:
    return any(is_hidden(part) and part != os.pardir for part in name.split("/"))


def _serialized(index: pa.RecordBatch) -> bytes:
    out = pa.BufferOutputStream()
    with pa.ipc.new_file(out, index.schema) as writer:
        writer.write_batch(index)
    return gzip.compress(out.getvalue(), 6, mtime=0)


def _parsed(data: bytes, file: Tar) -> pa.RecordBatch | None:
    """Return a stored index, unless it is damaged, of another format, or of other content than the tar's."""
    try:
        stream = zlib.decompressobj(_GZIP)
        data = stream.decompress(data, file.size + MOST_HEADER_BYTES)  # far more than a true one takes
        if not stream.eof:
            return None
        index = pa.ipc.open_file(data, options=pa.ipc.IpcReadOptions(use_threads=False)).get_batch(0)
        index.validate(full=True)
        said = {name.decode(): value.decode() for name, value in (index.schema.metadata or {}).items()}
    except (zlib.error, pa.ArrowException, OSError, ValueError):
        return None
    if (index.schema, said.get("format"), said.get("size")) != (_SCHEMA, FORMAT, str(file.size)) or not len(index):
        return None
    offsets, sizes, checks = (index[name].to_numpy(zero_copy_only=False) for name in ("offset", "size", "check"))
    is_inside = (offsets >= HEADER) & (sizes >= 0) & (sizes <= file.size - offsets)
    if any(column.null_count for column in index.columns) or not is_inside.all():
        return None
    if file.version and said.get("version") == file.version:
        return index
    # A copy of the tar has another date, so compare some headers. Most changes move the last one.
    rows = np.linspace(len(index) - 1, 0, min(len(index), 64 if file.location.is_local else 1)).astype(int)
    fits = all(zlib.crc32(file.read(offsets[row] - HEADER, offsets[row])) == checks[row] for row in rows)
    return index if fits else None
