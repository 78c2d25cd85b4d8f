"""The kind of data whose samples are the rows of a table."""

import dataclasses
import functools
from collections import Counter
from typing import Any, cast

import torch

from lightning_data_kit.engine.epochs import Batching
from lightning_data_kit.engine.kind import Context, Kind
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.predicted import Predicted, as_columns
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.relabelling import FoundLabels, SplitsWithoutDropped
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import ResumeError
from lightning_data_kit.labels.mapping import LabelMap, refuse_without_classes
from lightning_data_kit.order.orders import Order, probe
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular import orders
from lightning_data_kit.tabular.assembler import DiskAssembler, RowAssembler, TableAssembler, collated
from lightning_data_kit.tabular.derived import Derived
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.fitting import EncoderFitter
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.settings import Settings
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.targets import ClassTarget, dropped_rows, first_target, label_counts, task_of


class TableKind(Kind):
    """Reads a table, fits an encoder to its training rows, and gathers encoded rows."""

    fixed_arguments = frozenset(
        {
            *("target", "task", "numeric", "categorical", "dates", "drop", "missing", "scale", "encode", "min_count"),
            *("scale_target", "classes", "label_map", "weight", "encoding", "column_names", "read_options"),
        }
    )

    def __init__(self, module: Any, run: Context, settings: Settings, missing: list[Any], options: ReadOptions) -> None:
        super().__init__(module, run)
        self._settings, self._missing, self._options = settings, missing, options
        self.label_map = LabelMap(settings.label_map)
        self._found = FoundLabels("rows")
        self._derived = Derived()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_derived": Derived()}

    @property
    def encoder(self) -> TabularEncoder:
        """What is fitted to the training rows, or a checkpoint's."""
        return self._derived.get("encoder", TabularEncoder.from_state, self.run.fitted()["encoder"])

    def open(self, data: Any, split: str) -> Source:
        table = self.module.read(data)
        source = cast(TableSource, table if isinstance(table, TableSource) else self.read(table, split))
        if self.label_map and split != "predict":
            if not self._settings.targets or (split == "train" and task_of(source, self._settings) == "regression"):
                refuse_without_classes()
            columns = map(source.column, self._settings.targets)
            self._found.add(self.run, self.label_map, split, sum(map(label_counts, columns), Counter()))
        return source

    def splits(self, earlier: State | None) -> Splits:
        if not self.label_map.drops:
            return super().splits(earlier)
        return SplitsWithoutDropped(self, earlier, functools.partial(dropped_rows, settings=self._settings))

    def read(self, data: Any, split: str) -> Source:
        options = self._options
        if options.column_names and split == "predict":  # such a file may lack the target
            targets = {name.casefold() for name in self._settings.targets}
            others = tuple(name for name in options.column_names if name.casefold() not in targets)
            if len(TableData(data, self.module.storage_options, options).first_row()) == len(others):
                options = dataclasses.replace(options, column_names=others)
        table = TableData(data, self.module.storage_options, options)
        return TableSource(table, self._missing, self.module.cache, functools.partial(first_target, self._settings))

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and not self.run.running:  # a Trainer's checkpoint may yet bring an encoder
            self.run.fitted()

    def fit(self) -> State:
        self._found.check(self.run, self.label_map, self._settings.classes)  # the encoder holds it
        source, ids = _table(self.run.splits["train"])
        split_columns = [name for name in (self.module.split_column, self.module.group_by) if isinstance(name, str)]

        def fit() -> State:
            return (
                EncoderFitter(source, orders.members(ids, len(source)), self._settings).encoder(split_columns).state()
            )

        state = source.store.kept_value((self._settings, split_columns, probe(ids)), fit)
        summary = TabularEncoder.from_state(state)
        self.run.summarize("fitted", f"{source.origin}: {len(source):,} rows, {len(ids):,} for training\n{summary}")
        return {"encoder": state}

    def restore(self, fitted: State) -> State:
        if "encoder" not in fitted:
            raise ResumeError("This checkpoint was not saved with a TabularDataModule.")
        encoder = TabularEncoder.from_state(fitted["encoder"])
        saved = [target.name for target in encoder.targets]
        given = self._settings.targets
        if given and [name.casefold() for name in given] != [name.casefold() for name in saved]:
            raise ResumeError(
                f"The checkpoint was trained on the target {saved}, but it is now {given}. Use the saved target, or "
                "load the model's weights alone."
            )
        if encoder.task and not self._settings.task:  # so that the target is stratified as it was then
            self._settings = dataclasses.replace(self._settings, task=encoder.task)
            if isinstance(source := self.run.sources.get("train"), TableSource):
                source.find_labels = functools.partial(first_target, self._settings)
        for target in (it for it in encoder.targets if isinstance(it, ClassTarget)):
            if self.label_map or None in target.label_map.values():  # else the encoder's own map does all
                self.label_map.check_resumed(target.label_map, target.classes)
                target.label_map = self.label_map.entries
        return {"encoder": encoder.state()} if self.label_map else fitted

    def default_order(self, subset: Split, batching: Batching, key: int) -> Order | Batches:
        source, ids = _table(subset)
        if batching.split != "train" or not self.module.shuffle:
            return orders.in_file_order(source, ids)
        if self.module.shuffle != "global" and orders.is_large(source):
            return orders.disk_order(source, ids, key)
        if len(ids) in orders.SMALL_SIZES:
            return self._derived.get("shuffle", orders.SmallShuffle, ids).shuffled(key)
        return super().default_order(subset, batching, key)

    def assembler(self, recipe: Recipe) -> Assembler:
        if recipe.training and self.run.splits.is_separate("val"):
            self.rows("val")  # a fault in it should not wait for the end of the first epoch
        source, rows = _table(recipe.subset)[0], self.rows(recipe.split)
        if recipe.transforms or recipe.own_collate:
            return RowAssembler(recipe, rows)
        return (DiskAssembler if source.store.on_disk and orders.is_large(source) else TableAssembler)(recipe, rows)

    def collate(self, samples: list[Any]) -> Any:
        return collated(samples)

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        """Decode a tensor. Anything else is the user's own form."""
        if isinstance(output, torch.Tensor) and (targets := self.encoder.targets):
            columns = self.encoder.decode(output).reshape(len(output), len(targets)).T
            output = {f"predicted_{target.name}": values for target, values in zip(targets, columns, strict=True)}
        return as_columns(batch, output)

    def rows(self, split: str) -> Rows:
        """Return the encoded rows of the whole source that a split was read from."""
        name = split if self.run.splits.is_separate(split) else "train"
        return self._derived.get(
            name, TabularEncoder.rows, self.encoder, self.run.splits[split].source, split != "predict"
        )


def _table(subset: Split) -> tuple[TableSource, Order]:
    return cast(TableSource, subset.source), subset.ids
