"""Draw a training window: anywhere on what is trained on, or on an object."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.resampling import Size


class SceneObjects(NamedTuple):
    """What is worth a window in one scene: xyxy boxes, and a number for the class of each."""

    boxes: NDArray
    classes: NDArray[np.integer]


class TrainingArea:
    """The part of one scene that is trained on. No window that it gives touches any other.

    Args:
        trained: The scene, or some of its blocks.
        held_out: Its other blocks.
    """

    def __init__(self, size: Size, shape: Size, trained: Sequence[Window], held_out: Sequence[Window]) -> None:
        self._scene, self._shape, self._held_out = Window(0, 0, *size), shape, held_out
        self.trained = trained

    def anywhere(self, rng: np.random.Generator) -> Window:
        """Return a window around a random pixel."""
        ends = np.cumsum([block.area for block in self.trained])
        block = self.trained[int(ends.searchsorted(rng.integers(ends[-1]), "right"))]
        top = _start_in(block.top, block.bottom, self._shape[0], self._scene.height, rng)
        return self._allowed(top, _start_in(block.left, block.right, self._shape[1], self._scene.width, rng), block)

    def on_object(self, objects: SceneObjects, rng: np.random.Generator) -> Window:
        """Return a window that holds an object at a random place. Each class is as likely, however rare."""
        rows = np.flatnonzero(objects.classes == rng.choice(np.unique(objects.classes)))
        box = objects.boxes[rng.choice(rows)]
        block = next(block for block in self.trained if centers_in(box[None], block)[0])
        top, left = _start_over(box[1], box[3], self._shape[0], rng), _start_over(box[0], box[2], self._shape[1], rng)
        return self._allowed(top, left, block)

    def own(self, objects: SceneObjects) -> SceneObjects:
        """Return the objects whose centers are trained on."""
        kept = np.any([centers_in(objects.boxes, block) for block in self.trained], axis=0)
        return SceneObjects(objects.boxes[kept], objects.classes[kept])

    def _allowed(self, top: int, left: int, block: Window) -> Window:
        """Move a window into the scene, and into its block if it would otherwise touch a held-out one."""
        window = self._inside(top, left, self._scene)
        return self._inside(top, left, block) if any((window & other).area for other in self._held_out) else window

    def _inside(self, top: int, left: int, outer: Window) -> Window:
        height, width = min(self._shape[0], outer.height), min(self._shape[1], outer.width)
        top, left = min(max(top, outer.top), outer.bottom - height), min(max(left, outer.left), outer.right - width)
        return Window(top, left, height, width)


def centers_in(boxes: NDArray, window: Window) -> NDArray[np.bool_]:
    """Tell which boxes have their centers in a window. Of windows that share no pixel, at most one has each."""
    x, y = ((boxes[:, :2].astype(float) + boxes[:, 2:]) / 2).T
    inside: NDArray[np.bool_] = (x >= window.left) & (x < window.right) & (y >= window.top) & (y < window.bottom)
    return inside


def _start_in(low: int, high: int, side: int, length: int, rng: np.random.Generator) -> int:
    """Return the start of a window whose middle lies between two places.

    It may lie a little outside the scene. Those windows end up on the edge, whose pixels would else hardly be seen.
    """
    last = max(length - side, 0)
    margin = min(side, last) // 4
    first, final = (min(max(place - side // 2, -margin), last + margin) for place in (low, high - 1))
    return int(rng.integers(first, final + 1))


def _start_over(low: float, high: float, side: int, rng: np.random.Generator) -> int:
    """Return the start of a window that holds a stretch, or that lies within a longer one."""
    first, final = sorted((int(np.ceil(high)) - side, int(low)))
    return int(rng.integers(first, final + 1))
