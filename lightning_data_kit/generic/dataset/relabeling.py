"""A map-style dataset whose labels have gone through ``label_map``."""

import copy
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import Dataset

from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.dataset.source import LABEL_FIELDS, DatasetSource
from lightning_data_kit.labels.classes import ClassNumbers, as_values, unknown_advice
from lightning_data_kit.labels.mapping import LabelMap


def classes_of(source: DatasetSource) -> list[Any]:
    """Return the class names that a dataset lists, or else the labels in it: all from 0 up, if they are numbers."""
    if source.classes is not None:
        return list(source.classes)
    if source.labels is None or source.labels.dtype.kind == "f":
        raise DataError("The dataset lists no classes, and its samples have no class labels.")
    labels = pd.Series(list(source.labels)).explode().dropna().infer_objects()
    return list(range(labels.max() + 1)) if pd.api.types.is_integer_dtype(labels) else sorted(labels.unique())


class RelabeledSource(DatasetSource):
    """A dataset with new classes. A label that was a number becomes its class's number, and a name its class's name.

    Args:
        original: The dataset as it was given.
        training: The training dataset as it was given, whose classes decide the numbers of every split.

    Attributes:
        label_map: With names in place of class numbers.
        label_counts: How many samples each class had.
        dropped: Whether each sample is left out.
    """

    def __init__(self, original: DatasetSource, training: DatasetSource, label_map: LabelMap) -> None:
        self.original, own = original, original.labels
        if own is None or own.ndim != 1 or pd.api.types.infer_dtype(own) not in ("integer", "string"):
            raise DataError("label_map needs one class for each sample of the dataset: a whole number or a name.")
        codes, distinct = pd.factorize(own)
        listed, are_numbers = list(map(str, classes_of(training))), not isinstance(own[0], str)
        names = dict(enumerate(original.classes or listed)) if are_numbers else {}
        before = [str(names.get(label, label)) for label in distinct.tolist()]
        self.label_map = label_map.by_name(listed) if are_numbers else label_map
        self.label_counts = Counter(dict.fromkeys(listed, 0))
        for name, count in zip(before, np.bincount(codes).tolist(), strict=True):
            self.label_counts[name] += count
        after, classes = list(map(self.label_map, before)), list(self.label_map.origins(listed))
        numbers = ClassNumbers(classes)(after)
        if are_numbers and (unknown := {after[at] for at in np.flatnonzero(numbers < 0)} - {None}):
            raise DataError(f"The dataset has labels outside its classes. {unknown_advice(unknown, can_list=False)}")
        self.classes = as_values(classes) if are_numbers and training.classes is None else classes
        self.labels = (numbers if are_numbers else np.array([name or "" for name in after], object))[codes]
        self.dropped = np.array([name is None for name in after])[codes]
        super().__init__(_Relabeled(original.dataset, own, self.labels))
        self.draws, self.names, self.groups = original.draws, original.names, original.groups

    @property
    def columns(self) -> Mapping[str, Any]:
        return self.original.columns

    def isolated(self, key: int = 0) -> Any:
        return self.original.isolated(key)


class _Relabeled(Dataset):
    def __init__(self, dataset: Any, before: np.ndarray, after: np.ndarray) -> None:
        self.dataset, self._before, self._after = dataset, before, after

    def __len__(self) -> int:
        return len(self._after)

    def __getitem__(self, index: int) -> Any:
        sample = self.dataset[index]
        relabeled = functools.partial(self._label, index)
        if isinstance(sample, Mapping) and (field := next((it for it in LABEL_FIELDS if it in sample), None)):
            changed: Any = copy.copy(sample)
            changed[field] = relabeled(sample[field])
            return changed
        if isinstance(sample, tuple | list) and len(sample) > 1:
            items: Sequence[Any] = [sample[0], relabeled(sample[1]), *sample[2:]]
            return getattr(sample, "_make", type(sample))(items)
        raise DataError(f"label_map finds no label in it: neither a second item nor one of the fields {LABEL_FIELDS}.")

    def _label(self, index: int, own: Any) -> Any:
        if np.ndim(own) or own != self._before.item(index):
            raise DataError(
                f"its label is {own!r}, but the dataset lists {self._before.item(index)!r}. With label_map, leave out "
                "the dataset's target_transform."
            )
        label = self._after.item(index)
        return torch.tensor(label) if isinstance(own, torch.Tensor) else label
