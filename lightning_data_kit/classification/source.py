"""The images of any store, with their labels."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.classification.pipelines import Interpolation, resized_by_pillow
from lightning_data_kit.classification.targets import ClassTargets, Targets
from lightning_data_kit.engine.selection.sources import LazyColumns
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.shard_source import ShardSource


class LabeledImages(ShardSource):
    """A sample is a dict of ``image`` and, if there are targets, ``label``: a class name, a list of them, or numbers.

    Args:
        table: Further values of each sample, for ``group_by`` and the like.
        endings: What splits go by, if not the whole names.
    """

    def __init__(
        self, store: Store, targets: Targets | None, table: pa.Table | None = None, endings: list[str] | None = None
    ) -> None:
        super().__init__(store)
        self.targets, self._table, self._endings = targets, table, endings
        self._interpolation: Interpolation | None = None
        self.cache_slot, self.pixel_roles = store.slot, tuple(store.sizes)
        self.fingerprint = store.fingerprint + ("" if targets is None else targets.fingerprint)

    def with_targets(self, targets: Targets) -> Self:
        """Return the same images with their labels renamed."""
        changed = copy.copy(self)
        changed.targets = targets
        return changed

    def with_interpolation(self, interpolation: Interpolation) -> Self:
        """Return the same images, to be decoded whole and resized by Pillow."""
        changed = copy.copy(self)
        vars(changed).update(_interpolation=interpolation)
        changed.cache_key, changed.cache_slot = self.cache_key + interpolation, self.cache_slot + interpolation
        return changed

    @property
    def labels(self) -> Any:
        """What ``stratify=True`` and ``sampler="balanced"`` go by."""
        return None if self.targets is None else self.targets.for_splits

    @property
    def split_names(self) -> Sequence[str]:
        """The names that splits go by."""
        return self._endings or self.names

    @property
    def columns(self) -> Mapping[str, Any]:
        """The store's columns and the table's."""
        if (table := self._table) is None:
            return self.store.columns
        own = self.store.columns
        names = dict.fromkeys([*own, *table.column_names])
        return LazyColumns(
            names, lambda name: own[name] if name in own else table[name].to_pandas(integer_object_nulls=True)
        )

    def dropped(self) -> NDArray[np.bool_]:
        """Tell which samples have lost their one class to ``label_map``."""
        if not isinstance(self.targets, ClassTargets) or self.targets.task == "multilabel":
            return np.zeros(len(self), bool)
        return np.bincount(self.targets.samples, minlength=len(self)) == 0

    def member(self, index: int, role: str, extra: Any = None) -> bytes:
        """Read an image by `Store.read_image`, which notices if the labels in a shard have changed."""
        read_ahead = extra and extra.get((index, role))
        return read_ahead or self.store.read_image(index) or super().member(index, role)

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        if not (self._interpolation and wanted):
            return super().pixels(index, wanted, extra)
        whole = super().pixels(index, None, extra)
        return whole._replace(image=resized_by_pillow(whole.image, wanted(whole.size), self._interpolation))

    def fields(self, index: int, extra: Any = None) -> Sample:
        return {} if self.targets is None else {"label": self.targets[index]}
