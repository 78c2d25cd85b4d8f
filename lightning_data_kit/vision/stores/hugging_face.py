"""A ``Dataset`` or ``DatasetDict`` of Hugging Face's ``datasets``, which is never imported here."""

import os
import sys
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.vision.stores.cells import CellStore, holds_files, picture_columns
from lightning_data_kit.vision.stores.request import StoreRequest

_ORIGIN = "the Hugging Face dataset"
_MOST_COPIES = 0.1  # of held-out rows. Public datasets have a few images in two splits, which `check` reports
_SPLITS = {
    "train": ("train", "training"),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
    "predict": ("predict", "test", "testing"),
}


class DatasetStore(CellStore):
    """Takes the files from a dataset's Arrow table as they are, so that ``datasets`` decodes nothing."""

    def __init__(self, dataset: Any, request: StoreRequest) -> None:
        schema = dataset.features.arrow_schema
        pictures = picture_columns(schema, request, _ORIGIN)
        self._dataset = dataset.with_format("arrow")
        self._pictures = {role: dataset.with_format("arrow", columns=[name]) for role, name in pictures.items()}
        self._other_names = [field.name for field in schema if not holds_files(field.type)]
        dates = [os.stat(file["filename"]).st_mtime for file in dataset.cache_files]
        key = f"{dataset._fingerprint} {dates}"  # noqa: SLF001 - the name that `datasets` itself caches by
        super().__init__(request, key, len(dataset), pictures, dataset.features.to_dict(), folder="")

    @property
    def is_local(self) -> bool:
        return True

    def cell(self, index: int, role: str) -> Any:
        return self._pictures[role][int(index)].column(0)[0].as_py()

    def other_columns(self) -> pa.Table:
        return self._dataset.select_columns(self._other_names)[:] if self._other_names else pa.table({})

    def place(self, index: int) -> str:
        return _ORIGIN

    def origins(self) -> list[str]:
        """Return no files, since the parts of ``train_test_split`` share theirs."""
        return []

    def rows_among(self, ids: Ids, other: "DatasetStore", other_ids: Ids) -> list[str]:
        """Name those rows whose image another dataset has too, unless they are so few as to be its stray copies."""
        own = self.image_hashes[ids]
        _, firsts, counts = np.unique(own, return_index=True, return_counts=True)
        single = np.sort(firsts[counts == 1])  # an image that comes again and again is a blank
        shared = ids[single[np.isin(own[single], other.image_hashes[other_ids])]].tolist()
        return [f"row {index}" for index in shared] if len(shared) > _MOST_COPIES * len(ids) else []


def open_dataset(request: StoreRequest) -> DatasetStore | None:
    """Open a dataset, or that split of a ``DatasetDict`` which is being read."""
    dataset = request.data
    if _is(dataset, "IterableDataset") or _is(dataset, "IterableDatasetDict"):
        raise DataError(
            "A streaming dataset has no random access. Load it whole, or pass the URL of its Parquet files."
        )
    if isinstance(dataset, str | os.PathLike) and _is_saved(dataset):
        raise DataError(f"{dataset} is from save_to_disk. Pass datasets.load_from_disk({os.fspath(dataset)!r}).")
    if _is(dataset, "DatasetDict"):
        if (name := _name_of(dataset, request.split)) is None:
            raise DataError(f"The DatasetDict has no {request.split} split, only {list(dataset)}. Pass one of those.")
        used = {_name_of(dataset, split) for split in ("train", *labelled_splits(dataset))}
        if request.split == "train" and (others := [str(other) for other in dataset if other not in used]):
            request.notes.append(f"splits that have no labels or no usual name are not read: {', '.join(others)}")
        dataset = dataset[name]
    if not _is(dataset, "Dataset"):
        return None
    if dataset.format["type"] == "custom":
        raise DataError(
            "The dataset has a transform from set_transform or with_transform, which would not be run. Pass "
            "dataset.with_format(None), and give the transform as train_transforms or eval_transforms."
        )
    return DatasetStore(dataset, request)


def labelled_splits(data: Any) -> list[str]:
    """Return which of ``"val"`` and ``"test"`` a ``DatasetDict`` has, but for one whose labels are withheld."""
    if not _is(data, "DatasetDict") or (train := _name_of(data, "train")) is None:
        return []
    names = {split: _name_of(data, split) for split in ("val", "test")}
    return [split for split, name in names.items() if name and _filled(data[name]) >= _filled(data[train])]


def _filled(dataset: Any) -> set[str]:
    """Return the columns of files, objects and classes that hold anything in the first rows."""
    rows = dataset.with_format("arrow")[:64]
    nested = [field.name for field in rows.schema if pa.types.is_nested(field.type) or holds_files(field.type)]
    classes = [name for name, feature in dataset.features.items() if hasattr(feature, "int2str")]
    filled = {name for name in nested if any(_holds_anything(cell.as_py()) for cell in rows[name])}
    return filled | {name for name in classes if set(rows[name].to_pylist()) - {None, -1}}


def _holds_anything(value: Any) -> bool:
    return any(map(_holds_anything, value.values())) if isinstance(value, dict) else value not in (None, [])


def _is_saved(folder: Any) -> bool:
    """Tell a local folder that ``save_to_disk`` has written."""
    markers = ["dataset_dict.json"], ["dataset_info.json", "state.json"]
    return any(all(os.path.isfile(os.path.join(folder, name)) for name in names) for names in markers)


def _name_of(splits: Any, split: str) -> str | None:
    return next((name for name in _SPLITS[split] if name in splits), None)


def _is(data: Any, name: str) -> bool:
    return isinstance(data, getattr(sys.modules.get("datasets"), name, ()))
