"""``predict="val"``: prediction on the samples of another split, or of a named set."""

import os
from collections.abc import Callable
from typing import Any, NamedTuple

from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import Splits, argument_of
from lightning_data_kit.engine.selection.splitting import is_absent
from lightning_data_kit.errors import DataError, suggestion

_PREFIX = "split:"


class Chosen(NamedTuple):
    """The split that ``predict`` names, and the set of it if it names one."""

    split: str
    name: str = ""


def chosen_split(module: Any) -> Chosen | None:
    """Return what ``predict`` names, or ``None`` if it is data. A path of the same name is never passed over."""
    if not isinstance(given := module.predict, str):
        return None
    sets = [Chosen(split, name) for split in ("val", "test") for name in getattr(module, f"{split}_sets") or ()]
    known = [(split, Chosen(split)) for split in ("train", "val", "test")]
    known += [(spelling, own) for own in sets for spelling in (own.name, f"{own.split}/{own.name}")]
    wanted = given.removeprefix(_PREFIX)
    found = [chosen for spelling, chosen in known if spelling == wanted]
    if not found:
        if wanted != given:
            raise DataError(f"predict={given!r} names no split. {suggestion(wanted, [it for it, _ in known])}")
        return None
    if wanted == given and os.path.exists(given):
        if not _may_differ(module, found[0], given):
            return None
        raise DataError(
            f"predict={given!r} names both a split and a path. Pass '{_PREFIX}{given}' for the split, or './{given}'."
        )
    if len(found) > 1:
        raise DataError(f"predict={given!r} names several splits. Pass 'val/{wanted}' or 'test/{wanted}'.")
    return found[0]


def _may_differ(module: Any, chosen: Chosen, path: str) -> bool:
    """Tell whether the arguments give this split, and as something other than this path."""
    split, name = chosen
    data = getattr(module, f"{split}_sets")[name] if name else getattr(module, argument_of(split))
    if is_absent(data):
        return bool(module.split_column)
    return not (isinstance(data, str | os.PathLike) and os.path.abspath(data) == os.path.abspath(path))


class PredictingOn:
    """Stands in for a run's `Splits`, and answers for ``"predict"`` as for the chosen split.

    Args:
        holder: Returns the `Splits` that have the chosen one, which for a named set are not the run's own.
    """

    def __init__(self, splits: Splits, chosen: Chosen, holder: Callable[[], Splits]) -> None:
        self._splits, self._chosen, self._holder = splits, chosen, holder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._splits, name)

    def __contains__(self, split: str) -> bool:
        return split == "predict" or split in self._splits

    def find(self, split: str) -> Split | None:
        return self.require(split) if split == "predict" else self._splits.find(split)

    def require(self, split: str) -> Split:
        if split != "predict":
            return self._splits.require(split)
        if (chosen := self._chosen.split) not in self._holder():
            raise DataError(f"predict={chosen!r} needs a {chosen} split. Pass {chosen}=, or name a set.")
        return self._holder().for_evaluation(chosen)

    __getitem__ = require

    def is_labeled(self, split: str) -> bool:
        return True

    def is_separate(self, split: str) -> bool:
        if split != "predict":
            return self._splits.is_separate(split)
        return bool(self._chosen.name) or self._splits.is_separate(self._chosen.split)

    def check(self, split: str) -> None:
        if not self.is_separate(split):
            self._splits.check(self._chosen.split if split == "predict" else split)

    def size_of(self, split: str) -> str:
        return f"those of {'/'.join(filter(None, self._chosen))}" if split == "predict" else self._splits.size_of(split)
