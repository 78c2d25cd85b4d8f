"""Tell each batch which parts its samples came from."""

from collections.abc import Iterable, Iterator
from typing import Any, Self

import torch
from lightning_utilities import apply_to_collection

from lightning_data_kit.engine.loading.assembler import Loaded
from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.recent_ids import ids_by_step
from lightning_data_kit.engine.parts.layout import Layout


class CollatedBatch(Batch):
    """A list, tuple or dict of the user's own, with ``ids`` and ``parts``. It unpacks and indexes as that does.

    It is no subclass of theirs, because Lightning and DDP rebuild such containers without their attributes.

    Attributes:
        collated: The list, tuple or dict.
    """

    def __init__(self, collated: Any, ids: torch.Tensor, parts: torch.Tensor) -> None:
        self.collated, self.ids, self.parts = collated, ids, parts

    def __iter__(self) -> Iterator[Any]:
        return iter(self.collated)

    def __len__(self) -> int:
        return len(self.collated)

    def __getitem__(self, key: Any) -> Any:
        return self.collated[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        self.collated[key] = value

    def __getattr__(self, name: str) -> Any:
        if name == "collated" or name.startswith("_"):  # as while it is copied
            raise AttributeError(name)
        return getattr(self.collated, name)

    def cast(self, dtype: torch.dtype) -> Self:
        """Convert every floating-point tensor, as Lightning does with a plain batch."""

        def converted(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.to(dtype) if tensor.is_floating_point() else tensor

        return self.replace(collated=apply_to_collection(self.collated, torch.Tensor, converted))


def marked(batches: Iterable[Any], loaded: Loaded, layout: Layout) -> Iterator[Any]:
    """Give a job's batches their ``parts``, if they are a `Batch`, a list, a tuple or a dict."""
    ids = None if loaded.ids is None else ids_by_step(loaded.ids, loaded.sizes)
    for step, batch in enumerate(batches):
        if isinstance(batch, Batch) and hasattr(batch, "ids"):
            batch.parts = layout.parts_of(batch.ids)
        yield CollatedBatch(batch, ids[step], layout.parts_of(ids[step])) if ids and _is_plain(batch) else batch


def unmarked(batch: Any) -> Any:
    """Return a batch as it was collated."""
    return batch.collated if isinstance(batch, CollatedBatch) else batch


def marked_like(batch: Any, original: Any) -> Any:
    """Hand a `CollatedBatch`'s ``ids`` and ``parts`` on to what a batch transform has made of it."""
    return original.replace(collated=batch) if isinstance(original, CollatedBatch) and _is_plain(batch) else batch


def _is_plain(batch: Any) -> bool:
    return type(batch) in (list, tuple, dict)
