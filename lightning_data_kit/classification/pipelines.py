"""The size to decode to: capped for training, and for evaluation that of timm and torchvision, which use Pillow."""

from typing import Literal

import numpy as np
import PIL.Image

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline

Interpolation = Literal["bilinear", "bicubic"]


class CappedPipeline(ImagePipeline):
    """Decodes within ``max_side`` even for small crops, which would otherwise keep every image whole in the cache."""

    def working_size(self, size: Size) -> Size:
        return min(super().working_size(size), self._capped(size))


class CroppingPipeline(ImagePipeline):
    """Has each image decoded to just the size that is cropped from, so that it is not resampled again."""

    def working_size(self, size: Size) -> Size:
        assert self.canvas
        across, down, _, _ = self.resize.terms(size, self.canvas)
        return round(size[0] * down), round(size[1] * across)


def resized_by_pillow(image: Image, size: Size, interpolation: Interpolation) -> Image:
    """Return an 8-bit gray or RGB image at another size."""
    if image.dtype != np.uint8 or image.shape[2] not in (1, 3):
        raise DataError("eval_interpolation is for 8-bit gray or RGB images. Leave it out")
    picture = PIL.Image.fromarray(image if image.shape[2] == 3 else image[..., 0])
    return np.array(picture.resize(size[::-1], PIL.Image.Resampling[interpolation.upper()])).reshape(*size, -1)
