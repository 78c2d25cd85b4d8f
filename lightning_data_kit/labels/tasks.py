"""Tell whether a column of numbers holds classes or regression targets."""

from collections.abc import Iterable
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError

Task = Literal["classification", "regression"]

_FEW_VALUES = 20
_MOST_NUMBERED_CLASSES = 1000
_ROWS_IN_A_CLASS = 5


def task_of_numbers(name: str, parts: Iterable[NDArray], rows: int, is_mapped: bool = False) -> Task:
    """Infer the task from a column's parts, or ask where whole numbers could be either and no map says classes."""
    distinct = np.empty(0)
    for values in parts:
        distinct = np.union1d(distinct, values[np.isfinite(values)])
        if len(distinct) > _MOST_NUMBERED_CLASSES or (distinct % 1).any():
            return "regression"
    if len(distinct) <= 2:
        return "classification"
    is_few = len(distinct) <= min(_FEW_VALUES, rows if is_mapped else rows * 0.8)
    is_numbered = distinct[0] in (0, 1) and np.ptp(distinct) + 1 == len(distinct)
    if not (is_few or (is_numbered and rows >= _ROWS_IN_A_CLASS * len(distinct))):
        return "regression"
    if is_mapped:
        return "classification"
    raise DataError(
        f"The target {name!r} holds {len(distinct)} whole numbers from {distinct[0]:g} to {distinct[-1]:g}, "
        "which could be classes or amounts. Pass task='classification' or task='regression'."
    )
