"""Read what the usual models and runtimes return."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray


def scores_in(output: Any) -> Any:
    """Return an array, the ``logits`` of transformers or the ``out`` of torchvision as a tensor, and others as is."""
    if isinstance(output, Mapping):
        output = output.get("logits", output.get("out", output))
    output = getattr(output, "logits", output)
    return torch.from_numpy(output.copy()) if isinstance(output, np.ndarray) and output.dtype.kind in "biuf" else output


def to_numpy(values: torch.Tensor) -> NDArray:
    """Return a tensor on any device as an array. NumPy has no bfloat16, so that becomes float32."""
    return (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
