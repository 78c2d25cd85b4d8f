"""The lines of YOLO label files: a class, and then a box, a polygon, or a box with keypoints or one more number."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations.contents import around, refuse_all
from lightning_data_kit.annotations.formats.yolo_dataset import Dataset
from lightning_data_kit.errors import DataError

_SAMPLED_LINES, _SAMPLED_POINTS = 200, 200
_MARGIN = 0.1  # the share of its box by which a keypoint may lie outside it


class Line(NamedTuple):
    """An object. ``extra`` is a single number after its box."""

    place: str
    label: str
    box: list[float]
    extra: float | None


def parse(texts: Mapping[str, tuple[str, str]], dataset: Dataset, box_format: str | None) -> dict[str, list[Line]]:
    """Return the objects of each label file, given its name and text. A polygon gives the box around it."""
    classes, keypoints = dataset.classes(), dataset.keypoint_values()
    has_keypoints = keypoints is not None or _are_keypoints(texts, dataset, box_format)
    found: dict[str, list[Line]] = {path: [] for path in texts}
    faults = []
    for path, (name, text) in texts.items():
        for number, line in enumerate(text.splitlines(), 1):
            if not line.strip():
                continue
            place, (label, *values) = f"{name} line {number}", _numbers(line) or [0]
            if len(values) < 4:
                faults.append(f"{place} must be a class's number and a box or a polygon, not {line[:80]!r}.")
            elif label not in classes:
                faults.append(f"{place} has class {label:g}, which `names` in {dataset.document} lacks.")
            elif keypoints is not None and len(values) not in (4, 4 + keypoints, 5 + keypoints):
                faults.append(
                    f"{place} has {len(values)} numbers after its class, but a box and the `kpt_shape` of "
                    f"{dataset.document} make {4 + keypoints}. Fix `kpt_shape`, or remove it if these are polygons."
                )
            elif len(values) < 6 or has_keypoints:
                found[path].append(
                    Line(place, classes[int(label)], values[:4], values[4] if len(values) == 5 else None)
                )
            elif len(values) % 2:
                faults.append(
                    f"{place} has {len(values)} numbers after its class, which is neither a box nor a polygon. If they "
                    f"are a box and keypoints, add `kpt_shape` to {dataset.document}."
                )
            else:
                left, top, right, bottom = around(values[::2], values[1::2])
                box = [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]
                found[path].append(Line(place, classes[int(label)], box, None))
    refuse_all(faults)
    return found


def _numbers(line: str) -> list[float]:
    """Return a line's numbers, or none if it holds anything else. Only keypoints may be NaN."""
    try:
        numbers = list(map(float, line.split()))
    except ValueError:
        return []
    return numbers if math.isfinite(sum(numbers[:5])) else []


def _are_keypoints(texts: Mapping[str, tuple[str, str]], dataset: Dataset, box_format: str | None) -> bool:
    """Tell keypoints from polygons where the YAML has no ``kpt_shape``. The format says polygons, so doubt asks."""
    files = [(name, text) for name, text in texts.values() if text.strip()]
    sampled = [
        (name, np.array(numbers[1:]))
        for name, text in files[:: len(files) // _SAMPLED_LINES + 1]
        for numbers in map(_numbers, text.splitlines()[: _SAMPLED_LINES // len(files) + 1])
        if len(numbers) > 6
    ]
    for size in (3, 2):
        signs = [_keypoint_sign(values, size) for _, values in sampled]
        if signs.count(False) > 0.3 * len(signs) or signs.count(True) <= 0.3 * len(signs):
            continue
        if box_format in ("cxcywhn", "xyxyn"):
            return box_format == "cxcywhn"
        name, values = sampled[signs.index(True)]
        raise DataError(
            f"Lines such as those of {name} look like a box and then keypoints, but {dataset.document} has no "
            f"`kpt_shape`, which makes them polygons. For keypoints, add `kpt_shape: [{len(values[4:]) // size}, "
            f"{size}]` to it or pass box_format='cxcywhn'. For polygons, pass box_format='xyxyn'."
        )
    return False


def _keypoint_sign(values: NDArray, size: int) -> bool | None:
    """Tell whether a line is a box and then keypoints of ``size`` numbers. ``None`` if it is as likely a polygon."""
    centre, sides = values[:2], values[2:4]
    if len(values[4:]) % size or (np.abs(centre - 0.5) + sides / 2 > 0.52).any():
        return False
    points = values[4:].reshape(-1, size)
    if size == 3 and np.isin(points[:, 2], (0, 1, 2)).all():  # whether each is visible
        return True
    shown = points[(points[:, :2] > 0).any(axis=1), :2]  # missing ones are 0 or -1
    if (np.abs(shown - centre) > sides * (0.5 + _MARGIN)).any():
        return False
    if len(values) % 2 or len(shown) < len(points):
        return len(values) > 6 or None
    # Read as a point, a box's width and height lie far from the others, or else tangle the outline.
    outline = values.reshape(-1, 2)[:_SAMPLED_POINTS]
    is_far = np.linalg.norm(sides - centre) > 2 * np.linalg.norm(shown - centre, axis=1).max()
    return bool(is_far or _crosses_itself(outline)) or None


def _crosses_itself(outline: NDArray) -> bool:
    edges, offsets = np.roll(outline, -1, axis=0) - outline, outline[None] - outline[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    separates = sides * np.roll(sides, -1, axis=1) < -1e-12  # edge i's line has the ends of edge j on either side
    return bool((separates & separates.T).any())
