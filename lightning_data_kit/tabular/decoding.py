"""From a model's outputs, in any of their usual shapes, to labels and values in the file's units."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.tabular.targets import ClassTarget, Target


def decoded(targets: Sequence[Target], stacked: bool, predictions: Any) -> NDArray:
    """Decode one batch, or a list of them. A list of targets is on the second axis."""
    if _is_batches(predictions, len(targets), stacked):
        return np.concatenate([_joined(decoded_columns(targets, stacked, batch), stacked) for batch in predictions])
    return _joined(decoded_columns(targets, stacked, predictions), stacked)


def decoded_columns(targets: Sequence[Target], stacked: bool, output: Any) -> list[NDArray]:
    """Decode one batch, as an array for each target."""
    if isinstance(output, Mapping):
        by_name = {str(name).casefold(): head for name, head in output.items()}
        if lacking := [target.name for target in targets if target.name.casefold() not in by_name]:
            raise DataError(f"decode got a dict without the target {lacking[0]!r}. It has {list(output)}.")
        return _decoded_heads(targets, [by_name[target.name.casefold()] for target in targets])
    if stacked and is_heads(output, len(targets)):
        return _decoded_heads(targets, output)
    values = _as_array(output)
    if not stacked:
        return [targets[0].decode(values, padded=False)]
    widths = [len(target.classes) if isinstance(target, ClassTarget) else 1 for target in targets]
    if values.shape[1:] == (sum(widths),) != (len(targets),):
        return _decoded_heads(targets, np.split(values, np.cumsum(widths[:-1]), axis=1))
    if values.ndim < 2 or values.shape[1] != len(targets):
        raise DataError(
            f"decode needs {len(targets)} targets on the second axis, or a tuple or dict with an output for each, "
            f"but got {values.shape}."
        )
    return [target.decode(values[:, place], padded=True) for place, target in enumerate(targets)]


def is_heads(output: Any, count: int) -> bool:
    """Tell whether one batch's output is a tensor or array for each of so many targets."""
    return isinstance(output, list | tuple) and len(output) == count and all(getattr(it, "ndim", 0) for it in output)


def _is_batches(predictions: Any, count: int, stacked: bool) -> bool:
    """Tell a list of batches from one batch's heads. Where both fit, a tuple is heads and a list is batches."""
    if not isinstance(predictions, list | tuple) or not predictions:
        return False
    if stacked and is_heads(predictions, count):
        shapes = {tuple(it.shape[1:]) for it in predictions}
        return (
            isinstance(predictions, list) and len(shapes) == 1 and shapes != {()} and (count == 1 or shapes != {(1,)})
        )
    first = predictions[0]
    return bool(getattr(first, "ndim", 0)) or isinstance(first, Mapping) or is_heads(first, count)


def _decoded_heads(targets: Sequence[Target], heads: Sequence[Any]) -> list[NDArray]:
    arrays = [values[:, 0] if values.shape[1:] == (1,) else values for values in map(_as_array, heads)]
    return [target.decode(values, padded=False) for target, values in zip(targets, arrays, strict=True)]


def _joined(columns: list[NDArray], stacked: bool) -> NDArray:
    if not stacked:
        return columns[0]
    if len({column.shape for column in columns}) > 1:
        raise DataError(
            f"decode needs as many predictions for each target, but they come to {[it.shape for it in columns]}. "
            "Give a score for each class, and one value for a regression target."
        )
    alike = len({column.dtype.kind for column in columns}) == 1
    return np.stack([column if alike else column.astype(object) for column in columns], axis=1)


def _as_array(values: Any) -> NDArray:
    if isinstance(values, torch.Tensor):
        values = values.detach().cpu()
        values = values.double() if values.is_floating_point() else values
    return np.asarray(values)
