"""What the prediction writer needs to know of a dataset: its classes, and its samples' own fields."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from lightning_data_kit.engine.kept import values_as_columns
from lightning_data_kit.engine.probabilities import no_classes_error
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.dataset.relabeling import RelabeledSource, classes_of
from lightning_data_kit.generic.dataset.source import DatasetSource, stored_column
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables.table import find_column


def classes_and_task(source: DatasetSource, module: Any) -> tuple[list[Any], bool]:
    """Return the classes, and whether a sample may have several. Rows that each mark one class could mean either."""
    if (labels := source.labels) is None:
        raise no_classes_error(module)
    if len(widths := {np.size(label) for label in labels} if labels.dtype == object else {labels[0].size}) > 1:
        return classes_of(source), True
    values = np.array(labels.tolist()).reshape(len(labels), widths.pop())
    are_marks = values.dtype.kind in "biuf" and np.isin(values, (0, 1)).all()
    if values.shape[1] == 1 and are_marks:
        return source.classes or [0, 1], False
    if values.shape[1] == 1:
        return classes_of(source), False
    if not are_marks:
        raise no_classes_error(module)
    if (values.sum(axis=1) == 1).all():
        raise DataError(
            "Each label marks exactly one class, which leaves open whether probabilities come from a softmax or from "
            "sigmoids. Give the labels as class numbers, or return a dict of probabilities from predict_step."
        )
    return source.classes or list(range(values.shape[1])), True


def fields_of(source: DatasetSource, names: Sequence[str], ids: Ids) -> pa.Table:
    """Return fields of some samples, before any transform. Unless the dataset is a table, those are read for it."""
    source = source.original if isinstance(source, RelabeledSource) else source
    if not source.columns:
        raise DataError("keep= needs samples that are dicts. Leave it out, and join the output on its id column.")
    fields = {name: find_column(name, list(source.columns), "The dataset") for name in names}
    stored = {name: stored_column(source.dataset, field) for name, field in fields.items()}
    if all(column is not None for column in stored.values()):
        return pa.table(stored).take(ids)
    values: dict[str, list[Any]] = {name: [] for name in names}
    with source.isolated():
        for index in ids.tolist():
            try:
                sample = source[index]
            except Exception:  # which the loader reports, or skips
                sample = {}
            for name, field in fields.items():
                values[name].append(sample.get(field))
    return values_as_columns(values)
