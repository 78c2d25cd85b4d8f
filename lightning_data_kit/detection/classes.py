"""What detection adds to a class list: the background, and the format's own category ids."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.errors import DataError, some_of, suggestion
from lightning_data_kit.labels.classes import (
    ClassNumbers,
    found_classes,
    given_classes,
    is_background,
    sorted_classes,
    unknown_advice,
)
from lightning_data_kit.labels.mapping import LabelMap

BACKGROUND = "__background__"


def found_in(sources: Sequence[Any], background: bool) -> list[str]:
    """Return the classes of some sources: those that their format lists, in its order, and then the others, sorted.

    If label 0 is kept for the ``background``, a listed background that no box uses is not a class of its own.
    """
    listed = dict.fromkeys(name for source in sources for name in getattr(source, "categories", ()))
    used = dict.fromkeys(sorted_classes(name for source in sources for name in source.classes))
    counts = sum((Counter(label_counts(source)) for source in sources if isinstance(source, BoxSource)), Counter[str]())
    found_classes({name: counts[name] for name in used.keys() - listed}, "The class column")
    if background and BACKGROUND in used:
        raise DataError(
            f"Some boxes have the class {BACKGROUND!r}, which is label 0 and means no object. Drop or rename it "
            "with label_map, or pass background=False."
        )
    return list(dict.fromkeys(n for n in listed if n in used or not (background and is_background(n))) | used)


def relabeled(source: BoxSource, label_map: LabelMap) -> BoxSource:
    """Return a source with its classes renamed and merged, and without the boxes of dropped ones. Images all stay."""
    labels = source.classes.tolist()
    categories = {name: source.categories[label] for name, label in label_map.origins(source.categories).items()}
    classes = sorted_classes(label_map.kept(labels))
    codes = ClassNumbers(classes)(map(label_map, labels)).astype(np.int32)[source.codes]
    return replace(source, codes=codes, classes=np.array(classes, str), categories=categories).with_objects(codes >= 0)


def label_counts(source: BoxSource) -> dict[str, int]:
    """Count the boxes of each class, also of one that the format only lists."""
    counts = np.bincount(source.codes, minlength=len(source.classes)).tolist()
    return dict.fromkeys(source.categories, 0) | dict(zip(source.classes.tolist(), counts, strict=True))


def category_ids(classes: list[str], categories: dict[str, int]) -> list[int]:
    """Return the format's own id for each label, or -1 where it has none. Without such ids, a label is its own."""
    return [categories.get(name, -1) for name in classes] if categories else list(range(len(classes)))


def numbered(names: Sequence[Any], background: bool) -> list[str]:
    """Return the classes in the order of their numbers, the background first if there is one."""
    return [BACKGROUND] * background + (given_classes(names) if not isinstance(names, list) or names else [])


def check_known(source: Any, classes: list[str], origin: str) -> None:
    """Refuse a source that holds a class outside the list."""
    labels = sorted_classes(getattr(source, "classes", ()))
    if unknown := [label for label, number in zip(labels, ClassNumbers(classes)(labels), strict=True) if number < 0]:
        raise DataError(
            f"The annotations hold {some_of([*map(repr, unknown)], 5)}, which {origin} lacks. "
            f"{suggestion(unknown[0], classes)} {unknown_advice(unknown, classes=classes)}"
        )
