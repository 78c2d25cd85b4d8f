"""The argument ``label_map``, which renames, merges and drops classes."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np

from lightning_data_kit.errors import DataError, ResumeError, some_of, suggestion
from lightning_data_kit.labels.classes import ClassNumbers, sorted_classes
from lightning_data_kit.labels.spelling import label_key, spelled

_TRUTHS = {True: "true/yes/on", False: "false/no/off"}  # YAML reads each of these words as a boolean
_TRUTH_OF_WORD = {word: words for words in _TRUTHS.values() for word in words.split("/")}
_MOST_SHOWN = 20


class LabelMap:
    """Gives each label its class, in one step, so two classes can swap names. It is false if it has no entries.

    Example:
        >>> label_map = LabelMap({"van": "car", "sign": None})
        >>> [label_map(label) for label in ("van", "sign", "bus")]
        ['car', None, 'bus']

    Attributes:
        entries: The map as plain text, which checkpoints hold and the constructor takes.
    """

    def __init__(self, given: Mapping[Any, Any] | None = None) -> None:
        if not isinstance(given, Mapping | None) or not all(map(_is_class, (given or {}).values())):
            raise DataError(
                f"label_map={given!r} must give each label one class, or None to drop it, as in "
                "{'van': 'car', 'truck': 'car', 'sign': None}."
            )
        self.entries: dict[str, str | None] = {}
        for label, name in (given or {}).items():
            key = _TRUTHS[bool(label)] if isinstance(label, bool | np.bool_) else label_key(label)
            value = None if name is None else spelled(name)
            if self.entries.setdefault(key, value) != value:
                raise DataError(f"label_map gives {key!r} both {self.entries[key]!r} and {value!r}. Keep one.")

    def __bool__(self) -> bool:
        return bool(self.entries)

    def __repr__(self) -> str:
        return repr(self.entries)

    def __call__(self, label: Any) -> str | None:
        """Return a label's class, or ``None`` if it is dropped."""
        key = self._key_of(label) if self.entries else None
        return str(label) if key is None else self.entries[key]

    @property
    def drops(self) -> bool:
        """Whether any label is dropped."""
        return None in self.entries.values()

    @property
    def state(self) -> dict[str, Any]:
        """What a kind adds to its fitted state."""
        return {"label_map": self.entries} if self else {}

    def then(self, later: "LabelMap") -> "LabelMap":
        """Return the one map that does what this one and then a later one do."""
        return LabelMap(later.entries | {label: name and later(name) for label, name in self.entries.items()})

    def kept(self, labels: Iterable[Any]) -> list[str]:
        """Return the class of each label that is not dropped."""
        return [name for name in map(self, labels) if name is not None]

    def origins(self, listed: Iterable[str]) -> dict[str, str]:
        """Return what becomes of a class list, each class with the listed one whose place and id it takes.

        That is the class itself if others are merged into it, and else the first that is given its name.
        """
        names = {label: self(label) for label in listed}
        chosen: dict[str, str] = {}
        for label in sorted(names, key=lambda label: label_key(names[label]) != label_key(label)):
            chosen.setdefault(label_key(names[label]), label)
        return {name: label for label, name in names.items() if name and chosen[label_key(name)] == label}

    def by_name(self, names: Sequence[str]) -> "LabelMap":
        """Return the map for a class list, with the name in place of each key or value that is a class number."""
        by_number = {str(number): name for number, name in enumerate(names)} | {name: name for name in names}
        entries = self.entries.items()
        return LabelMap({by_number.get(key, key): value and by_number.get(value, value) for key, value in entries})

    def renumbering(self, listed: Sequence[str]) -> tuple[list[str], list[int]]:
        """Check the map against a class list. Return the new list, and each old class's new number or -1."""
        named = self.by_name(listed)
        named.check([listed])
        if not (names := list(named.origins(listed))):
            raise DataError("label_map drops every class.")
        return names, ClassNumbers(names)(map(named, listed)).tolist()

    def check(self, splits: Iterable[Iterable[Any]], classes: Iterable[Any] | None = None) -> None:
        """Refuse a key that matches no label, and a value that YAML has misread.

        Args:
            splits: The labels of each split. Later ones are asked for only while a key is unmatched.
            classes: The argument of that name.
        """
        labels: set[str] = set()
        unmatched = list(self.entries)
        for own in splits if self else ():
            labels.update(map(str, own))
            matched = set(map(self._key_of, labels))
            if not (unmatched := [key for key in unmatched if key not in matched]):
                break
        if unmatched:
            key, known = unmatched[0], sorted_classes(labels)
            quote = " In YAML, quote a label such as 007 or 1.10." * key.replace(".", "").isdigit()
            raise DataError(f"label_map has the key {key!r}, which matches no label. {suggestion(key, known)}{quote}")
        self._check_values({*map(label_key, labels), *map(label_key, classes or ())})

    def check_resumed(self, saved: Mapping[str, str | None] | None, classes: Iterable[Any] | None) -> None:
        """Refuse to give a label another class than a checkpoint did.

        Entries for labels that are not among its ``classes``, if it has such a list, may be added.
        """
        before = LabelMap(saved)
        known = [*before.entries, *(self.entries if classes is None else classes)]
        if changed := [label for label in known if label_key(before(label)) != label_key(self(label))]:
            raise ResumeError(
                f"The checkpoint was trained with label_map={before or None}, but label_map={self or None} gives "
                f"{changed[0]!r} another class. Pass the saved one, or load the model's weights alone."
            )

    def summary(self, counts: Mapping[Any, int] | None = None) -> str:
        """Say what the map does, and to how many samples or boxes if the ``counts`` of the labels are given."""
        totals: Counter[str | None] = Counter()
        for label, count in (counts or {}).items():
            totals[self._key_of(label)] += count
        parts = [
            f"{key!r} {'dropped' if name is None else f'to {name!r}'}" + f" ({totals[key]:,})" * (counts is not None)
            for key, name in self.entries.items()
            if counts is None or totals[key]
        ]
        return some_of(parts, _MOST_SHOWN)

    def _key_of(self, label: Any) -> str | None:
        key = label_key(label)
        return next((it for it in (key, _TRUTH_OF_WORD.get(key.lower())) if it in self.entries), None)

    def _check_values(self, known: set[str]) -> None:
        words = {_TRUTH_OF_WORD.get(label.lower()): label for label in known if self._key_of(label) is None}
        for key, name in self.entries.items():
            if name == "None" and name not in known:
                raise DataError(
                    f"label_map gives {key!r} the class 'None'. To drop it, write null in YAML. If that is the name "
                    "of a class, list it in classes=[...]."
                )
            if name in ("True", "False") and name.lower() not in known and (word := words.get(_TRUTHS[name == "True"])):
                raise DataError(f"label_map gives {key!r} the class {name}, beside {word!r}. In YAML, quote {word!r}.")


def refuse_without_classes() -> NoReturn:
    """Refuse a map where there is a regression target, or none."""
    raise DataError("label_map needs a target of classes. If its numbers are classes, pass task='classification'.")


def _is_class(value: Any) -> bool:
    return value is None or (np.isscalar(value) and bool(spelled(value)))
