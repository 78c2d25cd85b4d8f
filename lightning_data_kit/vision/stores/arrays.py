"""Images that are the rows of an array ``X``, with labels or masks in ``y``."""

import hashlib
import io
from typing import Any

import numpy as np
import PIL.Image
import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables import frames
from lightning_data_kit.vision.stores.cells import CellStore
from lightning_data_kit.vision.stores.request import StoreRequest

_CHANNELS = (1, 3)


class ArrayStore(CellStore):
    """Gives each row as an uncompressed PNG, so that it is treated exactly as a file with those pixels is."""

    def __init__(self, images: Any, targets: Any, request: StoreRequest) -> None:
        self._pictures, self._labels = {"image": _channels_last(np.asarray(images))}, pa.table({})
        if targets is not None and len(targets) != len(images):
            raise DataError(f"X has {len(images):,} rows, but y has {len(targets):,}.")
        if targets is not None and "mask" in request.pictures:
            self._pictures["mask"] = _masks(np.asarray(targets))
        elif targets is not None:
            self._labels = frames.target_columns(targets)
        state = hashlib.sha256()
        for values in self._pictures.values():
            state.update(repr(values.shape).encode())
            for row in values:
                state.update(row.tobytes())
        super().__init__(request, state.hexdigest(), len(images), {role: role for role in self._pictures}, {}, None)

    @property
    def is_local(self) -> bool:
        return True

    @property
    def fingerprint(self) -> str:
        return self.key  # the files' sizes are all the same

    @property
    def catalog_key(self) -> None:
        return None  # the key leaves out the labels

    def cell(self, index: int, role: str) -> bytes | None:
        if role not in self._pictures:
            return None
        PIL.Image.fromarray(self._pictures[role][index]).save(file := io.BytesIO(), "PNG", compress_level=0)
        return file.getvalue()

    def other_columns(self) -> pa.Table:
        return self._labels

    def place(self, index: int) -> str:
        return "the array"

    def origins(self) -> list[str]:
        return []


def open_arrays(request: StoreRequest) -> ArrayStore | None:
    """Open ``(X, y)``, or ``X`` alone."""
    images, targets = request.data if frames.is_pair(request.data) else (request.data, None)
    return ArrayStore(images, targets, request) if getattr(images, "ndim", 0) > 2 else None


def _channels_last(images: np.ndarray) -> np.ndarray:
    if images.ndim == 4 and images.shape[3] not in _CHANNELS:
        images = np.moveaxis(images, 1, 3)
    if images.dtype != np.uint8 or images.ndim > 4 or (images.ndim == 4 and images.shape[3] not in _CHANNELS):
        raise DataError(
            "Images in an array must be uint8, as [N, H, W] or with 1 or 3 channels first or last. For other values "
            "use DatasetDataModule."
        )
    return images[..., 0] if images.shape[3:] == (1,) else images


def _masks(masks: np.ndarray) -> np.ndarray:
    if masks.ndim != 3 or masks.dtype.kind not in "iub" or masks.min() < 0 or masks.max() > 255:
        raise DataError("Masks in an array must be class numbers from 0 to 255, as [N, H, W].")
    return masks.astype(np.uint8, copy=False)
