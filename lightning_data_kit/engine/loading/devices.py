"""Get batches onto a GPU while the step before them runs."""

import functools
from abc import ABCMeta
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from lightning_utilities import apply_to_collection
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.pinning import as_tensor, may_pin

T = TypeVar("T")

_WITHOUT_TENSORS = frozenset({type(None), bool, int, float, str, bytes, np.ndarray})


def to_device(array: NDArray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return an array as a tensor on a device: on the CPU without a copy, on CUDA without waiting for it."""
    tensor = as_tensor(array) if isinstance(array, np.ndarray) else torch.as_tensor(array, device="cpu")
    if (kind := device.type) == "cuda":
        return pinned_tensor(tensor).to(device, non_blocking=True)
    return tensor if kind == "cpu" else tensor.to(device)


def each_to_device(arrays: Sequence[Any], like: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Give arrays or tensors the device and type of others. Arrays of one row shape cross in one transfer."""
    are_rows = all(isinstance(array, np.ndarray) and array.ndim for array in arrays)
    if are_rows and len({(array.shape[1:], own.dtype) for array, own in zip(arrays, like, strict=True)}) == 1:
        joined = torch.from_numpy(np.concatenate(arrays)).to(like[0].dtype)
        return to_device(joined, like[0].device).split([len(array) for array in arrays])
    return [torch.as_tensor(array).to(own) for array, own in zip(arrays, like, strict=True)]


def each_to_host(tensors: Sequence[torch.Tensor]) -> Sequence[torch.Tensor]:
    """Return tensors of one device on the CPU, in one transfer: each waits for all that the device has queued."""
    if all(tensor.is_cpu for tensor in tensors) or len({(own.device, own.dtype) for own in tensors}) > 1:
        return [tensor.cpu() for tensor in tensors]
    pieces = torch.cat([tensor.reshape(-1) for tensor in tensors]).cpu().split([own.numel() for own in tensors])
    return [piece.view(tensor.shape) for piece, tensor in zip(pieces, tensors, strict=True)]


def are_on(values: Iterable[Any], device: torch.device) -> bool:
    """Tell, quickly, whether these values are known to hold no tensor of another device."""
    for value in values:
        kind = type(value)
        if kind is torch.Tensor:
            if value.device != device:
                return False
        elif kind in (dict, list, tuple):
            if not are_on(value.values() if kind is dict else value, device):
                return False
        elif kind not in _WITHOUT_TENSORS:
            return False
    return True


def all_to_device(collection: Any, device: torch.device) -> Any:
    """Move a collection's tensors to a device. From unpinned memory, CUDA may first wait for the running step."""
    return moved(pinned(collection) if device.type == "cuda" else collection, device)


class _MovesItself(metaclass=ABCMeta):  # noqa: B024
    """Anything with a ``to`` method. Lightning calls that, where it would rebuild any other container."""

    @classmethod
    def __subclasshook__(cls, other: type) -> bool:
        return callable(getattr(other, "to", None))


def moved(collection: Any, device: torch.device | str) -> Any:
    """Return a collection with all that has a ``to`` method on a device, as Lightning moves a batch."""
    device = torch.device(device)

    def move(item: Any) -> Any:
        is_queued = isinstance(item, torch.Tensor) and device.type not in ("cpu", "mps")
        result = item.to(device, non_blocking=True) if is_queued else item.to(device)
        return item if result is None else result

    return apply_to_collection(collection, _MovesItself, move)


def pinned(batch: T) -> T:
    """Return a batch of the user's own form in pinned memory, from which Lightning moves it without waiting."""

    def pin(item: Any) -> Any:
        return pinned_tensor(item) if type(item) is torch.Tensor else item

    result: T = apply_to_collection(batch, _MovesItself, pin, allow_frozen=True)
    return result


def pinned_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor in pinned memory, unless it is too large, or torch cannot pin it, as with an expanded one."""
    is_plain = tensor.is_cpu and tensor.layout == torch.strided and not tensor.is_nested
    if not is_plain or any(size > 1 and not step for size, step in zip(tensor.shape, tensor.stride(), strict=True)):
        return tensor
    return tensor.pin_memory() if may_pin(tensor.nbytes) else tensor


def one_ahead(items: Iterator[T], device: torch.device) -> Iterator[T]:
    """Yield items whose device work is queued on a side stream one item early, so that it overlaps a training step."""
    backend, side = torch.get_device_module(device), _side_stream(device)
    previous: list[T] = []
    while True:
        main = backend.current_stream(device)
        main.wait_stream(side)  # the item about to be yielded is finished before the model reads it
        side.wait_stream(main)  # memory of older items is not written again while a queued step may read it
        with backend.stream(side):
            following = list(islice(items, 1))
        yield from previous
        if not (previous := following):
            return


@functools.cache
def _side_stream(device: torch.device) -> Any:
    """Return a device's one side stream. torch keeps freed memory for each stream, so each new one would hold more."""
    return torch.get_device_module(device).Stream(device)
