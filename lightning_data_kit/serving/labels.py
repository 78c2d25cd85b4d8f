"""From a classifier's or regressor's output to labels and values."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.outputs import scores_in
from lightning_data_kit.errors import DataError
from lightning_data_kit.tabular.decoding import decoded
from lightning_data_kit.tabular.targets import ClassTarget, ValueTarget


def only_output(output: Any) -> Any:
    """Return a model's scores, also from the list of one array that ONNX Runtime gives."""
    is_listed = isinstance(output, list) and len(output) == 1 and isinstance(output[0], np.ndarray)
    return scores_in(output[0] if is_listed else output)


def labels_or_values(output: Any, classes: Sequence[Any] | None) -> NDArray:
    """Return the label of each class number or row of scores, or without classes the values as they are."""
    target = ClassTarget("label", list(classes), {}) if classes else ValueTarget("value", 0.0, 1.0)
    return decoded([target], False, scores_in(output))


def label_lists(output: Any, classes: Sequence[Any]) -> list[list[Any]]:
    """Return the labels that each row of a multi-label output has."""
    chosen = torch.as_tensor(output)
    if chosen.is_floating_point() or chosen.shape[1:] != (len(classes),):
        raise DataError(f"For several labels, decode takes `scores > threshold`, of shape [B, {len(classes)}].")
    return [[classes[number] for number in np.flatnonzero(row).tolist()] for row in chosen.numpy(force=True)]
