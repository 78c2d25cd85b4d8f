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
from lightning_data_kit.engine.assembler import Assembler, Recipe
from lightning_data_kit.engine.checkpointing import require_given
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.parts import Parts
from lightning_data_kit.engine.placement import Placement
from lightning_data_kit.engine.schedule import Position
from lightning_data_kit.engine.splitting import is_id_list
from lightning_data_kit.engine.state import State
from lightning_data_kit.engine.transforms import Call
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.generic.base import AnySamplesDataModule
from lightning_data_kit.generic.checks import StreamInspector
from lightning_data_kit.generic.cursor import Cursor
from lightning_data_kit.generic.graphs import WHOLE, Shard
from lightning_data_kit.generic.levelling import gathered, levelled, spread
from lightning_data_kit.generic.shuffle import DEFAULT_BUFFER_SIZE, buffered_shuffle
from lightning_data_kit.generic.stream_loader import StreamAssembler, StreamLoader, StreamSchedule
from lightning_data_kit.generic.stream_parts import StreamParts
from lightning_data_kit.generic.stream_source import Feed, Numbered, Stream
from lightning_data_kit.order.orders import Ids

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
        super().__init__(data, **kwargs)
        check_count("buffer_size", buffer_size)
        check_count("steps_per_epoch", steps_per_epoch)
        self.buffer_size, self.key, self.steps_per_epoch, self.sharded = buffer_size, key, steps_per_epoch, sharded
        self._cursor = Cursor()

    def indices(self, split: str = "train") -> Ids:
        """Read the stream, and return the places in it of a split's samples."""
        return np.array([number for number, _ in self._in_order(split)] if self.has_split(split) else [], np.int64)

    def datapipe(self, split: str = "train") -> IterDataPipe:
        """Return a split's samples as they are read, with no shuffle, transforms or sharing among ranks."""
        self._part(split)
        return _SplitPipe(self, split)

    def setup(self, stage: str | None = None) -> None:
        """See that the ranks read the same streams, or different ones under ``sharded=True``."""
        if (
            self._running_link is None
            or (placement := self._placement({})).world_size == 1
            or not dist.is_initialized()
        ):
            return
        shard = placement.rank, placement.world_size
        splits = {"fit": ("train", "val"), "validate": ("val",)}.get(
            stage or "fit", (str(getattr(stage, "value", stage)),)
        )
        for stream in dict.fromkeys(self._feed(split).stream for split in splits if self.has_split(split)):
            heads = gathered(content_digest(stream.head(shard if self.sharded else WHOLE)), shard)
            if self.sharded and len(set(heads)) == 1:
                raise DataError(
                    f"With sharded=True, every rank's {stream.argument} stream starts with the same samples, so each "
                    "would be read once for each rank. Make it shard itself, or leave sharded out."
                )
            if not self.sharded and len(set(heads)) > 1:
                raise DataError(
                    f"The ranks' {stream.argument} streams start with different samples. If the stream shards itself, "
                    "pass sharded=True. If it has a random generator of its own, give that one seed on all ranks."
                )

    def _check_arguments(self) -> None:
        refused = [name for name in _NEED_RANDOM_ACCESS if getattr(self, name) is not None]
        refused += [f"{name} as a list of ids" for name in ("val", "test") if is_id_list(getattr(self, name))]
        refused += [f"{n}={v!r}" for n, v in (("shuffle", "global"), ("on_error", "skip")) if getattr(self, n) == v]
        if refused:
            raise DataError(
                f"{refused[0]} needs random access, which a stream lacks. Use DatasetDataModule, or leave it out. "
                "To keep groups whole, pass key=."
            )
        super()._check_arguments()

    @functools.cached_property
    def _parts(self) -> Parts:
        return StreamParts(self)

    def _source(self, split: str) -> Any:
        if split not in self._sources:
            require_given(set() if split == "predict" else self._not_given_again)
            data = self.read(self._argument(split))
            stream: Any = Stream(data, "data" if split == "train" else split, decode_in_workers=self.key is None)
            self._sources[split] = stream
        return self._sources[split]

    def _feed(self, split: str) -> Feed:
        feed: Any = self._part(split).source
        return feed

    def _new_loader(self, split: str, placement: Placement) -> StreamLoader:
        return StreamLoader(self, split, placement)

    def _assembler(self, recipe: Recipe) -> Assembler:
        steps = [*map(Call, self._feed(recipe.split).stream.decoding), *recipe.steps]
        assembler = StreamAssembler(recipe._replace(steps=steps), self._has_own_collate, reads=None)
        assembler.wants_workers = bool(steps) or self._has_own_collate
        return assembler

    def _global_size(self, split: str, world_size: int) -> int:
        size = super()._global_size(split, world_size)
        return size * -(-world_size // size)  # as the plan merges batches with fewer samples than ranks

    def _schedule(self, split: str, world_size: int) -> StreamSchedule:
        self._part(split)
        size = self._global_size(split, world_size)
        declared, probe = (
            functools.partial(self._declared, split, size),
            functools.partial(self._probe, size, world_size),
        )
        return StreamSchedule(split, declared, probe, size, world_size, self.drop_last and split == "train")

    def _declared(self, split: str, size: int, epoch: int | None) -> int | None:
        if split == "train" and self.steps_per_epoch:
            return self.steps_per_epoch * size if epoch is None else len(self._stretch(epoch, size))
        feed = self._feed(split)
        return feed.stream.length if feed.is_whole and not self.sharded else None

    def _stretch(self, epoch: int, size: int) -> range:
        """Return where an epoch lies in the endless order, after whatever a restored run had read at its own size."""
        length = (self.steps_per_epoch or 0) * size
        known, start = 0, 0
        if self._saved and (saved := self._saved.get("stretch")) and epoch >= self._saved["position"]["epoch"]:
            known, start = self._saved["position"]["epoch"], saved[0]
            if self._saved["position"]["offset"]:
                if epoch == known:
                    return range(*saved)
                known, start = known + 1, saved[1]
        start += (-start % size if self.sharded else 0) + (epoch - known) * length
        return range(start, start + length)

    def _probe(self, size: int, world_size: int) -> str:
        return content_digest([self._identity()["order_settings"], self.sharded and (size, world_size)])

    def _identity(self) -> State:
        identity = super()._identity()
        endless = self.steps_per_epoch is not None
        identity["order_settings"] |= {"buffer_size": self.buffer_size, "sharded": self.sharded, "endless": endless}
        return identity

    def _state(self) -> State:
        state = super()._state()
        schedule = getattr(self._link, "schedule", None) or getattr(self._own_clock.latest, "schedule", None)
        if self.steps_per_epoch and state["position"] and schedule is not None:
            stretch = self._stretch(state["position"]["epoch"], schedule.size)
            return {**state, "stretch": [stretch.start, stretch.stop]}
        return {**state, "stretch": self._saved and state["position"] and self._saved.get("stretch")}

    def _order(self, loader: StreamLoader, start: Position) -> Iterator[Any]:
        """Return a split's order from a position on. Under ``sharded`` the other ranks' samples may be ``None``."""
        size, placement = loader.schedule.size, loader.placement
        shard = (placement.rank, placement.world_size) if self.sharded else WHOLE
        if loader.split == "train" and self.steps_per_epoch:
            stretch, name = (
                self._stretch(start.epoch, size),
                (self._feed("train").stream, self._identity(), shard, size),
            )
            return self._cursor.between(
                stretch.start + start.offset, stretch.stop, name, lambda: spread(self._endless(shard), size, shard)
            )
        order = self._shuffled(start.epoch, shard) if loader.split == "train" else self._in_order(loader.split, shard)
        order = order if shard == WHOLE else levelled(order, size, shard)
        if sum(1 for _ in islice(order, start.offset)) < start.offset:
            raise ResumeError(f"The stream ends before the checkpoint's place, {start.offset:,} samples into it.")
        return order

    def _in_order(self, split: str, shard: Shard = WHOLE) -> Iterator[Numbered]:
        """Return a split unshuffled. Of a stream that may be endless, that is what lies in its first epoch."""
        among = None
        if self.steps_per_epoch and not self._parts.is_separate(split):
            link, train = self._running_link, self._feed("train")
            size = self._global_size("train", self._placement({}).world_size if link else shard[1])
            among = math.ceil(self.steps_per_epoch * size / (train.high - train.low) / shard[1])
        return self._feed(split).read(0, 0, shard, among)

    def _shuffled(self, epoch: int, shard: Shard) -> Iterator[Numbered]:
        samples = self._feed("train").read(epoch, key := self._epoch_key(epoch), shard)
        return buffered_shuffle(samples, self.buffer_size, key) if self.shuffle else samples

    def _endless(self, shard: Shard) -> Iterator[Numbered]:
        for number in count():
            sample = None
            for sample in self._shuffled(number, shard):
                yield sample
            if sample is None:
                raise DataError(f"The stream gives rank {shard[0]} no training samples.")

    def _close_loaders(self) -> None:
        super()._close_loaders()
        self._cursor = Cursor()


class _SplitPipe(IterDataPipe):
    def __init__(self, module: StreamDataModule, split: str) -> None:
        self._module, self._split = module, split

    def __iter__(self) -> Iterator[Any]:
        decoding = self._module._feed(self._split).stream.decoding
        for _, sample in self._module._in_order(self._split):
            yield functools.reduce(lambda value, decode: decode(value), decoding, sample)
