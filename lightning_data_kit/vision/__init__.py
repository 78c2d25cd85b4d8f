"""What images share: decoding, `Augment`, adapters for other libraries, and drawing."""

from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.decoding import read_image
from lightning_data_kit.vision.transforms.augment import Augment
from lightning_data_kit.vision.transforms.fusion.fusing import fuse

__all__ = ["Augment", "ImageBatch", "fuse", "read_image"]
