"""A map-style dataset as a source: its names, labels and columns, found where datasets keep them."""

import contextlib
import copy
import functools
import os
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import ConcatDataset, Dataset, IterableDataset, Subset, TensorDataset

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.selection.probes import each_digest
from lightning_data_kit.engine.selection.sources import LazyColumns
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.dataset.cuda_watch import CudaWatch
from lightning_data_kit.generic.draws import Draws
from lightning_data_kit.order.hashing import derive

_FINGERPRINTED = 4
_SEEDS_TRIED = 3
_LABEL_ATTRIBUTES = ("targets", "labels", "_labels")
LABEL_FIELDS = ("label", "labels", "target")


class ArrayPair:
    """The rows of ``X`` and ``y`` as a dataset. Each sample is a copy, which a transform may write to."""

    def __init__(self, inputs: Any, targets: Any) -> None:
        self.inputs, self.targets = inputs, targets

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        rows = self.inputs[index], self.targets[index]
        return tuple(row.clone() if isinstance(row, torch.Tensor) else copy.copy(row) for row in rows)


class DatasetSource:
    """The `Source` over a dataset. Whatever needs samples to be read is computed lazily."""

    def __init__(self, dataset: Any) -> None:
        is_sized = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
        if isinstance(dataset, IterableDataset | str | bytes | pd.DataFrame) or not is_sized:
            raise DataError(
                f"{shown(dataset)} is not a map-style dataset, with __len__ and __getitem__. For an iterable use "
                "StreamDataModule, and for a table TabularDataModule."
            )
        if isinstance(dataset, Mapping) and 0 not in dataset:
            raise DataError(f"The dataset is a mapping of {list(dataset)[:5]}. Pass one of its members.")
        self.dataset = dataset
        self._random: dict[tuple[int, ...], int | None] = {}

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.dataset[index]

    @functools.cached_property
    def draws(self) -> Draws:
        """What seeds the dataset's code."""
        return Draws(_nested(self.dataset))

    @functools.cached_property
    def fingerprint(self) -> str:
        """A digest of the length and of a few samples, unless they hold randomness that cannot be seeded."""
        ids = np.linspace(0, len(self) - 1, _FINGERPRINTED).astype(int).tolist()
        digests = self._digests(ids, 0)
        return content_digest([len(self), digests if digests == self._digests(ids, 0) else None])

    def first_random(self, ids: list[int]) -> int | None:
        """Return the first of these samples that changes with the seed."""
        if tuple(ids) not in self._random:
            first, *others = (self._digests(ids, derive("trial", number)) for number in range(_SEEDS_TRIED))
            changed = (index for index in ids if any(other[index] != first[index] for other in others))
            self._random[tuple(ids)] = next(changed, None)
        return self._random[tuple(ids)]

    def _digests(self, ids: list[int], key: int) -> dict[int, str | None]:
        """Fingerprint samples as they are under one seed."""
        distinct = list(dict.fromkeys(ids))
        with self.isolated(key):
            return dict(zip(distinct, each_digest(self.dataset, distinct), strict=True))

    def sample_digests(self, ids: Iterable[int]) -> Generator[str | None, None, None]:
        """Fingerprint samples by their names, or else by reading them."""
        with self.isolated():
            yield from each_digest(self.dataset if self.names is None else self.names, ids)

    @functools.cached_property
    def names(self) -> Any:
        """The dataset's own ``names``, or an ImageFolder's files below its root."""
        return _gathered(self.dataset, _names)

    @functools.cached_property
    def groups(self) -> Any:
        """Which samples a Subset repeats, if any, so that the copies stay in one split."""
        base, ids = unwrapped(self.dataset)
        return ids % len(base) if ids is not None and len(pd.unique(ids)) < len(ids) else None

    @functools.cached_property
    def labels(self) -> Any:
        """The labels that the dataset lists, or else each sample's second item or label field."""
        if (listed := _gathered(self.dataset, _labels)) is not None:
            return listed
        fields = [name for name in LABEL_FIELDS if name in self.columns]
        is_tuple = isinstance(self._first, tuple | list) and len(self._first) > 1
        return self.column(fields[0] if fields else 1) if fields or is_tuple else None

    @functools.cached_property
    def classes(self) -> list[Any] | None:
        """The class names that the dataset lists, if it does."""
        for dataset in _nested(self.dataset):
            features = getattr(dataset, "features", None)
            labels = [features[name] for name in LABEL_FIELDS if isinstance(features, Mapping) and name in features]
            found = getattr(labels[0], "names", None) if labels else getattr(dataset, "classes", None)
            if found is not None:
                return list(found)
        return None

    @property
    def columns(self) -> Mapping[str, Any]:
        """The fields of samples that are dicts."""
        names = getattr(unwrapped(self.dataset)[0], "column_names", None)
        return LazyColumns(names or (list(self._first) if isinstance(self._first, Mapping) else []), self._rows_of)

    def _rows_of(self, field: str) -> Any:
        return list(values) if (values := self.column(field)).ndim > 1 else values

    def column(self, field: str | int) -> Any:
        """Return one field of every sample, without reading them all where the dataset is a table."""
        if (stored := _gathered(self.dataset, functools.partial(_column, field))) is not None:
            return stored
        with self.isolated():
            return _plain([self.dataset[index][field] for index in range(len(self))])

    @functools.cached_property
    def _first(self) -> Any:
        with self.isolated():
            return self.dataset[0]

    @functools.cached_property
    def uses_cuda(self) -> bool:
        """Whether reading a sample touches a CUDA tensor, which a forked worker cannot do."""
        if not torch.cuda.is_initialized():
            return False
        watch = CudaWatch()
        with contextlib.suppress(Exception), self.isolated(), watch:  # the loader will name the sample, or skip it
            watch.note(self.dataset[0])
        return watch.has_seen_cuda

    @contextlib.contextmanager
    def isolated(self, key: int = 0) -> Iterator[None]:
        """Read in this process, seeded. Then restore the attributes, so that workers inherit no open file."""
        before = [(vars(dataset), dict(vars(dataset))) for dataset in _nested(self.dataset)]
        try:
            with self.draws.isolated():
                self.draws.seed_all(key)
                yield
        finally:
            for attributes, saved in before:
                attributes.clear()
                attributes.update(saved)


def unwrapped(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Return the dataset under any Subsets, and each sample's number in it if there are Subsets."""
    if type(dataset) is not Subset:
        return dataset, None
    base, ids = unwrapped(dataset.dataset)
    chosen = np.asarray(dataset.indices, np.int64)
    return base, chosen if ids is None else ids[chosen]


def _nested(dataset: Any, outer: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield a dataset and those that it wraps."""
    if hasattr(dataset, "__dict__") and id(dataset) not in outer:
        yield dataset
        for value in list(vars(dataset).values()):
            is_list = isinstance(value, list | tuple) and value and isinstance(value[0], Dataset)
            for inner in value if is_list else [value]:
                if isinstance(inner, Dataset) or _is_table(inner):
                    yield from _nested(inner, (*outer, id(dataset)))


def _gathered(dataset: Any, find: Callable[[Any], Any]) -> np.ndarray | None:
    """Find a value for each sample, through Subsets and ConcatDatasets."""
    base, ids = unwrapped(dataset)
    if type(base) is ConcatDataset:
        parts = [_gathered(member, find) for member in base.datasets]
        values = None if any(part is None for part in parts) else _plain([v for part in parts for v in part])  # type: ignore[union-attr]
    else:
        values = find(base)
        values = _plain(values) if _lists_each_sample(values, base) else None
    return values if values is None or ids is None else values[ids]


def _lists_each_sample(values: Any, dataset: Any) -> bool:
    return isinstance(values, list | tuple | np.ndarray | torch.Tensor | pd.Series) and len(values) == len(dataset)


def _plain(values: Iterable[Any]) -> np.ndarray:
    if isinstance(values, list | tuple):
        plain = [value.tolist() if hasattr(value, "tolist") else value for value in values]
        return pd.Series(plain).to_numpy()
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _is_table(dataset: Any) -> bool:
    """Recognize a Hugging Face dataset."""
    return hasattr(type(dataset), "column_names") and hasattr(type(dataset), "with_format")


def stored_column(dataset: Any, field: str | int) -> Any:
    """Return a column of a Hugging Face dataset as an Arrow array, or ``None`` if it is no such thing."""
    if not _is_table(dataset) or field not in dataset.column_names:
        return None
    return dataset.select_columns(field).with_format("arrow")[:][field]


def _column(field: str | int, dataset: Any) -> Any:
    return None if (column := stored_column(dataset, field)) is None else column.to_pylist()


def _labels(dataset: Any) -> Any:
    if type(dataset) is TensorDataset and len(dataset.tensors) > 1:
        return dataset.tensors[1]
    listed = (getattr(dataset, name, None) for name in _LABEL_ATTRIBUTES)
    return next((values for values in listed if _lists_each_sample(values, dataset)), None)


def _names(dataset: Any) -> Any:
    if hasattr(dataset, "class_to_idx") and hasattr(dataset, "samples") and hasattr(dataset, "root"):
        start = len(os.path.join(os.path.expanduser(dataset.root), ""))
        return [os.fspath(path)[start:].replace(os.sep, "/") for path, _ in dataset.samples]
    return getattr(dataset, "names", None)
