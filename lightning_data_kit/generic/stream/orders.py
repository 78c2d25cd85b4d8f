"""The order of a stream's samples, which exists only while it is read."""

import functools
import math
from collections.abc import Iterator
from itertools import count, islice
from typing import Any, cast

from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.epochs import Batching, Position
from lightning_data_kit.engine.kind import Context
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.generic.stream.endless import Cursor, stretch_of
from lightning_data_kit.generic.stream.levelling import WHOLE, Shard, levelled, spread
from lightning_data_kit.generic.stream.shuffle import buffered_shuffle
from lightning_data_kit.generic.stream.source import Numbered
from lightning_data_kit.generic.stream.splits import StreamSplit

VERSION = 2
_OPEN_TARS = 16


class StreamOrders:
    """Reads the splits of a `StreamDataModule` in their orders."""

    def __init__(self, module: Any, run: Context) -> None:
        self.module, self.run = module, run

    @property
    def version(self) -> int:
        """The version of a stream's order. A restored run keeps its own, in which its position counts.

        Version 1 reads shards one after another, and its fingerprint holds their local paths.
        """
        return int(self.run.saved["order_settings"].get("version", 1)) if self.run.saved else VERSION

    def split(self, split: str) -> StreamSplit:
        """Return the source of a split."""
        return cast(StreamSplit, self.run.splits[split].source)

    def declared(self, split: str, size: int, epoch: int | None) -> int | None:
        """Return the number of samples in an epoch, or in a usual one for ``None``, if that is known."""
        if split == "train" and self.module.steps_per_epoch:
            return self.module.steps_per_epoch * size if epoch is None else len(self.stretch(epoch, size))
        found = self.split(split)
        return found.stream.length if found.is_whole and not self.module.sharded else None

    def stretch(self, epoch: int, size: int) -> range:
        """Return where an epoch of ``steps_per_epoch`` lies in the endless order."""
        return stretch_of(
            epoch, (self.module.steps_per_epoch or 0) * size, self.run.saved, size if self.module.sharded else 1
        )

    def probe(self, size: int, world_size: int) -> str:
        """Fingerprint all that decides the training order."""
        return content_digest([self.run.identity()["order_settings"], self.module.sharded and (size, world_size)])

    def order(self, batching: Batching, start: Position, shard: Shard) -> Iterator[Any]:
        """Return a split's order from a position on. Under ``sharded`` the other ranks' samples may be ``None``."""
        split, size = batching[:2]
        stream = self.split(split).stream
        if split == "train" and self.module.steps_per_epoch:
            epoch = 0 if self.run.overfits else start.epoch
            stretch, name = self.stretch(epoch, size)[start.offset :], (stream, self.run.identity(), shard, size)
            cursor: Cursor = self.run.shared.setdefault("cursor", Cursor())
            return cursor.read(stretch, name, lambda: spread(self._endless(shard), size, shard))
        if split == "train" and stream.is_endless and (driver := self.run.running) and driver.needs_epoch_ends:
            raise DataError(
                "The pipeline resamples or repeats its shards, so an epoch would never end. Leave out resampled=True "
                "and repeat(), and each epoch holds every sample once on any number of ranks. Or pass steps_per_epoch, "
                "or give the Trainer max_steps."
            )
        order = self._shuffled(start.epoch, shard) if split == "train" else self.in_order(split, shard)
        order = order if shard == WHOLE else levelled(order, size, shard)
        if sum(1 for _ in islice(order, start.offset)) < start.offset:
            raise ResumeError(f"The stream ends before the checkpoint's place, {start.offset:,} samples into it.")
        return order

    def in_order(self, split: str, shard: Shard = WHOLE) -> Iterator[Numbered]:
        """Return a split unshuffled. Of a stream that may be endless, that is what lies in its first epoch."""
        among = None
        if self.module.steps_per_epoch and not self.run.splits.is_separate(split):
            world_size = driver.placement().world_size if (driver := self.run.running) else shard[1]
            size, train = whole_steps(self.run.batching("train", world_size)).size, self.split("train")
            among = math.ceil(self.module.steps_per_epoch * size / (train.high - train.low) / shard[1])
        found = self.split(split)
        return found.picked(islice(found.stream.read(0, 0, shard, once=True), among), shard)

    def decoded(self, split: str) -> Iterator[Any]:
        """Yield a split's samples unshuffled, as the transforms get them."""
        decoding = self.split(split).stream.decoding
        for _, sample in self.in_order(split):
            yield functools.reduce(lambda value, decode: decode(value), decoding, sample)

    def _shuffled(self, epoch: int, shard: Shard) -> Iterator[Numbered]:
        train, key = self.split("train"), self.run.epoch_key(epoch)
        open_tars = _OPEN_TARS if self.module.shuffle and self.version > 1 else 1
        samples = train.picked(train.stream.read(epoch, key, shard, once=False, open_tars=open_tars), shard)
        return buffered_shuffle(samples, self.module.buffer_size, key) if self.module.shuffle else samples

    def _endless(self, shard: Shard) -> Iterator[Numbered]:
        for number in count():
            sample = None
            for sample in self._shuffled(number, shard):
                yield sample
            if sample is None:
                raise DataError(f"The stream gives rank {shard[0]} no training samples.")


def whole_steps(batching: Batching) -> Batching:
    """Merge batches that have fewer samples than there are ranks, as a `Plan` does."""
    return batching._replace(size=batching.size * -(-batching.world_size // batching.size))
