"""Copy samples where the user's code changes them in place, and only there."""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.content import content_digest

_WATCHED = 32


class Guard:
    """Keeps transforms from adding up, epoch after epoch, in a dataset that lies in memory.

    The first samples are copied for them, and all the others too if one of those copies was changed.
    """

    def __init__(self) -> None:
        self.copies, self._changed, self._count = True, False, 0

    def compare(self, original: Any, copy: Any) -> None:
        """Look at a copy that the transforms have had."""
        self._changed, self._count = self._changed or _differ(original, copy), self._count + 1
        self.copies = self._changed or self._count < _WATCHED


def unshared(samples: Iterator[Any]) -> Iterator[Any]:
    """Return samples that can be kept, also from a stream that fills one dict or array again for each."""
    first = list(islice(samples, 1))
    kept = copied(first)
    rest = chain(list(islice(samples, 1)), samples)
    return chain(kept, map(copied, rest)) if _differ(kept, first) else chain(first, rest)


def copied(value: Any) -> Any:
    """Return a sample with copies of its tensors and arrays, and of what holds them."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.detach().clone() if isinstance(value, torch.Tensor) else value.copy("K")
    if type(value) is dict:
        return {name: copied(item) for name, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(copied, value))
    return value._make(map(copied, value)) if hasattr(type(value), "_make") else value


def _differ(original: Any, copy: Any) -> bool:
    if original is copy:
        return False
    if type(original) is type(copy) and isinstance(copy, dict | list | tuple):
        members = (value.items() if isinstance(value, dict) else value for value in (original, copy))
        return len(original) != len(copy) or any(map(_differ, *members))
    return content_digest(original) != content_digest(copy)
