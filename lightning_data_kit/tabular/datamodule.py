"""The DataModule for tables."""

from collections.abc import Mapping
from typing import Any, Literal

from numpy.typing import NDArray

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.arguments import as_list
from lightning_data_kit.errors import DataError
from lightning_data_kit.labels.mapping import LabelMap
from lightning_data_kit.labels.tasks import Task
from lightning_data_kit.storage.tables import cells
from lightning_data_kit.storage.tables.frames import targets_of
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular.checks import TableInspector
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.kind import TableKind
from lightning_data_kit.tabular.settings import Scale, Settings, Tasks


class TabularDataModule(DataModule):
    """Batches of ``numeric, categorical, target`` from a table, encoded by what its training rows show.

    A subclass's `read` may return a DataFrame, or anything else that ``data`` can be. Transforms and `collate` get
    dicts of ``numeric``, ``categorical`` and ``target``.

    Args:
        data: A file, glob, folder or URL of CSV, TSV, Parquet, JSON Lines or xlsx; a DataFrame or LazyFrame; an Arrow
            table or dataset; a Hugging Face ``Dataset`` or ``DatasetDict``; or arrays, as ``(X, y)``.
        target: The column to predict, a list of them, or ``None``.
        task: Needed only where a target of whole numbers could be classes as well as amounts. For a list of
            targets it may be a list too, or a dict for some of them.
        missing_target: ``"mask"`` keeps the rows whose target is missing, and adds ``batch.target_mask``.
        batch_by: A column, or several, whose groups of rows each stay in one split, one batch and one rank, as
            the queries of a ranking task must. The batch sizes then count groups.
        numeric: Columns that are numbers, whatever they look like. The others are still inferred.
        categorical: Columns that are categories.
        dates: Columns that are dates.
        vectors: Columns whose cells are lists of numbers of one length, such as embeddings.
        tags: Columns whose cells are lists of words, to be multi-hot; or a dict of each one's separator.
        drop: Columns to leave out.
        missing: Cells that count as empty, such as ``"?"`` or ``-999``.
        scale: How numbers are scaled: by mean and deviation, by median and interquartile range, by rank to a normal
            distribution, or not at all.
        encode: Categories become codes in ``categorical``, or one-hot columns in ``numeric``.
        min_count: A category in fewer training rows shares code 0 with unseen ones. 2, or 1 below 100 rows.
        scale_target: Standardise regression targets. `decode` turns predictions back.
        classes: The labels in the order of their numbers. By default those of ``data``, sorted.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``.
            Dropped rows are in no split.
        weight: A column of sample weights, for ``batch.weight``.
        encoding: Of text files. UTF-8 by default.
        column_names: The columns' names, for files without a header.
        read_options: Any of sep, quotechar, escapechar, comment, decimal, skiprows, skipfooter, sheet_name, dayfirst,
            yearfirst and format, as in pandas; and first_year and empty_formulas.

    Example:
        >>> table = pd.DataFrame({"age": range(100), "town": ["a", "b"] * 50, "churned": ["yes", "no"] * 50})
        >>> dm = TabularDataModule(table, target="churned", batch_size=8)
        >>> numeric, categorical, target = next(iter(dm.train_dataloader()))
        >>> dm.classes
        ['no', 'yes']
    """

    _kind: TableKind

    def __init__(
        self,
        data: Any,
        target: str | list[str] | None = None,
        *,
        task: Tasks = None,
        missing_target: Literal["raise", "mask"] = "raise",
        batch_by: str | list[str] | None = None,
        numeric: list[str] | None = None,
        categorical: list[str] | None = None,
        dates: list[str] | None = None,
        vectors: list[str] | None = None,
        tags: list[str] | dict[str, str] | None = None,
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
        if getattr(data, "ndim", 0) == 2 and len(as_list(target)) == len(data) > data.shape[1]:
            raise DataError("target names the columns to predict. Give arrays as one pair: TabularDataModule((X, y)).")
        target = targets_of(data) if target is None else target
        missing_cells = list(map(cells.trimmed_text, as_list(missing)))
        options = ReadOptions.of(encoding, column_names, read_options)
        separators = dict(tags) if isinstance(tags, Mapping) else {}
        kinds = {"numeric": numeric, "categorical": categorical, "dates": dates, "vectors": vectors}
        kinds["tags"] = list(tags) if isinstance(tags, Mapping) else tags
        named = {"target": target, "weight": weight, "drop": drop, **kinds}
        settings = Settings(
            named={argument: [str(name).strip() for name in as_list(names)] for argument, names in named.items()},
            stacked=not isinstance(target, str | int),
            task=list(task) if isinstance(task, tuple) else task,
            scale=scale,
            encode=encode,
            min_count=min_count,
            scale_target=scale_target,
            classes=None if classes is None else list(classes),
            label_map=LabelMap(label_map).entries,
            missing_target=missing_target,
            separators=separators,
            batch_by=[str(name).strip() for name in as_list(batch_by)],
        )
        self._compose(TableKind, TableInspector, settings=settings, missing=missing_cells, options=options)

    @property
    def encoder(self) -> TabularEncoder:
        """What is fitted to the training rows, or a checkpoint's. It saves to a file and encodes for serving."""
        return self._kind.encoder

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
    def feature_slices(self) -> dict[str, slice]:
        """Where each column of vectors or tags lies in ``numeric``."""
        return self.encoder.feature_slices

    @property
    def task(self) -> Task | list[Task] | None:
        """``"classification"`` or ``"regression"``; a list of those where targets differ; ``None`` without any."""
        return self.encoder.task

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class number, or ``None`` without classes. For a list of targets, one of those each."""
        return self.encoder.classes

    @property
    def num_classes(self) -> int | list[int | None] | None:
        """The number of classes, or ``None`` without any. For a list of targets, one of those each."""
        if (classes := self.classes) is None:
            return None
        return [None if own is None else len(own) for own in classes] if self.encoder.stacked else len(classes)

    def decode(self, predictions: Any) -> NDArray:
        """Return labels or values in the file's units, given classes, scores, outputs, or a list of such batches."""
        decoded = self.encoder.decode(predictions)
        if isinstance(predictions, list):
            self._kind.refuse_regrouped(len(decoded))
        return decoded
