"""What people draw in labeling tools, and the table that the drawings of many images make."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.annotations import keypoints
from lightning_data_kit.annotations.contents import CORNERS, SIZE, Annotations, Request, box_table
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.ragged import Ragged
from lightning_data_kit.vision.shapes import Outlines, Shapes

Point = Sequence[float]

_ELLIPSE = np.linspace(0, 2 * np.pi, 64, endpoint=False)


class Region(NamedTuple):
    """One drawing.

    Attributes:
        kind: ``"rectangle"``, ``"rotated"`` for a rectangle at an angle, ``"outline"``, ``"line"`` or ``"point"``.
        box: The xyxy box around it.
        points: Its keypoints by name, as x, y and visibility.
        group: Outlines of one class and group are parts of one object, and the group's points are its keypoints.
    """

    kind: str
    box: Sequence[float]
    polygons: Sequence[Any] = ()
    runs: Any = ()
    points: Mapping[str, Point] = {}
    label: str | None = None
    group: str | None = None
    difficult: bool = False

    def named(self, label: Any, group: Any = None) -> "Region":
        """Return it with a class."""
        return self._replace(label=None if label is None else str(label), group=None if group is None else str(group))


def _around(points: Iterable[Point]) -> list[float]:
    xs, ys = zip(*((float(x), float(y)) for x, y in points), strict=True)
    if not math.isfinite(sum(xs) + sum(ys)):
        raise DataError("a region has a point that is not a number")
    return [min(xs), min(ys), max(xs), max(ys)]


def polygon(points: Sequence[Point], kind: str = "outline") -> Region:
    """Return a polygon, or the four corners of a rectangle."""
    return Region(kind, _around(points), [points])


def line(points: Sequence[Point]) -> Region:
    """Return an open line, which has a box and no mask."""
    return Region("line", _around(points))


def point(x: float, y: float, name: str | None = None) -> Region:
    """Return a point, which is an object only as the keypoint of another."""
    return Region("point", _around([(x, y)]), points={name or "0": (float(x), float(y), 2)})


def rectangle(x1: float, y1: float, x2: float, y2: float, degrees: float = 0) -> Region:
    """Return the rectangle between two opposite corners, rotated clockwise about its center."""
    left, top, right, bottom = box = _around([(x1, y1), (x2, y2)])
    corners = [(left, top), (right, top), (right, bottom), (left, bottom)]
    if not degrees:
        return Region("rectangle", box, [corners])
    center = np.array([left + right, top + bottom]) / 2
    return polygon((center + _rotated(corners - center, math.radians(degrees))).tolist(), "rotated")


def ellipse(x: float, y: float, a: float, b: float, radians: float = 0) -> Region:
    """Return the ellipse of a center and two radii, rotated clockwise."""
    cos, sin = math.cos(radians), math.sin(radians)
    across, down = math.hypot(a * cos, b * sin), math.hypot(a * sin, b * cos)
    outline = _rotated(np.column_stack([a * np.cos(_ELLIPSE), b * np.sin(_ELLIPSE)]), radians) + np.array([x, y])
    return Region("outline", _around([(x - across, y - down), (x + across, y + down)]), [outline])


def painted(runs: NDArray, height: int) -> Region:
    """Return a mask of runs in an image of this height. An empty one has a box without area."""
    box = Outlines.of_runs(Ragged.of_pairs([runs], np.int64)).bounds(np.array([height]))[0]
    return Region("outline", np.nan_to_num(box).tolist(), runs=runs)


def _rotated(points: NDArray, radians: float) -> NDArray:
    cos, sin = math.cos(radians), math.sin(radians)
    return points @ np.array([[cos, sin], [-sin, cos]])


class Drawings:
    """Collects the regions of one image after another. Only the shapes that were asked for are kept."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._rows: list[tuple] = []
        self._shapes: list[Region] = []
        self._kinds: Counter[str] = Counter()
        self._loose_points = 0
        self._has_keypoints = False

    def add(self, place: Any, image: str, size: Sequence[Any], regions: Sequence[tuple[Any, Region]]) -> None:
        """Add an image.

        Args:
            place: Where the image is written, as `box_table` takes it.
            image: Its name.
            size: Its width and height, or two ``None``.
            regions: Where each region is written, and the region.
        """
        objects = _merged([both for both in regions if both[1].kind != "point"])
        for region in (region for _, region in regions if region.kind == "point"):
            if (owner := _owner(region, [own for _, own in objects])) is None:
                self._loose_points += 1
            else:
                where, own = objects[owner]
                objects[owner] = where, own._replace(points={**own.points, **region.points})
        for where, region in objects:
            self._rows.append((where, image, *size, region.label, *region.box, region.difficult))
            self._kinds[region.kind] += 1
            self._has_keypoints |= bool(region.points)
        if not objects:
            self._rows.append((place, image))
        if self._request.targets:
            self._shapes += [region for _, region in objects] or [Region("", ())]

    def annotations(
        self, origin: Any, box_format: str = "xyxy", names: Sequence[str] = (), **facts: Any
    ) -> Annotations:
        """Return the table.

        Args:
            origin: As `box_table` takes it.
            box_format: ``"xyxyn"`` if all numbers are fractions of the image's size.
            names: The keypoints in order, if the format lists them. Others follow, sorted.
            facts: Further attributes of the `Annotations`.
        """
        label = self._request.label or "label"
        table = box_table(self._rows, ("filename", *SIZE, label, *CORNERS, "difficult"), origin)
        found = Annotations(table, box_format=box_format, shapes=self._collected(names), **facts)
        held = {
            "masks": self._kinds["outline"],
            "rotated_boxes": self._kinds["rotated"],
            "keypoints": self._has_keypoints,
        }
        found.held = {target for target, count in held.items() if count}
        if self._loose_points:
            found.notes.append(f"left out {self._loose_points:,} keypoints that cannot be matched to a single object")
        if "masks" in self._request.targets and self._kinds["rectangle"]:
            found.notes.append(f"{self._kinds['rectangle']:,} rectangles are masks that fill their box")
        return found

    def _collected(self, listed: Sequence[str]) -> Shapes:
        regions, targets = self._shapes, self._request.targets
        masks = None
        if "rotated_boxes" in targets or ("masks" in targets and (self._kinds["outline"] or self._kinds["rotated"])):
            masks = Outlines.of([region.polygons for region in regions], [region.runs for region in regions])
        if "keypoints" not in targets or not self._has_keypoints:
            return Shapes(masks)
        others = {name for region in regions for name in region.points}.difference(listed)
        names = (*listed, *sorted(others, key=lambda name: name.zfill(9) if name.isdecimal() else name))
        points = np.array([[region.points.get(name, (0, 0, 0)) for name in names] for region in regions])
        return Shapes(masks, keypoints.with_visibility(points), None, names, keypoints.flip_of(names))


def _merged(regions: list[tuple[Any, Region]]) -> list[tuple[Any, Region]]:
    """Make one object of the regions that share a class and a group, if there is an outline among them."""
    outlined = {(own.label, own.group) for _, own in regions if own.group is not None and own.kind == "outline"}
    if not outlined:
        return regions
    objects = defaultdict(list)
    for number, (place, own) in enumerate(regions):
        objects[key if (key := (own.label, own.group)) in outlined else number].append((place, own))
    return [(parts[0][0], _union([own for _, own in parts])) for parts in objects.values()]


def _union(parts: list[Region]) -> Region:
    outlines = [part for part in parts if part.kind == "outline"] or parts
    return outlines[0]._replace(
        box=_around(corner for part in parts for corner in (part.box[:2], part.box[2:])),
        polygons=[polygon for part in outlines for polygon in part.polygons],
        runs=Ragged.of_pairs([part.runs for part in outlines], np.int64).values,
        points={name: place for part in parts for name, place in part.points.items()},
    )


def _owner(region: Region, objects: list[Region]) -> int | None:
    """Return the one object of a point's group or else the one whose box it lies in, unless that has such a point."""
    x, y = region.box[:2]
    owners = [i for i, own in enumerate(objects) if own.group == region.group] if region.group is not None else []
    if len(owners) != 1:
        boxes = ((i, objects[i].box) for i in owners or range(len(objects)))
        owners = [i for i, (left, top, right, bottom) in boxes if left <= x <= right and top <= y <= bottom]
    return owners[0] if len(owners) == 1 and not objects[owners[0]].points.keys() & region.points.keys() else None
