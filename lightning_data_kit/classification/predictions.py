"""Predicted classes and values as the prediction writer takes them."""

from typing import Any

import numpy as np
import torch

from lightning_data_kit.engine.outputs import to_numpy
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError


def named(output: Any, fitted: State, separator: str) -> Any:
    """Return class numbers, scores or regression values as named columns. Anything else is the user's own form."""
    if not isinstance(output, torch.Tensor | np.ndarray):
        return output
    output = torch.as_tensor(output).detach().cpu()
    values = to_numpy(output)
    task, names = fitted["task"], np.array(fitted["classes"] or fitted["columns"] or [], object)
    if task == "classification" and values.ndim == 1 and values.dtype.kind in "iub":
        if len(wrong := values[(values < 0) | (values >= len(names))]):
            raise DataError(f"predict_step returned the class {wrong[0]}, but there are {len(names):,} classes.")
        return {"predicted_label": names[values.astype(int)]}
    if task == "regression" and values.ndim == 1:
        values = values[:, None]
    if values.shape[1:] != names.shape:
        return output
    if task == "regression":
        return {f"predicted_{name}": column for name, column in zip(names, values.T, strict=True)}
    if task == "multilabel" and values.dtype.kind in "iub":
        return {"predicted_labels": np.array([separator.join(names[row > 0]) for row in values], object)}
    scores = {f"score_{name}": column for name, column in zip(names, values.T, strict=True)}
    return scores if task == "multilabel" else {"predicted_label": names[values.argmax(axis=1)], **scores}
