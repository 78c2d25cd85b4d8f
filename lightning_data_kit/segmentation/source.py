"""Images with masks, and the members of a shard that they are."""

import functools
import io
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.segmentation.masks import MaskRules, at_image_size
from lightning_data_kit.storage.shards import Shards
from lightning_data_kit.storage.shards.pairing import Finder, Suffixes
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.headers import Header, read_header, unturned
from lightning_data_kit.vision.resampling import Image, Size
from lightning_data_kit.vision.shard_source import IMAGE_TIERS, IMAGE_WORDS, ImageMembers, ShardSource, worded
from lightning_data_kit.vision.sources import Pixels, header_in

MASK_WORDS = (
    *("mask", "masks", "label", "labels", "lbl", "seg", "segm", "segmentation", "segmap", "semseg", "semantic"),
    *("gt", "ann", "annot", "annotation", "target"),
)
PHOTOS = ("jpg", "jpeg", "jpe", "jfif", "webp")
_LOSSLESS = ("png", "tif", "tiff", "bmp", "gif")


@dataclass(frozen=True)
class PairMembers(ImageMembers):
    """Finds the mask by its usual names too: one that says so, else what is left beside a photo, else an array."""

    def choose(self, find: Finder) -> Suffixes:
        given = self.named(find)
        has_image = given["image"] or find([PHOTOS, worded(IMAGE_WORDS)], ())
        tiers = worded(MASK_WORDS), (*_LOSSLESS, "npy") if has_image else ("npy",) * bool(find([_LOSSLESS], ()))
        return self.filled(self.filled(given, "mask", tiers, find), "image", IMAGE_TIERS, find)


class UnturnedImages(ShardSource):
    """Images to predict on as they are stored, whatever their EXIF says."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self.cache_key += " unturned"

    def decode(self, data: bytes, wanted: Callable[[Size], Size] | None, header: Header | None = None) -> Pixels:
        return super().decode(data, wanted, Header(*unturned(header or read_header(io.BytesIO(data))).tolist()))

    @functools.cached_property
    def headers(self) -> NDArray[np.int32]:
        """Each image's `Header`, which tiles go by."""
        return unturned([header_in(self.store, index) for index in range(len(self))])


class MaskSource(ShardSource):
    """Images with masks of class numbers, from shards or from folders."""

    pixel_roles: tuple[str, ...] = ("image", "mask")

    def __init__(self, store: Store, rules: MaskRules) -> None:
        super().__init__(store)
        self.rules = rules
        self.change_rules()

    def change_rules(self, **changes: Any) -> None:
        """Take up what has been found out about the masks since they were opened."""
        self.rules = replace(self.rules, **changes)
        self.cache_key = f"{self.store.key} {self.rules}"

    def mask(self, index: int, extra: Any = None) -> Image:
        """Return a sample's class numbers."""
        return self.decode_member(index, "mask", extra, self.rules.classes)

    def stored_values(self, index: int, extra: Any = None) -> Image:
        """Return the values that a sample's class numbers are made from."""
        return self.decode_member(index, "mask", extra, self.rules.values)

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        if not extra and isinstance(self.store, Shards):
            extra = self.store.read_if_local(index, ("image", "mask"))
        pixels = super().pixels(index, wanted, extra)
        return pixels._replace(mask=at_image_size(self.mask(index, extra), pixels.size, self.store.place(index)))
