"""The ``tiles`` argument."""

import dataclasses
import numbers
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from lightning_data_kit.engine.arguments import check_count, shown
from lightning_data_kit.engine.containers import PairOrCount, plain_arguments
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Size
from lightning_data_kit.vision.transforms.resizing import checked_size


@dataclass(frozen=True)
class Tiles:
    """Cuts large images, or scenes, into tiles at full resolution.

    Training takes random crops, and the other splits use a sliding window. All tiles of a scene go to the same split,
    unless there is only one scene.

    Args:
        size: A tile's side, or its (height, width). A smaller scene is padded.
        overlap: The fraction by which neighboring tiles of the sliding window overlap.
        per_image: Training tiles per scene and epoch. By default as many as the sliding window gives.
        object_share: The fraction of training tiles that are placed on an object: a box, or a mask class other than 0.
        min_visibility: In training, a box that a tile cuts is kept if this fraction of it is inside the tile.

    Example:
        >>> Tiles(512, overlap=0.25).stride
        (384, 384)
    """

    size: PairOrCount
    overlap: float = 0.25
    per_image: int | None = None
    object_share: float = 0.0
    min_visibility: float = 0.1

    def __post_init__(self) -> None:
        vars(self).update(plain_arguments(vars(self)))
        if checked_size("size", self.size) is None:
            raise DataError("Tiles needs a size, such as Tiles(512).")
        check_count("per_image", self.per_image)
        for name in ("overlap", "object_share", "min_visibility"):
            value = getattr(self, name)
            if not (isinstance(value, numbers.Real) and 0 <= float(value) <= 1):
                raise DataError(f"{name}={value!r} must be a share from 0 to 1, such as 0.25.")
        if self.overlap == 1:
            raise DataError("overlap is a share of a tile's side, and must be below 1.")

    @classmethod
    def of(cls, value: Any) -> "Tiles | None":
        """Return what a ``tiles`` argument holds, which a checkpoint or a YAML file gives as a dict."""
        if value is None or isinstance(value, Tiles):
            return value
        names = {field.name for field in dataclasses.fields(cls)}
        arguments = value.get("init_args", value) if isinstance(value, Mapping) else {}
        if "size" not in arguments or arguments.keys() - names:
            raise DataError(f"tiles={shown(value)} must be a Tiles, such as Tiles(512), or a dict of its arguments.")
        return cls(**arguments)

    def to_config(self) -> dict[str, Any]:
        """Return the plain form that checkpoints hold, which ``tiles`` also takes."""
        return dataclasses.asdict(self)

    @property
    def shape(self) -> Size:
        """A window's (height, width)."""
        shape = checked_size("size", self.size)
        assert shape is not None
        return shape

    @property
    def stride(self) -> Size:
        """How far down and across the grid's windows are from each other."""
        down, across = (max(side - round(side * self.overlap), 1) for side in self.shape)
        return down, across

    @property
    def draws(self) -> str:
        """All that decides which windows a training epoch has."""
        return f"{self.shape} every {self.stride}, per_image={self.per_image}, object_share={self.object_share:g}"
