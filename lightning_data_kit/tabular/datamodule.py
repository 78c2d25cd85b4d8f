"""The DataModule for tables."""

import dataclasses
import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, TypeVar

import numpy as np
import torch
from lightning.pytorch.utilities import rank_zero_info
from numpy.typing import NDArray

from lightning_data_kit.engine.assembler import Assembler, Recipe
from lightning_data_kit.engine.datamodule import DataModule
from lightning_data_kit.engine.prediction_writer import Predicted, as_columns
from lightning_data_kit.engine.sources import Part, Source
from lightning_data_kit.engine.state import State
from lightning_data_kit.errors import ResumeError
from lightning_data_kit.order.orders import Order, Span, probe
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.tables import TableData, cells
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular import assembler
from lightning_data_kit.tabular.checks import TableInspector
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.fitting import Fitting, Settings, listed, task_for
from lightning_data_kit.tabular.orders import DECK_SIZES, Deck, DiskOrder
from lightning_data_kit.tabular.rows import Mapped, Rows, append
from lightning_data_kit.tabular.shelf import key_of
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.targets import class_target

LARGE_FROM = 1 << 28
"""The number of cells from which a table is shuffled for the disk: 1 GiB of float32."""
CELLS_IN_A_BLOCK = 1 << 16

_IDS_AT_ONCE = 1 << 16

T = TypeVar("T")


class TabularDataModule(DataModule):
    """Batches of ``numeric, categorical, target`` from a table, encoded by what its training rows show.

    Args:
        data: A DataFrame, an Arrow table, or a file, glob, folder or URL of CSV, TSV, Parquet, JSON Lines or xlsx.
        target: The column to predict, a list of them, or ``None``.
        task: Needed only where a target of whole numbers could be classes as well as amounts.
        numeric: Columns that are numbers, whatever they look like. The others are still inferred.
        categorical: Columns that are categories.
        dates: Columns that are dates.
        drop: Columns to leave out.
        missing: Cells that count as empty, such as ``"?"`` or ``-999``.
        scale: How numbers are scaled: by mean and deviation, by median and interquartile range, by rank to a normal
            distribution, or not at all.
        encode: Categories become codes in ``categorical``, or one-hot columns in ``numeric``.
        min_count: A category in fewer training rows shares code 0 with unseen ones. 2, or 1 below 100 rows.
        scale_target: Standardise regression targets. `decode` turns predictions back.
        classes: The labels in the order of their numbers. By default those of ``data``, sorted.
        label_map: Other spellings of labels, each with the label that it stands for.
        weight: A column of sample weights, for ``batch.weight``.
        encoding: Of text files. UTF-8 by default.
        column_names: The columns' names, for files without a header.
        read_options: Any of sep, quotechar, escapechar, comment, decimal, skiprows, skipfooter, sheet_name, dayfirst
            and format, as in pandas.
    """

    _inspector = TableInspector

    def __init__(
        self,
        data: Any,
        target: str | list[str] | None = None,
        *,
        task: Literal["classification", "regression"] | None = None,
        numeric: list[str] | None = None,
        categorical: list[str] | None = None,
        dates: list[str] | None = None,
        drop: list[str] | None = None,
        missing: list[str | float] | str | float | None = None,
        scale: Literal["standard", "robust", "quantile"] | None = "standard",
        encode: Literal["codes", "one_hot"] = "codes",
        min_count: int | None = None,
        scale_target: bool = False,
        classes: list[Any] | None = None,
        label_map: dict[Any, Any] | None = None,
        weight: str | None = None,
        encoding: str | None = None,
        column_names: list[str] | None = None,
        read_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self._missing = [(cells.cell_text(marker) or "").strip() for marker in listed(missing)]
        self._options = ReadOptions.of(encoding, column_names, read_options)
        self._settings = Settings(
            target,
            task,
            numeric,
            categorical,
            dates,
            drop,
            weight,
            scale,
            encode,
            min_count,
            scale_target,
            classes,
            label_map,
        )
        self._derived: dict[str, tuple[object, Any]] = {}

    @property
    def encoder(self) -> TabularEncoder:
        """What is fitted to the training rows, or a checkpoint's. It saves to a file and encodes for serving."""
        return self._kept("encoder", self._learned, lambda: TabularEncoder.from_state(self._learned["encoder"]))

    @property
    def num_numeric(self) -> int:
        """The width of ``numeric``."""
        return self.encoder.num_numeric

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes in each column of ``categorical``: the sizes of its embedding tables."""
        return self.encoder.cardinalities

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of ``numeric``, and then of each column of ``categorical``."""
        return self.encoder.feature_names

    @property
    def task(self) -> str | None:
        """``"classification"``, ``"regression"``, or ``None`` without a target."""
        return self.encoder.task

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class number; a list of those for a list of targets; ``None`` without classes."""
        return self.encoder.classes

    @property
    def num_classes(self) -> int | list[int] | None:
        """The number of classes; a list of those for a list of targets; ``None`` without classes."""
        classes = self.classes
        return None if classes is None else list(map(len, classes)) if self.encoder.stacked else len(classes)

    def decode(self, predictions: Any) -> NDArray:
        """Return labels or values in the file's units, given classes, scores, outputs, or a list of such batches."""
        return self.encoder.decode(predictions)

    def read(self, data: Any) -> Source:
        """Read a table. An override may return a DataFrame, or anything else that ``data`` can be."""
        options = self._options
        if options.column_names and data is self.predict:  # such a file may lack the target
            targets = {str(name).strip().casefold() for name in listed(self._settings.target)}
            others = tuple(name for name in options.column_names if name.casefold() not in targets)
            if len(TableData(data, self.storage_options, options).first_row()) == len(others):
                options = dataclasses.replace(options, column_names=others)
        table = TableData(data, self.storage_options, options)
        return TableSource(table, self._missing, self.cache, functools.partial(_labels, self._settings))

    def collate(self, samples: list[Any]) -> Any:
        """Stack dicts of ``numeric``, ``categorical`` and ``target``. This runs only beside per-sample transforms."""
        return assembler.collated(samples)

    def setup(self, stage: str | None = None) -> None:
        """Read and split the data that a stage needs and, unless a checkpoint may bring an encoder, fit one."""
        super().setup(stage)
        if not self._running_link and stage in (None, "fit"):
            self._learned  # noqa: B018

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_derived": {}}

    def _read(self, split: str, data: Any) -> Source:
        table = self.read(data)
        return table if isinstance(table, TableSource) else TabularDataModule.read(self, table)

    def _learn(self) -> State:
        source, ids = self._table("train")
        splitters = [name for name in (self.split_column, self.group_by) if isinstance(name, str)]
        state = source.remembered(
            (self._settings, list(map(listed, vars(self._settings).values())), splitters, probe(ids)),
            lambda: Fitting(source, _members(ids, len(source)), self._settings, splitters).encoder().state(),
        )
        rank_zero_info(
            f"{source.origin}: {len(source):,} rows, {len(ids):,} for training\n{TabularEncoder.from_state(state)}"
        )
        return {"encoder": state}

    def _adopt(self, learned: State) -> None:
        if "encoder" not in learned:
            raise ResumeError("This checkpoint was not saved with a TabularDataModule.")
        saved = [target.name for target in TabularEncoder.from_state(learned["encoder"]).targets]
        given = [str(name).strip() for name in listed(self._settings.target)]
        if given and [name.casefold() for name in given] != [name.casefold() for name in saved]:
            raise ResumeError(
                f"The checkpoint was trained on the target {saved}, but it is now {given}. Use the saved target, or "
                "load the model's weights alone."
            )
        super()._adopt(learned)

    def _predicted(self, batch: Any, output: Any, suffix: str) -> Predicted:
        """Decode a tensor. Anything else is the user's own form."""
        if isinstance(output, torch.Tensor) and (targets := self.encoder.targets):
            columns = self.decode(output).reshape(len(output), len(targets)).T
            output = {f"predicted_{target.name}": values for target, values in zip(targets, columns, strict=True)}
        return as_columns(batch, output)

    def _assembler(self, recipe: Recipe) -> Assembler:
        split = recipe.split if self._parts.is_separate(recipe.split) else "train"
        if recipe.training and self._parts.is_separate("val"):
            self._rows("val")  # a fault in it should not wait for the end of the first epoch
        rows = self._rows(split)
        if recipe.steps or self._overrides("collate", TabularDataModule):
            return assembler.RowAssembler(recipe, rows)
        on_disk = rows.mapped and _cells(recipe.part) >= LARGE_FROM
        return (assembler.DiskAssembler if on_disk else assembler.TableAssembler)(recipe, rows)

    def _training_order(self, part: Part, epoch: int, key: int, size: int) -> Order | Batches:
        if self.sampler is None and not self.shuffle:
            return self._in_file_order(part)
        if self.sampler is None and self.shuffle != "global" and _cells(part) >= LARGE_FROM:
            block = max(CELLS_IN_A_BLOCK * len(part.source) // _cells(part), 1)
            return DiskOrder(self._in_file_order(part, scattered=True), block, key)
        if self.sampler is None and len(part.ids) in DECK_SIZES:
            return self._kept("deck", part.ids, lambda: Deck(part.ids)).shuffled(key)
        return super()._training_order(part, epoch, key, size)

    def _evaluation_order(self, part: Part, size: int, world_size: int) -> Order | Batches:
        return self._in_file_order(part)

    def _table(self, split: str) -> tuple[TableSource, Order]:
        source, ids = self._part(split)
        assert isinstance(source, TableSource)
        return source, ids

    def _kept(self, name: str, basis: object, build: Callable[[], T]) -> T:
        """Return what was built under a name, unless the object that it follows from has been replaced."""
        if name not in self._derived or self._derived[name][0] is not basis:
            self._derived[name] = basis, build()
        return self._derived[name][1]

    def _rows(self, split: str) -> Rows:
        """Return the encoded rows of the whole source that a split was read from."""
        source = self._table(split)[0]
        by_encoder: weakref.WeakKeyDictionary[TableSource, Rows] = self._kept(
            split, self.encoder, weakref.WeakKeyDictionary
        )
        if source not in by_encoder:
            by_encoder[source] = self.encoder.rows(source, labelled=split != "predict")
        return by_encoder[source]

    def _in_file_order(self, part: Part, scattered: bool = False) -> Order:
        """Return a split's ids in rising order. Those of a very long table come from a permutation, and are not."""
        source, ids = part
        if isinstance(ids, np.ndarray | Span):
            return ids
        assert isinstance(source, TableSource)
        if source.store.key is None:
            return np.flatnonzero(_members(ids, len(source)))

        def fill(folder: Path) -> None:
            members = _members(ids, len(source))
            for start in range(0, len(source), _IDS_AT_ONCE):
                append(folder / "ids", np.flatnonzero(members[start : start + _IDS_AT_ONCE]) + start)

        folder = source.shelf.get(key_of("ids", len(source), probe(ids)), fill)
        return Mapped(folder / "ids", (len(ids),), np.dtype(np.int64), scattered)


def _cells(part: Part) -> int:
    assert isinstance(part.source, TableSource)
    return len(part.source) * len(part.source.column_names)


def _members(ids: Order, length: int) -> NDArray[np.bool_]:
    """Tell for each row whether it is one of these."""
    members = np.zeros(length, bool)
    for start in range(0, len(ids), _IDS_AT_ONCE):
        members[ids.take(np.arange(start, min(start + _IDS_AT_ONCE, len(ids))))] = True
    return members


def _labels(settings: Settings, source: TableSource) -> Any:
    """Return each row's class, or its value as a float, so that it counts by decile. The first target decides."""
    if not (names := listed(settings.target)):
        return None
    name = source.find(names[0])
    if task_for(source, settings) == "regression":
        return np.concatenate([source.numbers(part, name) for part in source.parts])
    target = class_target(source, name, settings.classes, settings.label_map or {})
    return np.concatenate([target.values(source, part, name) for part in source.parts])
