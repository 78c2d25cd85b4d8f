"""Serves tables."""

import dataclasses
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.serving.server import Server, checked_list
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.kind import TableKind
from lightning_data_kit.tabular.record_encoder import RecordEncoder
from lightning_data_kit.tabular.settings import Settings

_FEW_ROWS = 100


class _FittedTableKind(TableKind):
    """Has the server's encoder, which is parsed once for all calls."""

    @property
    def encoder(self) -> TabularEncoder:
        encoder: TabularEncoder = self.module.encoder
        return encoder


class TableServer(Server):
    """Rows as dicts take a short way where nothing but the encoder acts on them."""

    kind_class = TableKind

    def __init__(self, arguments: State, learned: State, trained: State) -> None:
        self._encoder = encoder = TabularEncoder.from_state(learned["encoder"])
        super().__init__({**arguments, "encoder": encoder}, learned, trained)
        self._settings = Settings(
            named={"target": [target.name for target in encoder.targets]},
            stacked=encoder.stacked,
            batch_by=[str(name).strip() for name in as_list(arguments["batch_by"])],
            task=None,
            scale=None,
            encode="codes",
            min_count=None,
            scale_target=False,
            classes=None,
            label_map={},
        )
        self._options = options = read_options_of(arguments)
        decimal = options.decimal or arguments["decimal"]
        self._records = RecordEncoder(encoder, dataclasses.replace(options, decimal=decimal))
        self._is_plain = not (arguments["eval_transforms"] or arguments["collate"] or self._settings.batch_by)

    @classmethod
    def arguments_in(cls, state: State, is_ours: bool) -> State:
        return {"decimal": None}

    @property
    def classes(self) -> Any:
        return self._encoder.classes

    def kind(self, request: Any) -> Any:
        return _FittedTableKind(request, request, self._settings, self._encoder.missing, self._options)

    def batch(self, inputs: Any) -> Any:
        if self._is_plain and self._is_as_records(inputs):
            inputs = [dict(zip(inputs.columns, row, strict=True)) for row in inputs.to_numpy(object).tolist()]
        if not are_records(inputs):
            return self.loaded(self.request(inputs))
        if self._is_plain:
            return self._records.rows(inputs).batch(np.arange(len(inputs)))
        return self.loaded(self.request(self._records.table(inputs, self._settings.batch_by)))

    def decode(self, output: Any, batch: Any) -> Any:
        return self._encoder.decode(output)

    def _is_as_records(self, table: Any) -> bool:
        """Tell a small DataFrame that means the same as its rows do. A float32 would get more digits as a category."""
        if not (isinstance(table, pd.DataFrame) and 0 < len(table) <= _FEW_ROWS) or self.arguments["decimal"]:
            return False
        has_all = table.columns.is_unique and set(table.columns).issuperset(self._records.names)
        return has_all and not any(str(kind).lower().startswith(("float32", "float16")) for kind in set(table.dtypes))


def read_options_of(arguments: State) -> ReadOptions:
    """Return how the training data was read."""
    return ReadOptions.of(arguments["encoding"], arguments["column_names"], arguments["read_options"])


def are_records(inputs: Any) -> bool:
    """Tell a list of rows from a table, and refuse what is neither."""
    if isinstance(inputs, Mapping) and not all(np.ndim(value) for value in inputs.values()):
        raise DataError("Pass a list of rows, even of one, not a single dict.")
    if isinstance(inputs, bytes) or (isinstance(inputs, str) and re.match(r'[\s\[]*\{\s*"', inputs)):
        raise DataError("Pass the rows as a list of dicts, as json.loads gives them. A string is opened as a path.")
    if not isinstance(inputs, list | tuple):
        return False
    if not all(isinstance(row, Mapping) for row in checked_list(inputs, "rows")):
        raise DataError("Each row must be a dict of values by column. Or pass a DataFrame, or the path of a table.")
    return True


def table_of(rows: Sequence[Mapping[str, Any]]) -> pa.Table:
    """Return rows as a table with every column that any of them has."""
    names = dict.fromkeys(name for row in rows for name in row)
    return pa.table({str(name): cells.column_of([row.get(name) for row in rows]) for name in names})
