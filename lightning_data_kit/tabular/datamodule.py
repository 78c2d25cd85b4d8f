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
    """Loads a table as batches of ``numeric, categorical, target``.

    Column types are inferred. Imputation, scaling and category codes are fitted on the training rows only. A batch is a
    `TabularBatch`.

    A subclass's `read` may return a DataFrame, or anything else that ``data`` accepts. Transforms and `collate` receive
    dicts of ``numeric``, ``categorical`` and ``target``.

    Args:
        data: A file, glob, folder or URL of CSV, TSV, Parquet, JSON Lines or xlsx; a DataFrame or LazyFrame; an Arrow
            table or dataset; a Hugging Face ``Dataset`` or ``DatasetDict``; or arrays, as ``(X, y)``.
        target: The column to predict, a list of them, or ``None``.
        task: ``"classification"`` or ``"regression"``. Needed only when an integer target could be either. For several
            targets, pass a list, or a dict for some of them.
        missing_target: ``"mask"`` keeps the rows whose target is missing, and adds ``batch.target_mask``.
        batch_by: A column, or several, that defines groups of rows, such as the queries of a ranking task. Each group
            stays in one split, in one batch and on one rank. Batch sizes then count groups.
        numeric: Columns to treat as numbers. The types of other columns are still inferred.
        categorical: Columns to treat as categories.
        dates: Columns to treat as dates.
        vectors: Columns whose cells are lists of numbers of one length, such as embeddings.
        tags: Columns of lists of strings, to encode as multi-hot features. A dict gives each column's separator.
        drop: Columns to leave out.
        missing: Extra markers of a missing value, such as ``"?"`` or ``-999``.
        scale: ``"standard"`` uses the mean and standard deviation, and ``"robust"`` the median and interquartile range.
            ``"quantile"`` maps ranks to a normal distribution. ``None`` turns scaling off.
        encode: ``"codes"`` puts category codes in ``categorical``. ``"one_hot"`` adds one-hot features to ``numeric``.
        min_count: A category with fewer training rows gets code 0, as unseen categories do. The default is 2, or 1
            below 100 rows.
        scale_target: Standardize regression targets. `decode` converts predictions back.
        classes: The labels, in the order of their class indices. By default, the sorted labels of ``data``.
        label_map: Renames, merges and drops classes, as in ``{"van": "car", "sign": None}``.
            Dropped rows are in no split.
        weight: A column of sample weights, for ``batch.weight``.
        encoding: The encoding of text files. UTF-8 by default.
        column_names: Column names for files without a header.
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
        """The encoder fitted on the training rows, or loaded from a checkpoint. It can be saved for serving."""
        return self._kind.encoder

    @property
    def num_numeric(self) -> int:
        """The number of features in ``numeric``."""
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
        """The slice of ``numeric`` that each vector or tag column occupies."""
        return self.encoder.feature_slices

    @property
    def task(self) -> Task | list[Task] | None:
        """``"classification"`` or ``"regression"``. A list if the targets' tasks differ, or ``None`` with no target."""
        return self.encoder.task

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class index, or ``None`` without classes. Several targets give one entry each."""
        return self.encoder.classes

    @property
    def num_classes(self) -> int | list[int | None] | None:
        """The number of classes, or ``None`` without classes. Several targets give one entry each."""
        if (classes := self.classes) is None:
            return None
        return [None if own is None else len(own) for own in classes] if self.encoder.stacked else len(classes)

    def decode(self, predictions: Any) -> NDArray:
        """Convert model outputs to labels, or to values in the file's units.

        Args:
            predictions: Class indices, class scores or regression outputs, or a list of such batches, as
                ``Trainer.predict`` returns.

        Raises:
            DataError: If the outputs do not match the targets, or if ``batch_by`` has reordered the rows of a list.
        """
        decoded = self.encoder.decode(predictions)
        if isinstance(predictions, list):
            self._kind.refuse_regrouped(len(decoded))
        return decoded
