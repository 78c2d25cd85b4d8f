"""Write samples as shuffled, even, indexed shards."""

import hashlib
import io
import json
import os
import re
import tarfile
import tempfile
import zlib
from collections.abc import Iterable, Mapping, Sized
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import progress
from lightning_data_kit.storage.files import Location, PathLike
from lightning_data_kit.storage.shards.encoding import members_of
from lightning_data_kit.storage.shards.finding import find_shards
from lightning_data_kit.storage.shards.index import INDEX_SUFFIX, write_index
from lightning_data_kit.storage.tars.listing import HEADER

METADATA_KEY = "__meta__/dataset"
"""The key of the JSON member that describes a whole set. WebDataset passes over names of this form."""

_PART = re.compile(r"[^/\0]+")
_LATEST_DATE = 1 << 30  # in 2004, so that tar does not warn of dates in the future


class _Member(NamedTuple):
    field: str
    size: int
    origin: str | int  # a file, or an offset in the spool


def write_shards(
    samples: Any,
    out: PathLike,
    *,
    shard_mb: float = 256,
    samples_per_shard: int | None = None,
    prefix: str = "shard",
    shuffle: bool = True,
    seed: int = 0,
    metadata: Mapping[str, Any] | None = None,
) -> list[Path]:
    """Write samples as WebDataset tars, each with an index next to it, and return the paths of the tars.

    The shards get their final names only when all are complete. Samples that are not files are buffered on disk in
    ``out``, so a stream of any length can be shuffled as a whole.

    Args:
        samples: An iterable, dataset or datapipe. A sample is an ``(image, mask)``, an ``(image, label)``, or a dict
            with an optional ``"__key__"`` and either fields such as ``"jpg"`` and ``"mask.png"`` or names such as
            ``"image"`` and ``"mask"``. Paths and bytes are kept byte for byte; arrays become PNG or npy.
        out: A local folder, which is created if needed.
        shard_mb: The approximate size limit of a shard, in MiB. Shards differ by at most one in their number of
            samples.
        samples_per_shard: The maximum number of samples in a shard. It replaces ``shard_mb``.
        prefix: The shards are called ``{prefix}-000000.tar`` and so on.
        shuffle: Whether to shuffle the samples.
        seed: The seed of the shuffle.
        metadata: Information about the whole dataset, such as its classes. It is stored as JSON at the end of each
            shard.

    Raises:
        DataError: If ``out`` has shards with this prefix already, or a sample cannot be written.
    """
    if not (location := Location.of(out)).is_local:
        raise DataError(f"out={location} must be a local folder. Upload the tars and their indexes afterwards.")
    if shard_mb <= 0 or (samples_per_shard is not None and samples_per_shard < 1):
        raise DataError(f"shard_mb={shard_mb} and samples_per_shard={samples_per_shard} must be above 0.")
    folder = Path(location.url)
    folder.mkdir(parents=True, exist_ok=True)
    _refuse_to_overwrite(folder, prefix)
    with tempfile.TemporaryDirectory(prefix=".writing-", dir=folder) as work, tempfile.TemporaryFile(dir=work) as spool:
        spooled = _spooled(samples, spool)
        keys = list(spooled)
        if shuffle:
            keys.sort(key=lambda key: hashlib.blake2b(f"{seed} {key}".encode(errors="replace"), digest_size=8).digest())
        size = sum(member.size + HEADER for members in spooled.values() for member in members)
        count = -(-len(keys) // samples_per_shard) if samples_per_shard else int(-(-size // (shard_mb * 2**20)))
        parts = np.array_split(np.array(keys, object), min(count, len(keys)))
        names = [f"{prefix}-{number:06d}.tar" for number in range(len(parts))]
        ending = {}
        if metadata is not None:
            text = json.dumps(metadata).encode()
            ending[METADATA_KEY] = [_Member("json", len(text), spool.tell())]
            spool.write(text)
        for name, part in zip(progress(names, "Writing shards", unit="shard"), parts, strict=True):
            _write(Path(work, f"{name}.part"), {key: spooled[key] for key in part} | ending, spool)
        _refuse_to_overwrite(folder, prefix)
        for name in names:
            os.replace(Path(work, f"{name}.part{INDEX_SUFFIX}"), folder / f"{name}{INDEX_SUFFIX}")
            os.replace(Path(work, f"{name}.part"), folder / name)
    return [folder / name for name in names]


def _refuse_to_overwrite(folder: Path, prefix: str) -> None:
    if taken := sorted(path for path in folder.glob("*.tar") if path.stem.rpartition("-")[0] == prefix):
        raise DataError(f"{taken[0]} exists already. Remove the old shards, or choose another folder or prefix.")


def _spooled(samples: Any, spool: IO[bytes]) -> dict[str, list[_Member]]:
    """Go through the samples once, and return their members by key."""
    is_map = isinstance(samples, Sized) and hasattr(samples, "__getitem__") and not isinstance(samples, Iterable)
    stream = map(samples.__getitem__, range(len(samples))) if is_map else iter(samples)
    spooled: dict[str, list[_Member]] = {}
    for number, sample in enumerate(progress(stream, "Reading samples", len(samples) if is_map else None)):
        given = sample.get("__key__") if isinstance(sample, Mapping) else None
        # WebDataset ends a key at its first dot, and merges neighbors that share one.
        key = f"{number:09d}" if given is None else "/".join(_PART.findall(str(given).replace(".", "_")))
        while key in spooled or not key:
            key += f"-{number}"
        spooled[key] = []
        try:
            for field, content in members_of(sample).items():
                if not _PART.fullmatch(field):
                    raise DataError(f"its field {field!r} cannot be part of a file's name")
                if isinstance(content, Path):
                    spooled[key].append(_Member(field, content.stat().st_size, str(content)))
                else:
                    spooled[key].append(_Member(field, len(content), spool.tell()))
                    spool.write(content)
        except (OSError, ValueError, TypeError, AttributeError) as error:
            raise DataError(f"Could not write sample {number} ({key!r}): {error}.") from error
    if not spooled:
        raise DataError("There are no samples to write.")
    return spooled


def _write(path: Path, samples: dict[str, list[_Member]], spool: IO[bytes]) -> None:
    with path.open("xb") as file:
        with tarfile.open(fileobj=file, mode="w") as tar:
            for key, members in samples.items():
                for field, size, origin in members:
                    if isinstance(origin, int):
                        spool.seek(origin)
                    data = spool.read(size) if isinstance(origin, int) else Path(origin).read_bytes()
                    header = tarfile.TarInfo(f"{key}.{field}")
                    # A date that follows from the content shows readers a change, and keeps the output repeatable.
                    header.size, header.mtime = len(data), zlib.crc32(data) % _LATEST_DATE + 1
                    tar.addfile(header, io.BytesIO(data))
        file.flush()
        os.fsync(file.fileno())
    write_index(*find_shards(path))
