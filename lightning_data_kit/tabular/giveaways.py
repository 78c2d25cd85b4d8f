"""Find the columns from which a target can be read off."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

_LEFT_UNEXPLAINED = 0.05
_LEAST_ROWS = 30
_LEAST_EVIDENCE = 10  # pairs of rows whose targets would differ by chance
_EXACT = 1e-3
_MOST_TERMS, _MOST_FITTED = 3, 500


def found(numbers: Mapping[str, NDArray], categories: Mapping[str, NDArray], target: NDArray) -> list[str]:
    """Return the columns that each all but decide the target, or else the few that it is a weighted sum of.

    The rows must be in random order. A target of integers is classes.
    """
    if len(target) < _LEAST_ROWS:
        return []
    names = [name for name, values in {**numbers, **categories}.items() if _decides(values, target, name in categories)]
    return names or (_terms(numbers, target) if target.dtype.kind == "f" else [])


def _decides(values: NDArray, target: NDArray, is_category: bool) -> bool:
    """Compare the targets of rows that are neighbors by this column with those of the same rows paired at random."""
    order = np.argsort(values, kind="stable")
    first, second = order[:-1], order[1:]
    if is_category:
        first, second = (rows[values[first] == values[second]] for rows in (first, second))
    anyhow = target[np.sort(first)]
    if 2 * len(first) < len(target) or np.count_nonzero(np.diff(anyhow)) < _LEAST_EVIDENCE:
        return False
    if target.dtype.kind == "f":
        near, apart = np.abs(target[first] - target[second]).sum(), np.abs(np.diff(anyhow)).sum()
        unavoidable = np.ptp(target)
    else:
        near, apart = np.count_nonzero(target[first] != target[second]), np.count_nonzero(np.diff(anyhow))
        unavoidable = len(np.unique(target)) - 1
    unavoidable = 0 if is_category else unavoidable  # even the target itself changes from one end to the other
    return bool(near - unavoidable < _LEFT_UNEXPLAINED * (apart - unavoidable))


def _terms(numbers: Mapping[str, NDArray], target: NDArray) -> list[str]:
    if not 0 < len(numbers) <= min(len(target) // 3, _MOST_FITTED) or not np.ptp(target):
        return []
    columns = np.column_stack([*numbers.values(), target]).astype(float)
    columns = (columns - columns.mean(axis=0)) / np.where(np.ptp(columns, axis=0), columns.std(axis=0), 1)
    weights = np.linalg.lstsq(columns[:, :-1], columns[:, -1])[0]
    terms = [name for name, weight in zip(numbers, weights, strict=True) if abs(weight) > _EXACT]
    return terms if len(terms) <= _MOST_TERMS and (columns @ np.append(weights, -1)).std() < _EXACT else []
