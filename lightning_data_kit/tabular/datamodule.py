"""The DataModule for tables."""

import dataclasses
import functools
import operator
from collections.abc import Callable
from typing import Any, Literal, TypeVar, cast

import torch
from numpy.typing import NDArray

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.prediction_writer import Predicted, as_columns
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.errors import ResumeError
from lightning_data_kit.order.orders import Order, probe
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.tables import TableData, cells
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular import orders
from lightning_data_kit.tabular.assembler import DiskAssembler, RowAssembler, TableAssembler, collated
from lightning_data_kit.tabular.checks import TableInspector
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.fitting import EncoderFitter
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.settings import Scale, Settings, Task, as_list
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.targets import first_target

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
        read_options: Any of sep, quotechar, escapechar, comment, decimal, skiprows, skipfooter, sheet_name, dayfirst,
            yearfirst and format, as in pandas; and first_year and empty_formulas.
    """

    _inspector = TableInspector
    _fixed_arguments = frozenset(
        {
            *("target", "task", "numeric", "categorical", "dates", "drop", "missing", "scale", "encode", "min_count"),
            *("scale_target", "classes", "label_map", "weight", "encoding", "column_names", "read_options"),
        }
    )

    def __init__(
        self,
        data: Any,
        target: str | list[str] | None = None,
        *,
        task: Task | None = None,
        numeric: list[str] | None = None,
        categorical: list[str] | None = None,
        dates: list[str] | None = None,
        drop: list[str] | None = None,
        missing: list[str | float] | str | float | None = None,
        scale: Scale = "standard",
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
        self._missing = list(map(cells.trimmed_text, as_list(missing)))
        self._options = ReadOptions.of(encoding, column_names, read_options)
        kinds = {"numeric": numeric, "categorical": categorical, "dates": dates}
        named = {"target": target, "weight": weight, "drop": drop, **kinds}
        self._settings = Settings(
            named={argument: [str(name).strip() for name in as_list(names)] for argument, names in named.items()},
            stacked=not isinstance(target, str | int),
            task=task,
            scale=scale,
            encode=encode,
            min_count=min_count,
            scale_target=scale_target,
            classes=None if classes is None else list(classes),
            label_map=dict(label_map or {}),
        )
        self._derived: dict[str, tuple[tuple[object, ...], Any]] = {}

    @property
    def encoder(self) -> TabularEncoder:
        """What is fitted to the training rows, or a checkpoint's. It saves to a file and encodes for serving."""
        return self._kept("encoder", TabularEncoder.from_state, self._learned["encoder"])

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
            targets = {name.casefold() for name in self._settings.targets}
            others = tuple(name for name in options.column_names if name.casefold() not in targets)
            if len(TableData(data, self.storage_options, options).first_row()) == len(others):
                options = dataclasses.replace(options, column_names=others)
        table = TableData(data, self.storage_options, options)
        return TableSource(table, self._missing, self.cache, functools.partial(first_target, self._settings))

    def collate(self, samples: list[Any]) -> Any:
        """Stack dicts of ``numeric``, ``categorical`` and ``target``. This runs only beside per-sample transforms."""
        return collated(samples)

    def setup(self, stage: str | None = None) -> None:
        """Read and split the data that a stage needs and, unless a checkpoint may bring an encoder, fit one."""
        super().setup(stage)
        if not self._run.running_link and stage in (None, "fit"):
            self._learned  # noqa: B018

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_derived": {}}

    def _read(self, split: str, data: Any) -> Source:
        table = self.read(data)
        return table if isinstance(table, TableSource) else TabularDataModule.read(self, table)

    def _learn(self) -> State:
        source, ids = _table(self._part("train"))
        split_columns = [name for name in (self.split_column, self.group_by) if isinstance(name, str)]

        def fit() -> State:
            return (
                EncoderFitter(source, orders.members(ids, len(source)), self._settings).encoder(split_columns).state()
            )

        state = source.store.kept_value((self._settings, split_columns, probe(ids)), fit)
        summary = TabularEncoder.from_state(state)
        self._summarize("fitted", f"{source.origin}: {len(source):,} rows, {len(ids):,} for training\n{summary}")
        return {"encoder": state}

    def _adopt(self, learned: State) -> None:
        if "encoder" not in learned:
            raise ResumeError("This checkpoint was not saved with a TabularDataModule.")
        encoder = TabularEncoder.from_state(learned["encoder"])
        saved = [target.name for target in encoder.targets]
        given = self._settings.targets
        if given and [name.casefold() for name in given] != [name.casefold() for name in saved]:
            raise ResumeError(
                f"The checkpoint was trained on the target {saved}, but it is now {given}. Use the saved target, or "
                "load the model's weights alone."
            )
        super()._adopt(learned)
        if encoder.task and not self._settings.task:  # so that the target is stratified as it was then
            self._settings = dataclasses.replace(self._settings, task=cast(Task, encoder.task))
            if isinstance(source := self._sources.get("train"), TableSource):
                source.find_labels = functools.partial(first_target, self._settings)

    def _predicted(self, batch: Any, output: Any, suffix: str) -> Predicted:
        """Decode a tensor. Anything else is the user's own form."""
        if isinstance(output, torch.Tensor) and (targets := self.encoder.targets):
            columns = self.decode(output).reshape(len(output), len(targets)).T
            output = {f"predicted_{target.name}": values for target, values in zip(targets, columns, strict=True)}
        return as_columns(batch, output)

    def _assembler(self, recipe: Recipe) -> Assembler:
        if recipe.training and self._parts.is_separate("val"):
            self._rows("val")  # a fault in it should not wait for the end of the first epoch
        source, rows = _table(recipe.part)[0], self._rows(recipe.split)
        if recipe.steps or self._overrides("collate", TabularDataModule):
            return RowAssembler(recipe, rows)
        return (DiskAssembler if source.store.on_disk and orders.is_large(source) else TableAssembler)(recipe, rows)

    def _training_order(self, part: Split, epoch: int, key: int, size: int) -> Order | Batches:
        source, ids = _table(part)
        if self.sampler is None:
            if not self.shuffle:
                return orders.in_file_order(source, ids)
            if self.shuffle != "global" and orders.is_large(source):
                return orders.disk_order(source, ids, key)
            if len(ids) in orders.SMALL_SIZES:
                return self._kept("shuffle", orders.SmallShuffle, ids).shuffled(key)
        return super()._training_order(part, epoch, key, size)

    def _evaluation_order(self, part: Split, size: int, world_size: int) -> Order | Batches:
        return orders.in_file_order(*_table(part))

    def _rows(self, split: str) -> Rows:
        """Return the encoded rows of the whole source that a split was read from."""
        name = split if self._parts.is_separate(split) else "train"
        return self._kept(name, TabularEncoder.rows, self.encoder, self._part(split).source, split != "predict")

    def _kept(self, name: str, build: Callable[..., T], *arguments: object) -> T:
        """Return ``build(*arguments)``, which is kept under a name until an argument is another object."""
        if name not in self._derived or any(map(operator.is_not, self._derived[name][0], arguments)):
            self._derived.pop(name, None)  # so that memory need not hold both
            self._derived[name] = arguments, build(*arguments)
        return cast(T, self._derived[name][1])


def _table(part: Split) -> tuple[TableSource, Order]:
    return cast(TableSource, part.source), part.ids
