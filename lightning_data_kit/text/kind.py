"""The kind of data whose samples are texts with classes or scores."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from lightning_data_kit.engine.arguments import as_list, check_choice, check_count, shown
from lightning_data_kit.engine.dataset_dict import split_of
from lightning_data_kit.engine.epochs import Batching
from lightning_data_kit.engine.kind import Context, overrides
from lightning_data_kit.engine.parts.layout import Layout
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.parts.reading import refuse_weights
from lightning_data_kit.engine.parts.tables import relabeled, stacked
from lightning_data_kit.engine.probabilities import Probabilities, no_classes_error
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.relabeling import FoundLabels, SplitsWithoutDropped
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import Splits
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.labels.classes import given_classes, is_same_list
from lightning_data_kit.labels.mapping import LabelMap, refuse_without_classes
from lightning_data_kit.labels.spelling import label_key
from lightning_data_kit.order.orders import Ids, Order, listed, shuffled
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.order.samplers import bucketed
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.storage.tables import Table, first_row, frames, read_table
from lightning_data_kit.text import files
from lightning_data_kit.text.assembler import EncodedTexts, Sample, collated, samples_of
from lightning_data_kit.text.batch import TextBatch
from lightning_data_kit.text.bucketing import Budget, by_length, in_turn
from lightning_data_kit.text.regrouping import BatchSize
from lightning_data_kit.text.source import Texts
from lightning_data_kit.text.targets import Targets, with_names
from lightning_data_kit.text.token_kind import TokenKind
from lightning_data_kit.text.tokenizing import SEP, Framing, Tokenizer
from lightning_data_kit.text.tokens import Types, counts_of


class TextKind(TokenKind):
    """Reads texts from tables or folders, and batches those of alike lengths."""

    takes_parts = True
    served_as = "text"
    preprocessing_defaults = TokenKind.preprocessing_defaults | dict.fromkeys(
        ("text", "max_length", "bos_token", "eos_token")
    )
    batch_size_arguments = TokenKind.batch_size_arguments | {"max_tokens"}
    loading_arguments = TokenKind.loading_arguments | {"max_tokens", "bucket"}
    sample_arguments = TokenKind.sample_arguments | {"max_length"}
    fixed_arguments = TokenKind.fixed_arguments | {"text", "target", "classes", "label_map"}

    def __init__(
        self, module: Any, run: Context, tokenizer: Tokenizer, vocab: Any, classes: Sequence[Any] | None, label_map: Any
    ) -> None:
        super().__init__(module, run, tokenizer, vocab)
        self._given_classes = None if classes is None else list(map(label_key, given_classes(classes)))
        self.label_map = LabelMap(label_map)
        self._found = FoundLabels("texts")
        self._part_map = LabelMap()

    def check_arguments(self) -> None:
        super().check_arguments()
        for name in ("max_length", "max_tokens"):
            check_count(name, getattr(self.module, name))
        check_choice("task", self.module.task, (None, "classification", "regression"))
        if len(self.module.text) > 2 or set(self.module.text) & set(self.module.target):
            raise DataError(f"text={self.module.text} must be one column or two, and no target.")
        if self._given_classes and (self.module.task == "regression" or len(self.module.target) > 1):
            raise DataError("classes= is for one target with task='classification'.")
        unsorted = self.module.shuffle and not self._sorts
        if self.module.max_tokens and (
            unsorted or self.module.sampler is not None or self.module.batch_sampler is not None
        ):
            raise DataError(
                "max_tokens gives every epoch the same number of steps by sorting the same texts into buckets. "
                "Leave out sampler, batch_sampler, bucket=False and shuffle='global', or use a batch size."
            )
        if self.module.max_tokens:
            refuse_weights(self.module, "max_tokens needs the same texts in every epoch")
        if self.module.max_tokens and self.module.drop_last:
            raise DataError("max_tokens makes batches of many sizes, so drop_last has nothing to drop. Leave it out.")

    def open(self, data: Any, split: str) -> Any:
        table = self.module.read(data)
        table = table if isinstance(table, Table) else read_table(_in_memory(table))
        text, target, names = self.module.text, self.module.target, None
        skip = ["-"] if target == ["gold_label"] else []
        if isinstance(table, files.Documents):
            if target and split != "predict" and "label" not in table.names:
                raise DataError(
                    f"{shown(data)} has no folder for each class. If its files are tables, pass "
                    "read_options={'format': 'csv'}."
                )
            text, target, names, skip = ["text"], table.names[2:], table.column("file"), ["unsup"]
        elif not text and len(text := [name for name in table.names if name not in target]) != 1:
            raise DataError(f"Pass text=, the column of text: one of {', '.join(map(repr, text))}.")
        skip = skip if self.module.skip_labels is None else as_list(self.module.skip_labels)
        declared = [] if split == "predict" else self._listed_classes(data, split, table)
        in_order = declared if self._goes_by_names(declared) else []
        named, skip = with_names(table, target[0], skip, in_order) if in_order else (table, skip)
        named = relabeled(named, target, self._part_map) if self._part_map else named
        targets = Targets(named, [] if split == "predict" else target, skip, self.label_map)
        targets.are_classes |= bool(self._part_map or declared)
        targets.listed = in_order
        if self.label_map and split != "predict":
            if len(targets.names) != 1:
                refuse_without_classes()
            self._found.add(self.run, self.label_map, split, targets.label_counts())
        return Texts(table, text, targets, names, self.tokenizer, self._framing, Cache(self.module.cache).enabled)

    def open_part(self, part: Part, split: str) -> Any:
        self._part_map = LabelMap(part.label_map)
        return super().open_part(Part(part.data, part.images), split)

    def joined(self, layout: Layout, split: str) -> Texts:
        each: list[Texts] = layout.sources
        if len(shapes := {(len(texts.text), len(texts.targets.names)) for texts in each}) > 1:
            raise DataError(f"The parts differ in their numbers of texts and of targets: {sorted(shapes)}.")
        text, target = each[0].text_names, each[0].targets.names
        tables = {piece.title: piece.source.table_as([*text, *target]) for piece in layout.pieces}
        targets = Targets(table := stacked(tables), target, [], self.label_map)
        starts = np.cumsum([0, *map(len, tables.values())])
        targets.rows = np.concatenate([own.targets.rows + start for own, start in zip(each, starts, strict=False)])
        targets.are_classes = any(own.targets.are_classes for own in each)
        return Texts(table, text, targets, None, self.tokenizer, self._framing, Cache(self.module.cache).enabled)

    def splits(self, earlier: State | None) -> Splits:
        if not self.label_map.drops:
            return super().splits(earlier)
        return SplitsWithoutDropped(self, earlier, lambda texts: pd.isna(texts.targets.labels()))

    def read(self, data: Any, split: str) -> Any:
        data = super().read(data, split)
        if (held := _in_memory(data)) is not data:
            return read_table(held)
        if self.module.line_pattern:
            return files.read_lines(
                files.text_files(data, self.module.encoding, self.module.storage_options), self.module.line_pattern
            )
        folder = files.folder_of(data, self.module.storage_options)
        may_be_documents = not (self.module.column_names or self.module.read_options)
        if folder and may_be_documents and (documents := files.read_documents(folder, self.module.encoding)):
            return documents
        options: Any = {name: getattr(self.module, name) for name in ("storage_options", "encoding", "read_options")}
        names = self.module.column_names
        if names and self.module.target and split == "predict":  # which may lack the targets
            if ".tsv" in str(data):  # in a file of one column, no tab would outweigh the commas
                options["read_options"] = {"sep": "\t", **(self.module.read_options or {})}
            if len(first_row(folder or data, **options)) < len(names):
                names = [name for name in names if name not in self.module.target]
        return read_table(folder or data, column_names=names, **options)

    def collate(self, samples: list[Sample]) -> TextBatch:
        return collated(samples, self.vocab, self.tokenizer.padding)

    def probabilities(self, output: Any, convert: Probabilities) -> dict[str, Any]:
        targets = self.module.target
        if classes := self.run.fitted()["classes"]:
            return convert.of_classes(output, classes, targets[0] if targets else "label")
        if len(targets) < 2 or self.module.task == "regression":
            raise no_classes_error(self.module)
        return convert.of_labels(output, targets)

    def input_columns(self, source: Any, names: Sequence[str], ids: Ids) -> pa.Table:
        return source.as_read(names).take(ids)

    def marks(self) -> list[str]:
        return [
            mark
            for mark in (self.module.bos_token, self.module.eos_token, SEP if len(self.module.text) == 2 else None)
            if mark
        ]

    def count(self, subset: Any) -> tuple[Types, np.ndarray]:
        codes, lengths, _, types = subset.source.tokens
        trained = np.zeros(len(lengths), bool)
        trained[listed(subset.ids)] = True
        return types, counts_of(codes[np.repeat(trained, lengths)], len(types))

    def fit_targets(self, subset: Any) -> State:
        self._found.check(self.run, self.label_map, self._given_classes)
        task = self.module.task
        classes = self._given_classes or subset.source.targets.classes(listed(subset.ids), task)
        if self.label_map and not classes:
            refuse_without_classes()
        return {"classes": classes, **self.label_map.state}

    def describe(self, subset: Any, fitted: State) -> str:
        texts, classes = subset.source, fitted["classes"]
        lengths = texts.tokens.lengths[listed(subset.ids)]
        facts = [
            f"{len(lengths):,} training texts of {lengths.mean():.0f} tokens on average, {lengths.max():,} at most"
        ]
        if texts.skipped:
            facts.append(f"{texts.skipped:,} left out by skip_labels")
        if texts.targets.names:
            facts.append(f"{len(classes):,} classes ({', '.join(classes):.80})" if classes else "numbers as targets")
        return "; ".join(facts)

    def restore(self, fitted: State) -> State:
        super().restore(fitted)
        self.label_map.check_resumed(fitted.get("label_map"), fitted["classes"])
        if self._given_classes and not is_same_list(self._given_classes, fitted["classes"] or ()):
            raise ResumeError(
                f"classes={self._given_classes} differs from the checkpoint's, {fitted['classes']}. Leave it out."
            )
        return fitted | self.label_map.state

    def tokenize(self) -> Any:
        """Return the function that makes samples of new texts."""
        return functools.partial(
            samples_of, self.tokenizer, self._framing, self.checked_vocab(), len(self.module.text) or 1
        )

    def encoded(self, subset: Any) -> Split:
        targets = subset.source.targets.encoded(listed(subset.ids), self.run.fitted()["classes"])
        texts = EncodedTexts(subset.source, self.checked_vocab(), targets, self.tokenize(), self.tokenizer.padding)
        return Split(texts, subset.ids)

    def _listed_classes(self, data: Any, split: str, table: Table) -> list[str]:
        """Return the names of the target's class numbers, if it is a Hugging Face ``ClassLabel``."""
        if len(self.module.target) != 1 or self.module.task == "regression" or overrides(self.module, "read"):
            return []
        names = frames.class_names(split_of(data, split))
        return names.get(table.find(self.module.target[0]), []) if names else []

    def _goes_by_names(self, names: list[str]) -> bool:
        """Tell whether these are the labels. They are not if an argument speaks of the classes by their numbers."""
        spoken = {*self.label_map.entries, *self._part_map.entries} or set(self._given_classes or ())
        return bool(names) and not any(label.isdigit() for label in spoken - set(map(label_key, names)))

    @property
    def _framing(self) -> Framing:
        return Framing(self.module.max_length, self.module.bos_token, self.module.eos_token)

    @property
    def _sorts(self) -> bool:
        """Whether training is bucketed. The order of a sampler of the user's own is never changed."""
        by_weight = isinstance(self.module.sampler, str | list | tuple | None) or hasattr(self.module.sampler, "ndim")
        return self.module.bucket and self.module.shuffle is True and by_weight

    def size(self, batching: Batching) -> BatchSize:
        split, size, world_size = batching[:3]
        if not self.module.max_tokens or (split != "train" and self.module.eval_batch_size):
            return int(size)
        return (
            int(self.module.max_tokens),
            int(size) if self.module.batch_size or self.module.global_batch_size else None,
            world_size,
        )

    def grouped(self, split: str, key: int, order: Order, size: BatchSize) -> Order | Batches:
        texts: Any = self.run.splits[split].source
        sorts = self._sorts if split == "train" else self.module.bucket and split == "val"
        if sorts and split == "val":
            order = shuffled(order, key)  # so that any few batches are a fair sample
        if isinstance(size, int):
            return bucketed(order, texts.buckets, size, key) if sorts else order
        budget, lengths = Budget(*size), texts.tokens.lengths
        if lengths.max() > budget.tokens:
            raise DataError(
                f"{texts.where(lengths.argmax())} has {lengths.max():,} tokens, more than "
                f"max_tokens={budget.tokens:,}. Raise that, or cut long texts with max_length."
            )
        return by_length(order, texts.buckets, budget, key) if sorts else in_turn(order, lengths, budget)


def _in_memory(data: Any) -> Any:
    """Make an Arrow table of a Hugging Face dataset, with its class numbers, or of a list of dicts."""
    if frames.is_instance(data, "datasets", "Dataset"):
        return frames.hugging_face_rows(data)[:]
    is_rows = isinstance(data, Sequence) and len(data) and isinstance(data[0], Mapping)
    return pa.Table.from_struct_array(pa.array(map(dict, data))) if is_rows else data
