"""Polygons, run lengths and keypoints in the cells of a table."""

import json
import re
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations import keypoints, run_lengths
from lightning_data_kit.annotations.columns import Columns
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.storage.refusals import refuse
from lightning_data_kit.storage.tables import Table
from lightning_data_kit.vision.ragged import Ragged
from lightning_data_kit.vision.rasterizing import encode, paint
from lightning_data_kit.vision.shapes import Outlines, Shapes

_NOTHING = re.compile(r"[\[\]()\s]*|-1|nan?|none|null|\w* ?empty", re.IGNORECASE)
_WKT = re.compile(r"(multi)?polygon\s*\(", re.IGNORECASE)
_SEPARATORS = re.compile(r"[\s,;\[\]()]+")
_WHOLE_NUMBERS = re.compile(r"[\d\s]+")


def shapes_in(table: Table, columns: Columns, sizes: NDArray, targets: Collection[str], notes: list[str]) -> Shapes:
    """Return each row's shapes, given the (height, width) of its image, which is zero if it has none."""
    names, masks = columns.shapes, None
    if "polygon" in names:
        masks = _polygons_in(table, names["polygon"])
    elif name := names.get("rle") or names.get("rle_rows"):
        masks = _runs_in(table, name, sizes, "rle_rows" in names, notes)
    elif len(columns.box) == 8 and ("masks" in targets or "rotated_boxes" in targets):
        corners = np.column_stack([table.try_numbers(name)[0] for name in columns.box]).astype(np.float32)
        each = np.arange(len(table) + 1)
        masks = Outlines.of_polygons(Ragged(Ragged(corners.reshape(-1, 2), 4 * each), each))
    return replace(_keypoints_in(table, names["keypoints"]) if "keypoints" in names else Shapes(), masks=masks)


def _polygons_in(table: Table, name: str) -> Outlines:
    """Read cells such as ``x y x y ...``, ``[[x, y], ...]``, a list of such polygons, or WKT."""
    polygons = _parsed(table, name, _polygons, "polygons, as the x and y of three or more points")
    return Outlines.of(polygons, [()] * len(polygons))


def _keypoints_in(table: Table, name: str) -> Shapes:
    """Read cells such as ``[x, y, visibility, ...]`` or ``[[x, y], ...]``."""
    rows = _parsed(table, name, _keypoints, "keypoints, as [x, y, visibility, ...] or [[x, y], ...]")
    count = max(map(len, rows), default=0)
    if fewer := [row for row, own in enumerate(rows) if 0 < len(own) < count]:
        refuse(_error(table, name, fewer, f"{count} keypoints in every row that has any"))
    points = np.array([own if len(own) == count else np.zeros((count, 3)) for own in rows], np.float32)
    return Shapes(keypoints=points if count else None, keypoint_names=keypoints.numbered(count))


def _runs_in(table: Table, name: str, sizes: NDArray, along_rows: bool, notes: list[str]) -> Outlines:
    """Read Kaggle's run lengths."""
    cells = _parsed(table, name, _pairs, "run lengths, as pairs of a start and a length")
    pixels = sizes.prod(axis=1, dtype=np.int64)
    pairs = Ragged.of_pairs([cell if count else () for cell, count in zip(cells, pixels, strict=True)], np.int64)
    runs, is_relative = run_lengths.from_starts(pairs)
    if is_relative:
        notes.append(f"the RLE starts in {name!r} do not increase, so they are read as relative offsets")
    if len(wrong := np.flatnonzero(runs.reduced(np.maximum, 0)[:, 1] > pixels)):
        error = _error(table, name, wrong.tolist(), "runs that end within their image")
        refuse(DataError(f"{error}\nCheck whether the images were resized after labeling."))
    runs = Ragged(np.minimum(runs.values, runs.repeated(pixels)[:, None]).astype(np.int32), runs.offsets)
    if not along_rows and (along_rows := run_lengths.go_along_rows(runs, sizes)):
        notes.append(f"the RLE in {name!r} is read in row-major order, since only that gives connected shapes")
    if along_rows:
        runs = Ragged.of_pairs(list(map(_transposed, runs, sizes)), np.int32)
    return Outlines.of_runs(runs)


def _transposed(runs: NDArray, size: NDArray) -> NDArray:
    if not len(runs):
        return runs
    mask = np.zeros(size, np.uint8)
    paint(mask.T, runs, 1)
    return encode(mask)


def _parsed(table: Table, name: str, parse: Callable[[str], Any], wanted: str) -> list[Any]:
    """Parse each cell's text. An empty one gives an empty list."""
    found, wrong = [], []
    for row, cell in enumerate(table.text(name).fill_null("").to_pylist()):
        try:
            found.append([] if _NOTHING.fullmatch(cell) else parse(cell))
        except (ValueError, TypeError, LookupError, OverflowError, RecursionError):
            found.append([])
            wrong.append(row)
    if wrong:
        refuse(_error(table, name, wrong, wanted))
    return found


def _error(table: Table, name: str, rows: list[int], wanted: str) -> DataError:
    cells = table.text(name)
    lines = (f"{table.where(row)}: {cells[row].as_py()[:60]!r}" for row in rows)
    return DataError(f"Column {name!r} must hold {wanted}, but has:{first_few(lines, len(rows))}")


def _numbers(text: str) -> list[float]:
    return [float(word) for word in _SEPARATORS.split(text) if word]


def _nested(cell: str) -> Any:
    if not cell.startswith(("[", "(")):
        return _numbers(cell)
    try:
        return json.loads(f"[{cell}]".replace("(", "[").replace(")", "]").replace("'", '"'))
    except json.JSONDecodeError:  # as NumPy prints arrays
        return _numbers(cell)


def _polygons(cell: str) -> list[NDArray]:
    if _WKT.match(cell):
        parts = [re.findall(r"\(([^()]+)", f"{part})") for part in re.split(r"\)\s*\)\s*,", cell)]
        return [_with_holes([_points(_numbers(ring)) for ring in rings if ring.strip()]) for rings in parts]
    return split_polygons(_nested(cell))


def split_polygons(value: list[Any]) -> list[NDArray]:
    """Return the polygons in nested lists, where each is a list of numbers or of points."""
    if isinstance(value[0], dict):
        return [_points([[point["x"], point["y"]] for point in value])]
    if not isinstance(value[0], list) or (len(value[0]) == 2 and not isinstance(value[0][0], list)):
        return [_points(value)]
    return [polygon for part in value for polygon in split_polygons(part)]


def _points(numbers: Any) -> NDArray:
    points = np.array(numbers, np.float64).reshape(-1, 2)
    if len(points) < 3 or not np.isfinite(points).all():
        raise ValueError
    return points


def _with_holes(rings: list[NDArray]) -> NDArray:
    """Make one polygon that goes to each hole and back along the same line, which covers no pixel."""
    outer, *holes = rings
    return np.vstack([outer, *(part for hole in holes for part in (outer[:1], hole, hole[:1], outer[:1]))])


def _keypoints(cell: str) -> NDArray:
    points = np.array(_nested(cell), np.float64)
    has_pairs = points.ndim > 2 and points.shape[-1] == 2
    return keypoints.with_visibility(points.reshape(1, -1, 2 if has_pairs else 3))[0]


def _pairs(cell: str) -> NDArray:
    if not _WHOLE_NUMBERS.fullmatch(cell := cell.strip("[]").replace(",", " ")):
        raise ValueError
    pairs = np.array(cell.split(), np.int32).reshape(-1, 2)
    return pairs if pairs[:, 1].any() else pairs[:0]  # some write an empty mask as "1 0"
