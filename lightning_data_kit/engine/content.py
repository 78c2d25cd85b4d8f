"""Fingerprint any sample by its values, alike in every process."""

import dataclasses
import hashlib
import numbers
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.engine.outputs import to_numpy

_DEEPEST = 8


def content_digest(sample: Any, *, strict: bool = False) -> str:
    """Return a short fingerprint of a sample.

    An object that shows no values counts by its type alone, or with ``strict`` raises TypeError.
    """
    state = hashlib.sha256()
    for piece in _pieces(sample, _DEEPEST, strict):
        state.update(piece.encode(errors="surrogatepass") if isinstance(piece, str) else piece)
        state.update(b"\0")
    return state.hexdigest()[:16]


def _pieces(value: Any, depth: int, strict: bool) -> Iterator[Any]:
    if isinstance(value, torch.Tensor) and not value.is_nested:
        value = to_numpy(value.detach().cpu().to_dense())
    elif isinstance(value, PIL.Image.Image):
        value = np.asarray(value)
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield from (f"{value.dtype.str}{value.shape}", value.tobytes())
    elif isinstance(value, str | bytes | bytearray):
        yield value
    elif value is None or isinstance(value, numbers.Number | np.generic | os.PathLike):
        yield str(value)
    elif depth and (members := _members(value)) is not None:
        yield f"[{len(members)}"
        for member in members:
            yield from _pieces(member, depth - 1, strict)
    elif strict:
        raise TypeError(f"a {type(value).__name__} has no value to hash")
    else:
        yield type(value).__name__


def _members(value: Any) -> list[Any] | None:
    if isinstance(value, Mapping):
        return sorted(([name, item] for name, item in value.items() if name != "__url__"), key=lambda x: str(x[0]))
    if dataclasses.is_dataclass(value):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    if isinstance(value, tuple | list | np.ndarray):
        return list(value)
    for method in ("to_dict", "isoformat"):  # a table's row, a graph, a date
        if hasattr(type(value), method):
            return [getattr(value, method)()]
    return None
