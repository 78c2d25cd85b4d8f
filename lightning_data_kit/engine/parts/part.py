"""`Part`, and the forms in which an argument may hold parts."""

import math
import numbers
import os
from collections.abc import Mapping
from typing import Any

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.containers import plain_argument
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.storage.files import PathLike, redact

_ARGUMENTS = ("data", "images", "weight", "label_map", "name")
_CLASS_PATHS = ("lightning_data_kit.Part", f"{__name__}.Part")
_MOST_LOOKED_AT = 1000  # a list may be a dataset of millions


class Part:
    """One of several datasets, in a list as a DataModule's first argument. Each is split separately.

    Args:
        data: What the DataModule takes as its first argument. For segmentation with ``images``, the masks.
        images: The folder of this part's images.
        weight: Its share of an epoch's draws, relative to the others. Without weights, each sample comes once.
        label_map: Renames, merges and drops its classes, before the DataModule's own ``label_map``.
        name: For messages and checkpoints. By default the end of its path.

    Example:
        >>> parts = [Part(range(100), weight=1), Part(range(100, 110), weight=1)]
        >>> len(DataModule(parts).indices("val"))
        22
    """

    def __init__(
        self,
        data: Any,
        images: PathLike | None = None,
        weight: float | None = None,
        label_map: dict[Any, Any] | None = None,
        name: str | None = None,
    ) -> None:
        data, label_map = plain_argument("data", data), plain_argument("label_map", label_map)
        if weight is not None and not (isinstance(weight, numbers.Real) and 0 <= weight < math.inf):
            raise DataError(f"A Part's weight={weight!r} must be a number from 0 up.")
        if not isinstance(images, str | os.PathLike | None):
            raise DataError(f"A Part's images={shown(images)} must be the path or URL of one folder.")
        if data is None or parts_in(data):
            raise DataError("A Part's data must be one dataset. List several as parts side by side.")
        LabelMap(label_map)
        vars(self).update(data=data, images=images, weight=weight, label_map=label_map, name=name)

    data: Any
    images: PathLike | None
    weight: float | None
    label_map: dict[Any, Any] | None
    name: str | None

    def __setattr__(self, name: str, value: Any) -> None:
        raise DataError(f"A Part's {name} cannot be changed in place. Set the DataModule's `data` to new parts.")

    def __repr__(self) -> str:
        given = (f", {name}={shown(value)}" for name in _ARGUMENTS[1:] if (value := getattr(self, name)) is not None)
        return f"Part({shown(self.data)}{''.join(given)})"

    def to_config(self) -> dict[str, Any]:
        """Return the plain form that checkpoints hold, which is also LightningCLI's."""
        given = {name: value for name in _ARGUMENTS if (value := getattr(self, name)) is not None}
        return {"class_path": _CLASS_PATHS[0], "init_args": given}


def parts_in(value: Any, plain: bool = False) -> list[Part]:
    """Return the parts that an argument holds, or none if it is one dataset.

    Args:
        plain: Whether a dict with ``data`` is a part, as it is where it cannot be a sample.
    """
    items = value if isinstance(value, list | tuple) else [value]
    if not any(_is_part(item, plain) for item in items[:_MOST_LOOKED_AT]):
        return []
    return [_built(item) if _is_part(item, plain) else Part(item) for item in items]


def names_of_parts(parts: list[Part]) -> list[str]:
    """Name each part: as given, else by as little of its path as tells it from the others, else by its place."""
    paths = [_steps(part.data) for part in parts]
    names = []
    for place, (part, path) in enumerate(zip(parts, paths, strict=True)):
        others = paths[:place] + paths[place + 1 :]
        endings = (path[-depth:] for depth in range(1, len(path) + 1))
        own = next((ending for ending in endings if all(other[-len(ending) :] != ending for other in others)), [])
        names.append(str(part.name or "/".join(own) or f"part {place}"))
    if twice := [name for name in names if names.count(name) > 1]:
        raise DataError(f"Two parts have the name {twice[0]!r}. Give each its own.")
    return names


def _steps(data: Any) -> list[str]:
    return redact(os.fspath(data)).strip("/").split("/") if isinstance(data, str | os.PathLike) else []


def _is_part(item: Any, plain: bool) -> bool:
    if type(item) is not dict:
        return isinstance(item, Part)
    return (isinstance(path := item.get("class_path"), str) and path in _CLASS_PATHS) or (
        plain and item.get("data") is not None
    )


def _built(item: Part | Mapping[str, Any]) -> Part:
    if isinstance(item, Part):
        return item
    arguments = item.get("init_args", {}) if "class_path" in item else item
    if unknown := [name for name in arguments if name not in _ARGUMENTS]:
        raise DataError(f"A Part has no argument {unknown[0]!r}. {suggestion(str(unknown[0]), _ARGUMENTS)}")
    return Part(**{"data": None, **arguments})
