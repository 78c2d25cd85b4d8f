"""The splits of a stream: streams of their own, or fractions by the hash of each sample's key."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, cast

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.loading.assembler import error_message
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import SPLITS, Splits, changed_data_error, refuse_other_settings
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_fraction
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.stream.levelling import Shard
from lightning_data_kit.generic.stream.source import Numbered, Stream, own_key
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.orders import Span

Key = Callable[[Any], Any] | str | int | None


class StreamSplits(Splits):
    """Gives each split as a `Split` whose source is a `StreamSplit`, and which has no ids."""

    def __init__(
        self,
        stream: Callable[[str], Any],
        settings: SplitSettings,
        predict: Any,
        earlier: State | None,
        key: Key,
        sharded: bool,
        with_paths: bool,
    ) -> None:
        super().__init__(stream, settings, predict, earlier)
        self._stream, self._key, self._sharded, self._with_paths = stream, key, sharded, with_paths

    def find(self, split: str) -> Split | None:
        found: Any
        if self.is_separate(split):
            found = StreamSplit(self._stream(split))
        elif split in self._stretches:
            low, high = self._stretches[split]
            found = StreamSplit(self._stream("train"), low, high, self._key, self._settings.split_seed)
        else:
            return None if split in SPLITS else super().find(split)
        return Split(found, Span(0, 0))

    def check(self, split: str) -> None:
        """Refuse other settings, and a changed stream whose samples are their own keys, since an edit moves them."""
        if (earlier := self._earlier) is None or self.is_separate(split) or split not in self._stretches:
            return
        current, is_cut = self.identity, len(self._stretches) > 1
        if is_cut or not self.has_changed:
            refuse_other_settings(earlier, current, split, current["splits"][split] != earlier["splits"].get(split))
        starts_otherwise = is_cut and earlier["data"].get("first") != current["data"].get("first")
        if starts_otherwise and self._key is None and not all(it.has_key for it in self._stream("train").head()):
            raise changed_data_error(earlier, current, "without key= its samples are split by their content")

    def size_of(self, split: str) -> str:
        found = cast(StreamSplit, self[split].source)
        return "a stream" if found.is_whole else f"{found.high - found.low:.0%} of the stream"

    def changes(self) -> str:
        return ""

    @property
    def has_changed(self) -> bool:
        return self._earlier is not None and self._earlier["data"] != self.identity["data"]

    @property
    def state(self) -> State:
        return self.identity

    @property
    def identity(self) -> State:
        stream, settings = self._stream("train"), self._settings
        hashing = {"split_seed": settings.split_seed, "key": shown(self._key)}
        hashed = hashing if len(self._stretches) > 1 else {}
        data = {} if self._sharded else {"samples": stream.length, "first": content_digest(stream.head())}
        return {
            "data": data | {"first": stream.fingerprint_with_paths} if data and self._with_paths else data,
            "splits": {split: f"keys that hash to {stretch} {hashed}" for split, stretch in self._stretches.items()},
            "split_settings": {"val": shown(settings.val), "test": shown(settings.test), **hashing},
        }

    @property
    def _stretches(self) -> dict[str, Any]:
        test, val = (float(value) if is_fraction(value) else 0.0 for value in (self._settings.test, self._settings.val))
        stretches = {"test": (0.0, test), "train": (test, 1 - val), "val": (1 - val, 1.0)}
        return {split: (low, high) for split, (low, high) in stretches.items() if low < high}


@dataclass(frozen=True, eq=False)
class StreamSplit:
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

    def picked(self, samples: Iterator[Numbered], shard: Shard) -> Iterator[Numbered]:
        """Yield the split's samples among those of a pass over its stream."""
        if self.is_whole:
            return samples
        self._refuse_changing_keys(shard)
        return (numbered for numbered in samples if self.low <= self._place(*numbered) < self.high)

    def _place(self, number: int, sample: Any) -> float:
        try:
            digest = content_digest(self._key_of(sample), strict=True)
        except Exception as error:
            raise DataError(
                f"key={shown(self.key)} fails on sample {number:,}: {error_message(error)}. To hold out a "
                "fraction, key must be a field or a function that gives a string or a number."
            ) from error
        return (derive("split", self.split_seed, digest) >> 11) / (1 << 53)

    def _key_of(self, sample: Any) -> Any:
        if self.key is None:
            return sample if (key := own_key(sample)) is None else key
        if (key := self.key(sample) if callable(self.key) else sample[self.key]) is None:
            raise ValueError("it gives None")
        return key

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
