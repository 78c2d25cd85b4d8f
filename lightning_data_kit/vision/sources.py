"""Sources whose images are files, so that they can be decoded at a smaller size and cached."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.order.orders import permutation
from lightning_data_kit.vision.decoding import are_full_range
from lightning_data_kit.vision.resampling import Image, Size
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
    """

    cache_key: str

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


def sample_of(pixels: Pixels, fields: Sample) -> Sample:
    """Join the two parts of a sample."""
    return {"image": pixels.image, **({} if pixels.mask is None else {"mask": pixels.mask}), **fields}
