"""Parts that are tables: one table of them all, and a part's own ``label_map``."""

from collections.abc import Mapping, Sequence

import pyarrow as pa

from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.storage.tables.table import Table, joined


def relabeled(table: Table, targets: Sequence[str], label_map: LabelMap) -> Table:
    """Return a table whose one target has its classes renamed and merged."""
    if len(targets) != 1:
        raise DataError("its label_map needs exactly one target column.")
    if label_map.drops:
        raise DataError(
            "its label_map cannot drop rows. Rename the class, and drop that in the DataModule's label_map."
        )
    name = table.find(targets[0])
    encoded = table.text(name).combine_chunks().dictionary_encode()
    labels = encoded.dictionary.to_pylist()
    label_map.check([labels])
    column = pa.array(map(label_map, labels), pa.string()).take(encoded.indices)
    return Table(table.arrow.set_column(table.names.index(name), name, column), table.runs)


def stacked(tables: Mapping[str, Table]) -> Table:
    """Put the tables of these parts one below the other. They must have the same columns, in any order and case."""
    (first_name, first), *_ = tables.items()
    wanted, aligned = {name.casefold() for name in first.names}, []
    for name, table in tables.items():
        if odd := sorted(wanted ^ {column.casefold() for column in table.names}):
            raise DataError(
                f"Only one of the parts {first_name!r} and {name!r} has the columns {odd}. Give all parts the same."
            )
        aligned.append(Table(pa.table(list(map(table.column, first.names)), first.names), table.runs))
    return joined(aligned)
