"""`ImageClassificationDataModule`."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning_data_kit.classification.checks import ClassInspector
from lightning_data_kit.classification.kind import ClassificationKind
from lightning_data_kit.classification.pipelines import Interpolation
from lightning_data_kit.classification.sizes import DEFAULT_SIDE
from lightning_data_kit.classification.targets import Task
from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.selection.splitting import is_auto
from lightning_data_kit.errors import DataError
from lightning_data_kit.images.datamodule import ImageDataModule
from lightning_data_kit.storage.files import PathLike
from lightning_data_kit.vision.transforms.resizing import ResizeMode


class ImageClassificationDataModule(ImageDataModule):
    """Images for single-label or multi-label classification or regression, as batches of ``images, labels``.

    ``val`` and ``test`` can be other data in any form that ``data`` takes, and ``predict`` also a glob or a list of
    images. For a custom format, override `read` and return a DataFrame of image names and labels.

    Args:
        data: A folder or archive with one folder per class, optionally under ``train``, ``val`` and ``test``; a table
            file or DataFrame of image names and labels; WebDataset shards with ``.cls`` members; Parquet with images; a
            Hugging Face ``Dataset`` or ``DatasetDict``; or uint8 arrays as ``(X, y)``.
        images: The folder of a table's images. By default that of the table.
        target: The column of labels, if it is not detected; a list of columns, one for each class or regression
            target; for shards, keys of the ``.json`` member; or ``False`` for images without labels.
        task: ``"classification"``, ``"multilabel"`` or ``"regression"``, if the target columns are ambiguous.
        classes: The class names in the order of their numbers. They also name labels that are class numbers.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "blurred": None}``.
        label_separator: The separator between several labels in one cell.
        image_size: A side, or (height, width). ``None`` keeps each image's size and pads to the largest in the batch.
        resize: The resize mode. The default, ``"cover"``, fills the output and takes a center crop for evaluation.
        crop_pct: The fraction of the resized side that evaluation keeps. 0.875 resizes to 256 and crops to 224.
        eval_interpolation: ``"bilinear"`` or ``"bicubic"`` resizes with Pillow for evaluation, which gives exactly the
            pixels of timm or torchvision. The default is faster and slightly softer.
        views: The number of augmented views of each training image, as in SimCLR. Or a list of dicts with any of
            ``count``, ``image_size`` and ``transforms``, as in DINO. Labels are then optional.
        image_key: The column or the shard member of the images, if it is not detected.
        val_images: The folder for a separate validation table. By default ``images``.
        test_images: The same for a test table.
        predict_images: The same for a table to predict on.
        encoding: The table's encoding, if it is not UTF-8.
        column_names: The column names of a table without a header.
        read_options: Options for the table reader, if it cannot detect a file's dialect.
        disk_cache_gb: The disk space, in GiB, for caching remote shards or Parquet row groups.

    Example:
        >>> dm = ImageClassificationDataModule("flowers/", train_transforms=Augment.imagenet())  # doctest: +SKIP
        >>> model = timm.create_model("resnet18", num_classes=dm.num_classes)  # doctest: +SKIP
    """

    _kind: ClassificationKind

    def __init__(
        self,
        data: Any = None,
        images: PathLike | None = None,
        target: Literal[False] | str | list[str] | None = None,
        *,
        task: Task | None = None,
        classes: Sequence[str | int] | None = None,
        label_map: dict[Any, Any] | None = None,
        label_separator: str | None = None,
        image_size: int | tuple[int, int] | None = DEFAULT_SIDE,
        resize: ResizeMode | None = None,
        crop_pct: float = 1.0,
        eval_interpolation: Interpolation | None = None,
        views: int | list[Any] | None = None,
        image_key: str | None = None,
        val_images: PathLike | None = None,
        test_images: PathLike | None = None,
        predict_images: PathLike | None = None,
        encoding: str | None = None,
        column_names: list[str] | None = None,
        read_options: dict[str, Any] | None = None,
        disk_cache_gb: float = 32,
        **kwargs: Any,
    ) -> None:
        resize = resize or ("letterbox" if image_size is None else "cover")
        super().__init__(data, image_size=image_size, resize=resize, **kwargs)
        self.images, self.target, self.task, self.label_separator = images, target, task, label_separator
        self.crop_pct, self.eval_interpolation = crop_pct, eval_interpolation
        self.views, self.image_key = views, image_key
        self.val_images, self.test_images, self.predict_images = val_images, test_images, predict_images
        self.encoding, self.column_names, self.read_options = encoding, column_names, read_options
        self.disk_cache_gb = disk_cache_gb
        self._compose(ClassificationKind, ClassInspector, classes=classes, label_map=label_map)
        is_open = {"val": is_auto(kwargs.get("val", "auto")) and not self.folds, "test": self.test is None}
        if not (self.split_column or overrides(self, "read")):
            for split in self._kind.own_splits([split for split in is_open if is_open[split]]):
                setattr(self, split, data)

    @property
    def classes(self) -> list[str]:
        """The class names by label, the same in every split."""
        if (classes := self._run.fitted()["classes"]) is None:
            raise DataError("The data has no classes: it has regression targets, or no labels.")
        return list(classes)

    @property
    def num_classes(self) -> int:
        """The number of outputs that a model needs: classes or regression targets, and 0 without labels."""
        fitted = self._run.fitted()
        return len(fitted["classes"] or fitted["columns"] or ())
