"""Keypoints in COCO's form, and which of them swap in a mirror image."""

import re
from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

_SIDE = re.compile(r"left|right|(?<![a-z])[lr](?![a-z])")
_WORD_START = re.compile(r"(?<=[a-zA-Z])(?=[A-Z][a-z])|(?<=[a-z])(?=[A-Z])")
_OTHER_SIDE = {"left": "right", "right": "left", "l": "r", "r": "l"}


def with_visibility(points: NDArray) -> NDArray[np.float32]:
    """Return ``[n, K, 2 or 3]`` as x, y and visibility, with three zeros for a point that is not labeled.

    Where no visibility is written, that is a point at (0, 0) or with a negative number. A score counts as visible.
    """
    places = points[..., :2]
    if points.shape[-1] == 2:
        visibility = 2 * ((places >= 0).all(axis=-1) & places.any(axis=-1))
    else:
        visibility = np.where(points[..., 2] == 1, 1, 2 * (points[..., 2] > 0))
    is_labeled = (visibility > 0) & np.isfinite(places).all(axis=-1)
    return np.where(is_labeled[..., None], np.dstack([places, visibility]), 0).astype(np.float32)


def numbered(count: int) -> tuple[str, ...]:
    """Return the names of keypoints that have none."""
    return tuple(map(str, range(count)))


def distinct(names: Sequence[object]) -> tuple[str, ...]:
    """Return the names of keypoints as text, or numbers if any is given twice."""
    texts = tuple(map(str, names))
    return texts if len(set(texts)) == len(texts) else numbered(len(texts))


def flip_of(names: Sequence[str]) -> tuple[int, ...] | None:
    """Pair names such as ``left_eye`` and ``right_eye``, or ``LHip`` and ``RHip``. ``None`` if no two are a pair."""
    plain = [_WORD_START.sub("_", name).casefold() for name in names]
    places = {name: place for place, name in enumerate(plain)}
    if len(places) < len(names):
        return None
    mirrored = (_SIDE.sub(lambda side: _OTHER_SIDE[side[0]], name) for name in plain)
    flip = tuple(places.get(name, place) for place, name in enumerate(mirrored))
    return None if flip == tuple(range(len(names))) else flip
