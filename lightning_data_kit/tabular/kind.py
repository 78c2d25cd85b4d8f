"""The kind of data whose samples are the rows of a table."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, cast

import numpy as np
import pyarrow as pa
import torch

from lightning_data_kit.engine.epochs import Batching
from lightning_data_kit.engine.kept import table_columns
from lightning_data_kit.engine.kind import Context, Kind
from lightning_data_kit.engine.loading.assembler import Assembler, Recipe
from lightning_data_kit.engine.parts.layout import Layout, layout_of
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.parts.reading import refuse_weights
from lightning_data_kit.engine.parts.tables import relabeled, stacked
from lightning_data_kit.engine.predicted import Predicted, as_columns
from lightning_data_kit.engine.probabilities import Probabilities, no_classes_error
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.relabeling import FoundLabels, SplitsWithoutDropped
from lightning_data_kit.engine.selection.groups import lookup_in
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.labels.mapping import LabelMap, refuse_without_classes
from lightning_data_kit.order.orders import Ids, Order, listed, probe
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.storage.tables.table import Table, joined
from lightning_data_kit.tabular import orders
from lightning_data_kit.tabular.assembler import DiskAssembler, RowAssembler, TableAssembler, collated
from lightning_data_kit.tabular.decoding import decoded_columns, is_heads, probability_columns
from lightning_data_kit.tabular.derived import Derived
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.faults import Faults
from lightning_data_kit.tabular.fitting import EncoderFitter
from lightning_data_kit.tabular.groups import GroupedRows, group_numbers, refuse_torn
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.settings import Settings
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.store import ArraySpecs
from lightning_data_kit.tabular.targets import ClassTarget, class_targets, dropped_rows, first_target, label_counts


class TableKind(Kind):
    """Reads a table, fits an encoder to its training rows, and gathers encoded rows."""

    takes_parts = True
    served_as = "table"
    preprocessing_defaults = Kind.preprocessing_defaults | dict.fromkeys(
        ("encoding", "column_names", "read_options", "batch_by", "decimal")  # the last as the training data showed it
    )
    fixed_arguments = frozenset(
        {
            *("target", "task", "numeric", "categorical", "dates", "drop", "missing", "scale", "encode", "min_count"),
            *("scale_target", "classes", "label_map", "weight", "encoding", "column_names", "read_options"),
            *("vectors", "tags", "missing_target", "batch_by"),
        }
    )

    def __init__(self, module: Any, run: Context, settings: Settings, missing: list[Any], options: ReadOptions) -> None:
        super().__init__(module, run)
        self._settings, self._missing, self._options = settings, missing, options
        self.label_map = LabelMap(settings.label_map)
        self._found = FoundLabels("rows")
        self._derived = Derived()
        self.faults: dict[str, Faults] | None = None

    @property
    def encoder(self) -> TabularEncoder:
        """What is fitted to the training rows, or a checkpoint's."""
        return self._derived.get("encoder", TabularEncoder.from_state, self.run.fitted()["encoder"])

    def check_arguments(self) -> None:
        super().check_arguments()
        if self._settings.batch_by:
            refuse_weights(self.module, "batch_by has each group once")
        for name in ("sampler", "batch_sampler"):
            if self._settings.batch_by and getattr(self.module, name) is not None:
                raise DataError(f"batch_by makes the batches of whole groups, so leave {name} out.")

    def note_faults(self) -> None:
        """Have a check's copy of the kind read past bad cells, and note them in ``faults``."""
        self.faults, self._derived = {}, Derived()
        tables = cast(dict[str, TableSource], self.run.sources)
        self.run.sources = {split: table.noting_faults(self.faults, split) for split, table in tables.items()}

    def open(self, data: Any, split: str) -> Source:
        return self._finished(self._source_of(self.module.read(data), split), split)

    def open_part(self, part: Part, split: str) -> Source:
        if part.images is not None:
            raise DataError("a table's Part takes no images.")
        source = self._source_of(self.module.read(part.data), split)
        if own := LabelMap(part.label_map):
            return self._source_of(relabeled(_whole(source), self._settings.targets, own), split)
        return source

    def joined(self, layout: Layout, split: str) -> Source:
        table = stacked({piece.title: _whole(piece.source) for piece in layout.pieces})
        return self._finished(self._source_of(table, split), split)

    def _source_of(self, table: Any, split: str) -> TableSource:
        return cast(TableSource, table if isinstance(table, TableSource) else self.read(table, split))

    def _finished(self, source: TableSource, split: str) -> TableSource:
        if split == "train" and self.run.saved:
            source = source.as_fingerprinted(self.run.saved["data"]["fingerprint"])
        if self.faults is not None:
            source = source.noting_faults(self.faults, split)
        if self.label_map and split != "predict":
            targets = class_targets(source, self._settings) if split == "train" else self._mapped_targets()
            if not targets:
                refuse_without_classes()
            columns = map(source.column, targets)
            self._found.add(self.run, self.label_map, split, sum(map(label_counts, columns), Counter()))
        return source

    def splits(self, earlier: State | None) -> Splits:
        if not self.label_map.drops:
            return super().splits(earlier)
        return SplitsWithoutDropped(self, earlier, lambda it: dropped_rows(it, self._mapped_targets(), self.label_map))

    def read(self, data: Any, split: str) -> Source:
        data, options = super().read(data, split), self._options
        if options.column_names and split == "predict":  # such a file may lack the target
            targets = {name.casefold() for name in self._settings.targets}
            others = tuple(name for name in options.column_names if name.casefold() not in targets)
            if len(TableData(data, self.module.storage_options, options).first_row()) == len(others):
                options = dataclasses.replace(options, column_names=others)
        table = TableData(data, self.module.storage_options, options)
        labels = functools.partial(first_target, self._settings)
        return TableSource(table, self._missing, self.module.cache, labels, self._settings.batch_by)

    def setup(self, stage: str) -> None:
        super().setup(stage)
        if stage == "fit" and not self.run.running:  # a Trainer's checkpoint may yet bring an encoder
            self.run.fitted()

    def fit(self) -> State:
        self._found.check(self.run, self.label_map, self._settings.classes)  # the encoder holds it
        source, ids = _table(self.run.splits["train"])
        split_columns = [
            name for name in (self.module.split_column, lookup_in(self.module.group_by)) if isinstance(name, str)
        ]
        split_columns += self._settings.batch_by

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
        if given and not all(self._settings.tasks):  # so that the target is stratified as it was then
            self._settings = dataclasses.replace(self._settings, task=encoder.task)
        if isinstance(source := self.run.sources.get("train"), TableSource) and self.run.saved:
            source.find_labels = functools.partial(first_target, self._settings)
            for part in layout.sources if (layout := layout_of(source)) else ():
                part.find_labels = source.find_labels
            self.run.sources["train"] = source.as_fingerprinted(self.run.saved["data"]["fingerprint"])
        for each in encoder.targets:
            each.masked |= self._settings.masked
        for target in (it for it in encoder.targets if isinstance(it, ClassTarget)):
            if self.label_map or None in target.label_map.values():  # else the encoder's own map does all
                self.label_map.check_resumed(target.label_map, target.classes)
                target.label_map = self.label_map.entries
        return {"encoder": encoder.state()} if self.label_map or self._settings.masked else fitted

    def order(self, batching: Batching, epoch: int, size: Any) -> Order | Batches:
        if not self._settings.batch_by:
            return super().order(batching, epoch, size)
        groups = self._derived.get(f"{batching.split} groups", self._grouped, self.run.splits, batching.split)
        if batching.split == "train" and self.module.shuffle:
            return groups.shuffled(batching.size, batching.epoch_key(epoch))
        return groups.in_order(batching.size)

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
        return collated(samples, is_grouped=bool(self._settings.batch_by))

    def predictions(self, batch: Any, output: Any, suffix: str) -> Predicted:
        """Decode a tensor, or one for each target. Anything else is the user's own form."""
        if _is_for_decoding(output, self.encoder):
            targets = self.encoder.targets
            columns = decoded_columns(targets, self.encoder.stacked, output)
            output = {f"predicted_{target.name}": values for target, values in zip(targets, columns, strict=True)}
        return as_columns(batch, output)

    def probabilities(self, output: Any, convert: Probabilities) -> dict[str, Any]:
        if not any(isinstance(target, ClassTarget) for target in self.encoder.targets):
            raise no_classes_error(self.module)
        return probability_columns(self.encoder.targets, self.encoder.stacked, output, convert)

    def input_columns(self, source: Any, names: Sequence[str], ids: Ids) -> pa.Table:
        return table_columns(source.store.data.blocks(), names).take(ids)

    def refuse_regrouped(self, count: int) -> None:
        """Refuse the outputs of a whole prediction, if ``batch_by`` has put them in another order than the table's."""
        if not self._settings.batch_by or self.run.running or "predict" not in self.run.splits:
            return
        source, ids = _table(self.run.splits["predict"])
        if count == len(ids) and (np.diff(group_numbers(source)[listed(ids)]) < 0).any():
            raise DataError(
                "batch_by brought each group's rows together, so these predictions are not in the order of the table. "
                "Use PredictionWriter, which restores it, or sort the table by its groups, or decode each batch "
                "beside its batch.ids."
            )

    def order_settings(self) -> State:
        batch_by = self._settings.batch_by
        return super().order_settings() | ({"batch_by": str(batch_by)} if batch_by else {})

    def preprocessing_arguments(self) -> State:
        source = self.run.sources.get("train")
        has_comma = isinstance(source, TableSource) and source.store.has_decimal_comma
        own = {"batch_by": self._settings.batch_by, "decimal": "," if has_comma else None}
        return {"eval_transforms": self.module.eval_transforms, **self._options.arguments(), **own}

    def rows(self, split: str) -> Rows:
        """Return the encoded rows of the whole source that a split was read from."""
        name = split if self.run.splits.is_separate(split) else "train"
        labeled = self.run.splits.is_labeled(split)
        return self._derived.get(name, self._encoded, self.encoder, self.run.splits[split].source, labeled)

    def _encoded(self, encoder: TabularEncoder, source: TableSource, labeled: bool) -> Rows:
        rows = encoder.rows(source, labeled)
        if batch_by := self._settings.batch_by:
            shapes: ArraySpecs = {"group": ((len(source),), np.dtype(np.int64))}
            groups = source.store.kept_arrays(lambda: batch_by, shapes, [{"group": group_numbers(source)}])
            rows.arrays = {**rows.arrays, **groups}
        return rows

    def _grouped(self, splits: Splits, split: str) -> GroupedRows:
        source, ids = _table(splits[split])
        numbers = group_numbers(source)
        if not splits.is_separate(split):
            cut = [name for name in ("train", "val", "test") if not splits.is_separate(name) and name in splits]
            refuse_torn(source, numbers, {name: splits[name].ids for name in cut})
        return GroupedRows(numbers, ids)

    def _mapped_targets(self) -> list[str]:
        """Return the targets that ``label_map`` is for. Among several, the training data tells which."""
        targets = self._settings.targets
        return class_targets(self.run.source("train"), self._settings) if len(targets) > 1 else targets


def _is_for_decoding(output: Any, encoder: TabularEncoder) -> bool:
    """Tell a model's outputs. A dict counts only for targets of different tasks, and if it has just their tensors."""
    heads = [output]
    if isinstance(output, Mapping):
        is_by_target = isinstance(encoder.task, list) and output.keys() == {it.name for it in encoder.targets}
        heads = list(output.values()) if is_by_target else heads
    elif encoder.stacked and is_heads(output, len(encoder.targets)):
        heads = output
    return bool(encoder.targets) and all(isinstance(head, torch.Tensor) for head in heads)


def _whole(source: TableSource) -> Table:
    return joined(list(source.store.data.blocks()))


def _table(subset: Split) -> tuple[TableSource, Order]:
    return cast(TableSource, subset.source), subset.ids
