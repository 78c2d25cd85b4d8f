"""The contract for a store: where the files of some samples lie, whatever the task that they are for.

To add one, subclass `Store` in a new file of ``vision/stores/``, give that file a function that takes a `StoreRequest`
and returns the store or ``None``, and list the function in ``vision/stores/__init__.py``.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.order.orders import Order, shuffled
from lightning_data_kit.storage.ranged import RangedFile


class Catalog(NamedTuple):
    """What a store knows of all its samples without decoding an image.

    Attributes:
        headers: Each image's upright height and width and its EXIF orientation, or zeros if it cannot be read.
        records: Each sample's labels as JSON values, or ``None``. They can be gone through once.
        class_names: For a field of the records that holds class numbers, their names.
        metadata: What the writer said about the whole set.
    """

    headers: NDArray[np.int32]
    records: Iterable[Any]
    class_names: Mapping[str, Sequence[str]]
    metadata: Mapping[str, Any]


class Store(ABC):
    """Bytes by sample and role, such as ``"image"`` or ``"mask"``. A store holds no file open, and must pickle.

    Attributes:
        key: Changes whenever any of its bytes may have. Caches go by it.
        sizes: By role, the number of bytes that each sample has, or -1 for none.
    """

    key: str
    sizes: Mapping[str, NDArray[np.integer]]

    @property
    @abstractmethod
    def names(self) -> Sequence[str]:
        """A distinct name for each sample."""

    @property
    @abstractmethod
    def fingerprint(self) -> str:
        """Changes with the samples, and not with where they are."""

    @property
    @abstractmethod
    def is_local(self) -> bool:
        """Whether reading asks no server."""

    @abstractmethod
    def read(self, index: int, role: str) -> bytes | None:
        """Return a sample's bytes in a role, or ``None`` if it has none."""

    @abstractmethod
    def place(self, index: int) -> str:
        """Say where a sample lies, for a message."""

    @abstractmethod
    def origins(self) -> list[str]:
        """Return one spelling for each file that it reads, by which two splits are found to overlap."""

    @property
    def slot(self) -> str:
        """Names the files whatever their state, so that a cache of an earlier state is removed."""
        return self.key

    @property
    def columns(self) -> Mapping[str, Any]:
        """A value for each sample under each name, for ``group_by`` and the like."""
        return {}

    def shuffled(self, ids: Order, batch_size: int, key: int) -> Order:
        """Return some ids in a random order that is cheap to read. It must not depend on the machine or the ranks."""
        return shuffled(ids, key)

    def ranged(self, index: int, role: str) -> RangedFile | None:
        """Return a sample's file in a role, if it has one of which parts can be read without the rest."""
        return None

    def read_image(self, index: int) -> bytes | None:
        """Return the image of a sample whose labels were taken from the `catalog`. A store may check them here."""
        return self.read(index, "image")

    def values(self, index: int) -> dict[str, Any]:
        """Return those of a sample's roles that are plain values, and so have no `sizes`."""
        return {}

    @property
    def catalog_key(self) -> str | None:
        """Changes whenever the `catalog` may have, or is ``None`` if that is unknown."""
        return self.key

    def catalog(self) -> Catalog:
        """Return the image sizes and labels, if it holds labels. Only the first call on a machine may read it all."""
        raise NotImplementedError
