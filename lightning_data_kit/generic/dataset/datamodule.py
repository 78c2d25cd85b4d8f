"""`DatasetDataModule`: any map-style dataset."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.base import AnySamplesDataModule, AnySamplesKind
from lightning_data_kit.generic.dataset.assembler import DatasetAssembler
from lightning_data_kit.generic.dataset.checks import DatasetInspector
from lightning_data_kit.generic.dataset.source import DatasetSource

_HELD_OUT_LOOKED_AT = 8


class DatasetKind(AnySamplesKind):
    """Reads a map-style dataset, which must not augment the samples that are held out."""

    def open(self, data: Any, split: str) -> DatasetSource:
        return DatasetSource(self.module.read(data))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and "val" in self.run.splits:
            self._refuse_augmented("val")

    def assembler(self, recipe: Recipe) -> Assembler:
        if not recipe.training:
            self._refuse_augmented(recipe.split)
        return DatasetAssembler(self.with_collate_fn(recipe))

    def _refuse_augmented(self, split: str) -> None:
        if self.run.splits.is_separate(split):
            return
        source: Any
        source, held_out = self.run.splits[split]
        ids = held_out.take(np.arange(min(len(held_out), _HELD_OUT_LOOKED_AT))).tolist()
        if (index := source.first_random(ids)) is not None:
            raise DataError(
                f"The dataset is random: {describe(source, index)} differs from one seed to the next, so the {split} "
                "split would be augmented. Move the dataset's random transform to train_transforms. If it has to "
                f"stay, pass {split} as a dataset of its own, or {split}=None."
            )


class DatasetDataModule(AnySamplesDataModule):
    """Gives a map-style dataset splits, a transform for each split, and exact, repeatable and resumable epochs.

    A batch is what ``collate_fn`` returns. Draws from ``torch``, ``numpy`` and ``random`` inside the dataset repeat.

    Args:
        data: Anything with ``__len__`` and ``__getitem__``: a torchvision or Hugging Face dataset, a map datapipe, a
            list, or your own. Leave its random transforms out of it, and pass them as ``train_transforms``.

    Example:
        >>> dataset = torch.utils.data.TensorDataset(torch.randn(100, 8), torch.arange(100) % 2)
        >>> dm = DatasetDataModule(dataset, val=0.1, test=0.1, stratify=True, batch_size=16)
        >>> inputs, labels = next(iter(dm.val_dataloader()))
    """

    def __init__(self, data: Any, **kwargs: Any) -> None:
        super().__init__(data, **kwargs)
        self._compose(DatasetKind, DatasetInspector)

    @property
    def classes(self) -> list[Any]:
        """The class names that the dataset lists, or else the labels in it: all from 0 up, if they are numbers."""
        source = self._run.source("train")
        if source.classes is not None:
            return list(source.classes)
        if source.labels is None or source.labels.dtype.kind == "f":
            raise DataError("The dataset lists no classes, and its samples have no class labels.")
        labels = pd.Series(list(source.labels)).explode().dropna().infer_objects()
        return list(range(labels.max() + 1)) if pd.api.types.is_integer_dtype(labels) else sorted(labels.unique())

    @property
    def num_classes(self) -> int:
        """The number of `classes`."""
        return len(self.classes)
