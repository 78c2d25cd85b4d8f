"""Notice the user's code touching a CUDA tensor."""

from collections.abc import Callable
from typing import Any

import torch
from lightning_utilities import apply_to_collection
from torch.overrides import TorchFunctionMode


class CudaWatch(TorchFunctionMode):
    """Watches what torch's functions take and give inside a ``with`` block."""

    has_seen_cuda = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        self.note([args, kwargs, result])
        return result

    def note(self, value: Any) -> None:
        """Look at a collection's tensors too."""
        apply_to_collection(value, torch.Tensor, self._note_tensor, allow_frozen=True)

    def _note_tensor(self, tensor: torch.Tensor) -> None:
        self.has_seen_cuda |= tensor.is_cuda
