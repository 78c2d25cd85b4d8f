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
    heads, padded = _heads(targets, stacked, output)
    return [target.decode(values, padded) for target, values in zip(targets, heads, strict=True)]


def probability_columns(targets: Sequence[Target], stacked: bool, output: Any, convert: Any) -> dict[str, NDArray]:
    """Return each target's prediction and its classes' probabilities, by the `Probabilities` in ``convert``."""
    heads, padded = _heads(targets, stacked, output)
    columns: dict[str, NDArray] = {}
    for target, values in zip(targets, heads, strict=True):
        if isinstance(target, ClassTarget):
            scores = values[:, : len(target.classes)] if padded and values.ndim == 2 else values
            columns |= convert.of_classes(scores, target.classes, target.name, f"{target.name}_" * (len(targets) > 1))
        else:
            columns[f"predicted_{target.name}"] = target.decode(values, padded)
    return columns


def _heads(targets: Sequence[Target], stacked: bool, output: Any) -> tuple[list[NDArray], bool]:
    """Return each target's part of an output, and whether scores may be padded beyond the classes."""
    if isinstance(output, Mapping):
        by_name = {str(name).casefold(): head for name, head in output.items()}
        if lacking := [target.name for target in targets if target.name.casefold() not in by_name]:
            raise DataError(f"decode got a dict without the target {lacking[0]!r}. It has {list(output)}.")
        return _squeezed([by_name[target.name.casefold()] for target in targets]), False
    if stacked and is_heads(output, len(targets)):
        return _squeezed(output), False
    values = _as_array(output)
    if not stacked:
        return [values], False
    widths = [len(target.classes) if isinstance(target, ClassTarget) else 1 for target in targets]
    if values.shape[1:] == (sum(widths),) != (len(targets),):
        return _squeezed(np.split(values, np.cumsum(widths[:-1]), axis=1)), False
    if values.ndim < 2 or values.shape[1] != len(targets):
        raise DataError(
            f"decode needs {len(targets)} targets on the second axis, or a tuple or dict with an output for each, "
            f"but got {values.shape}."
        )
    return list(values.swapaxes(0, 1)), True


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


def _squeezed(heads: Sequence[Any]) -> list[NDArray]:
    return [values[:, 0] if values.shape[1:] == (1,) else values for values in map(_as_array, heads)]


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
