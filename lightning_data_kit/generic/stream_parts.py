"""The splits of a stream."""

from typing import TYPE_CHECKING, Any

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.parts import Parts
from lightning_data_kit.engine.sources import Part
from lightning_data_kit.engine.splitting import SplitSettings, is_fraction
from lightning_data_kit.engine.state import State
from lightning_data_kit.generic.stream_source import Feed
from lightning_data_kit.order.orders import Span

if TYPE_CHECKING:
    from lightning_data_kit.generic.stream import StreamDataModule


class StreamParts(Parts):
    """Splits that are streams of their own, or fractions by the hash of each sample's key."""

    def __init__(self, module: "StreamDataModule") -> None:
        settings = SplitSettings(module.val, module.test, None, None, None, None, None, module.fold, module.split_seed)
        super().__init__(module._source, settings, module.predict)
        self._module = module

    def find(self, split: str) -> Part | None:
        feed: Any
        if self.is_separate(split):
            feed = Feed(self._module._source(split))
        elif split in self._cut:
            low, high = self._cut[split]
            feed = Feed(self._module._source("train"), low, high, self._module.key, self._settings.split_seed)
        else:
            return None if split == "predict" else super().find(split)
        return Part(feed, Span(0, 0))

    @property
    def identity(self) -> State:
        module = self._module
        stream, settings = module._source("train"), {"split_seed": module.split_seed, "key": shown(module.key)}
        hashed = settings if len(self._cut) > 1 else {}
        return {
            "data": {} if module.sharded else {"samples": stream.length, "first": content_digest(stream.head())},
            "splits": {split: f"keys that hash to {stretch} {hashed}" for split, stretch in self._cut.items()},
            "split_settings": {"val": shown(module.val), "test": shown(module.test), **settings},
        }

    @property
    def _cut(self) -> dict[str, Any]:
        test, val = (float(value) if is_fraction(value) else 0.0 for value in (self._settings.test, self._settings.val))
        stretches = {"test": (0.0, test), "train": (test, 1 - val), "val": (1 - val, 1.0)}
        return {split: (low, high) for split, (low, high) in stretches.items() if low < high}
