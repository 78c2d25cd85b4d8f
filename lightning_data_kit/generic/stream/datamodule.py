"""`StreamDataModule`: datapipes, iterable datasets, generators and webdataset pipelines."""

import functools
import math
from collections.abc import Callable, Iterator
from itertools import count, islice
from typing import Any

import numpy as np
import torch.distributed as dist
from torch.utils.data import IterDataPipe

from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.loading.transforms import Call
from lightning_data_kit.engine.progress.schedule import Position
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.reading import SPLITS_OF_STAGE
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_id_list
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.generic.base import AnySamplesDataModule
from lightning_data_kit.generic.stream.assembler import StreamAssembler
from lightning_data_kit.generic.stream.checks import StreamInspector
from lightning_data_kit.generic.stream.endless import Cursor, goes_by_epochs_alone, stretch_of
from lightning_data_kit.generic.stream.levelling import WHOLE, Shard, levelled, spread
from lightning_data_kit.generic.stream.loader import StreamLoader
from lightning_data_kit.generic.stream.schedule import StreamSchedule
from lightning_data_kit.generic.stream.shuffle import DEFAULT_BUFFER_SIZE, buffered_shuffle
from lightning_data_kit.generic.stream.source import Numbered, Stream
from lightning_data_kit.generic.stream.splits import StreamSplit, StreamSplits
from lightning_data_kit.order.orders import Ids

_VERSION = 2
_OPEN_TARS = 16
_NEED_RANDOM_ACCESS = ("stratify", "group_by", "order_by", "split_column", "folds", "sampler", "batch_sampler")


class StreamDataModule(AnySamplesDataModule):
    """Gives data that can only be read in order exact, level, repeatable and resumable epochs.

    Each rank reads the whole stream and keeps its own positions, so put costly work in ``train_transforms`` and
    ``eval_transforms``, which the workers do for those positions alone. A batch is what ``collate_fn`` returns.

    Args:
        data: A datapipe, an IterableDataset, a webdataset pipeline, or a function that returns an iterable. It must
            start from its beginning each time.
        buffer_size: The number of samples that the shuffle holds.
        key: The field, or a function of the sample, whose hash decides which split it is in. Samples with one key
            stay together. By default webdataset's ``__key__``, or else the sample's content.
        steps_per_epoch: Cut training into epochs of this many steps. Each goes on where the last one stopped, and a
            stream that ends starts again.
        sharded: The streams give each rank different samples.
    """

    _inspector = StreamInspector
    _loader_type = StreamLoader
    _loading_arguments = AnySamplesDataModule._loading_arguments | {"collate_fn", "buffer_size"}

    def __init__(
        self,
        data: Callable | Any,
        *,
        buffer_size: int = DEFAULT_BUFFER_SIZE,
        key: int | str | Callable | None = None,  # in this order, or LightningCLI takes "id" for the built-in
        steps_per_epoch: int | None = None,
        sharded: bool = False,
        **kwargs: Any,
    ) -> None:
        self.buffer_size, self.key, self.steps_per_epoch, self.sharded = buffer_size, key, steps_per_epoch, sharded
        super().__init__(data, **kwargs)

    def indices(self, split: str = "train") -> Ids:
        """Read the stream, and return the places in it of a split's samples."""
        return np.array([number for number, _ in self._in_order(split)] if self.has_split(split) else [], np.int64)

    def datapipe(self, split: str = "train") -> IterDataPipe:
        """Return a split's samples as they are read, with no shuffle, transforms or sharing among ranks."""
        self._part(split)
        return _Pipe(functools.partial(self._decoded, split))

    def setup(self, stage: str | None = None) -> None:
        """See that the ranks read the same streams, or different ones under ``sharded=True``."""
        if self._run.running_link and dist.is_initialized() and (placement := self._run.placement()).world_size > 1:
            splits = filter(self.has_split, SPLITS_OF_STAGE[stage or "fit"])
            for stream in dict.fromkeys(self._split(split).stream for split in splits):
                stream.compare_among_ranks((placement.rank, placement.world_size), self.sharded)

    def _check_arguments(self) -> None:
        check_count("buffer_size", self.buffer_size)
        check_count("steps_per_epoch", self.steps_per_epoch)
        refused = [name for name in _NEED_RANDOM_ACCESS if getattr(self, name) is not None]
        refused += [f"{name} as a list of ids" for name in ("val", "test") if is_id_list(getattr(self, name))]
        refused += [f"{n}={v!r}" for n, v in (("shuffle", "global"), ("on_error", "skip")) if getattr(self, n) == v]
        if refused:
            raise DataError(
                f"{refused[0]} needs random access, which a stream lacks. Use DatasetDataModule, or leave it out. "
                "To keep groups whole, pass key=."
            )
        super()._check_arguments()

    @property
    def _parts(self) -> Splits:
        settings = SplitSettings(self.val, self.test, None, None, None, None, None, self.fold, self.split_seed)
        return StreamSplits(
            self._source, settings, self.predict, self._earlier, self.key, self.sharded, self._version == 1
        )

    def _as_source(self, source: Any, split: str) -> Any:
        return Stream(source, "data" if split == "train" else split, decode_in_workers=self.key is None)

    def _split_size(self, split: str) -> str:
        found = self._split(split)
        return "a stream" if found.is_whole else f"{found.high - found.low:.0%} of the stream"

    def _split(self, split: str) -> StreamSplit:
        found: Any = self._part(split).source
        return found

    def _assembler(self, recipe: Recipe) -> Assembler:
        steps = [*map(Call, self._split(recipe.split).stream.decoding), *recipe.steps]
        return StreamAssembler(recipe._replace(steps=steps), self._has_own_collate)

    def _global_size(self, split: str, world_size: int) -> int:
        size = super()._global_size(split, world_size)
        return size * -(-world_size // size)  # as the plan merges batches with fewer samples than ranks

    def _schedule(self, split: str, world_size: int) -> StreamSchedule:
        self._part(split)
        size = self._global_size(split, world_size)
        declared = functools.partial(self._declared, split, size)
        probe = functools.partial(self._probe, size, world_size)
        return StreamSchedule(split, declared, probe, size, world_size, self.drop_last and split == "train")

    def _declared(self, split: str, size: int, epoch: int | None) -> int | None:
        if split == "train" and self.steps_per_epoch:
            return self.steps_per_epoch * size if epoch is None else len(self._stretch(epoch, size))
        found = self._split(split)
        return found.stream.length if found.is_whole and not self.sharded else None

    def _stretch(self, epoch: int, size: int) -> range:
        return stretch_of(epoch, (self.steps_per_epoch or 0) * size, self._saved, size if self.sharded else 1)

    def _probe(self, size: int, world_size: int) -> str:
        return content_digest([self._identity()["order_settings"], self.sharded and (size, world_size)])

    def _identity(self) -> State:
        identity = super()._identity()
        endless = self.steps_per_epoch is not None
        identity["order_settings"] |= {"buffer_size": self.buffer_size, "sharded": self.sharded, "endless": endless}
        if self._version > 1:
            identity["order_settings"]["version"] = self._version
        return identity

    @property
    def _version(self) -> int:
        """The version of a stream's order. A restored run keeps its own, in which its position counts.

        Version 1 reads shards one after another, and its fingerprint holds their local paths.
        """
        return int(self._saved["order_settings"].get("version", 1)) if self._saved else _VERSION

    def _state(self) -> State:
        state = super()._state()
        schedule = self._run.schedule
        if self.steps_per_epoch and state["position"] and schedule is not None:
            stretch = self._stretch(state["position"]["epoch"], schedule.size)
            return {**state, "stretch": [stretch.start, stretch.stop]}
        return {**state, "stretch": self._saved and state["position"] and self._saved.get("stretch")}

    def _order(self, split: str, start: Position, size: int, shard: Shard) -> Iterator[Any]:
        """Return a split's order from a position on. Under ``sharded`` the other ranks' samples may be ``None``."""
        stream = self._split(split).stream
        if split == "train" and self.steps_per_epoch:
            stretch, name = self._stretch(start.epoch, size)[start.offset :], (stream, self._identity(), shard, size)
            cursor: Cursor = self._run.held.setdefault("cursor", Cursor())
            return cursor.read(stretch, name, lambda: spread(self._endless(shard), size, shard))
        link = self._run.running_link
        if split == "train" and stream.is_endless and link and goes_by_epochs_alone(link.trainer):
            raise DataError(
                "The pipeline resamples or repeats its shards, so an epoch would never end. Leave out resampled=True "
                "and repeat(), and each epoch holds every sample once on any number of ranks. Or pass steps_per_epoch, "
                "or give the Trainer max_steps."
            )
        order = self._shuffled(start.epoch, shard) if split == "train" else self._in_order(split, shard)
        order = order if shard == WHOLE else levelled(order, size, shard)
        if sum(1 for _ in islice(order, start.offset)) < start.offset:
            raise ResumeError(f"The stream ends before the checkpoint's place, {start.offset:,} samples into it.")
        return order

    def _in_order(self, split: str, shard: Shard = WHOLE) -> Iterator[Numbered]:
        """Return a split unshuffled. Of a stream that may be endless, that is what lies in its first epoch."""
        among = None
        if self.steps_per_epoch and not self._parts.is_separate(split):
            link, train = self._run.running_link, self._split("train")
            size = self._global_size("train", self._run.placement().world_size if link else shard[1])
            among = math.ceil(self.steps_per_epoch * size / (train.high - train.low) / shard[1])
        found = self._split(split)
        return found.picked(islice(found.stream.read(0, 0, shard, once=True), among), shard)

    def _decoded(self, split: str) -> Iterator[Any]:
        decoding = self._split(split).stream.decoding
        for _, sample in self._in_order(split):
            yield functools.reduce(lambda value, decode: decode(value), decoding, sample)

    def _shuffled(self, epoch: int, shard: Shard) -> Iterator[Numbered]:
        train, key = self._split("train"), self._epoch_key(epoch)
        open_tars = _OPEN_TARS if self.shuffle and self._version > 1 else 1
        samples = train.picked(train.stream.read(epoch, key, shard, once=False, open_tars=open_tars), shard)
        return buffered_shuffle(samples, self.buffer_size, key) if self.shuffle else samples

    def _endless(self, shard: Shard) -> Iterator[Numbered]:
        for number in count():
            sample = None
            for sample in self._shuffled(number, shard):
                yield sample
            if sample is None:
                raise DataError(f"The stream gives rank {shard[0]} no training samples.")


class _Pipe(IterDataPipe):
    def __init__(self, begin: Callable[[], Iterator[Any]]) -> None:
        self._begin = begin

    def __iter__(self) -> Iterator[Any]:
        yield from self._begin()
