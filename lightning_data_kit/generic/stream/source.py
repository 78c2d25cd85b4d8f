"""The user's stream, read the same way on every rank."""

import contextlib
import functools
import io
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any, NamedTuple

import pandas as pd
from torch.utils.data import IterableDataset

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.loading.assembler import as_in_a_worker, error_message
from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.randomness import random_state, seed_globals, set_random_state
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.generators import is_generator, reachable, reseed, state_of, swap_state
from lightning_data_kit.generic.stream.graphs import prepared
from lightning_data_kit.generic.stream.levelling import WHOLE, Shard, gathered
from lightning_data_kit.generic.stream.pipelines import is_endless, without_decoding
from lightning_data_kit.order.hashing import derive

Numbered = tuple[int, Any]  # a sample's place in the raw stream, and the sample

_NOT_STREAMS = str | bytes | os.PathLike | Mapping | pd.DataFrame
_HEAD = 8
_SEARCHED = 10_000
_MOST_AT_ONCE = 512  # with more, samples live long enough to set off full garbage collections
_QUICK_READ = 0.002  # seconds


class SampleDigest(NamedTuple):
    """A sample's fingerprint, and whether it has a webdataset key."""

    digest: str
    has_key: bool


class Stream:
    """An iterable, or a function that returns one, that can be started again.

    Attributes:
        decoding: What the workers are to do to each sample on the stream's behalf.
        is_endless: Whether it is known to have no end.
    """

    def __init__(self, data: Any, argument: str, decode_in_workers: bool, copies: bool) -> None:
        if isinstance(data, Iterator) and not isinstance(data, IterableDataset):
            raise DataError(
                f"{argument}={shown(data)} can be read only once. Pass the function that makes it, uncalled."
            )
        if isinstance(data, _NOT_STREAMS) or not (isinstance(data, Iterable) or callable(data)):
            raise DataError(
                f"{argument}={shown(data)} is not a stream. Pass a datapipe, an IterableDataset, a generator function "
                "or a webdataset.WebDataset. For a dataset with __getitem__ use DatasetDataModule."
            )
        self.argument, self.is_endless = argument, is_endless(data)
        self._data, self.decoding = without_decoding(data) if decode_in_workers else (data, [])
        self._copies = copies
        self._heads: dict[Shard, list[SampleDigest]] = {}
        self._repeats: dict[Shard, bool] = {}
        self._passes = 0

    @functools.cached_property
    def length(self) -> int | None:
        """The number of samples that the stream says it has, if it does."""
        with contextlib.suppress(TypeError, NotImplementedError):
            return len(prepared(self._data, 0, 0))
        return None

    def read(self, epoch: int, key: int, shard: Shard, once: bool, open_tars: int = 1) -> Iterator[Numbered]:
        """Yield one pass, as `prepared`. Its draws follow from the key, in generators that nothing else touches."""
        if self._keeps_an_iterator:
            self.head(shard)
        return enumerate(self._read(epoch, key, shard, once, open_tars))

    def head(self, shard: Shard = WHOLE) -> list[SampleDigest]:
        """Return the first few samples, under one seed."""
        if shard not in self._heads:
            head = list(islice(self._digests(shard, 0), _HEAD))
            if self._keeps_an_iterator and head != list(islice(self._digests(shard, 0), _HEAD)):
                raise DataError(
                    f"The {self.argument} stream does not start from its beginning each time, so samples would be "
                    "lost. Make its iterators and open its files inside __iter__, or inside the generator function."
                )
            self._heads[shard] = head
        return self._heads[shard]

    @functools.cached_property
    def fingerprint_with_paths(self) -> str:
        """The fingerprint of the first samples as a state of version 1 holds it."""
        return content_digest(list(map(_digest, islice(self._read(0, 0, WHOLE), _HEAD))))

    def repeats(self, shard: Shard) -> bool:
        """Tell whether the first samples are there under another seed too, if perhaps in other places."""
        if shard not in self._repeats:
            missing = set(self.head(shard))
            for digest in islice(self._digests(shard, 1), _SEARCHED):
                if not (missing := missing - {digest}):
                    break
            self._repeats[shard] = not missing
        return self._repeats[shard]

    def compare_among_ranks(self, shard: Shard, sharded: bool) -> None:
        """Refuse ranks whose first samples are the same under ``sharded``, or differ without it."""
        are_same = len(set(gathered(content_digest(self.head(shard if sharded else WHOLE)), shard))) == 1
        if sharded and are_same:
            raise DataError(
                f"With sharded=True, every rank's {self.argument} stream starts with the same samples, so each "
                "would be read once for each rank. Make it shard itself, or leave sharded out."
            )
        if not (sharded or are_same):
            raise DataError(
                f"The ranks' {self.argument} streams start with different samples. If the stream shards itself, "
                "pass sharded=True. If it has a random generator of its own, give that one seed on all ranks."
            )

    @functools.cached_property
    def _keeps_an_iterator(self) -> bool:
        return any(isinstance(value, Iterator) for value in reachable([self._data]))

    def _digests(self, shard: Shard, draws: int) -> Iterator[SampleDigest]:
        chunks = self._chunks(lambda: self._samples(0, 0, shard), draws, draws)
        return map(_digest, map(_without_path, chain.from_iterable(chunks)))

    def _read(self, epoch: int, key: int, shard: Shard, once: bool = False, open_tars: int = 1) -> Iterator[Any]:
        return chain.from_iterable(self._chunks(lambda: self._samples(epoch, key, shard, once, open_tars), key, epoch))

    def _samples(self, epoch: int, key: int, shard: Shard, once: bool = False, open_tars: int = 1) -> Iterator[Any]:
        data = self._data if isinstance(self._data, Iterable) else self._data()
        samples = chain(prepared(data, epoch, key, shard, once, open_tars))  # calls an __iter__ that rewinds only once
        return map(copied, samples) if self._copies else samples  # the stream may write the next into the same memory

    def _chunks(self, begin: Callable[[], Iterator[Any]], key: int, epoch: int) -> Iterator[list[Any]]:
        """Read in chunks, which grow while they are quick, because swapping the generators' states is not."""
        generators = list(filter(is_generator, reachable([self._data])))
        own_states = [_state_for(generator, epoch) for generator in generators]
        samples, state, count, at_once = None, None, 0, _HEAD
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
                    samples = begin() if samples is None else samples
                    chunk.extend(islice(samples, at_once))
                except Exception as error:
                    where = f"The {self.argument} stream failed at sample {count + len(chunk):,}"
                    raise DataError(f"{where}: {error_message(error)}") from error
                finally:
                    own_states = list(map(swap_state, generators, users_states))
                state = random_state()
            count, is_quick = count + len(chunk), time.perf_counter() - started < _QUICK_READ
            yield chunk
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


def _state_for(generator: Any, epoch: int) -> Any:
    """Return a stream's own generator's state for the first pass, or for another a new one that follows from it."""
    state = state_of(generator)
    if epoch:
        reseed(generator, derive(content_digest(state), epoch))
    return swap_state(generator, state)


def _digest(sample: Any) -> SampleDigest:
    return SampleDigest(content_digest(sample), own_key(sample) is not None)


def _without_path(sample: Any) -> Any:
    """Leave out where webdataset found a sample, since data that has moved is the same data."""
    if own_key(sample) is None:
        return sample
    return {name: item for name, item in sample.items() if name != "__local_path__"}


def own_key(sample: Any) -> Any:
    """Return webdataset's key of a sample, or ``None``."""
    return sample.get("__key__") if isinstance(sample, Mapping) else None
