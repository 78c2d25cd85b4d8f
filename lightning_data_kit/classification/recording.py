"""Labeled images as ``ldk shard`` writes them, and the way back.

Format 1 gives each sample a JSON member with its ``label``, the ``split_name`` that a fraction is cut by, and a table's
other ``columns``. The shard's metadata has the ``task``, and the ``classes`` or the regression ``columns``. A single
class is also written as a ``.cls`` member, for other readers.
"""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_data_kit.classification.shards import has_metadata
from lightning_data_kit.classification.source import LabeledImages
from lightning_data_kit.classification.targets import ClassTargets, NumberTargets, Targets
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.classes import ClassNumbers
from lightning_data_kit.storage.shards.disk_cache import DiskCache
from lightning_data_kit.storage.tars.file import Tar
from lightning_data_kit.vision.shard_source import ImageMembers
from lightning_data_kit.vision.stores.labeled_shards import LabeledShards

FORMAT = "lightning_data_kit labels 1"


def metadata_of(fitted: State) -> dict[str, Any]:
    """Return what every shard says of the whole dataset."""
    return {"format": FORMAT, **{key: fitted[key] for key in ("task", "classes", "columns")}}


def label_members(source: LabeledImages, fitted: State) -> Iterator[dict[str, Any]]:
    """Yield each sample's members but for its image."""
    numbers = ClassNumbers(fitted["classes"] or ())
    columns = {name: _plain(source.columns[name]) for name in source.columns}
    for index, name in enumerate(source.split_names):
        label = source.fields(index)["label"]
        own = {column: values[index] for column, values in columns.items()}
        record = {"label": label, "split_name": str(name), "columns": own}
        yield {"json": record, "cls": int(numbers([label])[0]) if fitted["task"] == "classification" else None}


def read_recorded(files: list[Tar], image_key: str | None, disk_cache: DiskCache | None) -> LabeledImages | None:
    """Read shards if they have this format."""
    if not has_metadata(files[0]):
        return None
    store = LabeledShards(files, ImageMembers((("image", image_key), ("json", "json")), ("json",)), disk_cache)
    catalog = store.catalog()
    if catalog.metadata.get("format") != FORMAT:
        return None
    records = list(catalog.records)
    for index, record in enumerate(records):
        if not (isinstance(record, dict) and record.keys() >= {"label", "split_name", "columns"}):
            raise DataError(f"{store.names[index]!r} in {store.place(index)} lacks the JSON that `ldk shard` wrote.")
    targets = _targets([record["label"] for record in records], dict(catalog.metadata))
    table = pa.Table.from_pylist([record["columns"] for record in records])
    return LabeledImages(store, targets, table, [record["split_name"] for record in records])


def _targets(labels: list[Any], said: dict[str, Any]) -> Targets:
    if said["task"] == "regression":
        return NumberTargets(np.array(labels, np.float32).reshape(len(labels), -1), said["columns"])
    samples = np.arange(len(labels))
    if said["task"] == "multilabel":
        samples = samples.repeat(list(map(len, labels)))
        labels = [label for own in labels for label in own]
    return ClassTargets.of(said["task"], samples, labels, said["classes"])


def _plain(column: Iterable[Any]) -> list[Any]:
    values = pd.Series(column).astype(object)
    known = values.where(values.notna(), None).tolist()
    return [value if isinstance(value, str | int | float | None) else str(value) for value in known]
