"""A ``Dataset`` or ``DatasetDict`` of Hugging Face's ``datasets``, which is never imported here."""

import os
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.engine.dataset_dict import split_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables.frames import hugging_face_rows, is_instance
from lightning_data_kit.storage.versions import version_of
from lightning_data_kit.vision.stores.cells import CellStore, holds_files, picture_columns
from lightning_data_kit.vision.stores.request import StoreRequest

_ORIGIN = "the Hugging Face dataset"
_MOST_COPIES = 0.1  # of held-out rows. Public datasets have a few images in two splits, which `check` reports


class DatasetStore(CellStore):
    """Takes the files from a dataset's Arrow table as they are, so that ``datasets`` decodes nothing."""

    def __init__(self, dataset: Any, request: StoreRequest) -> None:
        self._dataset, schema = hugging_face_rows(dataset), dataset.features.arrow_schema
        pictures = picture_columns(schema, request, _ORIGIN)
        self._pictures = {role: dataset.with_format("arrow", columns=[name]) for role, name in pictures.items()}
        self._other_names = [field.name for field in schema if not holds_files(field.type)]
        versions = [version_of(os.stat(file["filename"])) for file in dataset.cache_files]
        key = f"{dataset._fingerprint} {versions}"  # noqa: SLF001 - the name that `datasets` itself caches by
        super().__init__(request, key, len(dataset), pictures, dataset.features.to_dict(), folder="")

    @property
    def is_local(self) -> bool:
        return True

    @property
    def catalog_key(self) -> str | None:
        return self.key if self._dataset.cache_files else None  # `map` may give other labels the same fingerprint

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
    if is_instance(dataset, "datasets", "IterableDataset", "IterableDatasetDict"):
        raise DataError(
            "A streaming dataset has no random access. Load it whole, or pass the URL of its Parquet files."
        )
    if isinstance(dataset, str | os.PathLike) and _is_saved(dataset):
        raise DataError(f"{dataset} is from save_to_disk. Pass datasets.load_from_disk({os.fspath(dataset)!r}).")
    dataset = split_of(dataset, request.split)
    return DatasetStore(dataset, request) if is_instance(dataset, "datasets", "Dataset") else None


def _is_saved(folder: Any) -> bool:
    """Tell a local folder that ``save_to_disk`` has written."""
    markers = ["dataset_dict.json"], ["dataset_info.json", "state.json"]
    return any(all(os.path.isfile(os.path.join(folder, name)) for name in names) for names in markers)
