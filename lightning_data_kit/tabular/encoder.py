"""The fitted encoder: from a table's columns to a model's inputs, and from its outputs back to the file's terms."""

import dataclasses
import itertools
import json
import os
import textwrap
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, some_of
from lightning_data_kit.labels.tasks import Task
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.tables import TableData
from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.storage.tables.dates import POSIX_FIRST_YEAR
from lightning_data_kit.storage.tables.options import ReadOptions
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.columns import ColumnPart
from lightning_data_kit.tabular.decoding import decoded
from lightning_data_kit.tabular.features import CategoryColumn, NumberColumn, Scaling
from lightning_data_kit.tabular.list_features import TagColumn, VectorColumn
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.store import ArraySpecs, for_columns
from lightning_data_kit.tabular.targets import ClassTarget, Target, ValueTarget, weights

FORMAT = "lightning_data_kit.TabularEncoder"
VERSION = 2

_OPTIONAL = ("vectors", "tags", "masked")  # saved only where they are used


class _ColumnTask(NamedTuple):
    """Encode a column into some places in the rows of one of a batch's arrays."""

    parts: Iterator[ColumnPart]
    encode: Callable[[ColumnPart], Any]
    array: str
    places: int | list[int] | slice


@dataclass(repr=False)
class TabularEncoder:
    """The imputation, scaling and category codes that a `TabularDataModule` has fitted.

    It works without the training data, and is saved as plain JSON.

    Attributes:
        left_out: The reason for each unused column.
        untrained: The classes that have no training row.

    Example:
        >>> table = pd.DataFrame({"age": range(100), "churned": ["yes", "no"] * 50})
        >>> TabularDataModule(table, "churned").encoder.save("encoder.json")
        >>> encoder = TabularEncoder.load("encoder.json")
        >>> batch = encoder.encode(pd.DataFrame({"age": [30, 60]}))
        >>> encoder.decode([1, 0]).tolist()
        ['yes', 'no']
    """

    numbers: list[NumberColumn]
    categories: list[CategoryColumn]
    targets: list[Target]
    stacked: bool  # whether the targets have an axis of their own
    weight: str | None
    one_hot: bool
    missing: list[str]
    left_out: dict[str, str]
    untrained: list[Any]
    vectors: list[VectorColumn] = dataclasses.field(default_factory=list)
    tags: list[TagColumn] = dataclasses.field(default_factory=list)

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of ``numeric``, and then of each column of ``categorical``."""
        names = [name + suffix for name, suffix in self.number_features]
        names += [column.name + suffix for column in self.tags for suffix in column.suffixes]
        if not self.one_hot:
            return names + [column.name for column in self.categories]
        return names + [f"{column.name}={value}" for column in self.categories for value in ("<other>", *column.values)]

    @property
    def feature_slices(self) -> dict[str, slice]:
        """Where each column of vectors or tags lies in ``numeric``, without a vector's missing indicator."""
        start, slices = sum(len(column.suffixes) for column in self.numbers), {}
        columns: list[VectorColumn | TagColumn] = [*self.vectors, *self.tags]
        for column in columns:
            width = len(column.suffixes)
            slices[column.name] = slice(
                start, start + (len(column.fill) if isinstance(column, VectorColumn) else width)
            )
            start += width
        return slices

    @property
    def num_numeric(self) -> int:
        """The width of ``numeric``."""
        return len(self.number_features) + sum(self._tag_widths) + sum(self.category_sizes) * self.one_hot

    @property
    def cardinalities(self) -> list[int]:
        """The number of codes in each column of ``categorical``, with code 0 for unseen and rare values."""
        return [] if self.one_hot else self.category_sizes

    @property
    def task(self) -> Task | list[Task] | None:
        """``"classification"`` or ``"regression"``. A list if the targets' tasks differ, or ``None`` with no target."""
        tasks: list[Task] = ["classification" if isinstance(it, ClassTarget) else "regression" for it in self.targets]
        return tasks if len(set(tasks)) > 1 else next(iter(tasks), None)

    @property
    def masked(self) -> bool:
        """Whether targets may be missing, so that batches have a ``target_mask``."""
        return any(target.masked for target in self.targets)

    @property
    def classes(self) -> list[Any] | None:
        """The label of each class index, or ``None`` without classes. Several targets give one entry each."""
        each = [list(target.classes) if isinstance(target, ClassTarget) else None for target in self.targets]
        return None if not any(each) else each if self.stacked else each[0]

    def encode(
        self,
        data: Any,
        *,
        storage_options: dict[str, Any] | None = None,
        encoding: str | None = None,
        column_names: list[str] | None = None,
        read_options: dict[str, Any] | None = None,
    ) -> TabularBatch:
        """Encode a DataFrame, or any other table, as one batch without a target. Its columns may be in any order."""
        options = ReadOptions.of(encoding, column_names, read_options)
        source = TableSource(TableData(data, storage_options, options), self.missing)
        if not len(source):
            raise DataError(f"{source.origin} has no rows.")
        return self.rows(source, labeled=False).batch(np.arange(len(source)))

    def decode(self, predictions: Any) -> NDArray:
        """Return labels, or values in the file's units.

        Args:
            predictions: Class numbers, scores with the classes on the last axis, or regression outputs; or a list of
                such batches, as ``Trainer.predict`` returns. Several targets are on the second axis, or have their
                scores and values side by side there, or are a tuple or a dict with an output for each.
        """
        if not self.targets:
            raise DataError("There is nothing to decode without a target.")
        return decoded(self.targets, self.stacked, predictions)

    def save(self, path: str | os.PathLike[str], **storage_options: Any) -> None:
        """Write the encoder to a JSON file or URL."""
        Location.of(path, storage_options).write("", json.dumps(self.state(), indent=1).encode())

    @classmethod
    def load(cls, path: str | os.PathLike[str], **storage_options: Any) -> Self:
        """Read an encoder that `save` wrote."""
        return cls.from_state(Location.of(path, storage_options).read_json())

    def state(self) -> dict[str, Any]:
        """Return the encoder as plain values."""
        return {"format": FORMAT, "version": VERSION, **dataclasses.asdict(self, dict_factory=_without_unused)}

    @classmethod
    def from_state(cls, state: Any) -> Self:
        """Rebuild an encoder from `state`."""
        if not isinstance(state, dict) or state.get("format") != FORMAT:
            raise DataError("This is not a saved TabularEncoder.")
        try:
            if state["version"] > VERSION:
                raise DataError(f"The encoder has format version {state['version']}. Upgrade lightning_data_kit.")
            fields = {field.name: state[field.name] for field in dataclasses.fields(cls) if field.name not in _OPTIONAL}
            fields["vectors"] = [VectorColumn(**it) for it in state.get("vectors", ())]
            fields["tags"] = [TagColumn(**it) for it in state.get("tags", ())]
            fields["numbers"] = [_number_column(it, state["version"]) for it in state["numbers"]]
            fields["categories"] = [CategoryColumn(**it) for it in state["categories"]]
            fields["targets"] = [(ClassTarget if "classes" in it else ValueTarget)(**it) for it in state["targets"]]
        except (KeyError, TypeError) as error:
            cause = f"it has no {error}" if isinstance(error, KeyError) else error
            raise DataError(f"The saved TabularEncoder is damaged: {cause}. Save it again.") from None
        return cls(**fields)

    def __repr__(self) -> str:
        """Say what each column became."""
        groups = {
            kind: [column.name + " (missing values)" * column.gaps for column in self.numbers if column.kind == kind]
            for kind in ("numeric", "boolean", "date", "time")
        }
        groups |= {
            "one-hot" if self.one_hot else "categorical": [f"{it.name} ({len(it.values)})" for it in self.categories],
            "vectors": [f"{it.name} ({len(it.fill):,}{', missing values' * it.gaps})" for it in self.vectors],
            "tags": [f"{it.name} ({len(it.values):,})" for it in self.tags],
            "case matters": [column.name for column in self.categories if not column.ignores_case],
            "left out": [f"{name} ({why})" for name, why in self.left_out.items()],
            "target": list(map(str, self.targets)),
            "weight": [self.weight] if self.weight else [],
            "untrained": [f"class {label!r} has no training row" for label in self.untrained],
        }
        return "\n".join(labeled_lines(groups))

    def rows(self, source: TableSource, labeled: bool) -> Rows:
        """Encode a whole source, once for all the ranks of a machine if it is large."""
        code_type = np.min_scalar_type(-max(self.category_sizes, default=1))
        shapes: ArraySpecs = {
            "numeric": ((len(source), len(self.number_features)), np.dtype(np.float32)),
            "categorical": ((len(source), len(self.categories)), code_type),
        }
        if self.tags:
            shapes["tags"] = ((len(source), sum(-(-width // 8) for width in self._tag_widths)), np.dtype(np.uint8))
        if labeled and self.targets:
            kind = np.dtype(np.int32 if self.task == "classification" else np.float32)
            shapes["target"] = ((len(source), len(self.targets)) if self.stacked else (len(source),), kind)
        if labeled and self.masked:
            shapes["target_mask"] = (shapes["target"][0], np.dtype(bool))
        if labeled and self.weight:
            shapes["weight"] = ((len(source),), np.dtype(np.float32))
        arrays = source.store.kept_arrays(self.state, shapes, self._encoded_parts(source, shapes))
        return Rows(arrays, self.category_sizes if self.one_hot else None, self._tag_widths)

    @property
    def number_features(self) -> list[tuple[str, str]]:
        """Each column's own value, in the file's order, then what is derived from them, and then the vectors."""
        derived = [(column.name, suffix) for column in self.numbers for suffix in column.suffixes[1:]]
        vectors = [(column.name, suffix) for column in self.vectors for suffix in column.suffixes]
        return [(column.name, "") for column in self.numbers] + derived + vectors

    @property
    def _tag_widths(self) -> list[int]:
        return [len(column.values) + 1 for column in self.tags]

    @property
    def category_sizes(self) -> list[int]:
        """The number of codes in each column of categories, be it one-hot or not."""
        return [len(column.values) + 1 for column in self.categories]

    def _encoded_parts(self, source: TableSource, shapes: ArraySpecs) -> Iterator[dict[str, NDArray]]:
        def fill(job: _ColumnTask) -> None:
            np.atleast_2d(arrays[job.array].T)[job.places] = job.encode(next(job.parts))

        jobs = list(self._jobs(source, shapes))
        for start, stop in itertools.pairwise(source.store.edges):
            arrays = {name: np.empty((stop - start, *shape[1:]), kind, "F") for name, (shape, kind) in shapes.items()}
            for_columns(fill, jobs, stop - start)
            yield arrays

    def _jobs(self, source: TableSource, shapes: ArraySpecs) -> Iterator[_ColumnTask]:
        def parts(name: str) -> Iterator[ColumnPart]:
            return iter(source.column(name, self.missing))

        places = {feature: place for place, feature in enumerate(self.number_features)}
        for it in self.numbers:
            yield _ColumnTask(parts(it.name), it.encode, "numeric", [places[it.name, suffix] for suffix in it.suffixes])
        for vector in self.vectors:
            start = places[vector.name, "[0]"]
            yield _ColumnTask(parts(vector.name), vector.encode, "numeric", slice(start, start + len(vector.suffixes)))
        edges = itertools.accumulate((-(-width // 8) for width in self._tag_widths), initial=0)
        for tags, span in zip(self.tags, itertools.pairwise(edges), strict=True):
            yield _ColumnTask(parts(tags.name), tags.encode, "tags", slice(*span))
        for place, category in enumerate(self.categories):
            yield _ColumnTask(parts(category.name), category.encode, "categorical", place)
        for place, target in enumerate(self.targets if "target" in shapes else []):
            try:
                yield _ColumnTask(parts(target.name), target.encode, "target", place)
            except DataError as error:
                raise DataError(f"{error} Data without a target goes in predict=.") from None
            if self.masked:
                yield _ColumnTask(parts(target.name), target.labeled, "target_mask", place)
        if self.weight and "weight" in shapes:
            yield _ColumnTask(parts(self.weight), weights, "weight", 0)


def labeled_lines(groups: Mapping[str, Sequence[str]]) -> list[str]:
    """Return a summary's line for each group that has items."""
    return [
        textwrap.fill(some_of(items), 120, initial_indent=f"  {label:<13}", subsequent_indent=" " * 15)
        for label, items in groups.items()
        if items
    ]


def _without_unused(fields: list[tuple[str, Any]]) -> dict[str, Any]:
    return {name: value for name, value in fields if value or name not in _OPTIONAL}


def _number_column(saved: dict[str, Any], version: int) -> NumberColumn:
    fields = {**saved, "scaling": Scaling(**saved["scaling"])}
    if version == 1:  # which had the year last, and in the century that strptime gives
        form = DateFormat(fields.pop("dayfirst", None), False, POSIX_FIRST_YEAR)
    else:
        form = DateFormat(**fields.pop("date_format"))
    return NumberColumn(**fields, date_format=form)
