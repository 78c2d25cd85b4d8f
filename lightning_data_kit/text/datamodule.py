"""The DataModule for classifying and scoring texts."""

from collections.abc import Sequence
from typing import Any, Literal

from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.classes import as_values
from lightning_data_kit.storage.tables.frames import targets_of
from lightning_data_kit.text.base import TokenDataModule
from lightning_data_kit.text.batch import TextBatch
from lightning_data_kit.text.checks import TextInspector
from lightning_data_kit.text.kind import TextKind


class TextDataModule(TokenDataModule):
    """Loads texts or sentence pairs for classification or regression, as padded batches bucketed by length.

    A batch is a `TextBatch`, which unpacks as ``tokens, lengths, target``. Transforms, `augment` and `collate` receive
    dicts of ``id``, ``text``, ``tokens`` (an int64 array), ``target`` and, for pairs, ``segments``. A subclass's `read`
    may return a DataFrame, a dict of columns or a list of dicts.

    Args:
        data: A table, in any form that `TabularDataModule` takes, such as a ``DatasetDict`` or ``(texts, labels)``; or
            a folder with a folder of files for each class.
        text: The text column, or two columns for pairs, which are joined into one sequence. Not needed for a folder.
        target: The column of classes or scores, or several columns of numbers. In a folder, the class is the folder.
        task: ``"classification"`` or ``"regression"``. Needed only when integers could be either, as ratings can.
        classes: All classes, in the order of their ids. By default those of the training split, sorted.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``.
            Dropped texts are in no split.
        skip_labels: Leave out the samples with these labels. By default IMDb's folder ``unsup``, and ``-`` in SNLI's
            ``gold_label``.
        max_length: Truncate each sequence to this many tokens, including special tokens.
        max_tokens: Fill each global batch up to this many tokens, including padding. A batch size then only caps the
            number of texts.
        bucket: Batch texts of similar length together, in training and validation.
        bos_token: A token to start each sequence with.
        eos_token: A token to end each sequence with.
        column_names: The names of the columns of a file that has no header.
        line_pattern: For a file that is not a table: a regular expression for each line, with a named group for each
            column.
        read_options: Parsing options for table files, such as ``sep``. See `TabularDataModule`.

    Example:
        >>> reviews = pd.DataFrame({"review": ["a fine film", "dull"] * 20, "mood": ["good", "bad"] * 20})
        >>> dm = TextDataModule(reviews, text="review", target="mood", batch_size=8)
        >>> tokens, lengths, target = next(iter(dm.train_dataloader()))
    """

    _kind: TextKind

    def __init__(
        self,
        data: Any,
        text: str | Sequence[str] | None = None,
        target: str | Sequence[str] | None = None,
        *,
        task: Literal["classification", "regression"] | None = None,
        classes: Sequence[Any] | None = None,
        label_map: dict[Any, Any] | None = None,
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
        target = targets_of(data) if target is None else target
        self.text, self.target, self.task, self.skip_labels = as_list(text), as_list(target), task, skip_labels
        self.max_length, self.max_tokens, self.bucket = max_length, max_tokens, bucket
        self.bos_token, self.eos_token = bos_token, eos_token
        self.column_names, self.line_pattern, self.read_options = column_names, line_pattern, read_options
        if max_tokens and kwargs.get("batch_size") is None:
            self.batch_size = None
            self.hparams.pop("batch_size", None)  # or a checkpoint would give the default back as a cap
        self._compose_tokens(TextKind, TextInspector, classes=classes, label_map=label_map)

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class id, or ``None`` if the targets are numbers or there are none."""
        return self._run.fitted()["classes"] and as_values(self._run.fitted()["classes"])

    @property
    def num_classes(self) -> int:
        """The number of outputs that a model needs: the classes, or else the target columns."""
        return len(self.classes or self.target)

    def encode(self, texts: Sequence[str] | Sequence[tuple[str, str]]) -> TextBatch:
        """Return new texts, or pairs, as one batch without targets. This needs no data once a checkpoint is loaded."""
        if isinstance(texts, str) or not len(texts):
            raise DataError("encode takes a list of one or more texts.")
        return self._kind.collate(self._kind.tokenize()(texts))
