"""The list of classes, and the numbering of a sample's labels by it."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lightning_data_kit.engine.assembler import Recipe
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.vision.assembler import ImageAssembler, ImageRecipe
from lightning_data_kit.vision.samples import Sample

BACKGROUND = "__background__"


def class_name(written: Any) -> str:
    """Return one spelling for a class: pandas writes 1 as 1.0 in a column with gaps, and macOS splits accents off."""
    return re.sub(r"^(-?\d+)(\.0+|,0)$", r"\1", unicodedata.normalize("NFC", str(written)))


def lookalikes(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of classes that differ only in case, width or punctuation. Letters may well do so."""
    groups = defaultdict(list)
    for name in names:
        groups[re.sub(r"[\s._-]", "", unicodedata.normalize("NFKC", name).casefold())].append(name)
    return [group for plain, group in groups.items() if len(group) > 1 and len(plain) > 1]


def sorted_classes(names: Iterable[Any]) -> list[str]:
    """Sort class names: by value if all are whole numbers, else as text."""
    distinct = sorted(set(map(str, names)))
    return sorted(distinct, key=int) if all(re.fullmatch(r"-?[0-9]+", name) for name in distinct) else distinct


def found_in(sources: Sequence[Any]) -> list[str]:
    """Return the classes of some sources: those that their format lists, in its order, and then the others, sorted."""
    listed = dict.fromkeys(name for source in sources for name in getattr(source, "categories", ()))
    used = sorted_classes(name for source in sources for name in source.classes)
    return list(listed | dict.fromkeys(used))


def category_ids(classes: list[str], categories: dict[str, int]) -> list[int]:
    """Return the format's own id for each label, or -1 where it has none. Without such ids, a label is its own."""
    return [categories.get(name, -1) for name in classes] if categories else list(range(len(classes)))


def numbered(names: Sequence[Any], background: bool) -> list[str]:
    """Return the classes in the order of their numbers, the background first if there is one."""
    classes = [str(name) for name in names]
    if isinstance(names, str) or len(set(classes)) < len(classes):
        raise DataError(f"classes={names!r} must be a list that names each class once.")
    return [BACKGROUND, *classes] if background else classes


def check_known(source: Any, classes: list[str], origin: str) -> None:
    """Refuse a source that holds a class outside the list."""
    if unknown := sorted(set(map(str, getattr(source, "classes", ()))) - set(classes)):
        raise DataError(
            f"The annotations hold {', '.join(map(repr, unknown[:5]))}, which {origin} lacks. "
            f"{suggestion(unknown[0], classes)} Rename or remove those rows."
        )


class DetectionAssembler(ImageAssembler):
    """Numbers each sample's labels before its transforms see them."""

    def __init__(self, recipe: Recipe, images: ImageRecipe, classes: list[str] | None) -> None:
        super().__init__(recipe, images)
        self._numbers = None if classes is None else {name: number for number, name in enumerate(classes)}

    def prepare(self, sample: Sample) -> Sample:
        if sample.get("boxes") is None:
            return {**sample, "boxes": np.empty((0, 4), np.float32), "labels": np.empty(0, np.int64)}
        if "labels" not in sample:
            raise DataError("A sample with boxes needs labels: class names, or their numbers.")
        labels, numbers = sample["labels"], self._numbers
        if len(labels) and labels.dtype.kind not in "iuf":
            if numbers is None:
                raise DataError("The labels are names, so pass classes=, or give the source a `classes` attribute.")
            try:
                labels = [numbers[name] for name in labels.tolist()]
            except KeyError as error:
                raise DataError(f"{error} is not a class. {suggestion(str(error.args[0]), numbers)}") from None
        elif len(labels) and numbers is not None and not 0 <= labels.min() <= labels.max() < len(numbers):
            raise DataError(f"Its labels {labels.tolist()} must be numbers of the {len(numbers)} classes, from 0.")
        return {**sample, "labels": np.array(labels, np.int64) if len(labels) else np.empty(0, np.int64)}
