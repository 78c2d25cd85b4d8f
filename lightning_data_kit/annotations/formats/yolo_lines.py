"""The lines of YOLO label files: a class, and then a box, a polygon, or a box with keypoints or one more number."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.annotations import keypoints
from lightning_data_kit.annotations.contents import Annotations, Request, column_table, refuse_all, sentences
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.ragged import Ragged, offsets_of, ranges
from lightning_data_kit.vision.shapes import Outlines, Shapes

MOST_CLASSES = 100_000

_SIXTH = "sixth number"
_FILES_AT_ONCE = 4096
_SAMPLED_LINES, _SAMPLED_POINTS = 200, 200
_MARGIN = 0.1  # the share of its box by which a keypoint may lie outside it


@dataclass(frozen=True)
class Legend:
    """What the numbers in label files mean.

    Attributes:
        origin: What says so, for messages.
        classes: The names by number. Without them, the numbers are the names.
        keypoint_shape: How many keypoints follow a box, and how many numbers each has.
    """

    origin: object
    classes: Mapping[int, str] | None
    keypoint_shape: tuple[int, int] | None = None
    keypoint_names: tuple[str, ...] = ()
    keypoint_flip: tuple[int, ...] | None = None


class _Lines:
    """The lines of some files that are not blank: each one's file, number and numbers. A word is infinity."""

    def __init__(self, files: Sequence[tuple[str, str]]) -> None:
        self._files = files
        parts = [self._split(first) for first in range(0, len(files) or 1, _FILES_AT_ONCE)]
        self.files, self.numbers = (np.concatenate([part[i] for part in parts]) for i in range(2))
        self.values = Ragged.joined([part[2] for part in parts])
        self.starts, self.counts = self.values.offsets[:-1], self.values.lengths - 1  # of numbers after the class

    def _split(self, first: int) -> tuple[NDArray, NDArray, Ragged]:
        each = [text.splitlines() for _, text in self._files[first : first + _FILES_AT_ONCE]]
        counts = np.array(list(map(len, each)), np.int64)
        lines = pc.utf8_trim_whitespace(pa.array(list(itertools.chain.from_iterable(each)), pa.large_string()))
        kept = np.flatnonzero(pc.binary_length(lines))
        words = pc.utf8_split_whitespace(lines.take(kept))
        try:
            values = words.values.cast(pa.float64()).to_numpy()
        except pa.ArrowInvalid:
            values = np.array(list(map(_number, words.values.to_pylist())))
        files = np.repeat(np.arange(first, first + len(each)), counts)
        return (
            files[kept],
            ranges(np.ones_like(counts), counts)[kept],
            Ragged(values, np.array(words.offsets, np.int64)),
        )

    def column(self, place: int, count: int) -> NDArray:
        """Return some numbers of each line, of which those past its end are not its own."""
        return np.asarray(self.values.values.take(self.starts[:, None] + place + np.arange(count), mode="clip"))

    def name(self, line: int) -> str:
        return self._files[self.files[line]][0]

    def text(self, line: int) -> str:
        return self._files[self.files[line]][1].splitlines()[self.numbers[line] - 1]


def read_labels(
    images: Sequence[tuple[str, int]], files: Sequence[tuple[str, str]], legend: Legend, request: Request
) -> Annotations:
    """Make the table of some images. A polygon gives the box around it.

    Args:
        images: The name of each, and which of the files holds its labels, or -1.
        files: The name and the text of each label file.
    """
    lines = _Lines(files)
    shape = legend.keypoint_shape or _guessed_shape(lines, legend, request.box_format)
    usable = _usable(lines, legend, shape is not None)
    is_polygon = (lines.counts > 5) & usable & (shape is None)
    sizes = np.where(is_polygon, lines.counts, 0)
    points = Ragged(lines.values.values[ranges(lines.starts + 1, sizes)].reshape(-1, 2), offsets_of(sizes // 2))
    low, high = points.reduced(np.minimum), points.reduced(np.maximum)
    boxes = np.where(is_polygon[:, None], np.hstack([(low + high) / 2, high - low]), lines.column(1, 4))

    by_file = Ragged(np.flatnonzero(usable), offsets_of(np.bincount(lines.files[usable], minlength=len(files) + 1)))
    own = by_file[np.array([file for _, file in images], np.int64)]
    rows, empty = own.values, np.flatnonzero(own.lengths == 0)
    picked = pa.concat_arrays([pa.array(np.arange(len(rows))), pa.nulls(len(empty), pa.int64())])
    numbers, codes = np.unique(lines.column(0, 1)[rows, 0].astype(np.int64), return_inverse=True)
    classes = legend.classes or dict(enumerate(map(str, range(numbers.max(initial=-1) + 1))))
    labels = pa.array([classes[number] for number in numbers.tolist()], pa.string()).take(codes)
    cells = {"label": labels, **dict(zip(("cx", "cy", "w", "h"), boxes[rows].T, strict=True))}
    extras = np.where(lines.counts == 5, lines.column(5, 1)[:, 0], 0)[rows]
    if not (are_scores := bool(((extras >= 0) & (extras <= 1)).all())):
        cells[_SIXTH] = extras
    names = pa.array([name for name, _ in images], pa.string())
    columns = {"filename": names.take(np.append(own.repeated(np.arange(len(images))), empty))}
    columns |= {name: pc.take(column, picked) for name, column in cells.items()}
    file_names = pa.array([name for name, _ in files], pa.string())
    places = sentences(file_names.take(lines.files[rows]), " line ", lines.numbers[rows])
    found = Annotations(
        column_table(pa.concat_arrays([places, names.take(empty)]), columns, legend.origin),
        box_format="cxcywhn",
        categories={name: number for number, name in classes.items()},
        roles={} if are_scores else {"angle": _SIXTH},
    )
    if are_scores and extras.any():
        found.notes.append("the sixth number of a line is taken for a confidence score, and not used")
    if shape:
        found.held.add("keypoints")
        if "keypoints" in request.targets:
            found.shapes = _keypoints(lines, rows, shape, legend)
    elif is_polygon.any():
        found.held.add("rotated_boxes" if (sizes[is_polygon] == 8).all() else "masks")
        if {"masks", "rotated_boxes"}.intersection(request.targets):
            outlined = Ragged(points.values.astype(np.float32), points.offsets)[rows[is_polygon[rows]]]
            found.shapes = Shapes(Outlines.of_polygons(Ragged(outlined, offsets_of(is_polygon[rows]))))
            found.held -= {"rotated_boxes"}
    return found


def _usable(lines: _Lines, legend: Legend, has_keypoints: bool) -> NDArray[np.bool_]:
    """Tell which lines are objects, and refuse the others. Only keypoints may be NaN."""
    counts, labels, origin = lines.counts, lines.column(0, 1)[:, 0], legend.origin
    has_words = Ragged(np.isinf(lines.values.values), lines.values.offsets).reduced(np.logical_or) > 0
    is_broken = (counts < 4) | has_words | np.isnan(lines.column(0, 5)).any(axis=1)
    is_unknown = ~np.isin(labels, list(legend.classes or range(MOST_CLASSES)))
    stated = 4 + legend.keypoint_shape[0] * legend.keypoint_shape[1] if legend.keypoint_shape else None
    misfits = (
        ~np.isin(counts, (4, stated, stated + 1)) if stated else (counts > 5) & (counts % 2 > 0) & (not has_keypoints)
    )

    def fault(line: int) -> str:
        if is_broken[line]:
            return f"must be a class's number and a box or a polygon, not {lines.text(line)[:80]!r}."
        if is_unknown[line]:
            return f"has class {labels[line]:g}, which the names in {origin} lack."
        if stated:
            return (
                f"has {counts[line]} numbers after its class, but a box and the `kpt_shape` of {origin} make "
                f"{stated}. Fix `kpt_shape`, or remove it if these are polygons."
            )
        return (
            f"has {counts[line]} numbers after its class, which is neither a box nor a polygon. If they are a box and "
            "keypoints, give `kpt_shape` in the dataset's YAML."
        )

    wrong: NDArray[np.bool_] = is_broken | is_unknown | misfits
    refuse_all([f"{lines.name(i)} line {lines.numbers[i]} {fault(i)}" for i in np.flatnonzero(wrong).tolist()])
    return ~wrong


def _keypoints(lines: _Lines, rows: NDArray, shape: tuple[int, int], legend: Legend) -> Shapes:
    count, size = shape
    points = lines.column(5, count * size)[rows].reshape(-1, count, size)
    is_short = lines.counts[rows] < 4 + count * size
    if (odd := is_short & (lines.counts[rows] > 5)).any():
        raise DataError(f"{lines.name(rows[odd][0])} has lines with fewer than the {count} keypoints of the others.")
    points[is_short] = 0
    names = legend.keypoint_names or keypoints.numbered(count)
    return Shapes(
        None, keypoints.with_visibility(points), None, names, legend.keypoint_flip or keypoints.flip_of(names)
    )


def _number(word: str) -> float:
    try:
        return float(word)
    except ValueError:
        return np.inf


def _guessed_shape(lines: _Lines, legend: Legend, box_format: str | None) -> tuple[int, int] | None:
    """Tell keypoints from polygons where no ``kpt_shape`` is given. The format says polygons, so doubt asks."""
    long = np.flatnonzero(lines.counts > 5)
    sampled = [(lines.name(i), lines.values[i][1:]) for i in long[:: len(long) // _SAMPLED_LINES + 1].tolist()]
    sampled = [(name, values) for name, values in sampled if not np.isinf(values).any()]
    for size in (3, 2):
        signs = [_keypoint_sign(values, size) for _, values in sampled]
        if signs.count(False) > 0.3 * len(signs) or signs.count(True) <= 0.3 * len(signs):
            continue
        name, values = sampled[signs.index(True)]
        count = len(values[4:]) // size
        if box_format in ("cxcywhn", "xyxyn"):
            return (count, size) if box_format == "cxcywhn" else None
        raise DataError(
            f"Lines such as those of {name} look like a box and then keypoints, but {legend.origin} has no "
            f"`kpt_shape`, which makes them polygons. For keypoints, put `kpt_shape: [{count}, {size}]` in the "
            "dataset's YAML or pass box_format='cxcywhn'. For polygons, pass box_format='xyxyn'."
        )
    return None


def _keypoint_sign(values: NDArray, size: int) -> bool | None:
    """Tell whether a line is a box and then keypoints of ``size`` numbers. ``None`` if it is as likely a polygon."""
    center, sides = values[:2], values[2:4]
    if len(values[4:]) % size or (np.abs(center - 0.5) + sides / 2 > 0.52).any():
        return False
    points = values[4:].reshape(-1, size)
    if size == 3 and np.isin(points[:, 2], (0, 1, 2)).all():  # whether each is visible
        return True
    shown = points[(points[:, :2] > 0).any(axis=1), :2]  # missing ones are 0 or -1
    if (np.abs(shown - center) > sides * (0.5 + _MARGIN)).any():
        return False
    if len(values) % 2 or len(shown) < len(points):
        return len(values) > 6 or None
    # Read as a point, a box's width and height lie far from the others, or else tangle the outline.
    outline = values.reshape(-1, 2)[:_SAMPLED_POINTS]
    is_far = np.linalg.norm(sides - center) > 2 * np.linalg.norm(shown - center, axis=1).max()
    return bool(is_far or _crosses_itself(outline)) or None


def _crosses_itself(outline: NDArray) -> bool:
    edges, offsets = np.roll(outline, -1, axis=0) - outline, outline[None] - outline[:, None]
    sides = edges[:, None, 0] * offsets[..., 1] - edges[:, None, 1] * offsets[..., 0]
    separates = sides * np.roll(sides, -1, axis=1) < -1e-12  # edge i's line has the ends of edge j on either side
    return bool((separates & separates.T).any())
