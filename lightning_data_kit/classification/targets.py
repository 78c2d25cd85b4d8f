"""What a set of images is labeled with, and the form in which a model gets that."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, first_few, some_of
from lightning_data_kit.labels.classes import ClassNumbers, found_classes, sorted_classes, unknown_advice
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.labels.spelling import missing_markers, spelled
from lightning_data_kit.order.hashing import digest, hash_names
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.order.splits import Labels
from lightning_data_kit.vision.samples import Sample

Task = Literal["classification", "multilabel", "regression"]


@dataclass
class ClassTargets:
    """Sample ``samples[i]`` has the label ``labels[codes[i]]``. The samples are in order.

    Attributes:
        listed: The classes in the order that the data gives them, if it does.
        are_folders: Whether those are only the names of folders, which may be two spellings of one class.
    """

    task: Task
    samples: Ids
    codes: Ids
    labels: list[str]
    listed: list[str] | None = None
    are_folders: bool = False

    @classmethod
    def of(cls, task: Task, samples: Ids, written: Any, listed: Sequence[str] | None = None) -> Self:
        """Take a label for each of these samples, which may recur and be in any order."""
        codes, distinct = pd.factorize(pd.Series(written))
        own = None if listed is None else list(dict.fromkeys(map(spelled, listed)))
        return cls(task, samples, codes, list(distinct), own).renamed(list(map(spelled, distinct)))

    def __getitem__(self, index: int) -> Any:
        """Return a sample's class, or for several labels a list of them."""
        start, stop = self.samples.searchsorted((index, index + 1)).tolist()
        own = [self.labels[code] for code in self.codes[start:stop].tolist()]
        return own if self.task == "multilabel" else next(iter(own), None)

    @property
    def for_splits(self) -> Labels:
        """What ``stratify=True`` and the samplers go by."""
        return Labels(self.samples, hash_names(self.labels)[self.codes])

    @property
    def fingerprint(self) -> str:
        """Changes with any label."""
        return digest(*self.for_splits)

    def counts(self) -> dict[str, int]:
        """Count the samples of each label, and of each listed class."""
        found = np.bincount(self.codes, minlength=len(self.labels)).tolist()
        return dict.fromkeys(self.listed or (), 0) | dict(zip(self.labels, found, strict=True))

    def mapped(self, label_map: LabelMap) -> Self:
        """Return the targets after ``label_map``. A sample whose labels are dropped has none."""
        mapped = self.renamed([label_map(label) for label in self.labels])
        if self.listed is None:
            return mapped
        given = label_map.kept(label for label in self.labels if label_map(label) != label)
        return replace(mapped, listed=list(dict.fromkeys([*label_map.origins(self.listed), *sorted_classes(given)])))

    def named(self, classes: Sequence[str]) -> Self:
        """Return the targets with a name in place of each class number, if the classes are names and not numbers."""
        if any(name.isdecimal() for name in classes):
            return self
        names = {str(number): name for number, name in enumerate(classes)}
        return self.renamed([names.get(label, label) for label in self.labels])

    def classes(self, names: Sequence[str], origin: str) -> list[str]:
        """Return the class list that these targets give, or name the images whose label is missing."""
        if self.listed is not None:
            if self.are_folders:
                found_classes(self.counts(), origin)
            return self.listed
        if markers := missing_markers(self.labels):
            advice = f"Fix these rows. {unknown_advice(markers)}"
            raise self._error(markers, names, f"{origin} has images without a label", advice)
        return found_classes(self.counts(), origin)

    def among(self, ids: Ids) -> Self:
        """Return the targets of only these samples, which keep their numbers."""
        kept = np.isin(self.samples, ids)
        used, codes = np.unique(self.codes[kept], return_inverse=True)
        return replace(self, samples=self.samples[kept], codes=codes, labels=[self.labels[code] for code in used])

    def check_known(self, classes: Sequence[str], names: Sequence[str], origin: str, can_list: bool = True) -> None:
        """Refuse labels that are not in a class list, which ``classes=`` cannot extend if it is a checkpoint's."""
        if unknown := [self.labels[code] for code in np.flatnonzero(ClassNumbers(classes)(self.labels) < 0)]:
            known = f"The {len(classes):,} classes are {some_of(list(map(repr, classes)), 10)}."
            if not can_list:
                known += " They are the checkpoint's. To train on more, load the model's weights alone."
            advice = f"{known} {unknown_advice(unknown, can_list, classes)}"
            raise self._error(unknown, names, f"{origin} has labels that are not classes", advice)

    def renamed(self, names: Sequence[str | None]) -> Self:
        """Give each label a name, or none to drop it, and keep each pair once."""
        codes, labels = pd.factorize(np.array(names, object))
        kept = codes[self.codes] >= 0
        width = max(len(labels), 1)
        samples, codes = np.divmod(np.unique(self.samples[kept] * width + codes[self.codes[kept]]), width)
        return replace(self, samples=samples, codes=codes, labels=labels.tolist())

    def _error(self, labels: list[str], names: Sequence[str], fault: str, advice: str) -> DataError:
        pairs = np.flatnonzero(np.isin(self.labels, labels)[self.codes])
        lines = (f"{names[int(self.samples[at])]}: {self.labels[self.codes[at]]!r}" for at in pairs)
        return DataError(f"{fault}:{first_few(lines, len(pairs))}\n{advice}")


@dataclass
class NumberTargets:
    """A row of regression targets for each sample, and the names of its columns."""

    values: NDArray[np.float32]
    columns: list[str]
    task: Task = "regression"

    def __getitem__(self, index: int) -> Any:
        return self.values[index].copy() if len(self.columns) > 1 else self.values[index, 0]

    @property
    def for_splits(self) -> NDArray[np.float32]:
        """What ``stratify=True`` and the samplers go by: the first target."""
        return self.values[:, 0]

    @property
    def fingerprint(self) -> str:
        """Changes with any value."""
        return digest(self.values)


Targets = ClassTargets | NumberTargets


class EncodeLabel:
    """Turns a sample's class names into a number or, for ``as_vector``, into a float32 with a 1 for each class."""

    def __init__(self, classes: Sequence[str], as_vector: bool) -> None:
        self._numbers, self._count, self._as_vector = ClassNumbers(classes), len(classes), as_vector

    def __call__(self, sample: Sample) -> Sample:
        if (label := sample.get("label")) is None:
            return sample
        numbers = self._numbers(label if isinstance(label, list) else [label])
        if not self._as_vector:
            return {**sample, "label": int(numbers[0])}
        vector = np.zeros(self._count, np.float32)
        vector[numbers] = 1
        return {**sample, "label": vector}
