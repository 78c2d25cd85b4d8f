"""What objects have beside their boxes: masks that are not yet drawn, keypoints and rotated boxes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.vision.ragged import Ragged, offsets_of

Target = Literal["masks", "keypoints", "rotated_boxes"]


@dataclass(frozen=True, eq=False)
class Outlines:
    """The masks of some objects. Each is the union of its polygons and its runs. It is indexed by a slice or an array.

    Attributes:
        polygons: For each object its polygons, and for each of those its float32 (x, y) points. Pixel (0, 0) reaches
            from 0 to 1, as for boxes.
        runs: For each object its int32 (start, stop) pairs, which count the pixels of the image down each column.
    """

    polygons: Ragged
    runs: Ragged

    @classmethod
    def of(cls, polygons: Sequence[Sequence[Any]], runs: Sequence[Any]) -> "Outlines":
        """Join each object's list of polygons, and each object's runs."""
        points = Ragged.of_pairs([polygon for own in polygons for polygon in own], np.float32)
        return cls(Ragged(points, offsets_of(list(map(len, polygons)))), Ragged.of_pairs(runs, np.int32))

    @classmethod
    def empty(cls, count: int) -> "Outlines":
        """Return objects that have neither polygons nor runs."""
        offsets = np.zeros(count + 1, np.int64)
        return cls(Ragged(Ragged.of_pairs([], np.float32), offsets), Ragged(np.empty((0, 2), np.int32), offsets))

    @classmethod
    def of_polygons(cls, polygons: Ragged) -> "Outlines":
        """Return the masks of objects that have no runs."""
        return cls(polygons, cls.empty(len(polygons)).runs)

    @classmethod
    def of_runs(cls, runs: Ragged) -> "Outlines":
        """Return the masks of objects that have no polygons."""
        return cls(cls.empty(len(runs)).polygons, runs)

    @classmethod
    def joined(cls, parts: Sequence["Outlines"]) -> "Outlines":
        """Put the objects of one or more parts one after the other."""
        return cls(Ragged.joined([part.polygons for part in parts]), Ragged.joined([part.runs for part in parts]))

    def __len__(self) -> int:
        return len(self.runs)

    def __getitem__(self, objects: slice | NDArray) -> "Outlines":
        return Outlines(self.polygons[objects], self.runs[objects])

    @property
    def points(self) -> NDArray[np.float32]:
        """The points of all polygons."""
        points: NDArray[np.float32] = self.polygons.values.values
        return points

    def with_points(self, points: NDArray) -> "Outlines":
        """Return the masks with their polygons' points moved."""
        moved = Ragged(points.astype(np.float32, copy=False), self.polygons.values.offsets)
        return Outlines(Ragged(moved, self.polygons.offsets), self.runs)

    @property
    def are_drawn(self) -> NDArray[np.bool_]:
        """Whether each object has a polygon or a run."""
        return self.polygons.lengths + self.runs.lengths > 0

    def bounds(self, heights: NDArray) -> NDArray[np.float64]:
        """Return the xyxy box around each mask, or NaN, given the height of each one's image."""
        points, height = self.polygons.flattened(), self.runs.repeated(heights)
        (left, top), (right, bottom) = (
            divmod(self.runs.values[:, 0], height),
            divmod(self.runs.values[:, 1] - 1, height),
        )
        wraps = right > left
        starts = Ragged(np.column_stack([left, np.where(wraps, 0, top)]), self.runs.offsets)
        stops = Ragged(np.column_stack([right + 1, np.where(wraps, height, bottom + 1)]), self.runs.offsets)
        low = np.fmin(points.reduced(np.minimum), starts.reduced(np.minimum))
        return np.hstack([low, np.fmax(points.reduced(np.maximum), stops.reduced(np.maximum))])


@dataclass(frozen=True, eq=False)
class Shapes:
    """The targets that were asked for, with a row for each object. It is indexed by a slice or an array.

    Attributes:
        keypoints: float32 ``[n, K, 3]`` of x, y and COCO's visibility: 0 is not labeled, 1 hidden and 2 visible.
        rotated_boxes: float32 ``[n, 5]`` in torchvision's CXCYWHR, whose degrees go counterclockwise on the screen.
        keypoint_names: The K names, which are numbers where the format has none.
        keypoint_flip: Which keypoint takes the place of each in a mirror image, or ``None`` if that is not known.
    """

    masks: Outlines | None = None
    keypoints: NDArray[np.float32] | None = None
    rotated_boxes: NDArray[np.float32] | None = None
    keypoint_names: tuple[str, ...] = ()
    keypoint_flip: tuple[int, ...] | None = None

    def __getitem__(self, objects: slice | NDArray) -> "Shapes":
        return replace(self, **{name: value[objects] for name, value in self.targets().items()})

    def targets(self) -> dict[str, Any]:
        """Return the targets that it holds, by name."""
        found = {"masks": self.masks, "keypoints": self.keypoints, "rotated_boxes": self.rotated_boxes}
        return {name: value for name, value in found.items() if value is not None}

    def arrays(self) -> list[NDArray]:
        """Return its `values`, and the offsets that share them out among the objects."""
        lists = [] if self.masks is None else [self.masks.polygons, self.masks.polygons.values, self.masks.runs]
        return [*self.values(), *(own.offsets for own in lists)]

    def values(self) -> list[NDArray]:
        """Return the arrays of all its numbers."""
        masks = [] if self.masks is None else [self.masks.points, self.masks.runs.values]
        return masks + [array for array in (self.keypoints, self.rotated_boxes) if array is not None]
