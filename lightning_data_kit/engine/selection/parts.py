"""A DataModule's sources and splits, each read or cut when it is first needed."""

import functools
from collections.abc import Callable
from typing import Any

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Part, Source, fingerprint
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_separate
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.order.orders import Order, Span, probe

SPLITS = ("train", "val", "test", "predict")


class Parts:
    """Finds the part of the data that each split is.

    Args:
        source: Returns the source of ``"train"``, or of a split that is separate data.
        settings: How the training source is cut.
        predict: The ``predict`` argument.
    """

    def __init__(self, source: Callable[[str], Source], settings: SplitSettings, predict: Any) -> None:
        self._source, self._settings = source, settings
        self._arguments = {"val": settings.val, "test": settings.test, "predict": predict}

    def is_separate(self, split: str) -> bool:
        """Tell whether a split is data of its own, so that the training data need not be read for it."""
        argument = self._arguments.get(split)
        return argument is not None if split == "predict" else is_separate(argument)

    def find(self, split: str) -> Part | None:
        """Return a split, or ``None`` if the arguments ask for none."""
        if split not in SPLITS:
            raise DataError(f"{split!r} is not a split. {suggestion(split, SPLITS)}")
        if self.is_separate(split):
            source = self._source(split)
            return Part(source, Span(0, len(source)))
        if split == "predict" or split not in self._cut:
            return None
        return Part(self._source("train"), self._cut[split])

    @functools.cached_property
    def identity(self) -> State:
        """What a checkpoint records of the training source and its splits."""
        source = self._source("train")
        return {
            "data": {"samples": len(source), "fingerprint": fingerprint(source)},
            "splits": {split: f"{len(ids):,} samples ({probe(ids)})" for split, ids in self._cut.items()},
            "split_settings": {name: shown(value) for name, value in vars(self._settings).items()},
        }

    @functools.cached_property
    def _cut(self) -> dict[str, Order]:
        return self._settings.cut(self._source("train"))
