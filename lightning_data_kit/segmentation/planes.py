"""Sources whose masks are not class numbers: a plane for each class, or values to regress on."""

from typing import Any

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.segmentation.drawn import DrawnSource
from lightning_data_kit.segmentation.float_masks import checked_planes
from lightning_data_kit.segmentation.masks import WHITE, MaskRules
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.no_data import with_nan
from lightning_data_kit.vision.rasterizing import paint
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.stored_values import stored_values
from lightning_data_kit.vision.tiff_reader import TIFF_MAGIC


class BinarySource(MaskSource):
    """Masks of two classes, unless the arguments say that they have more."""

    def change_rules(self, **changes: Any) -> None:
        changes["num_classes"] = changes.get("num_classes") or self.rules.num_classes or 2
        super().change_rules(**changes)


class PlanesSource(MaskSource):
    """Masks with a band or a page for each class, or of class numbers."""

    def change_rules(self, **changes: Any) -> None:
        super().change_rules(**changes)
        self.cache_key += " planes"

    def mask(self, index: int, extra: Any = None) -> Image:
        return self.decode_member(index, "mask", extra, self._classes)

    def stored_values(self, index: int, extra: Any = None) -> Image:
        """Return a sample's values, with its planes side by side."""
        if (planes := self.decode_member(index, "mask", extra, self._planes)) is None:
            return super().stored_values(index, extra)
        return np.nan_to_num(planes.reshape(len(planes), -1))

    def _planes(self, data: bytes) -> Image | None:
        """Return a file's planes, or ``None`` if it holds class numbers, as gray with or without alpha may."""
        if self.rules.palette or (values := stored_values(data)).ndim == 2:
            return None
        if data.startswith((NPY_MAGIC, *TIFF_MAGIC)):
            return values
        if values.shape[2] == 2:
            return None
        is_gray = (values[..., :3] == values[..., :1]).all()
        are_planes = values.shape[2] == self.rules.num_classes and np.isin(values, (0, WHITE)).all()
        return values if are_planes or not is_gray else None

    def _classes(self, data: bytes) -> Image:
        rules, count = self.rules, self.rules.num_classes or 0
        if (stored := self._planes(data)) is None:
            if rules.is_binary and count > 2:
                raise DataError(f"it is one plane of 0 and 255, but there are {count} classes")
            return rules.classes(data)
        stored = checked_planes(np.where(stored == WHITE, 1, stored) if rules.is_binary else stored, rules.ignore_index)
        if not rules.mask_map and stored.shape[2] == count:
            return stored
        classes = [dict(rules.mask_map).get(plane, plane) for plane in range(stored.shape[2])]
        if set(classes) - {rules.ignore_index} != set(range(count)):
            raise DataError(f"it has {len(classes)} planes, but there are {count} classes")
        planes = np.zeros((*stored.shape[:2], count), stored.dtype)
        for plane, number in enumerate(classes):
            if number != rules.ignore_index:
                planes[..., number] |= stored[..., plane] == 1
        planes[(stored == rules.ignore_index).any(axis=2)] = rules.ignore_index
        return planes


class DrawnPlanes(DrawnSource):
    """Paints each object on its class's own plane, so that objects may overlap."""

    def change_rules(self, **changes: Any) -> None:
        super().change_rules(**changes)
        self.cache_key += " planes"

    def mask(self, index: int, extra: Any = None) -> Image:
        ignored, window = self.rules.ignore_index, self.window(index, extra)
        shape = *window.size, self.rules.num_classes or int(self.numbers.max()) + 1
        planes = np.zeros(shape, np.uint8 if 0 <= ignored < 256 else np.int32)
        for runs, number in self.painted(index, window):
            if number == ignored:
                paint(planes[..., 0], runs, ignored)  # the background's plane, which nothing else is painted on
            elif number:
                paint(planes[..., number], runs, 1)
        return planes


class ValuesSource(MaskSource):
    """Images with values to regress on, which are NaN where there are none."""

    def __init__(self, store: Store, rules: MaskRules, no_data: int | None) -> None:
        self._no_data = no_data
        super().__init__(store, rules)

    def change_rules(self, **changes: Any) -> None:
        self.cache_key = f"{self.store.key} values but {self._no_data}"

    def mask(self, index: int, extra: Any = None) -> Image:
        return self.decode_member(index, "mask", extra, self._values)

    def _values(self, data: bytes) -> Image:
        return with_nan(stored_values(data, no_data_as_nan=True), self._no_data)
