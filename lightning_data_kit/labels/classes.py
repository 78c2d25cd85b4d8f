"""Class lists: given or found, their order, and the number of each label."""

import functools
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.spelling import label_key, lookalikes, respellings, spelled
from lightning_data_kit.storage.refusals import refuse

_MOST_ADVISED = 100  # enough to keep a few of COCO's classes by pasting the advice
_FULL_STOP = r"\.+$"
_NUMBER = re.compile(r"-?[0-9]+(\.[0-9]+)?")


def given_classes(classes: Any) -> list[str]:
    """Check the argument ``classes``, and return its names."""
    is_list = isinstance(classes, Iterable) and not isinstance(classes, str | Mapping | set)
    names = list(map(spelled, classes)) if is_list else []
    if not names or len(set(map(label_key, names))) < len(names):
        raise DataError(
            f"classes={classes!r} must be a list that names each class once, in the order of their numbers."
        )
    return names


def sorted_classes(labels: Iterable[Any]) -> list[str]:
    """Return each class once: sorted by value if all are numbers, else as text."""
    names = sorted({label_key(label): spelled(label) for label in sorted(map(str, labels))}.values())
    return sorted(names, key=Decimal) if all(map(_NUMBER.fullmatch, names)) else names


def found_classes(labels: Iterable[Any], origin: str, reads_on: bool = True) -> list[str]:
    """Return `sorted_classes`, or ask if two differ only in case or by a final full stop.

    ``labels`` may map each to its count, so that the advice keeps the usual spelling. A check notes the question and
    goes on with both classes, unless ``reads_on`` is false, as it must be where the result outlives the check.
    """
    counts = Counter(labels)
    names = sorted_classes(counts)
    if groups := misspelled(names):
        first, second = groups[0][:2]
        more = f", and {len(groups) - 1:,} more like them" * (len(groups) > 1)
        error = DataError(
            f"{origin} has both {first!r} and {second!r}{more}. If they are one class, pass "
            f"label_map={respellings(groups[:_MOST_ADVISED], counts)}. If not, list the classes with classes=[...]."
        )
        if not reads_on:
            raise error
        refuse(error)
    return names


def misspelled(names: Iterable[str]) -> list[list[str]]:
    """Return the groups of names that are taken for one class, since only case or a final full stop parts them."""
    return lookalikes(names, _FULL_STOP)


def is_background(name: object) -> bool:
    """Tell whether a class is named like the background, as LabelMe's ``_background_`` is."""
    return str(name).strip("_").casefold() == "background"


def as_values(names: Sequence[str]) -> list[Any]:
    """Return class names as booleans or numbers if they all are, and are spelled as Python spells those."""
    if set(names) <= {"True", "False"}:
        return [name == "True" for name in names]
    numbers = [float(name) if "." in name else int(name) for name in names if _NUMBER.fullmatch(name)]
    return numbers if list(map(spelled, numbers)) == list(names) else list(names)


class ClassNumbers:
    """Finds labels in a class list. An exact match comes first, so a stored list keeps its numbering."""

    def __init__(self, classes: Sequence[Any]) -> None:
        self._numbers = {str(name): number for number, name in enumerate(classes)}

    @functools.cached_property
    def _by_key(self) -> dict[str, int]:
        return {label_key(name): number for name, number in self._numbers.items()}

    def __call__(self, labels: Iterable[Any]) -> NDArray[np.int64]:
        """Return each label's class number, or -1."""
        known = self._numbers
        return np.array([known[it] if it in known else self._find(it) for it in labels], np.int64)

    def _find(self, label: Any) -> int:
        return self._by_key.get(label_key(label), -1) if label not in (None, "") else -1


def is_same_list(given: Iterable[Any], saved: Iterable[Any]) -> bool:
    """Tell whether two class lists number the same labels alike."""
    return list(map(label_key, given)) == list(map(label_key, saved))


def unknown_advice(labels: Iterable[Any], can_list: bool = True, classes: Iterable[Any] = ()) -> str:
    """Say what to do about labels that are not in the class list. One that is spelled like a class is not dropped."""
    labels, known = sorted_classes(labels), dict.fromkeys(map(spelled, classes), 1)
    meant = respellings(misspelled([*known, *labels]), known)
    example = {label: meant[label] if meant.get(label) in known else None for label in labels[:_MOST_ADVISED]}
    others = f" and {len(labels) - len(example):,} more" * (len(labels) > len(example))
    if all(example.values()) and example:
        advice = f"Correct their spelling with label_map={example}{others}."
    else:
        advice = f"Drop such labels with label_map={example}{others}, or merge them by naming a class in place of None."
    return advice + " To keep them, list all classes with classes=[...]." * can_list
