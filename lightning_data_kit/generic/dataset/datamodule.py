"""`DatasetDataModule`: any map-style dataset."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import ConcatDataset

from lightning_data_kit.engine.kind import Context
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.probabilities import Probabilities
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.relabeling import FoundLabels, SplitsWithoutDropped
from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import DataError, some_of
from lightning_data_kit.generic.base import AnySamplesDataModule, AnySamplesKind
from lightning_data_kit.generic.dataset import predictions
from lightning_data_kit.generic.dataset.assembler import DatasetAssembler
from lightning_data_kit.generic.dataset.checks import DatasetInspector
from lightning_data_kit.generic.dataset.relabeling import RelabeledSource, classes_of
from lightning_data_kit.generic.dataset.source import ArrayPair, DatasetSource
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables.frames import is_pair

_HELD_OUT_LOOKED_AT = 8


class DatasetKind(AnySamplesKind):
    """Reads a map-style dataset, which must not augment the samples that are held out."""

    fixed_arguments = frozenset({"label_map"})

    def __init__(self, module: Any, run: Context, label_map: Any) -> None:
        super().__init__(module, run)
        self.label_map = self._given_map = LabelMap(label_map)
        self._found = FoundLabels("samples")

    def open(self, data: Any, split: str) -> DatasetSource:
        source = DatasetSource(self.module.read(data))
        if not self.label_map or split == "predict":
            return source
        training = source if split == "train" else self.run.source("train").original
        relabeled = RelabeledSource(source, training, self._given_map)
        self.label_map = relabeled.label_map
        self._found.add(self.run, self.label_map, split, relabeled.label_counts)
        return relabeled

    def read(self, data: Any, split: str) -> Any:
        if not (is_pair(data) and hasattr(data[0], "shape")):
            return super().read(data, split)
        inputs, targets = (it if isinstance(it, torch.Tensor) else np.asarray(it) for it in data)
        if len(inputs) != len(targets):
            raise DataError(f"X has {len(inputs):,} rows, but y has {len(targets):,}.")
        return ArrayPair(inputs, targets)

    def open_part(self, part: Part, split: str) -> Any:
        if self.label_map:
            raise DataError("label_map cannot be applied to datasets that are parts. Relabel them first.")
        return super().open_part(part, split)

    def joined(self, layout: Layout, split: str) -> DatasetSource:
        listed = {piece.name: own for piece in layout.pieces if (own := piece.source.classes) is not None}
        if any(own != next(iter(listed.values())) for own in listed.values()):
            found = "; ".join(f"{name!r} has {some_of(list(map(repr, own)), 5)}" for name, own in listed.items())
            raise DataError(f"The datasets number their classes differently: {found}. Give all the same list.")
        source = DatasetSource(ConcatDataset([own.dataset for own in layout.sources]))
        source.classes = next(iter(listed.values()), None)
        return source

    def splits(self, earlier: State | None) -> Splits:
        if not self.label_map.drops:
            return super().splits(earlier)
        return SplitsWithoutDropped(self, earlier, lambda source: source.dropped)

    def fit(self) -> State:
        if self.label_map:
            self.run.source("train")  # which puts class names in place of the map's numbers
            self._found.check(self.run, self.label_map, None)
        return self._given_map.state

    def restore(self, fitted: State) -> State:
        self._given_map.check_resumed(fitted.get("label_map"), None)
        return fitted

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and "val" in self.run.splits:
            self._refuse_augmented("val")

    def assembler(self, recipe: Recipe) -> Assembler:
        if not recipe.training:
            self._refuse_augmented(recipe.split)
        return DatasetAssembler(self.completed(recipe))

    def probabilities(self, output: Any, convert: Probabilities) -> dict[str, Any]:
        if "classes" not in self.run.shared:
            self.run.shared["classes"] = predictions.classes_and_task(self.run.source("train"), self.module)
        classes, is_multilabel = self.run.shared["classes"]
        return convert.of_labels(output, classes) if is_multilabel else convert.of_classes(output, classes, "label")

    def input_columns(self, source: Any, names: Sequence[str], ids: Ids) -> pa.Table:
        return predictions.fields_of(source, names, ids)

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
    """Wraps a map-style dataset, adding splits, per-split transforms, and exact, repeatable and resumable epochs.

    A batch is what a DataLoader would return, or what ``collate_fn`` returns. Random numbers from ``torch``, ``numpy``
    and ``random`` inside the dataset are seeded for each sample.

    Args:
        data: Anything with ``__len__`` and ``__getitem__``: a torchvision or Hugging Face dataset, a map datapipe, a
            list, or your own. Or a ``DatasetDict``, or arrays as ``(X, y)``. Leave its random transforms out of it, and
            pass them as ``train_transforms``.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``.
            Dropped samples are in no split.

    Example:
        >>> dataset = torch.utils.data.TensorDataset(torch.randn(100, 8), torch.arange(100) % 2)
        >>> dm = DatasetDataModule(dataset, val=0.1, test=0.1, stratify=True, batch_size=16)
        >>> inputs, labels = next(iter(dm.val_dataloader()))
    """

    def __init__(self, data: Any, *, label_map: dict[Any, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(data, **kwargs)
        self._compose(DatasetKind, DatasetInspector, label_map=label_map)

    @property
    def classes(self) -> list[Any]:
        """The dataset's class names, or else its labels. Integer labels give every integer from 0 to the largest."""
        self._run.fitted()
        return classes_of(self._run.source("train"))

    @property
    def num_classes(self) -> int:
        """The number of `classes`."""
        return len(self.classes)
