"""Draw a batch of any form as a table."""

import itertools
import reprlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.engine.batch import Batch
from lightning_data_kit.engine.inspection.pictures import MOST_SAMPLES, table_picture


def batch_picture(batch: Any) -> PIL.Image.Image:
    """Return a picture with a column for each field and a row for each sample."""
    fields = vars(batch) if isinstance(batch, Batch) else batch
    if not isinstance(fields, Mapping):
        fields = dict(enumerate(batch)) if isinstance(batch, tuple | list) else {"batch": batch}
    columns = [
        [_brief(item) for item in value[:MOST_SAMPLES]] if _is_rows(value) else [_brief(value)]
        for value in fields.values()
    ]
    rows = [[number, *row] for number, row in enumerate(itertools.zip_longest(*columns, fillvalue=""))]
    return table_picture(["", *(f"{name} {_form(value)}" for name, value in fields.items())], rows)


def _is_rows(value: Any) -> bool:
    return (isinstance(value, Sequence) and not isinstance(value, str | bytes)) or bool(getattr(value, "ndim", 0))


def _form(value: Any) -> str:
    is_array = isinstance(value, torch.Tensor | np.ndarray)
    return f"({str(value.dtype).removeprefix('torch.')} {list(value.shape)})" if is_array else ""


def _brief(value: Any) -> str:
    if not isinstance(value, torch.Tensor | np.ndarray):
        return value if isinstance(value, str) else reprlib.repr(value)
    first = [f"{it:.4g}" if isinstance(it, float) else str(it) for it in value.reshape(-1)[:7].tolist()]
    return " ".join(first[:6] + ["..."] * (len(first) > 6))
