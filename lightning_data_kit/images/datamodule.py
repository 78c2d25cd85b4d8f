"""The base of DataModules whose samples are images."""

from typing import Any, Literal

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.vision.fields import DEFAULT_IGNORE_INDEX
from lightning_data_kit.vision.fields.declaring import FieldsArgument
from lightning_data_kit.vision.normalization import Normalization, NormalizeArgument
from lightning_data_kit.vision.pixel_format import ChannelsArgument, ValueRangeArgument
from lightning_data_kit.vision.transforms.resizing import ResizeMode


class ImageDataModule(DataModule):
    """Resizes image samples and batches them as an `ImageBatch` of float32 images.

    A subclass's `read` returns samples that are dicts of ``image`` (uint8, HWC, RGB) and any of ``boxes``, ``labels``,
    ``mask``, ``keypoints`` and fields of its own.

    Args:
        data: The training data, in the form that `read` takes.
        image_size: The output size: one side, or (height, width). ``None`` keeps each image's size and pads to the
            largest in the batch.
        resize: ``"letterbox"`` scales the image to fit and pads it; ``"stretch"`` changes its aspect ratio; ``"cover"``
            fills the output and crops the excess; ``"crop"`` takes a random crop at the original resolution; and
            ``"shortest_side"`` scales that side to ``image_size``, or less if the longest would exceed ``max_side``.
        eval_image_size: The output size for validation, test and prediction. ``"auto"`` is ``image_size``, or each
            image's own size with ``resize="crop"``.
        pad_to: Pad each batch at the bottom and the right to a multiple of this number, or to this (height, width).
        channels: ``"all"`` of a file's bands, 1 for gray, or a list of bands from 0. By default RGB.
        value_range: The stored values (low, high) that become 0 and 1: one pair, or one per channel. Values outside are
            clipped. By default the full range of 8 or 16 bits.
        normalize: ``"imagenet"``, a (mean, std) of values from 0 to 1, or ``"fit"`` for those of the training split.
            It applies to every split.
        max_side: Shrink larger images to this longest side before the transforms see them.
        fields: Other arrays of a sample to transform with the image, as in ``{"depth": "dense", "after": "image"}``.
            The other kinds are ``"mask"``, ``"boxes"``, ``"keypoints"``, ``"masks"``, ``"rotated_boxes"`` and any
            instance of `Field`. In shards, each field is the member with that name.

    Example:
        >>> samples = [{"image": np.zeros((48, 64, 3), np.uint8), "label": n % 2} for n in range(20)]
        >>> images, targets = ImageDataModule(samples, image_size=32, batch_size=4).batch_at(0, 0)
        >>> images.shape
        torch.Size([4, 3, 32, 32])
    """

    _kind: ImageKind
    ignore_index: int = DEFAULT_IGNORE_INDEX

    def __init__(
        self,
        data: Any = None,
        *,
        image_size: int | tuple[int, int] | None = None,
        resize: ResizeMode = "letterbox",
        eval_image_size: int | tuple[int, int] | Literal["auto"] | None = "auto",
        pad_to: int | tuple[int, int] | None = None,
        channels: ChannelsArgument = None,
        value_range: ValueRangeArgument = None,
        normalize: NormalizeArgument = None,
        max_side: int | None = None,
        fields: FieldsArgument = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.image_size, self.normalize, self.max_side = image_size, normalize, max_side
        self.fields = fields
        self.resize, self.eval_image_size, self.pad_to = resize, eval_image_size, pad_to
        self.channels, self.value_range = channels, value_range
        self._compose(ImageKind, ImageInspector)

    def read(self, data: Any) -> Any:
        """Return the samples of ``data``, ``val``, ``test`` or ``predict``, read with ``channels`` and so on."""
        return self._kind.formatted(super().read(data))

    @property
    def normalization(self) -> Normalization:
        """The ``mean`` and ``std`` that ``normalize`` applies. With ``"fit"``, the first use computes them."""
        return self._kind.normalization()
