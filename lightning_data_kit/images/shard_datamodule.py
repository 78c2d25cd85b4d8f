"""`ShardDataModule`."""

from collections.abc import Sequence
from typing import Any

from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.images.shards import checked_extra_keys, image_members, open_shards
from lightning_data_kit.storage.shards import Shards, ShardsArgument
from lightning_data_kit.vision.shard_source import ShardSource


class ShardKind(ImageKind):
    """Images with whatever other members their shards hold."""

    fixed_arguments = frozenset({"shards", "extra_keys"})

    def read(self, data: Any, split: str) -> ShardSource:
        return ShardSource(self.module.open_shards(data))


class ShardDataModule(ImageDataModule):
    """Images in ordinary WebDataset tars, on a disk or at a URL, as batches that unpack as ``images, targets``.

    ``targets`` holds the members that ``extra_keys`` and ``fields`` name. A subclass may override `read` to return a
    `ShardSource` of its own over `open_shards`.

    Args:
        shards: A tar, a folder of tars, a glob, a brace pattern, an fsspec URL, or a list of those.
        image_key: The ending of the image member's name, such as ``"left.jpg"``. Detected by default.
        extra_keys: Other members to include in the batch, such as ``"json"`` and ``"cls"``.
        disk_cache_gb: The size limit of the disk cache for remote shards, in GiB. ``cache=False`` turns it off.

    Example:
        >>> dm = ShardDataModule("data/train-{000..099}.tar", extra_keys=["cls"], image_size=224)  # doctest: +SKIP
        >>> images, targets = next(iter(dm.train_dataloader()))  # doctest: +SKIP
    """

    def __init__(
        self,
        shards: ShardsArgument | None = None,
        *,
        image_key: str | None = None,
        extra_keys: Sequence[str] = (),
        disk_cache_gb: float = 32,
        **kwargs: Any,
    ) -> None:
        super().__init__(shards, **kwargs)
        self.image_key, self.disk_cache_gb = image_key, disk_cache_gb
        self.extra_keys = checked_extra_keys(extra_keys)
        self._compose(ShardKind, ImageInspector)

    def open_shards(self, data: ShardsArgument, *keys: str) -> Shards:
        """Find and index shards, whose samples hold an image, ``extra_keys``, and the members that end in ``keys``."""
        split = self._run.opening
        return open_shards(self, self._run, data, split, image_members(self, [*self.extra_keys, *keys], split))
