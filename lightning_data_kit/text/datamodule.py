"""The DataModule for classifying and scoring texts."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pyarrow as pa

from lightning_data_kit.engine.arguments import check_choice, check_count, shown
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError, ResumeError
from lightning_data_kit.order.orders import Order, listed, shuffled
from lightning_data_kit.order.plan import Batches
from lightning_data_kit.order.samplers import bucketed
from lightning_data_kit.storage.tables import Table, first_row, read_table
from lightning_data_kit.text import files
from lightning_data_kit.text.assembler import EncodedTexts, Sample, collated, samples_of
from lightning_data_kit.text.base import TokenDataModule
from lightning_data_kit.text.batch import TextBatch
from lightning_data_kit.text.bucketing import Budget, by_length, in_turn
from lightning_data_kit.text.checks import TextInspector
from lightning_data_kit.text.regrouping import Size
from lightning_data_kit.text.source import Texts
from lightning_data_kit.text.targets import label_of, shown_classes
from lightning_data_kit.text.tokenizing import SEP, Framing
from lightning_data_kit.text.tokens import Types, counts_of


class TextDataModule(TokenDataModule):
    """Texts or pairs of texts with classes or scores, as padded batches of alike lengths.

    A batch is a `TextBatch`, which unpacks as ``tokens, lengths, target``. Transforms, `augment` and `collate` get
    dicts of ``id``, ``text``, ``tokens`` (an int64 array), ``target``, and for pairs ``segments``.

    Args:
        data: A table (a DataFrame, or a path, glob, folder or URL), or a folder with a folder of files for each class.
        text: The column of text, or two for a pair, which become one sequence. A folder of files needs none.
        target: The column of classes or scores, or several columns of numbers. In a folder, the class is the folder.
        task: Needed only where numbers could be either. By default fractions are scores, and all else is classes.
        classes: All classes, in the order of their ids. By default those of the training split, sorted.
        skip_labels: Leave out the samples with these labels. By default IMDb's folder ``unsup``, and ``-`` in SNLI's
            ``gold_label``.
        max_length: Cut each sequence to so many tokens, special ones included.
        max_tokens: Fill each global batch with so many tokens, padding included. A batch size then only caps its texts.
        bucket: Put texts of about one length together, for training and validation.
        bos_token: A token to start each sequence with.
        eos_token: A token to end each sequence with.
        column_names: The names of the columns of a file that has no header.
        line_pattern: For a file that is not a table: a regular expression for each line, with a named group for each
            column.
        read_options: Anything else about a table's files, such as ``sep``.
    """

    _inspector = TextInspector
    _loading_arguments = TokenDataModule._loading_arguments | {"max_tokens", "bucket"}
    _sample_arguments = TokenDataModule._sample_arguments | {"max_length"}
    _fixed_arguments = TokenDataModule._fixed_arguments | {"text", "target", "classes"}

    def __init__(
        self,
        data: Any,
        text: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        *,
        task: Literal["classification", "regression"] | None = None,
        classes: Sequence[Any] | None = None,
        skip_labels: Sequence[Any] | None = None,
        max_length: int | None = None,
        max_tokens: int | None = None,
        bucket: bool = True,
        bos_token: str | None = None,
        eos_token: str | None = None,
        column_names: Sequence[str] | None = None,
        line_pattern: str | None = None,
        read_options: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        self.text, self.target, self.task, self.skip_labels = _names(text), _names(target), task, skip_labels
        self._given_classes = None if classes is None else [label_of(label) for label in classes]
        self.max_length, self.max_tokens, self.bucket = max_length, max_tokens, bucket
        self.bos_token, self.eos_token = bos_token, eos_token
        self.column_names, self.line_pattern, self.read_options = column_names, line_pattern, read_options
        if max_tokens and kwargs.get("batch_size") is None:
            self.batch_size = None
            self.hparams.pop("batch_size", None)  # or a checkpoint would give the default back as a cap
        self._check_own_arguments()

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class id, or ``None`` if the targets are numbers or there are none."""
        return self._learned["classes"] and shown_classes(self._learned["classes"])

    @property
    def num_classes(self) -> int:
        """The number of outputs that a model needs: the classes, or else the target columns."""
        return len(self.classes or self.target)

    def read(self, data: Any) -> Any:
        """Return a table. A subclass may return a DataFrame, a dict of columns, or a list of dicts."""
        if (held := _in_memory(data)) is not data:
            return read_table(held)
        if self.line_pattern:
            return files.read_lines(files.text_files(data, self.encoding, self.storage_options), self.line_pattern)
        folder = files.folder_of(data, self.storage_options)
        may_be_documents = not (self.column_names or self.read_options)
        if folder and may_be_documents and (documents := files.read_documents(folder, self.encoding)):
            return documents
        options: Any = {name: getattr(self, name) for name in ("storage_options", "encoding", "read_options")}
        names = self.column_names
        if names and self.target and data is self.predict:  # which may lack the targets
            if ".tsv" in str(data):  # in a file of one column, no tab would outweigh the commas
                options["read_options"] = {"sep": "\t", **(self.read_options or {})}
            if len(first_row(folder or data, **options)) < len(names):
                names = [name for name in names if name not in self.target]
        return read_table(folder or data, column_names=names, **options)

    def encode(self, texts: Sequence[str] | Sequence[tuple[str, str]]) -> TextBatch:
        """Return new texts, or pairs, as one batch without targets. This needs no data once a checkpoint is loaded."""
        if isinstance(texts, str) or not len(texts):
            raise DataError("encode takes a list of one or more texts.")
        return collated(self._tokenize()(texts), self.vocab, self._tokenizer.padding)

    def _check_own_arguments(self) -> None:
        for name in ("max_length", "max_tokens"):
            check_count(name, getattr(self, name))
        check_choice("task", self.task, (None, "classification", "regression"))
        if len(self.text) > 2 or set(self.text) & set(self.target):
            raise DataError(f"text={self.text} must be one column or two, and no target.")
        if (given := self._given_classes) is not None and (
            self.task == "regression" or len(self.target) > 1 or not 0 < len(set(given)) == len(given)
        ):
            raise DataError("classes must be the distinct labels of one target column.")
        unsorted = self.shuffle and not self._sorts
        if self.max_tokens and (unsorted or self.sampler is not None or self.batch_sampler is not None):
            raise DataError(
                "max_tokens gives every epoch the same number of steps by sorting the same texts into buckets. "
                "Leave out sampler, batch_sampler, bucket=False and shuffle='global', or use a batch size."
            )
        if self.max_tokens and self.drop_last:
            raise DataError("max_tokens makes batches of many sizes, so drop_last has nothing to drop. Leave it out.")

    @property
    def _framing(self) -> Framing:
        return Framing(self.max_length, self.bos_token, self.eos_token)

    def _read(self, split: str, data: Any) -> Any:
        table = self.read(data)
        table = table if isinstance(table, Table) else read_table(_in_memory(table))
        text, target, names = self.text, self.target, None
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
        skip = skip if self.skip_labels is None else _names(self.skip_labels)
        target = [] if split == "predict" else target
        return Texts(table, text, target, skip, names, self._tokenizer, self._framing, self.cache is not False)

    def _collated(self, samples: list[Sample]) -> TextBatch:
        return collated(samples, self.vocab, self._tokenizer.padding)

    def _marks(self) -> list[str]:
        return [mark for mark in (self.bos_token, self.eos_token, SEP if len(self.text) == 2 else None) if mark]

    def _count(self, part: Any) -> tuple[Types, np.ndarray]:
        codes, lengths, _, types = part.source.tokens
        trained = np.zeros(len(lengths), bool)
        trained[listed(part.ids)] = True
        return types, counts_of(codes[np.repeat(trained, lengths)], len(types))

    def _learn_more(self, part: Any) -> State:
        return {"classes": self._given_classes or part.source.targets.classes(listed(part.ids), self.task)}

    def _describe(self, part: Any, learned: State) -> str:
        texts, classes = part.source, learned["classes"]
        lengths = texts.tokens.lengths[listed(part.ids)]
        facts = [
            f"{len(lengths):,} training texts of {lengths.mean():.0f} tokens on average, {lengths.max():,} at most"
        ]
        if texts.skipped:
            facts.append(f"{texts.skipped:,} left out by skip_labels")
        if texts.targets.names:
            facts.append(f"{len(classes):,} classes ({', '.join(classes):.80})" if classes else "numbers as targets")
        return "; ".join(facts)

    def _adopt(self, learned: State) -> None:
        super()._adopt(learned)
        if self._given_classes not in (None, learned["classes"]):
            raise ResumeError(
                f"classes={self._given_classes} differs from the checkpoint's, {learned['classes']}. Leave it out."
            )

    def _tokenize(self) -> Any:
        return functools.partial(samples_of, self._tokenizer, self._framing, self._checked_vocab(), len(self.text) or 1)

    def _encoded(self, part: Any) -> EncodedTexts:
        targets = part.source.targets.encoded(listed(part.ids), self._learned["classes"])
        return EncodedTexts(part.source, self._checked_vocab(), targets, self._tokenize(), self._tokenizer.padding)

    @property
    def _sorts(self) -> bool:
        """Whether training is bucketed. The order of a sampler of the user's own is never changed."""
        by_weight = isinstance(self.sampler, str | list | tuple | None) or hasattr(self.sampler, "ndim")
        return self.bucket and self.shuffle is True and by_weight

    def _size(self, split: str, world_size: int) -> Size:
        size = self._global_size(split, world_size)
        if not self.max_tokens or (split != "train" and self.eval_batch_size):
            return int(size)
        return int(self.max_tokens), int(size) if self.batch_size or self.global_batch_size else None, world_size

    def _grouped(self, split: str, key: int, order: Order, size: Size) -> Order | Batches:
        texts: Any = self._part(split).source
        sorts = self._sorts if split == "train" else self.bucket and split == "val"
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
    """Make an Arrow table of a Hugging Face dataset or a list of dicts."""
    if hasattr(data, "with_format") and hasattr(data, "num_rows") and not isinstance(data, Mapping):
        return data.with_format("arrow")[:]
    is_rows = isinstance(data, Sequence) and len(data) and isinstance(data[0], Mapping)
    return pa.Table.from_pylist(list(data)) if is_rows else data


def _names(given: Any) -> list[Any]:
    return [] if given is None else [given] if isinstance(given, str | int) else list(given)
