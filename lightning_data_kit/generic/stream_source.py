"""The user's stream, read the same way on every rank, and the splits that are picked out of it."""

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import islice
from typing import Any

import pandas as pd
from torch.utils.data import IterableDataset

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.assembler import as_in_a_worker, told
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.randomness import random_state, seed_globals, set_random_state
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.copying import unshared
from lightning_data_kit.generic.generators import is_generator, reachable, reseed, state_of, swap_state
from lightning_data_kit.generic.graphs import WHOLE, Shard, prepared, without_decoding
from lightning_data_kit.order.hashing import derive

Numbered = tuple[int, Any]  # a sample's place in the raw stream, and the sample
Key = Callable[[Any], Any] | str | int | None

_NOT_STREAMS = str | bytes | os.PathLike | Mapping | pd.DataFrame
_HEAD = 8
_SEARCHED = 10_000
_MOST_AT_ONCE = 512
_QUICK_READ = 0.002  # seconds


class Stream:
    """An iterable, or a function that returns one, that can be started again.

    Attributes:
        decoding: What the workers are to do to each sample on the stream's behalf.
    """

    def __init__(self, data: Any, argument: str, decode_in_workers: bool) -> None:
        if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
            raise DataError(
                f"{argument}={shown(data)} can be read only once. Pass the function that makes it, uncalled."
            )
        if isinstance(data, _NOT_STREAMS) or not (isinstance(data, Iterable) or callable(data)):
            raise DataError(
                f"{argument}={shown(data)} is not a stream. Pass a datapipe, an IterableDataset, a generator function "
                "or a webdataset.WebDataset. For a dataset with __getitem__ use DatasetDataModule."
            )
        self.argument = argument
        self._data, self.decoding = without_decoding(data) if decode_in_workers else (data, [])
        self._heads: dict[Shard, list[_Glimpse]] = {}
        self._repeats: dict[Shard, bool] = {}
        self._passes = 0

    @functools.cached_property
    def length(self) -> int | None:
        """The number of samples that the stream says it has, if it does."""
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(prepared(self._data, 0, 0))
        return None

    def read(self, epoch: int, key: int, shard: Shard = WHOLE) -> Iterator[Numbered]:
        """Yield one pass. Its draws follow from the key, and come from generators that nothing else touches."""
        if self._keeps_an_iterator:
            self.head(shard)
        return enumerate(self._read(self._samples(epoch, key, shard), key, epoch))

    def head(self, shard: Shard = WHOLE) -> list["_Glimpse"]:
        """Return the first few samples, under one seed."""
        if shard not in self._heads:
            head = list(islice(self._glimpses(shard, 0), _HEAD))
            if self._keeps_an_iterator and head != list(islice(self._glimpses(shard, 0), _HEAD)):
                raise DataError(
                    f"The {self.argument} stream does not start from its beginning each time, so samples would be "
                    "lost. Make its iterators and open its files inside __iter__, or inside the generator function."
                )
            self._heads[shard] = head
        return self._heads[shard]

    def repeats(self, shard: Shard) -> bool:
        """Tell whether the first samples are there under another seed too, if perhaps in other places."""
        if shard not in self._repeats:
            missing = set(self.head(shard))
            for glimpse in islice(self._glimpses(shard, 1), _SEARCHED):
                if not (missing := missing - {glimpse}):
                    break
            self._repeats[shard] = not missing
        return self._repeats[shard]

    @functools.cached_property
    def _keeps_an_iterator(self) -> bool:
        return any(isinstance(value, Iterator) for value in reachable([self._data]))

    def _glimpses(self, shard: Shard, draws: int) -> Iterator["_Glimpse"]:
        samples = self._read(self._samples(0, 0, shard), draws, draws)
        return (_Glimpse(content_digest(sample), _own_key(sample) is not None) for sample in samples)

    def _samples(self, epoch: int, key: int, shard: Shard) -> Iterator[Any]:
        stream = prepared(self._data if isinstance(self._data, Iterable) else self._data(), epoch, key, shard)
        yield from unshared(sample for sample in stream)  # asking an iterator for itself may start it again

    def _read(self, samples: Iterator[Any], key: int, epoch: int) -> Iterator[Any]:
        """Read in chunks, which grow while they are quick, because swapping the generators' states is not."""
        generators = list(filter(is_generator, reachable([self._data])))
        own_states = [_state_for(generator, epoch) for generator in generators]
        state, count, at_once = None, 0, _HEAD
        self._passes = this_pass = self._passes + 1
        while True:
            if self._passes != this_pass:
                self._refuse_a_shared_file()
            chunk: list[Any] = []
            started = time.perf_counter()
            with as_in_a_worker():
                seed_globals(key) if state is None else set_random_state(state)
                users_states = list(map(swap_state, generators, own_states))
                try:
                    chunk.extend(islice(samples, at_once))
                except Exception as error:
                    where = f"The {self.argument} stream failed at sample {count + len(chunk):,}"
                    raise DataError(f"{where}: {told(error)}") from error
                finally:
                    own_states = list(map(swap_state, generators, users_states))
                state = random_state()
            count, is_quick = count + len(chunk), time.perf_counter() - started < _QUICK_READ
            yield from chunk
            if len(chunk) < at_once:
                return
            at_once = min(2 * at_once, _MOST_AT_ONCE) if is_quick else max(at_once // 2, _HEAD)

    def _refuse_a_shared_file(self) -> None:
        for name, value in getattr(self._data, "__dict__", {}).items():
            if isinstance(value, io.IOBase) and not value.closed and value.readable():
                raise DataError(
                    f"Two passes over the {self.argument} stream overlap, as with validation in mid-epoch, and would "
                    f"move each other's place in its open file, {name!r}. Open that inside __iter__."
                )


@dataclass(frozen=True)
class _Glimpse:
    digest: str
    has_key: bool


@dataclass(frozen=True, eq=False)
class Feed:
    """One split: the samples of a stream whose keys hash to a stretch of 0 to 1."""

    stream: Stream
    low: float = 0.0
    high: float = 1.0
    key: Key = None
    split_seed: int = 0

    @property
    def is_whole(self) -> bool:
        """Whether the split is all of its stream."""
        return (self.low, self.high) == (0, 1)

    def read(self, epoch: int, key: int, shard: Shard = WHOLE, among: int | None = None) -> Iterator[Numbered]:
        """Yield the split's samples in one pass, or among the first so many of it."""
        samples = islice(self.stream.read(epoch, key, shard), among)
        if self.is_whole:
            return samples
        self._refuse_changing_keys(shard)
        return (numbered for numbered in samples if self.low <= self._place(*numbered) < self.high)

    def _place(self, number: int, sample: Any) -> float:
        try:
            key = _own_key(sample) if self.key is None else self.key(sample) if callable(self.key) else sample[self.key]
            if key is None and self.key is not None:
                raise ValueError("it gives None")
            digest = content_digest(sample if key is None else key, strict=True)
        except Exception as error:
            raise DataError(
                f"key={shown(self.key)} fails on sample {number:,}: {told(error)}. To hold out a fraction, key must "
                "be a field or a function that gives a string or a number."
            ) from error
        return (derive("split", self.split_seed, digest) >> 11) / (1 << 53)

    def _refuse_changing_keys(self, shard: Shard) -> None:
        """A sample that is its own key must not be random, or it would fall into another split each epoch."""
        if self.key is not None or all(sample.has_key for sample in self.stream.head(shard)):
            return
        if not self.stream.repeats(shard):
            raise DataError(
                "The stream's first samples change with the seed, so their content cannot tell which are held out. "
                "Pass key=, a field or a function that names a sample, and move any random transform to "
                "train_transforms. Or pass val as a stream of its own, or val=None."
            )


def _state_for(generator: Any, epoch: int) -> Any:
    """Return a stream's own generator's state for the first pass, or for another a new one that follows from it."""
    state = state_of(generator)
    if epoch:
        reseed(generator, derive(content_digest(state), epoch))
    return swap_state(generator, state)


def _own_key(sample: Any) -> Any:
    return sample.get("__key__") if isinstance(sample, Mapping) else None
