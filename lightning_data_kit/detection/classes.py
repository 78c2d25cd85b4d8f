"""The list of classes: its order, and its numbers."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from lightning_data_kit.errors import DataError, suggestion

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


def is_background(name: object) -> bool:
    """Tell whether a class is named like the background, as LabelMe's ``_background_`` is."""
    return str(name).strip("_").casefold() == "background"


def found_in(sources: Sequence[Any], background: bool = True) -> list[str]:
    """Return the classes of some sources: those that their format lists, in its order, and then the others, sorted.

    If label 0 is kept for the ``background``, a listed background that no box uses is not a class of its own.
    """
    listed = (name for source in sources for name in getattr(source, "categories", ()))
    used = dict.fromkeys(sorted_classes(name for source in sources for name in source.classes))
    if background and BACKGROUND in used:
        raise DataError(
            f"Some boxes have the class {BACKGROUND!r}, which is label 0 and means no object. Remove those boxes, "
            "rename their class, or pass background=False."
        )
    return list(dict.fromkeys(n for n in listed if n in used or not (background and is_background(n))) | used)


def category_ids(classes: list[str], categories: dict[str, int]) -> list[int]:
    """Return the format's own id for each label, or -1 where it has none. Without such ids, a label is its own."""
    return [categories.get(name, -1) for name in classes] if categories else list(range(len(classes)))


def numbered(names: Sequence[Any], background: bool) -> list[str]:
    """Return the classes in the order of their numbers, the background first if there is one."""
    classes = [str(name) for name in names] if isinstance(names, Iterable) else []
    if isinstance(names, str | Mapping | set) or not isinstance(names, Iterable) or len(set(classes)) < len(classes):
        raise DataError(f"classes={names!r} must be a list that names each class once, in the order of their numbers.")
    return [BACKGROUND, *classes] if background else classes


def check_known(source: Any, classes: list[str], origin: str) -> None:
    """Refuse a source that holds a class outside the list."""
    if unknown := sorted(set(map(str, getattr(source, "classes", ()))) - set(classes)):
        raise DataError(
            f"The annotations hold {', '.join(map(repr, unknown[:5]))}, which {origin} lacks. "
            f"{suggestion(unknown[0], classes)} Rename or remove those rows."
        )
