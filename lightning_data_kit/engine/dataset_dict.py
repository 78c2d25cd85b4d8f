"""The splits of a Hugging Face ``DatasetDict``: which is which, and which are left out."""

from typing import Any

import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.tables.frames import class_names, is_instance

_NAMES = {
    "train": ("train", "training"),
    "val": ("validation", "val", "valid", "dev"),
    "test": ("test", "testing"),
    "predict": ("predict", "test", "testing"),
}


def is_dataset_dict(data: Any) -> bool:
    """Tell whether data is a Hugging Face dict of splits."""
    return is_instance(data, "datasets", "DatasetDict", "IterableDatasetDict")


def split_of(data: Any, split: str) -> Any:
    """Return a split of a ``DatasetDict``, and any other data as it is."""
    if not is_dataset_dict(data):
        return data
    if (name := _name_of(data, split)) is None:
        raise DataError(f"The DatasetDict has no {split} split, only {list(data)}. Pass one of those.")
    return data[name]


def labeled_splits(data: Any) -> list[str]:
    """Return which of ``"val"`` and ``"test"`` a ``DatasetDict`` has, but for one whose labels are withheld."""
    if not is_dataset_dict(data) or (train := _name_of(data, "train")) is None:
        return []
    names = {split: _name_of(data, split) for split in ("val", "test")}
    return [split for split, name in names.items() if name and _filled(data[name]) >= _filled(data[train])]


def unread_splits(data: Any, module: Any, read: list[str]) -> str:
    """Name the splits of a ``DatasetDict`` that are neither among those ``read`` nor given by another argument."""
    if not is_dataset_dict(data):
        return ""
    given = [(split, getattr(module, split)) for split in ("val", "test", "predict")]
    given += [(split, it) for split in ("val", "test") for it in (getattr(module, f"{split}_sets") or {}).values()]
    used = {id(split_of(data, split)) for split in read}
    used |= {id(it.get(_name_of(it, split)) if is_dataset_dict(it) else it) for split, it in given}
    if not (unread := [repr(str(name)) for name, dataset in data.items() if id(dataset) not in used]):
        return ""
    return (
        f"These splits of the DatasetDict are not read: {', '.join(unread)}. They have no labels or no usual name, or "
        f"an argument takes their place. To use one, give it as in val=data[{unread[0]}]."
    )


def _name_of(splits: Any, split: str) -> str | None:
    return next((name for name in _NAMES[split] if name in splits), None)


def _filled(dataset: Any) -> set[str]:
    """Return the columns of files, objects and classes that hold anything in the first rows. A stream is not begun."""
    if not is_instance(dataset, "datasets", "Dataset"):
        return set()
    rows = dataset.with_format("arrow")[:64]
    kinds = (pa.types.is_nested, pa.types.is_binary, pa.types.is_large_binary)
    nested = [field.name for field in rows.schema if any(is_kind(field.type) for is_kind in kinds)]
    filled = {name for name in nested if any(_holds_anything(cell.as_py()) for cell in rows[name])}
    return filled | {name for name in class_names(dataset) if set(rows[name].to_pylist()) - {None, -1}}


def _holds_anything(value: Any) -> bool:
    return any(map(_holds_anything, value.values())) if isinstance(value, dict) else value not in (None, [])
