"""`Augment`'s arguments that are ranges."""

import numbers
from typing import Any

from lightning_data_kit.errors import DataError

Range = tuple[float, float]


def checked_range(name: str, given: Any, neutral: float, least: float, most: float) -> Range:
    """Return ``(low, high)``, given that or one number for so much to either side of ``neutral``."""
    if given is None or isinstance(given, numbers.Real):
        spread = float(given or 0)
        bounds = [max(neutral - spread, 0) if least == 0 else neutral - spread, neutral + spread]
    else:
        bounds = list(given)
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        raise DataError(f"Augment({name}={given!r}) must give a range (low, high) within {least} and {most}.")
    return bounds[0], bounds[1]


def checked_pair(name: str, given: Any, least: float, most: float, example: str) -> Range:
    """Return a range for which one number would be ambiguous. ``None`` is (1, 1)."""
    if isinstance(given, numbers.Real):
        raise DataError(f"Augment({name}={given!r}) must be a range of {example}.")
    return checked_range(name, given, 1, least, most)


def between(bounds: Range, draw: float) -> float:
    """Return the value of a range that a number from 0 to 1 picks."""
    return bounds[0] + (bounds[1] - bounds[0]) * draw
