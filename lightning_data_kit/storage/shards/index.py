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
import tarfile
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.cache import atomic, cache_folder
from lightning_data_kit.storage.files import is_hidden
from lightning_data_kit.storage.remote import RefusedError, ask, with_retries
from lightning_data_kit.storage.shards.file import ShardFile

HEADER = tarfile.BLOCKSIZE
FORMAT = "lightning_data_kit tar index 1"
MOST_MEMBERS = 10_000_000
MOST_HEADER_BYTES = 1 << 20
"""The most that a member's long name and attributes may take."""

_TEXT = pa.dictionary(pa.int32(), pa.string())
_SCHEMA = pa.schema({"key": _TEXT, "field": _TEXT, "offset": pa.int64(), "size": pa.int64(), "check": pa.uint32()})
_MOST_PADDING = 4 << 20
_LINK_ROUNDS = 4  # each doubles the length of the chains that are followed
_GZIP = 16 + zlib.MAX_WBITS
_EXTENDED = (tarfile.GNUTYPE_LONGNAME, tarfile.GNUTYPE_LONGLINK, tarfile.XHDTYPE, tarfile.XGLTYPE, b"X")


class _Header(tarfile.TarInfo):
    """Refuses sizes that would have ``tarfile`` go round in circles, or read a whole shard as one name."""

    def _proc_member(self, tar: tarfile.TarFile) -> Any:  # the method that tarfile offers to subclasses
        if self.size < 0 or (self.type in _EXTENDED and self.size > MOST_HEADER_BYTES):
            raise tarfile.ReadError
        member = super()._proc_member(tar)  # type: ignore[misc]
        if member.size < 0:
            raise tarfile.ReadError
        return member


def index_of(file: ShardFile, serves_ranges: bool = True) -> tuple[pa.RecordBatch, bool]:
    """Return a shard's index, and whether the shard must be read from its `ShardFile.local_copy`.

    The index is the one in the cache or beside the shard, if it fits, and else a new one.
    """
    cached, beside, stored = _cached(file), file.index_location, b""
    with contextlib.suppress(RefusedError):
        stored = cached.read_bytes() if cached.exists() else with_retries(beside, lambda: ask(beside, "cat_file"))
    if serves_ranges and (index := _parsed(stored, file)):
        return index, False
    copied = not serves_ranges or file.is_compressed()
    plain = file.local_copy(serves_ranges) if copied else file
    if copied and (index := _parsed(stored, plain)):
        return index, True
    index = scan(plain, str(file))
    with contextlib.suppress(OSError), atomic(cached) as temporary:
        temporary.write_bytes(_serialized(index))
    return index, copied


def distrust_index(file: ShardFile) -> None:
    """Make the next `index_of` index this shard anew."""
    with contextlib.suppress(OSError):
        _cached(file).write_bytes(b"")


def write_index(file: ShardFile) -> int:
    """Index a shard anew and put the index beside it. Return the number of members."""
    plain = file.local_copy() if file.is_compressed() else file
    index, beside = scan(plain, str(file)), file.index_location
    try:
        if beside.is_local:
            with atomic(Path(beside.url)) as temporary:
                temporary.write_bytes(_serialized(index))
                shutil.copymode(file.location.url, temporary)
        else:
            with_retries(beside, lambda: ask(beside, "pipe_file", _serialized(index)))
    except (OSError, DataError) as error:
        raise DataError(f"Could not write {beside}: {error} Read-only shards are indexed in the cache.") from None
    return len(index)


def scan(file: ShardFile, shown: str) -> pa.RecordBatch:
    """Read the headers of an uncompressed tar, which messages call ``shown``."""
    rows = []
    places: dict[str, tuple[int, int, int]] = {}
    links: dict[str, str] = {}
    with file.open() as stream:
        for count, member in enumerate(_members(stream, file.size, shown)):
            if count == MOST_MEMBERS:
                raise DataError(f"{shown} has more than the {MOST_MEMBERS:,} members that a shard may have. Split it.")
            name = posixpath.normpath(member.name).lstrip("/")
            if member.isreg() and not member.issparse():
                stream.seek(member.offset_data - HEADER)
                places[name] = member.offset_data, member.size, zlib.crc32(stream.read(HEADER))
                rows.append((name, *places[name]))
            elif member.islnk() or member.issym() or member.issparse():
                folder = posixpath.dirname(name) if member.issym() else ""
                links[name] = posixpath.normpath(posixpath.join(folder, member.linkname)).lstrip("/" * member.islnk())
    for _ in range(_LINK_ROUNDS):
        links = {name: links.get(target, target) for name, target in links.items()}
    rows += [(name, *places[target]) for name, target in links.items() if target in places and target != name]
    split = [(*_key_and_field(name), *place) for name, *place in rows if not _is_side_file(name)]
    fields = {field for _, field, *_ in split}
    for name, target in links.items():  # what looks like part of a sample must not be left out in silence
        if (
            target not in places
            and not _is_side_file(name)
            and (not fields or _key_and_field(name)[1] in fields - {""})
        ):
            raise DataError(
                f"In {shown}, {name!r} is a link to a file outside the tar, or a sparse file. Pack the files "
                "themselves: with tar --dereference, and without --sparse."
            )
    metadata = {"format": FORMAT, "size": str(file.size), "version": file.version}
    return pa.record_batch(list(zip(*split, strict=True)) or [()] * 5, schema=_SCHEMA.with_metadata(metadata))


def _members(stream: IO[bytes], size: int, shown: str) -> Iterator[tarfile.TarInfo]:
    """Yield the members, also of tars that were joined end to end. Unlike ``tarfile``, take no damage for the end."""
    start, last = 0, None
    while start < size or not size:
        stream.seek(start)
        try:
            with tarfile.TarFile(fileobj=stream, tarinfo=_Header, encoding="utf-8", errors="backslashreplace") as tar:
                for last in iter(tar.next, None):
                    tar.members.clear()  # type: ignore[attr-defined]  # or they would all stay in memory
                    yield last
        except DataError:
            raise
        except (tarfile.TarError, ValueError, IndexError, OverflowError, RecursionError):
            break
        stream.seek(tar.offset)
        rest = stream.read(_MOST_PADDING)
        padding = (len(rest) - len(rest.lstrip(b"\0"))) // HEADER * HEADER
        if not 0 < padding < _MOST_PADDING:
            break
        if not rest.strip(b"\0"):
            return
        start = tar.offset + padding
    if last is None:
        raise DataError(f"{shown} is not a tar file, or is truncated before its first member.")
    raise DataError(f"{shown} is truncated or damaged, in or just after {last.name!r}. Copy or write it again.")


def _cached(file: ShardFile) -> Path:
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


def _parsed(data: bytes, file: ShardFile) -> pa.RecordBatch | None:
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
