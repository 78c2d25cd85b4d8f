"""The base of DataModules that read images from WebDataset shards, in runs and ahead of need."""

import weakref
from collections.abc import Generator, Iterator, Sequence
from itertools import tee
from pathlib import Path
from typing import Any

import numpy as np

from lightning_data_kit.engine.loading.assembler import Assembler, Job, Recipe
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splitting import SplitSettings
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.images.assembler import ImageAssembler, ImageRecipe
from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.order.hashing import Hashes, hash_names
from lightning_data_kit.order.orders import Order
from lightning_data_kit.order.plan import Batches, Plan, Share
from lightning_data_kit.order.runs import in_stretches, shuffled_in_runs
from lightning_data_kit.storage.cache import cache_folder
from lightning_data_kit.storage.files import redact
from lightning_data_kit.storage.shards import Members, Shards, ShardsArgument, find_shards
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.shards.read_ahead import Fetched, Stretch, read_ahead, samples_to_plan
from lightning_data_kit.vision.batch import BOOKKEEPING
from lightning_data_kit.vision.shard_source import ImageMembers, ShardSource

CUT_IN_RUNS_FROM = 256 << 20
_MOST_HELD_OUT_TOGETHER = 64


def shards_of(source: Source) -> Shards | None:
    """Return the shards that a source reads, if it reads any."""
    return source.store if isinstance(source, ShardSource) and isinstance(source.store, Shards) else None


class _SplitInRuns(SplitSettings):
    """Holds out whole runs of a large set, unless the user has said what a split must go by."""

    def _groups(self, source: Source) -> Hashes | None:
        shards = shards_of(source)
        is_told = self.stratify or self.group_by or self.order_by or getattr(source, "groups", None) is not None
        if shards is None or shards.size < CUT_IN_RUNS_FROM or is_told:
            return super()._groups(source)
        # A run of small samples can be a whole shard, and so a whole class.
        lengths = np.diff(shards.run_starts, append=len(shards))
        starts = np.flatnonzero(
            (np.arange(len(shards)) - shards.run_starts.repeat(lengths)) % _MOST_HELD_OUT_TOGETHER == 0
        )
        return hash_names(shards.names.array.take(starts).to_pylist()).repeat(np.diff(starts, append=len(shards)))


class ShardAssembler(ImageAssembler):
    """Reads ahead in the loader's process, so that a rank's requests are the same for any number of workers."""

    source: ShardSource

    def __init__(self, recipe: Recipe, images: ImageRecipe, shards: Shards) -> None:
        super().__init__(recipe, images)
        self._shards = shards
        self._readers: weakref.WeakSet[Generator[Fetched, None, None]] = weakref.WeakSet()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": ()}

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        steps = max(samples_to_plan(self._shards) * plan.world_size // int(np.ptp(plan.edges(0, 1)) or 1), 1)
        shares, upcoming = tee(plan.share(at, min(at + steps, len(plan)), rank) for at in range(0, len(plan), steps))
        self._readers.add(reader := read_ahead(self._shards, map(self._stretch, upcoming)))
        for ids, positions, offsets in shares:
            for start, stop in zip(offsets[:-1].tolist(), offsets[1:].tolist(), strict=True):
                share = Share(ids[start:stop], positions[start:stop], np.array([0, stop - start]))
                yield Job(share, epoch, key, next(reader))

    def close(self) -> None:
        for reader in list(self._readers):
            reader.close()

    def _stretch(self, share: Share) -> Stretch:
        is_pixels = np.isin(self._shards.members.roles, self.source.pixel_roles)
        return Stretch(share.ids, share.offsets, ~(self.is_cached(share.ids)[:, None] & is_pixels))


class ShardDataModule(ImageDataModule):
    """Images in ordinary WebDataset tars, on a disk or at a URL, as batches that unpack as ``images, targets``.

    ``targets`` holds the members that ``extra_keys`` names. A subclass may override `read` to return a `ShardSource`
    of its own over `open_shards`.

    Args:
        shards: A tar, a folder of tars, a glob, a brace pattern, an fsspec URL, or a list of those.
        image_key: What the image's name ends in, such as ``"left.jpg"``. By default one of the usual names.
        extra_keys: Further members to carry into the batch, such as ``"json"`` and ``"cls"``.
        disk_cache_gb: The most GiB of remote shards to keep on this machine, unless ``cache=False``.
    """

    _split_settings = _SplitInRuns
    _sample_arguments = ImageDataModule._sample_arguments | {"disk_cache_gb"}
    _fixed_arguments = frozenset({"shards", "extra_keys"})

    def __init__(
        self,
        shards: ShardsArgument | None = None,
        *,
        image_key: str | None = None,
        extra_keys: Sequence[str] = (),
        disk_cache_gb: float = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(shards, **kwargs)
        self.image_key, self.disk_cache_gb = image_key, disk_cache_gb
        self.extra_keys = [extra_keys] if isinstance(extra_keys, str) else list(extra_keys)
        self._reading = "train"
        if taken := sorted({"image", "mask", *BOOKKEEPING}.intersection(self.extra_keys)):
            raise DataError(f"The batch has its own {taken[0]!r}. In extra_keys, write that member as '.{taken[0]}'.")

    def read(self, data: Any) -> Source:
        """Return the samples of some shards."""
        return ShardSource(self.open_shards(data))

    def open_shards(self, data: ShardsArgument, *keys: str) -> Shards:
        """Find and index shards, whose samples hold an image, ``extra_keys``, and the members that end in ``keys``."""
        files = find_shards(data, self.storage_options)
        shards = Shards(files, self._members([*self.extra_keys, *keys]), self._disk_cache())
        others = f" and {len(files) - 1:,} more" * (len(files) > 1)
        self._summarize(self._reading, f"{files[0]}{others}: {len(shards):,} samples, {shards.size / 2**20:,.0f} MiB")
        return shards

    def _disk_cache(self) -> DiskCache | None:
        where: Any = self.cache
        if not (where and self.disk_cache_gb):
            return None
        folder = cache_folder("shards") if where in (True, "auto", "folder") else Path(where, "shards").expanduser()
        return DiskCache(folder, int(self.disk_cache_gb * 2**30))

    def _members(self, keys: list[str]) -> Members:
        suffixes = {"image": self.image_key} | {key: key for key in keys}
        return ImageMembers(tuple(suffixes.items()), tuple(keys) if self._reading == "predict" else ())

    def _read(self, split: str, data: Any) -> Source:
        self._reading = split
        return self.read(data)

    def _read_stage(self, stage: Any) -> None:
        super()._read_stage(stage)
        if stage == "fit" and self._parts.is_separate("val"):
            self._check_overlap("val")
        if stage == "test" and self._parts.is_separate("test") and "train" in self._sources:
            self._check_overlap("test")

    def _check_overlap(self, split: str) -> None:
        """Refuse held-out files that are also trained on, unless they are, on purpose, the very same data."""
        both = map(self._source, ("train", split))
        trained, held_out = (set(source.store.origins() if isinstance(source, ShardSource) else ()) for source in both)
        if trained != held_out and (shared := sorted(trained & held_out)):
            raise DataError(
                f"These files of {split} are also trained on:{first_few(map(redact, shared), len(shared))}\n"
                "Narrow the training data to a subfolder, or its shards with a glob or a brace pattern."
            )

    def _assembler(self, recipe: Recipe) -> Assembler:
        shards = shards_of(recipe.part.source)
        return (
            super()._assembler(recipe) if shards is None else ShardAssembler(recipe, self._image_recipe(recipe), shards)
        )

    def _training_order(self, part: Split, epoch: int, key: int, size: int) -> Order | Batches:
        shards = shards_of(part.source)
        if shards is None or self.sampler is not None or self.shuffle in (False, "global"):
            return super()._training_order(part, epoch, key, size)
        return shuffled_in_runs(part.ids, shards.run_starts, size, key)

    def _evaluation_order(self, part: Split, size: int, world_size: int) -> Order | Batches:
        return part.ids if shards_of(part.source) is None else in_stretches(part.ids, size, world_size)
