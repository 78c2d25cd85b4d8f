"""One file for each `Store` of images. A new one defines a function that opens it, and is listed here."""

from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.stores.arrays import open_arrays
from lightning_data_kit.vision.stores.hugging_face import open_dataset
from lightning_data_kit.vision.stores.labeled_shards import open_labeled_shards
from lightning_data_kit.vision.stores.parquet import open_parquet
from lightning_data_kit.vision.stores.request import StoreRequest

__all__ = ["StoreRequest", "open_store"]

STORES = [open_arrays, open_dataset, open_parquet, open_labeled_shards]
"""Each returns ``None`` for data that is not its own."""


def open_store(request: StoreRequest) -> Store | None:
    """Open data that holds its own images, or return ``None`` if it is of no such kind."""
    return next((store for opener in STORES if (store := opener(request)) is not None), None)
