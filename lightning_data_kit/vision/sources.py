"""Sources whose images are files, so that they can be decoded at a smaller size and cached."""

import functools
import io
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.orders import permutation
from lightning_data_kit.storage.shards.encoding import NPY_MAGIC, decoded
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.decoding import Header, are_full_range, decode, read_header
from lightning_data_kit.vision.pixel_checks import BANDS_ADVICE, SCALE_ADVICE
from lightning_data_kit.vision.resampling import Image, Size, resize, size_of
from lightning_data_kit.vision.samples import Sample

_RANGE_PROBES = 32


class Pixels(NamedTuple):
    """The part of a sample that takes decoding."""

    image: Image  # the whole picture, at the size that was asked for
    size: Size  # its size in the file, which is the frame of the boxes, keypoints and mask
    mask: Image | None = None


class ImageSource(ABC):
    """A source that keeps decoding apart from the rest of a sample.

    Attributes:
        cache_key: Changes whenever a file, or a setting that affects `pixels`, does. Without one nothing is cached.
        cache_slot: Optional. Names the files whatever their state, so that a cache of an earlier state is removed.
        store: Where the files are. It decides the order of an epoch, and what is read ahead.
    """

    cache_key: str
    store: Store | None = None

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        """Decode a sample, always to the same values.

        Args:
            index: The sample's id.
            wanted: Given the image's own size, returns the size to decode it to.
            extra: The job's ``extra``, where the loader's process has read ahead.
        """

    def fields(self, index: int, extra: Any = None) -> Sample:
        """Return the rest of a sample, in new arrays and in the form that `Schema.validate` gives."""
        return {}

    def original_size(self, index: int) -> Size | None:
        """Return the size that predictions are mapped back to, if the file is a smaller copy of the image."""
        return None

    def decode(self, data: bytes, wanted: Callable[[Size], Size] | None, header: Header | None = None) -> Pixels:
        """Decode one of this source's image files or npy arrays."""
        if not data.startswith(NPY_MAGIC):
            return Pixels(*decode(data, wanted, header, lambda: self.is_full_range))
        image = _array_image(data)
        size = size_of(image)
        image = np.ascontiguousarray(np.broadcast_to(np.atleast_3d(image), (*size, 3)))
        return Pixels(resize(image, wanted(size) if wanted else size), size)

    def image_bytes(self, index: int) -> bytes:
        """Return a sample's image file, for `is_full_range`."""
        return b""

    @functools.cached_property
    def is_full_range(self) -> bool:
        """Whether the 16-bit images use their range, judged by the same few files in every process."""
        ids = permutation(len(self), 0).take(np.arange(min(len(self), _RANGE_PROBES)))
        return are_full_range(map(self.image_bytes, ids.tolist()))

    def __getitem__(self, index: int) -> Sample:
        if not 0 <= index < len(self):
            raise IndexError(index)
        return sample_of(self.pixels(index), self.fields(index))


def store_of(source: object) -> Store | None:
    """Return the store that a source reads, if it has one."""
    return source.store if isinstance(source, ImageSource) else None


def header_of(data: bytes) -> Header:
    """Return the header of an image file or npy array, or zeros if it is neither."""
    try:
        return _header(data)
    except DataError:
        return Header(0, 0, 0)


def why_no_image(data: bytes) -> str:
    """Say what is wrong with a file for which `header_of` gave zeros."""
    try:
        _header(data)
    except DataError as error:
        return str(error)
    return "it changed during the scan"


def _header(data: bytes) -> Header:
    return Header(*size_of(_array_image(data)), 1) if data.startswith(NPY_MAGIC) else read_header(io.BytesIO(data))


def _array_image(data: bytes) -> Image:
    image: Image = decoded("npy", data)
    if image.dtype != np.uint8 or image.ndim < 2 or image.shape[2:] not in ((), (1,), (3,)) or not image.size:
        raise DataError(
            f"it is {image.dtype} {list(image.shape)}, not uint8 of (height, width) or (height, width, 3). "
            + (BANDS_ADVICE if image.dtype == np.uint8 else SCALE_ADVICE)
        )
    return image


def sample_of(pixels: Pixels, fields: Sample) -> Sample:
    """Join the two parts of a sample."""
    return {"image": pixels.image, **({} if pixels.mask is None else {"mask": pixels.mask}), **fields}
