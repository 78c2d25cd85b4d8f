"""Get batches onto a GPU while the step before them runs."""

import functools
from abc import ABCMeta
from collections.abc import Iterator
from itertools import islice
from typing import Any, TypeVar

import torch
from lightning_utilities import apply_to_collection
from numpy.typing import NDArray

T = TypeVar("T")


def to_device(array: NDArray | torch.Tensor, device: torch.device) -> torch.Tensor:
    """Return an array as a tensor on a device: on the CPU without a copy, on CUDA without waiting for it."""
    tensor = torch.as_tensor(array, device="cpu")
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)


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
        is_plain = type(item) is torch.Tensor and item.is_cpu and item.layout == torch.strided and not item.is_nested
        return item.pin_memory() if is_plain and all(item.stride()) else item  # torch cannot pin an expanded tensor

    result: T = apply_to_collection(batch, _MovesItself, pin, allow_frozen=True)
    return result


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
