"""What image DataModules of any task do when their samples are in WebDataset shards: read in runs and ahead of need."""

import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import tee
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.kind import Context, overrides
from lightning_data_kit.engine.loading.assembler import Job
from lightning_data_kit.engine.parts.layout import Joined, members
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.engine.selection.splitting import SplitSettings
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, hash_names
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.order.plan import Plan, Share
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.shards import Members, Shards, ShardsArgument, find_shards
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.shards.read_ahead import Fetched, Stretch, read_ahead, samples_to_plan
from lightning_data_kit.vision.fields.declaring import declared_fields
from lightning_data_kit.vision.samples import BOOKKEEPING
from lightning_data_kit.vision.shard_source import ImageMembers
from lightning_data_kit.vision.sources import store_of

CUT_IN_RUNS_FROM = 256 << 20
_MOST_HELD_OUT_TOGETHER = 64

IsCached = Callable[[Ids], NDArray[np.bool_]]


def shards_of(source: Source) -> Shards | None:
    """Return the shards that a source reads, if it reads any."""
    return store if isinstance(store := store_of(source), Shards) else None


class SplitInRuns(SplitSettings):
    """Holds out whole runs of a large set, unless the user has said what a split must go by."""

    def groups_of(self, source: Source) -> Hashes | None:
        shards = shards_of(source)
        is_specified = self.stratify or self.group_by or self.order_by or getattr(source, "groups", None) is not None
        if shards is None or shards.size < CUT_IN_RUNS_FROM or is_specified:
            return super().groups_of(source)
        # A run of small samples can be a whole shard, and so a whole class.
        lengths = np.diff(shards.run_starts, append=len(shards))
        starts = np.flatnonzero(
            (np.arange(len(shards)) - shards.run_starts.repeat(lengths)) % _MOST_HELD_OUT_TOGETHER == 0
        )
        return hash_names(shards.names.array.take(starts).to_pylist()).repeat(np.diff(starts, append=len(shards)))


def reads_shards(source: Source) -> bool:
    """Tell whether a source, or any of its parts, reads shards."""
    return any(shards_of(member) is not None for member in members(source))


class ReadAhead:
    """Fetches in the loader's process, so that a rank's requests are the same for any number of workers.

    A job's ``extra`` is what is `Fetched` for it. For several parts it has that by the id at which each begins.
    """

    def __init__(self, source: Any) -> None:
        self._source = source
        self._readers: weakref.WeakSet[Generator[Fetched, None, None]] = weakref.WeakSet()

    def __reduce__(self) -> tuple[Any, ...]:
        return ReadAhead, (self._source,)

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int, is_cached: IsCached) -> Iterator[Job]:
        """Yield a rank's jobs, each with the bytes that it needs."""
        is_joined = isinstance(self._source, Joined)
        starts = self._source.part_layout.edges if is_joined else [0]
        each = {start: it for start, it in zip(starts, members(self._source), strict=False) if reads_shards(it)}
        samples = min(samples_to_plan(member.store) for member in each.values())
        steps = max(samples * plan.world_size // int(np.ptp(plan.edges(0, 1)) or 1), 1)
        planned = (plan.share(at, min(at + steps, len(plan)), rank) for at in range(0, len(plan), steps))
        shares, *upcoming = tee(planned, 1 + len(each))
        readers = {
            first: read_ahead(member.store, _stretches(member, first, own, is_cached))
            for (first, member), own in zip(each.items(), upcoming, strict=True)
        }
        self._readers.update(readers.values())
        for ids, positions, offsets in shares:
            for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
                share = Share(ids[start:stop], positions[start:stop], np.array([0, stop - start]))
                fetched = {first: next(reader) for first, reader in readers.items()}
                yield Job(share, epoch, key, fetched if is_joined else fetched[0])

    def close(self) -> None:
        """Stop fetching."""
        for reader in list(self._readers):
            reader.close()


def _stretches(source: Any, start: int, shares: Iterator[Share], is_cached: IsCached) -> Iterator[Stretch]:
    """Yield what some steps need of the shards whose ids begin at ``start``."""
    is_pixels = np.isin(source.store.members.roles, source.pixel_roles)
    for ids, _, offsets in shares:
        places = np.flatnonzero((start <= ids) & (ids < start + len(source)))
        own = ids[places]
        yield Stretch(own - start, np.searchsorted(places, offsets), ~(is_cached(own)[:, None] & is_pixels))


def checked_extra_keys(extra_keys: Sequence[str]) -> list[str]:
    """Return the ``extra_keys`` argument as a list."""
    keys = [extra_keys] if isinstance(extra_keys, str) else list(extra_keys)
    if taken := sorted({"image", "mask", *BOOKKEEPING}.intersection(keys)):
        raise DataError(f"The batch has its own {taken[0]!r}. In extra_keys, write that member as '.{taken[0]}'.")
    return keys


def image_members(module: Any, keys: Sequence[str], split: str) -> ImageMembers:
    """Return the members of a sample: its image, those with these endings, and the declared fields.

    Prediction may lack all but the image, and a subclass's ``read`` may make the fields itself.
    """
    fields = tuple(name for name in declared_fields(module.fields) if name not in keys)
    suffixes = {"image": module.image_key} | {key: key for key in keys} | dict.fromkeys(fields)
    optional = (*keys, *fields) if split == "predict" else fields if overrides(module, "read") else ()
    return ImageMembers(tuple(suffixes.items()), optional, fields=fields)


def open_shards(module: Any, run: Context, data: ShardsArgument, split: str, members: Members) -> Shards:
    """Find and index shards, with a DataModule's ``storage_options``, ``cache`` and ``disk_cache_gb``."""
    files = find_shards(data, module.storage_options)
    shards = Shards(files, members, DiskCache.open(Cache(module.cache), module.disk_cache_gb))
    others = f" and {len(files) - 1:,} more" * (len(files) > 1)
    run.summarize(split, f"{files[0]}{others}: {len(shards):,} samples, {shards.size / 2**20:,.0f} MiB")
    return shards
