"""The batch object that the ready DataModules yield, and its form on the way from a worker."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ClassVar, Self

import torch

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.devices import all_to_device, are_on
from lightning_data_kit.errors import DataError


class Batch:
    """A batch that unpacks like a tuple of its `fields`, and has them and more as attributes.

    It is a plain class on purpose: Lightning would cast a dataclass's boxes and targets to the model's precision.

    Attributes:
        ids: Each sample's number in its source, as int64.
        parts: Where the data is a list of parts, the place in it of each sample's part, as int64.

    Example:
        >>> class Pair(Batch):
        ...     fields = ("inputs", "labels")
        >>> inputs, labels = Pair().replace(inputs=torch.zeros(2, 8), labels=torch.ones(2), ids=torch.arange(2))
    """

    fields: ClassVar[tuple[str, ...]] = ()
    """What the batch unpacks as."""
    model_inputs: ClassVar[tuple[str, ...]] = ()
    """The attributes that follow the Trainer's precision."""
    on_host: ClassVar[tuple[str, ...]] = ()
    """The attributes that stay on the CPU."""

    ids: torch.Tensor
    parts: torch.Tensor

    def __iter__(self) -> Iterator[Any]:
        return iter([getattr(self, name) for name in self.fields])

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, str):
            raise TypeError(f"A batch is not a dict. Unpack it as {', '.join(self.fields)}, or use its attributes.")
        return tuple(self)[index]

    def __repr__(self) -> str:
        shown = (f"{name}={_outline(value)}" for name, value in vars(self).items() if not name.startswith("_"))
        return f"{type(self).__name__}({', '.join(shown)})"

    def replace(self, **attributes: Any) -> Self:
        """Return a shallow copy with these attributes changed."""
        changed = object.__new__(type(self))
        vars(changed).update(vars(self), **attributes)
        return changed

    def to(self, device: torch.device | str, non_blocking: bool = False) -> Self:
        """Return the batch on a device. Attributes that belong on the CPU stay there. CUDA is never waited for."""
        device = torch.device(device)
        moving = {name: value for name, value in vars(self).items() if name not in self.on_host}
        return self if are_on(moving.values(), device) else self.replace(**all_to_device(moving, device))

    def cast(self, dtype: torch.dtype) -> Self:
        """Return the batch with its model inputs, and nothing else, in another floating-point type."""
        return self.replace(**{name: getattr(self, name).to(dtype) for name in self.model_inputs})

    def transformed(self, transform: Callable[[Any], Any]) -> Any:
        """Apply one batch transform. A result with the batch's fields as a tuple becomes a batch again."""
        result = transform(self)
        if isinstance(result, tuple | list) and any(isinstance(item, Batch) for item in result):
            raise DataError(
                f"A batch transform returned whole batches in place of {', '.join(self.fields)}. For several views, "
                f"transform batch.{self.fields[0]}, and return them together as the first field."
            )
        if isinstance(result, tuple | list) and len(result) == len(self.fields):
            return self.replace(**dict(zip(self.fields, result, strict=True)))
        return result


class Packed(ABC):
    """One or more batches in the compact form that crosses from a worker. The loader's process finishes them."""

    @abstractmethod
    def unpack(self, device: torch.device, buffers: BufferPool) -> Iterable[Any]:
        """Return the finished batch of each step. Arrays from the `Arena` are only lent, so nothing may keep them."""


def _outline(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}"
    if isinstance(value, dict):
        return f"{{{', '.join(f'{name}: {_outline(item)}' for name, item in value.items())}}}"
    return f"[{len(value)} items]" if isinstance(value, list) else repr(value)
