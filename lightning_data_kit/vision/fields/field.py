"""The contract for one kind of target, such as boxes or a class mask."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC, decoded
from lightning_data_kit.vision.fields.values import ObjectRows, as_numpy, concatenate, take_rows
from lightning_data_kit.vision.resampling import Matrix, Size

Primitive = Literal["points", "boxes", "mask", "masks", "image"]
"""What albumentations and torchvision can move."""


VALID = "_valid"
"""What follows a field's name, in a batch, for the mask of where it has values."""


class Warp(NamedTuple):
    """An affine map from one image onto another.

    Attributes:
        matrix: Maps continuous (x, y), in which the first pixel covers 0 to 1.
        size: The (height, width) that it maps from.
        canvas: The (height, width) that it maps onto.
        min_visibility: The share of its area that an object must keep. ``None`` keeps every object.
        keypoint_pairs: Keypoints that trade places if it mirrors.
        color: The affine map that the image's colors go through, if any.
    """

    matrix: Matrix
    size: Size
    canvas: Size
    min_visibility: float | None = 0
    keypoint_pairs: Sequence[tuple[int, int]] = ()
    color: NDArray | None = None

    @property
    def rotates(self) -> bool:
        """Whether upright edges stop being upright."""
        return bool(self.matrix[0, 1] or self.matrix[1, 0])

    @property
    def mirrors(self) -> bool:
        """Whether left and right trade places."""
        return bool(np.linalg.det(self.matrix) < 0)

    def inverse(self) -> "Warp":
        """Return the inverse, which drops no object."""
        return Warp(np.linalg.inv(self.matrix).astype(float), self.canvas, self.size, None)


class Masked(NamedTuple):
    """A batch's values, which are 0 wherever they are not valid."""

    values: torch.Tensor
    valid: torch.Tensor


class Overlay(NamedTuple):
    """A preview's picture of one image, ``zoom`` times its size, and the class number and name of each object."""

    picture: PIL.Image.Image
    zoom: float
    labels: list[int]
    names: list[str]


class Field(ABC):
    """How one kind of target moves with its image, gets into a batch, and is drawn.

    Only `warp` and `draw` have no default. The defaults suit an array whose `primitive` is points. A field holds
    settings but no data, must pickle, and never changes a value in place.

    Example:
        >>> from lightning_data_kit.vision.fields.keypoints import move_points
        >>> class Centers(Field):  # a point for each box
        ...     per_object = True
        ...
        ...     def warp(self, points, warp):
        ...         return move_points(points, warp.matrix)
        ...
        ...     def draw(self, points, overlay):
        ...         PIL.ImageDraw.Draw(overlay.picture).point((points * overlay.zoom).ravel().tolist())
        >>> sample = {"image": np.zeros((8, 8, 3), np.uint8), "boxes": [[0, 0, 4, 4]], "centers": [[2, 2]]}
        >>> dm = ImageDataModule([sample], val=None, image_size=16, fields={"centers": Centers()})
        >>> images, targets = dm.batch_at(0, 0)
    """

    per_object = False
    """Whether a value has a row for each of the sample's ``boxes``, which is dropped with its box."""
    fill: float = 0
    """What a field of pixels holds where the image is padding."""
    stride = 1
    """How many times smaller than their image a batch has a field of ``"masks"``."""
    is_image = False
    """Whether it is decoded, recolored and normalized as the image is, at a resolution of its own."""
    has_valid_mask = False
    """Whether `unpack` returns `Masked` values, whose mask the batch holds as ``<name>_valid``."""
    is_padded = False
    """Whether a stacked batch pads its rows with zeros even if they are not those of the objects."""
    is_drawn_apart = False
    """Whether a preview gives it pictures of its own, as it would hide the others."""

    def decode(self, data: bytes) -> NDArray:
        """Return the array in a shard's member, for `validate`. By default that is npy or JSON."""
        return np.asarray(decoded("npy" if data.startswith(NPY_MAGIC) else "json", data))

    def validate(self, value: Any, size: Size) -> Any:
        """Return what a source or a transform gave in the field's own form, or raise a `DataError`."""
        array = np.array(np.asarray(value), np.float32)
        return array.reshape(0, 2) if array.shape == (0,) else array

    def blank(self, count: int, size: Size) -> Any:
        """Return a value for so many objects of which nothing is known, or ``None`` if the field has no such form."""
        return None

    def as_array(self, value: Any) -> Any:
        """Return a value as the user's functions get it, if the field's own form is another."""
        return value

    # Geometry: Augment, the letterbox, mosaics and predictions.

    @abstractmethod
    def warp(self, value: Any, warp: Warp) -> Any:
        """Return a value on the warp's canvas, with all its rows."""

    def bounds(self, value: Any, canvas: Size) -> NDArray | None:
        """Return the xyxy box around each object, if the field knows their outlines.

        The box of an object that is rotated, cut or covered shrinks to it.
        """
        return None

    def to_original(self, prediction: torch.Tensor, warp: Warp) -> torch.Tensor:
        """Take a prediction back from the warp's canvas."""
        return torch.from_numpy(self.warp(as_numpy(prediction), warp.inverse())).float().to(prediction.device)

    # Objects that are dropped, and samples that are mixed.

    def is_per_object(self, value: Any, count: int) -> bool:
        """Tell whether a value has a row for each of so many objects."""
        return self.per_object

    def select(self, value: Any, rows: NDArray[np.intp]) -> Any:
        """Return these objects' rows."""
        return take_rows(value, rows)

    def join(self, values: Sequence[Any]) -> Any:
        """Return one value for images that share a canvas: all their objects, or the pixels that each covers."""
        return concatenate(values)

    def covered(self, value: Any, cover: NDArray[np.bool_]) -> Any:
        """Return the objects' rows once other objects are pasted over these pixels."""
        return value

    # albumentations and torchvision.

    def primitive(self, value: Any) -> Primitive:
        """Return what other libraries are to take a value for."""
        return "points"

    def to_primitive(self, value: Any) -> Any:
        """Return a value as its `primitive`.

        Points are an array of [n, 2], in pixel numbers. A sample's pixels are an array of [H, W] or [H, W, C], and a
        batch's are a tensor of [B, ..., H, W]. Masks, one for each box, are uint8 of [n, H, W].
        """
        if value.shape[self.per_object :][-1:] != (2,):
            raise DataError(
                f"{type(self).__name__} has values of shape {list(value.shape)}, which albumentations and torchvision "
                "cannot move as points (x, y). Override its to_primitive and from_primitive, or use Augment."
            )
        return value.reshape(-1, 2)

    def from_primitive(self, value: Any, moved: Any, size: Size) -> Any:
        """Return a value, given what a library made of its `to_primitive`, in an image that now has this size."""
        return moved.reshape(value.shape)

    def after_library(self, value: Any, mirrors: bool, padding: NDArray[np.bool_] | None) -> Any:
        """Return the objects' rows after `from_primitive`, given whether the image was mirrored, and any padding."""
        return value

    # From the worker to the batch.

    def finish(self, value: Any, canvas: Size) -> Any:
        """Return a sample's value after its last transform, as `pack` takes it. A `DataError` names the sample."""
        array = np.asarray(value)
        return array.astype(np.float32) if array.dtype == np.float64 else array

    def pack(self, values: list[Any], canvas: Size, arena: Arena) -> Any:
        """Return, in the worker, a batch's values as a few arrays."""
        return ObjectRows.of(values)

    def unpack(self, packed: Any, device: torch.device, buffers: BufferPool) -> Any:
        """Return a stacked tensor, a list with a tensor for each image, or an `ObjectRows`.

        The arena is only lent. Move arrays with ``to_device``, which keeps pinned memory until the copy is done.
        """
        return packed

    @abstractmethod
    def draw(self, value: NDArray, overlay: Overlay) -> None:
        """Draw one image's value, in the form that its batch has."""
