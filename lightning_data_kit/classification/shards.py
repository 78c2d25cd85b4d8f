"""WebDataset shards whose images have a class number in a ``.cls`` member, or labels in a ``.json`` one."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.classification.targets import ClassTargets
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.storage.shards.index import index_of
from lightning_data_kit.storage.shards.writing import METADATA_KEY
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.vision.shard_source import ImageMembers
from lightning_data_kit.vision.stores.labeled_shards import LabeledShards
from lightning_data_kit.vision.stores.summaries import fields_in, is_class_number

_MOST_NUMBERED_CLASSES = 1 << 20


@dataclass(frozen=True)
class ClassMembers(ImageMembers):
    """An image, and the member with its label."""

    def advice(self, role: str) -> str:
        if role == "image":
            return super().advice(role)
        return (
            "Each image needs a .cls member with its class number, or a .json member and target= to name a key of it. "
            "For images without labels, pass target=False."
        )


def are_shards(files: list[Tar]) -> bool:
    """Tell shards from the archive of a folder: one tar without ``.cls`` members or metadata."""
    return len(files) > 1 or any(map(is_class_number, fields_in(files[0]))) or has_metadata(files[0])


def has_metadata(file: Tar) -> bool:
    """Tell whether a shard describes its dataset, as those of ``ldk shard`` do."""
    return METADATA_KEY in index_of(file, file.serves_ranges())[0]["key"].to_pylist()


def label_member(files: list[Tar], target: Sequence[str], is_optional: bool) -> str | None:
    """Return what the name of the member with the labels ends in."""
    if target:
        return target[0] if len(target) == 1 and is_class_number(target[0]) else "json"
    numbers = [field for field in fields_in(files[0]) if is_class_number(field)]
    return None if is_optional and not numbers else "cls"


def class_numbers(shards: LabeledShards, role: str) -> ClassTargets:
    """Read each sample's class number, which stays its number even if the shards lack other classes."""
    numbers = []
    for index, content in enumerate(shards.contents(role)):
        try:
            numbers.append(int(content or b""))
        except ValueError:
            raise DataError(
                f"The {role} of {shards.names[index]!r} in {shards.place(index)} must be a class number, but is "
                f"{content!r:.40}."
            ) from None
    count = max(numbers) + 1
    listed = list(map(str, range(count))) if count <= _MOST_NUMBERED_CLASSES else None
    return ClassTargets.of("classification", np.arange(len(numbers)), numbers, listed)


def json_columns(shards: LabeledShards, target: Sequence[str], wanted: Sequence[str]) -> pa.Table:
    """Return the target keys of each sample's JSON, and those of some others that the first one has."""
    columns: dict[str, list[Any]] = {}
    for index, record in enumerate(shards.catalog().records):
        record = record if isinstance(record, dict) else {}
        if lacking := [key for key in target if key not in record]:
            raise DataError(
                f"The JSON of {shards.names[index]!r} in {shards.place(index)} has no key {lacking[0]!r}. "
                + suggestion(lacking[0], record)
            )
        columns = columns or {key: [] for key in (*target, *wanted) if key in record}
        for key, values in columns.items():
            values.append(record.get(key))
    try:
        return pa.table(columns)
    except pa.ArrowException as error:
        raise DataError(f"The keys {list(columns)} must each have one type in all the shards' JSON: {error}") from None
