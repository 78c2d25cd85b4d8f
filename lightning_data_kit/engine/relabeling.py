"""What the kinds with classes share in applying ``label_map``: the summary, the check of its keys, and the splits."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.kind import Context, Kind
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import Splits, argument_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.order.orders import listed


class FoundLabels:
    """The labels of the sources that a kind has opened, before the map.

    Args:
        noun: What has a label, in the plural.
    """

    def __init__(self, noun: str) -> None:
        self._noun = noun
        self._labels: set[str] = set()

    def add(self, run: Context, label_map: LabelMap, split: str, counts: Mapping[str, int]) -> None:
        """Take the count of each label of a source, and say in the summary what the map does to them."""
        self._labels.update(counts)
        if summary := label_map.summary(counts):
            run.summarize(f"label_map {split}", f"label_map, in the {self._noun} of {argument_of(split)}: {summary}")

    def check(self, run: Context, label_map: LabelMap, classes: Iterable[Any] | None) -> None:
        """Check the map. Separate validation and test data is opened for that only while a key is unmatched."""

        def after_each_source() -> Iterator[set[str]]:
            for split in ("train", *filter(run.splits.is_separate, ("val", "test"))):
                run.source(split)
                yield self._labels

        label_map.check(after_each_source(), classes)


class SplitsWithoutDropped(Splits):
    """Leaves samples out after the cut, so that the others keep their ids and their splits.

    Args:
        dropped: Tells for each sample of a source whether it is left out.
    """

    def __init__(self, kind: Kind, earlier: State | None, dropped: Callable[[Any], NDArray]) -> None:
        super().__init__(kind.run.source, kind.split_settings.of(kind.module), kind.module.predict, earlier)
        self._dropped = functools.cache(lambda split: dropped(kind.run.source(split)))
        self._kept: dict[str, Split] = {}

    def find(self, split: str) -> Split | None:
        if (subset := super().find(split)) is None or split == "predict":
            return subset
        if split not in self._kept:
            ids = np.sort(listed(subset.ids))
            dropped = self._dropped(split if self.is_separate(split) else "train")[ids]
            if dropped.all():
                raise DataError(f"label_map drops all {len(ids):,} samples of the {split} split.")
            self._kept[split] = Split(subset.source, ids[~dropped])
        return self._kept[split]
