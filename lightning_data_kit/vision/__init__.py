"""What images share: decoding, `Augment`, adapters for other libraries, and drawing."""

from typing import TYPE_CHECKING

from lightning_data_kit.lazy import lazy_names

if TYPE_CHECKING:
    from lightning_data_kit.vision.batch import ImageBatch
    from lightning_data_kit.vision.decoding import read_image
    from lightning_data_kit.vision.transforms.augment import Augment
    from lightning_data_kit.vision.transforms.fusion.fusing import fuse
else:
    __getattr__, __dir__ = lazy_names(__name__)

__all__ = ["Augment", "ImageBatch", "fuse", "read_image"]
