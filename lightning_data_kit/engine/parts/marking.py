"""Tell each batch which parts its samples came from."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.utils._pytree import register_pytree_node

from lightning_data_kit.engine.loading.assembler import Loaded
from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.devices import all_to_device
from lightning_data_kit.engine.loading.recent_ids import ids_by_step
from lightning_data_kit.engine.parts.layout import Layout


class _Marked:
    """A list, tuple or dict of the user's own, with ``ids`` and ``parts``."""

    plain: type
    ids: torch.Tensor
    parts: torch.Tensor

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Any:
        """Return the batch on a device. Without this, Lightning and Accelerate would rebuild it unmarked."""
        return _marked(*all_to_device([self.plain(self), self.ids, self.parts], torch.device(device)))


class MarkedList(_Marked, list):
    plain = list


class MarkedTuple(_Marked, tuple):
    plain = tuple


class MarkedDict(_Marked, dict):
    plain = dict


_MARKED: dict[type, Any] = {list: MarkedList, tuple: MarkedTuple, dict: MarkedDict}

# torchvision's transforms, like all that walks a pytree, would pass over a container of an unknown class.
register_pytree_node(MarkedList, lambda batch: (list(batch), None), lambda items, _: list(items))
register_pytree_node(MarkedTuple, lambda batch: (list(batch), None), lambda items, _: tuple(items))
register_pytree_node(
    MarkedDict,
    lambda batch: (list(batch.values()), list(batch)),
    lambda items, keys: dict(zip(keys, items, strict=True)),
)


def marked(batches: Iterable[Any], loaded: Loaded, layout: Layout) -> Iterator[Any]:
    """Give a job's batches their ``parts``, if they are a `Batch`, a list, a tuple or a dict."""
    ids = None if loaded.ids is None else ids_by_step(loaded.ids, loaded.sizes)
    for step, batch in enumerate(batches):
        if isinstance(batch, Batch) and hasattr(batch, "ids"):
            batch.parts = layout.parts_of(batch.ids)
        yield _marked(batch, ids[step], layout.parts_of(ids[step])) if ids and type(batch) in _MARKED else batch


def unmarked(batch: Any) -> Any:
    """Return a batch as it was collated."""
    return batch.plain(batch) if isinstance(batch, _Marked) else batch


def marked_like(batch: Any, original: Any) -> Any:
    """Hand the ``ids`` and ``parts`` of a list, tuple or dict on to what a batch transform has made of it."""
    is_lost = isinstance(original, _Marked) and type(batch) in _MARKED
    return _marked(batch, original.ids, original.parts) if is_lost else batch


def keep_marks(precision: Any) -> None:
    """Have a Trainer's precision plugin, which rebuilds each container that it converts, keep the marks."""
    if "convert_input" not in vars(precision):
        precision.convert_input = functools.partial(_converted, precision)


def _converted(precision: Any, batch: Any) -> Any:
    return _with_marks(type(precision).convert_input(precision, batch), batch)


def _with_marks(batch: Any, original: Any) -> Any:
    """Mark a rebuilt batch again, or the batches in a step that combines several."""
    if batch is original or type(batch) is not type(original):
        return batch
    if isinstance(original, _Marked):
        vars(batch).update(vars(original))
    elif type(original) is dict:
        batch = {key: _with_marks(own, original.get(key)) for key, own in batch.items()}
    elif type(original) in (list, tuple):
        batch = type(original)(map(_with_marks, batch, original))
    return batch


def _marked(batch: Any, ids: torch.Tensor, parts: torch.Tensor) -> Any:
    batch = _MARKED[type(batch)](batch)
    batch.ids, batch.parts = ids, parts
    return batch
