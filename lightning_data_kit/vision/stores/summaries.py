"""A shard's summary: its images' sizes and its JSON, so that a start needs neither from the shard itself.

Format 1 is an Arrow IPC file inside gzip, with a row for each image, JSON and ``.cls`` member of the tar:

- ``offset``, ``check``: as in the index, by which the summary is matched to the tar.
- ``height``, ``width``, ``orientation``: an image's `Header`, or zeros.
- ``content``: the bytes of a JSON or ``.cls`` member.

Its metadata holds ``format``, the tar's ``version``, whether all its members are ``dated``, and the ``dataset`` member.
"""

import contextlib
import gzip
import os
import zlib
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.order.hashing import digest
from lightning_data_kit.storage.cache import cache_folder, cached_value
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.ranged import STREAMED_AT_ONCE, PartOfFile
from lightning_data_kit.storage.remote import RefusedError, ask
from lightning_data_kit.storage.shards.index import INDEX_SUFFIX, distrust_index, index_of
from lightning_data_kit.storage.shards.writing import METADATA_KEY
from lightning_data_kit.storage.tars.copies import local_copy
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.storage.tars.listing import HEADER, MOST_HEADER_BYTES, is_undated
from lightning_data_kit.vision.folders import header_of_file
from lightning_data_kit.vision.headers import IMAGE_SUFFIXES, Header
from lightning_data_kit.vision.sources import header_of

FORMAT = "lightning_data_kit shard summary 1"
SUMMARY_SUFFIX = f".summary{INDEX_SUFFIX}"
HEADER_COLUMNS = ("height", "width", "orientation")

_SCHEMA = pa.schema(
    {
        "offset": pa.int64(),
        "check": pa.uint32(),
        **dict.fromkeys(HEADER_COLUMNS, pa.int32()),
        "content": pa.large_binary(),
    }
)
_HEAD = 1 << 16


def summary_of(file: Tar, offsets: NDArray, checks: NDArray) -> pa.RecordBatch:
    """Return a summary that has these members: from the cache, from beside the shard, or else by reading the shard."""

    def build() -> pa.RecordBatch:
        with contextlib.suppress(RefusedError):
            stored = _parsed(ask(_beside(file), "cat_file"), file)
            if stored is not None and _has_members(stored, offsets, checks):
                return stored
        return _summarized(file)

    def load(path: Path) -> pa.RecordBatch:
        with pa.memory_map(str(path)) as mapped:
            return pa.ipc.open_file(mapped).get_batch(0)

    def save(summary: pa.RecordBatch, path: Path) -> None:
        path.write_bytes(_serialized(summary))

    members = digest(offsets, checks, np.frombuffer(FORMAT.encode(), np.uint8))
    summary = cached_value(cache_folder("tar-indexes") / f"{file.key[:16]}{members}.arrow", build, save, load)
    if not _has_members(summary, offsets, checks):
        raise RefusedError(f"{file} has changed, or its images have an unknown extension. Run `ldk index` on it.")
    return summary


def write_summary(file: Tar) -> None:
    """Put a summary beside a shard, if it has JSON or ``.cls`` members."""
    if any(map(_is_label, fields_in(file))):
        _beside(file).write("", gzip.compress(_serialized(_summarized(file)), 6, mtime=0))


def fields_in(file: Tar) -> list[str]:
    """Return what the names of a shard's members end in."""
    return list(index_of(file, file.serves_ranges())[0]["field"].dictionary.to_pylist())


def is_json(field: str) -> bool:
    """Tell a JSON member by its field."""
    return f".{field}".lower().endswith(".json")


def is_class_number(field: str) -> bool:
    """Tell a ``.cls`` member by its field."""
    return f".{field}".lower().endswith(".cls")


def is_image(field: str) -> bool:
    """Tell an image by its field."""
    return f".{field}".lower().endswith((*IMAGE_SUFFIXES, ".npy"))


def _is_label(field: str) -> bool:
    return is_json(field) or is_class_number(field)


def _beside(file: Tar) -> Location:
    place = file.location.at(file.location.path() + SUMMARY_SUFFIX)
    return Location(place.url, place.options)


def _summarized(file: Tar) -> pa.RecordBatch:
    index, is_copied = index_of(file, serves_ranges := file.serves_ranges())
    rows, is_dated, dataset = [], True, b""
    readable = local_copy(file, serves_ranges) if is_copied else file
    is_mostly_skipped = readable.size > len(index) * STREAMED_AT_ONCE
    with readable.open(_HEAD if is_mostly_skipped else STREAMED_AT_ONCE) as stream:
        for member in index.sort_by("offset").to_pylist():
            if not (_is_label(member["field"]) or is_image(member["field"])):
                continue
            stream.seek(member["offset"] - HEADER)
            if zlib.crc32(header := stream.read(HEADER)) != member["check"]:
                distrust_index(file)
                raise RefusedError(
                    f"{file} has changed since it was indexed. Start again, and it will be indexed anew."
                )
            is_dated &= not is_undated(header)
            size, content = Header(0, 0, 0), None
            if _is_label(member["field"]):
                content = stream.read(member["size"])
                dataset = content if member["key"] == METADATA_KEY else dataset
            elif member["size"] > STREAMED_AT_ONCE:
                size = header_of_file(PartOfFile(readable, member["offset"], member["size"]))
            else:
                size = _header(stream, member["size"])
            rows.append((member["offset"], member["check"], *size, content))
    metadata = {"format": FORMAT, "version": file.version, "dated": str(is_dated), "dataset": dataset}
    return pa.record_batch(list(zip(*rows, strict=True)) or [()] * len(_SCHEMA), schema=_SCHEMA.with_metadata(metadata))


def _header(stream: IO[bytes], size: int) -> Header:
    """Read only the start of a JPEG or PNG, unless its header is longer."""
    head = stream.read(min(size, _HEAD))
    if head.startswith((b"\xff\xd8", b"\x89P")) and (header := header_of(head)).height:
        return header
    return header_of(head + stream.read(size - len(head)))


def _has_members(summary: pa.RecordBatch, offsets: NDArray, checks: NDArray) -> bool:
    if not len(summary):
        return not len(offsets)
    rows = np.searchsorted(summary["offset"].to_numpy(), offsets).clip(max=len(summary) - 1)
    return bool(((summary["offset"].to_numpy()[rows] == offsets) & (summary["check"].to_numpy()[rows] == checks)).all())


def _serialized(summary: pa.RecordBatch) -> bytes:
    out = pa.BufferOutputStream()
    with pa.ipc.new_file(out, summary.schema) as writer:
        writer.write_batch(summary)
    return bytes(out.getvalue())


def _parsed(data: bytes, file: Tar) -> pa.RecordBatch | None:
    """Return a stored summary, unless it is damaged or of another format, or an edit of the tar would not show."""
    try:
        stream = zlib.decompressobj(16 + zlib.MAX_WBITS)
        data = stream.decompress(data, 100 * file.size + MOST_HEADER_BYTES)  # the tar may be compressed
        summary = pa.ipc.open_file(data).get_batch(0)
        summary.validate(full=True)
    except (zlib.error, pa.ArrowException, OSError, ValueError):
        return None
    said = summary.schema.metadata or {}
    is_whole = stream.eof and summary.schema == _SCHEMA and not any(it.null_count for it in summary.columns[:-1])
    is_same = file.version and said.get(b"version") == file.version.encode()
    shows_edits = is_same or (said.get(b"dated") == b"True" and not _is_newer_than_summary(file))
    return summary if is_whole and said.get(b"format") == FORMAT.encode() and shows_edits else None


def _is_newer_than_summary(file: Tar) -> bool:
    """Notice a local tar that was relabeled under the same headers. An upload's dates say nothing of that."""
    return file.location.is_local and os.path.getmtime(file.location.path()) > os.path.getmtime(_beside(file).path())
