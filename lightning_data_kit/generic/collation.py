"""torch's default collation, with large tensors stacked into memory that is used again."""

import math
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from PIL.Image import Image
from torch.utils.data._utils.collate import collate, collate_tensor_fn, default_collate_fn_map

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.engine.loading.pinning import as_tensor
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError

_LARGE = 1 << 16  # bytes


class Stacker:
    """Collates as ``default_collate`` does.

    Args:
        memory: Where large tensors are stacked: in a worker the job's arena, and else the loader's pool.
    """

    def __init__(self, memory: Arena | BufferPool) -> None:
        self._memory = memory
        own: Any = {torch.Tensor: self._tensors, np.ndarray: self._arrays, int: _integers, Image: _refuse_images}
        self._ways = {**default_collate_fn_map, **own}

    def samples(self, samples: list[Any]) -> Any:
        """Return these samples as a batch."""
        try:
            if set(map(type, samples)) == {tuple}:  # the usual case, without torch's loop over the samples
                return list(map(self._column, zip(*samples, strict=True)))
            return collate(samples, collate_fn_map=self._ways)
        except (RuntimeError, TypeError, KeyError, ValueError) as error:
            raise DataError(
                f"The samples cannot be stacked into a batch ({error}). Give them one type and shape, in both "
                "train_transforms and eval_transforms, or pass collate_fn."
            ) from error

    def rows(self, ids: NDArray[np.int64], tensors: Iterable[torch.Tensor]) -> list[Any]:
        """Return these rows of each tensor, as stacking them one by one would."""
        rows = torch.from_numpy(ids)
        return [self._rows(rows if tensor.is_cpu else to_device(ids, tensor.device), tensor) for tensor in tensors]

    def _column(self, values: tuple[Any, ...]) -> Any:
        return self._ways.get(type(values[0]), collate)(values, collate_fn_map=self._ways)

    def _rows(self, ids: torch.Tensor, tensor: torch.Tensor) -> Any:
        return self._made(lambda out: torch.index_select(tensor, 0, ids, out=out), tensor, len(ids), tensor.shape[1:])

    def _tensors(self, batch: list[torch.Tensor], **_: Any) -> Any:
        first = batch[0]
        if first.is_nested or first.layout != torch.strided:
            return collate_tensor_fn(batch)
        if type(first) is not torch.Tensor or first.nbytes * len(batch) < _LARGE or len({t.dtype for t in batch}) > 1:
            return torch.stack(batch)
        return self._made(lambda out: torch.stack(batch, out=out), first, len(batch), first.shape)

    def _arrays(self, batch: list[NDArray], **_: Any) -> Any:
        if batch[0].nbytes * len(batch) < _LARGE:
            return torch.from_numpy(np.array(batch))
        return self._tensors([torch.from_numpy(np.require(array, requirements=("C", "W"))) for array in batch])

    def _made(self, write: Callable[[Any], torch.Tensor], like: torch.Tensor, count: int, each: torch.Size) -> Any:
        shape = (count, *each)
        size = math.prod(shape) * like.itemsize
        if size < _LARGE or not like.is_cpu or like.requires_grad or like.is_quantized:
            return write(None)
        return write(as_tensor(self._memory.empty((size,), np.uint8)).view(like.dtype).view(shape))


def _integers(batch: list[int], **_: Any) -> torch.Tensor:
    values = np.array(batch)  # twice as fast as torch.tensor
    return torch.from_numpy(values) if values.dtype == np.int64 else torch.tensor(batch)


def _refuse_images(*_: Any, **__: Any) -> None:
    raise ValueError("they hold Pillow images, which a last transform such as ToTensor() would convert")
