"""Masks that are drawn from annotations: polygons, or run lengths."""

import functools
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from lightning_data_kit.annotations.finding import is_annotation_name
from lightning_data_kit.annotations.formats.labelme import IGNORED
from lightning_data_kit.annotations.reading import ONLY_CLASS
from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.labels.classes import ClassNumbers, found_classes, is_background
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.segmentation.masks import MOST_CLASSES, MaskRules
from lightning_data_kit.segmentation.source import MaskSource
from lightning_data_kit.storage.shards.table import Names
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.headers import Header
from lightning_data_kit.vision.pixels import Pixels
from lightning_data_kit.vision.rasterizing import paint, runs_of
from lightning_data_kit.vision.resampling import Image, Size

BACKGROUND = "background"


class DrawnSource(MaskSource):
    """Images whose objects are painted on class 0, each over those before it.

    Args:
        objects: With masks.
        origin: What messages call the annotations.

    Attributes:
        given_labels: Those that the DataModule's ``label_map`` may name.
    """

    pixel_roles = BoxSource.pixel_roles

    def __init__(self, objects: BoxSource, origin: str, rules: MaskRules, label_map: LabelMap) -> None:
        if not len(objects):
            raise DataError(f"{origin} names no images.")
        self.objects, self._origin, self.label_map = objects, origin, label_map
        self.given_labels = [*objects.categories, *objects.classes.tolist(), BACKGROUND]
        self.labels, self.groups, self.split_names = objects.labels, objects.groups, objects.split_names
        self.headers, self._names = objects.headers, Names(pa.array(objects.names.tolist(), pa.string()))
        super().__init__(objects.store, rules)
        self.fingerprint = objects.fingerprint

    @property
    def columns(self) -> Mapping[str, Any]:
        """The annotations' columns, with a value for each image."""
        return self.objects.columns

    @property
    def names(self) -> Sequence[str]:
        """Each image's file name, also where a shard knows it by another key."""
        return self._names

    def member(self, index: int, role: str, extra: Any = None) -> bytes:
        """Read an image as its objects' source does, which notices if the labels in a shard have changed."""
        if role != "image":
            return super().member(index, role, extra)
        return (extra or {}).get((index, role)) or self.objects.image_bytes(index)

    def original_size(self, index: int) -> Size | None:
        return self.objects.original_size(index)

    def change_rules(self, **changes: Any) -> None:
        super().change_rules(**changes)
        self.cache_key += f" {self.objects.cache_key} {self.rules.names} {self.label_map} {self.objects.objects_key}"
        vars(self).pop("numbers", None)

    def check_classes(self) -> None:
        """Refuse annotations whose classes the rules cannot paint."""
        _ = self.numbers

    @functools.cached_property
    def numbers(self) -> NDArray[np.integer]:
        """The number that each of the annotations' classes is painted with."""
        names = self.rules.names or class_names([self], self.rules.num_classes)
        labels = [self.label_map(label) or IGNORED for label in self.objects.classes.tolist()]
        if labels == [ONLY_CLASS] and len(names) == 2:
            return np.ones(1, np.uint8)
        numbers = ClassNumbers(names)(labels)
        for place, label in enumerate(labels):
            if numbers[place] < 0 and label != IGNORED and not is_background(label):
                raise DataError(
                    f"{self._origin} has the class {label!r}, which the classes lack. {suggestion(label, names)}"
                )
            if numbers[place] == 0 and not is_background(label):
                raise DataError(
                    f"Class 0 is for the pixels outside all objects. Put 'background' before {label!r} in classes=."
                )
            if numbers[place] == self.rules.ignore_index:
                raise DataError(f"{label!r} would be {numbers[place]}, which is ignore_index. Pass ignore_index=-100.")
            if numbers[place] < 0:
                numbers[place] = self.rules.ignore_index if label == IGNORED else 0
        return numbers.astype(np.uint8 if 0 <= numbers.min(initial=0) <= numbers.max(initial=0) < 256 else np.int32)

    def window(self, index: int, extra: Any) -> Window:
        """Return what is to be painted: the `Window` that ``extra`` is, or else the whole image."""
        return extra if isinstance(extra, Window) else Window(0, 0, *self.objects.sizes[index].tolist())

    def painted(self, index: int, window: Window) -> Iterator[tuple[NDArray, int]]:
        """Yield the runs within a window, and the class number, of each of an image's objects."""
        objects = self.objects
        height, width = objects.sizes[index].tolist()
        outlines, codes = objects.shapes_of(index).masks, objects.codes[slice(*objects.offsets[index : index + 2])]
        assert outlines is not None
        if window.size == (height, width):
            return zip(runs_of(outlines, (height, width)), self.numbers[codes].tolist(), strict=True)
        bounds = self._bounds[slice(*objects.offsets[index : index + 2])]
        near = np.flatnonzero(((bounds[:, :2] <= window.box[2:]) & (bounds[:, 2:] >= window.box[:2])).all(axis=1))
        runs = (window.runs_within(own, height) for own in runs_of(outlines[near], (height, width)))
        return zip(runs, self.numbers[codes[near]].tolist(), strict=True)

    @functools.cached_property
    def _bounds(self) -> NDArray[np.float64]:
        objects = self.objects
        assert objects.shapes.masks is not None
        return objects.shapes.masks.bounds(objects.sizes[:, 0].repeat(np.diff(objects.offsets)))

    def mask(self, index: int, extra: Any = None) -> Image:
        window = self.window(index, extra)
        mask = np.zeros(window.size, self.numbers.dtype)
        for runs, number in self.painted(index, window):
            paint(mask, runs, number)
        return mask

    stored_values = mask

    def pixels(self, index: int, wanted: Callable[[Size], Size] | None = None, extra: Any = None) -> Pixels:
        """Decode the image as it was when the annotations were checked against it, which ``apply_exif`` decides."""
        decode = functools.partial(self.decode, wanted=wanted, header=Header(*self.headers[index].tolist()))
        return self.decode_member(index, "image", extra, decode)._replace(mask=self.mask(index))


def names_annotations(data: Any) -> bool:
    """Tell whether an argument is a table, or is named like files of annotations. A folder may hold those too."""
    if isinstance(data, list | tuple):
        return bool(data) and all(map(names_annotations, data))
    if not isinstance(data, str | os.PathLike):
        return hasattr(data, "__arrow_c_stream__")
    return is_annotation_name(os.fspath(data).partition("::")[0])


def class_names(sources: Sequence[DrawnSource], count: int | None) -> list[str]:
    """Return the background, the classes that the annotations list, and then their others, sorted.

    Classes that are only known by numbers from 1 keep those numbers. ``count`` is the argument ``num_classes``.
    """
    listed = dict.fromkeys(name for source in sources for name in source.label_map.origins(source.objects.categories))
    unlisted = Counter[str]()
    for source in sources:
        objects = source.objects
        counts = np.bincount(objects.codes, minlength=len(objects.classes)).tolist()
        for label, own in zip(objects.classes.tolist(), counts, strict=True):
            unlisted.update({name: own for name in source.label_map.kept([label]) if name not in listed})
    names = [*listed, *found_classes(unlisted, "The class column")]
    names = [name for name in names if name != IGNORED and not is_background(name)]
    if not listed and all(name.isdecimal() and name[0] != "0" and int(name) < MOST_CLASSES for name in names):
        names = list(map(str, range(1, max([*map(int, names), (count or 1) - 1]) + 1)))
    if count not in (None, len(names) + 1):
        raise DataError(
            f"num_classes={count}, but the annotations make {len(names) + 1} classes: the background and "
            f"{', '.join(map(repr, names[:20]))}. Leave num_classes out, or list them all in classes=."
        )
    return [BACKGROUND, *names]
