"""The ``task`` argument: all that differs between class numbers, binary and multi-label masks, and regression."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, Literal, Protocol

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.classes import is_background
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.segmentation import scan
from lightning_data_kit.segmentation.batch import SegmentationMask
from lightning_data_kit.segmentation.drawn import BACKGROUND, DrawnSource
from lightning_data_kit.segmentation.float_masks import BinaryMask, MultiLabelMask, RegressionTarget
from lightning_data_kit.segmentation.masks import WHITE, MaskRules
from lightning_data_kit.segmentation.planes import BinarySource, DrawnPlanes, PlanesSource, ValuesSource
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.storage.store import Store
from lightning_data_kit.vision.fields import DEFAULT_IGNORE_INDEX, Field
from lightning_data_kit.vision.fields.dense import channels_last
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.spatial import image_size

TaskName = Literal["multiclass", "binary", "multilabel", "regression"]


class Masks(Protocol):
    """What a task may ask of its `SegmentationKind`."""

    def known_rules(self) -> MaskRules: ...

    def class_names(self) -> list[str]: ...

    def count_pixels(self) -> NDArray: ...

    def training_samples(self) -> tuple[Any, Ids]: ...


class Multiclass:
    """A class number for each pixel. The other tasks override what differs.

    Attributes:
        given_ignore_index: The argument, or ``None`` if it is the default and ``mask_map`` does not confirm it.
    """

    drawn_source: ClassVar[type[DrawnSource] | None] = DrawnSource

    def __init__(self, ignore_index: int, mask_map: Any) -> None:
        is_confirmed = isinstance(mask_map, Mapping) and mask_map.get(WHITE) == WHITE
        self.given_ignore_index = ignore_index if ignore_index != DEFAULT_IGNORE_INDEX or is_confirmed else None
        self.ignore_index = ignore_index

    def rules(self, num_classes: int | None, classes: Sequence[str] | None, palette: Any, mask_map: Any) -> MaskRules:
        """Check the arguments of these names."""
        return MaskRules.of(num_classes, classes, palette, mask_map, self.ignore_index)

    def source(self, store: Store, rules: MaskRules) -> MaskSource:
        """Return the source of some mask files."""
        return _scanned(MaskSource(store, rules))

    def field(self, masks: Masks) -> Field:
        """Return how a mask moves and gets into the batch."""
        return SegmentationMask(masks.known_rules())

    def own_sample_check(self) -> Callable[[Sample], Sample] | None:
        """Return what checks a sample of the user's own before its transforms, if anything."""
        return None

    def outputs(self, masks: Masks) -> list[str]:
        """Return a name for each of the model's output channels."""
        return masks.class_names()

    def frequencies(self, masks: Masks, skip: bool) -> NDArray:
        """Return each output's share of the training split's pixels that count."""
        pixels = masks.count_pixels()
        return np.asarray(pixels / max(pixels.sum(), 1))


class Binary(Multiclass):
    """One plane, which is 1 for every class but 0."""

    def rules(self, num_classes: int | None, classes: Sequence[str] | None, palette: Any, mask_map: Any) -> MaskRules:
        classes = [BACKGROUND, *classes] if classes is not None and len(classes) == 1 else classes
        return super().rules(2 if num_classes == 1 else num_classes, classes, palette, mask_map)

    def source(self, store: Store, rules: MaskRules) -> MaskSource:
        return _scanned(BinarySource(store, rules))

    def field(self, masks: Masks) -> BinaryMask:
        return BinaryMask(masks.known_rules())

    def own_sample_check(self) -> Callable[[Sample], Sample] | None:
        return _without_white if self.given_ignore_index != WHITE else None

    def outputs(self, masks: Masks) -> list[str]:
        names = masks.known_rules().names or ()
        return [names[1] if len(names) == 2 else "foreground"]

    def frequencies(self, masks: Masks, skip: bool) -> NDArray:
        source, ids = masks.training_samples()
        *planes, counted = scan.summed(source, ids, self.field(masks).tally, type(self).__name__, skip)
        return np.array(planes) / max(counted, 1)


class MultiLabel(Binary):
    """A plane for each class, but for a first class that is called background."""

    drawn_source = DrawnPlanes

    def rules(self, num_classes: int | None, classes: Sequence[str] | None, palette: Any, mask_map: Any) -> MaskRules:
        if (rules := MaskRules.of(num_classes, classes, palette, mask_map, self.ignore_index)).num_classes == 1:
            raise DataError("task='multilabel' is for two classes or more. For one, pass task='binary'.")
        return rules

    def source(self, store: Store, rules: MaskRules) -> MaskSource:
        if rules.num_classes is None:
            raise DataError("task='multilabel' needs num_classes or classes.")
        source = PlanesSource(store, rules)
        is_binary = rules.leaves_white_open and scan.holds_only_black_and_white(source)
        source.change_rules(is_binary=is_binary, numberings=scan.numberings(source))
        return source

    def field(self, masks: Masks) -> MultiLabelMask:
        rules = masks.known_rules()
        return MultiLabelMask(rules, first=int(bool(rules.names and is_background(rules.names[0]))))

    def outputs(self, masks: Masks) -> list[str]:
        names = masks.class_names()
        return names[1:] if is_background(names[0]) else names


class Regression(Multiclass):
    """Values as they are stored, with an output for each band."""

    drawn_source = None

    def rules(self, num_classes: int | None, classes: Sequence[str] | None, palette: Any, mask_map: Any) -> MaskRules:
        mask_map = None if mask_map == {WHITE: WHITE} else mask_map
        if any(argument is not None for argument in (num_classes, classes, palette, mask_map)):
            raise DataError("task='regression' has no classes. Leave out num_classes, classes, palette and mask_map.")
        return super().rules(None, None, None, None)

    def source(self, store: Store, rules: MaskRules) -> MaskSource:
        return ValuesSource(store, rules, self.given_ignore_index)

    def field(self, masks: Masks) -> Field:
        return RegressionTarget(self.given_ignore_index)

    def outputs(self, masks: Masks) -> list[str]:
        source, ids = masks.training_samples()
        sample = source[int(ids[0])]
        values = np.atleast_3d(channels_last(sample["mask"], image_size(sample["image"]) or (0, 0)))
        return list(map(str, range(values.shape[2])))

    def frequencies(self, masks: Masks, skip: bool) -> NDArray:
        raise DataError("task='regression' has no classes, and so no class frequencies.")


TASKS: dict[str, type[Multiclass]] = {
    "multiclass": Multiclass,
    "binary": Binary,
    "multilabel": MultiLabel,
    "regression": Regression,
}


def _scanned(source: MaskSource) -> MaskSource:
    source.change_rules(is_binary=scan.is_binary(source), numberings=scan.numberings(source))
    return source


def _without_white(sample: Sample) -> Sample:
    if sample.get("mask") is not None and (sample["mask"] == WHITE).any():
        raise DataError(
            "its mask holds 255. If that is the foreground, return mask > 127. If it marks pixels to ignore, pass "
            "mask_map={255: 255}."
        )
    return sample
