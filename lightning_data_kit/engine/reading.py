"""The part of `DataModule` that reads its data and knows its splits."""

import dataclasses
import functools
from typing import Any

import lightning.pytorch as pl
import numpy as np
from lightning.pytorch.utilities import rank_zero_info
from torch.utils.data import IterDataPipe

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.datapipe import SamplesPipe
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.held_out import Recorder, SampleRecorder
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.engine.selection.splitting import SplitSettings
from lightning_data_kit.engine.wording import printable_lines
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids, listed

SPLIT_SETTINGS = [field.name for field in dataclasses.fields(SplitSettings)]

SPLITS_OF_STAGE = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"], "predict": ["predict"]}


class Reading(pl.LightningDataModule):
    """Reads each source when it is first needed, and once."""

    predict: Any
    _split_settings = SplitSettings
    _recorder: type[Recorder] = SampleRecorder

    def __init__(self) -> None:
        super().__init__()
        self._sources: dict[str, Source] = {}
        self._earlier: State | None = None  # the splits that the model has been trained with
        self._summaries: dict[str, str] = {}

    def read(self, data: Any) -> Source:
        """Return the samples of ``data``, ``val``, ``test`` or ``predict`` as a `Source`. By default they are one."""
        source: Source = data
        return source

    def indices(self, split: str = "train") -> Ids:
        """Return the ids of ``"train"``, ``"val"``, ``"test"`` or ``"predict"``: the samples' numbers in its source."""
        self._parts.check(split)
        part = self._parts.find(split)
        return np.empty(0, np.int64) if part is None else listed(part.ids)

    def has_split(self, split: str) -> bool:
        """Tell whether the arguments give this split."""
        return self._parts.is_separate(split) or self._parts.find(split) is not None

    def datapipe(self, split: str = "train") -> IterDataPipe:
        """Return a split's samples as they are read, with no shuffle, transforms or sharing among ranks."""
        self._parts.check(split)
        return SamplesPipe(self._part(split))

    def _summarize(self, topic: str, text: str) -> None:
        """Log what was read or fitted, and keep it for ``print``."""
        self._summaries = {**self._summaries, topic: printable_lines(text)}
        rank_zero_info(self._summaries[topic])

    def _read(self, split: str, data: Any) -> Source:
        return self.read(data)

    @functools.cached_property
    def _parts(self) -> Splits:
        settings = self._split_settings(*(getattr(self, name) for name in SPLIT_SETTINGS))
        return Splits(self._source, settings, self.predict, self._earlier, self._recorder)

    def _argument(self, split: str) -> Any:
        return getattr(self, "data" if split == "train" else split)

    def _source(self, split: str) -> Source:
        if split not in self._sources:
            self._sources[split] = self._as_source(self._read(split, self._argument(split)), split)
        return self._sources[split]

    def _as_source(self, source: Any, split: str) -> Source:
        argument = "data" if split == "train" else split
        if isinstance(source, str | bytes) or not (hasattr(source, "__len__") and hasattr(source, "__getitem__")):
            raise DataError(
                f"{type(self).__name__}.read gave {shown(source)} for {argument}. It must return the samples: "
                "anything with __len__ and __getitem__."
            )
        if not len(source):
            raise DataError(f"{argument}={shown(self._argument(split))} holds no samples.")
        return source

    def _part(self, split: str) -> Split:
        if (part := self._parts.find(split)) is None:
            raise DataError(f"There is no {split} split. Pass {split}= to {type(self).__name__}.")
        return part

    def _read_stage(self, stage: Any) -> None:
        for split in SPLITS_OF_STAGE[getattr(stage, "value", stage)]:
            self._parts.find(split)
