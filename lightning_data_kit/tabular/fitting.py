"""Decide what each column becomes, and fit an encoder to the training rows."""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import keyed, uniform
from lightning_data_kit.storage.tables import cells, dates
from lightning_data_kit.storage.tables.date_formats import first_year_around
from lightning_data_kit.tabular.columns import Column, ColumnPart, Mask
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.features import (
    DAY,
    CategoryColumn,
    Moments,
    NumberColumn,
    Scaling,
    raw_values,
    sorted_lists,
    years,
)
from lightning_data_kit.tabular.kinds import is_named_like_id, kind_of
from lightning_data_kit.tabular.list_features import TagColumn, VectorColumn, fitted_tags, fitted_vectors
from lightning_data_kit.tabular.lists import list_kind
from lightning_data_kit.tabular.settings import Settings
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.store import for_columns
from lightning_data_kit.tabular.targets import ClassTarget, ValueTarget, class_target, class_targets, target_numbers

MOST_SAMPLED = 1 << 21

_MOST_CATEGORIES = 1_000_000
_MOST_ONE_HOT = 10_000
_UNIQUE_FROM = 16  # rows; in fewer, any values may be all different
_RARE_FROM = 100  # rows; in fewer, one row does not make a value rare
_LEAST_STEPS = 1000  # of float32, across an unscaled target's range
_TIMES_TRIED = 1 << 12
_LEFT_OUT = {"drop": "dropped", "split": "decides the splits", "nested": "lists or bytes", "empty": "empty"}
_OTHER_LISTS = {
    "integers": "lists of whole numbers: name it in vectors= or tags=",
    "ragged": "lists of several lengths",
}

Feature = NumberColumn | CategoryColumn | VectorColumn | TagColumn


class EncoderFitter:
    """One fit of an encoder. How a column is written and which classes exist follow from all rows, nothing else does.

    Args:
        training: Whether each row is for training.
        imputes: Whether missing numbers get the median. Time series mask them instead.
    """

    def __init__(self, source: TableSource, training: Mask, settings: Settings, imputes: bool = True) -> None:
        self._source, self._training, self._settings, self._imputes = source, training, settings, imputes
        self._count = int(np.count_nonzero(training))
        self._min_count = settings.min_count or 1 + (self._count >= _RARE_FROM)
        parts = enumerate(itertools.pairwise(source.store.edges))
        self._sampled = [self._sample(number, training[start:stop]) for number, (start, stop) in parts]

    def encoder(self, split_columns: Sequence[str]) -> TabularEncoder:
        """Fit every column but those that only say which split a row is in."""
        source, settings, roles = self._source, self._settings, self._roles(split_columns)
        names = [name for name in source.store.names if roles.get(name) not in ("target", "weight")]
        fitted = for_columns(lambda name: self._feature(source.column(name), roles.get(name)), names, len(source))
        targets = self._targets()
        left_out = {name: why for name, why in zip(names, fitted, strict=True) if isinstance(why, str)}
        if len(left_out) == len(names):
            reasons = "".join(f"\n  {name}: {why}" for name, why in left_out.items())
            raise DataError(f"{source.origin} has no column to learn from.{reasons}")
        return TabularEncoder(
            numbers=[column for column in fitted if isinstance(column, NumberColumn)],
            categories=[column for column in fitted if isinstance(column, CategoryColumn)],
            targets=targets,
            stacked=settings.stacked,
            weight=next((name for name, role in roles.items() if role == "weight"), None),
            one_hot=settings.encode == "one_hot",
            missing=source.missing,
            left_out=left_out,
            untrained=[label for it in targets if isinstance(it, ClassTarget) for label in self._untrained(it)],
            vectors=[column for column in fitted if isinstance(column, VectorColumn)],
            tags=[column for column in fitted if isinstance(column, TagColumn)],
        )

    def _roles(self, split_columns: Sequence[str]) -> dict[str, str]:
        """Return the argument that names each column."""
        roles: dict[str, str] = {}
        for argument, names in self._settings.named.items():
            for name in (self._source.column(name).name for name in names):
                if roles.setdefault(name, argument) != argument:
                    raise DataError(f"Column {name!r} is in both {roles[name]} and {argument}. Leave it out of one.")
        folded = {name.strip().casefold() for name in split_columns}
        return {name: "split" for name in self._source.store.names if name.casefold() in folded} | roles

    def _sample(self, part: int, training: Mask) -> NDArray[np.int64] | slice:
        """Return the places, among a part's training rows, of those that quantiles are taken from."""
        if self._count <= MOST_SAMPLED:
            return np.s_[:]
        return np.flatnonzero(uniform(keyed(part, np.arange(np.count_nonzero(training)))) < MOST_SAMPLED / self._count)

    def _trained(self, part: ColumnPart, values: NDArray) -> NDArray:
        return values.compress(self._training[part.rows])

    def _feature(self, column: Column, role: str | None) -> Feature | str:
        """Fit a column, or say why it is left out."""
        lists = role or (list_kind(column) if "vectors" in self._settings.named else None)
        if lists == "vectors":
            return fitted_vectors(column, self._training)
        if lists == "tags":
            given = {self._source.column(name).name: mark for name, mark in self._settings.separators.items()}
            return fitted_tags(column, self._training, given.get(column.name), self._min_count, role is not None)
        kind = role or kind_of(column, self._training)
        if kind == "nested" and lists in _OTHER_LISTS:
            return _OTHER_LISTS[lists]
        if role == "dates":
            kind = "time" if _holds_times(column) else "date"
        if kind in _LEFT_OUT:
            return _LEFT_OUT[kind]
        asked_for = role is not None
        return self._categories(column, asked_for) if kind == "categorical" else self._numbers(column, kind, asked_for)

    def _numbers(self, column: Column, kind: str, asked_for: bool) -> NumberColumn | str:
        moments, timed = Moments(), False
        for part in column:
            values = self._trained(part, raw_values(part, kind))
            if kind == "date":
                timed, values = timed or bool((values % DAY > 0).any()), years(values)
            moments.add(values, self._sampled[part.number])
        if not asked_for and not moments.count:
            return "empty"
        if not asked_for and kind == "numeric" and is_named_like_id(column.name):
            sample = moments.sample
            if not (sample % 1).any() and len(np.unique(sample)) >= max(0.95 * len(sample), 2):
                return "an id"
        scaling = Scaling.fitted(moments, None if kind == "boolean" else self._settings.scale, self._imputes)
        if kind != "date":
            return NumberColumn(column.name, kind, scaling, bool(moments.missing), ["day"] * (kind == "time"))
        cycles, form = ["year", "month", "week", *["day"] * timed], column.date_format()
        if form.first_year is None and moments.count:  # other files may have two-digit years
            form = dataclasses.replace(form, first_year=first_year_around(int(moments.least), int(moments.most)))
        return NumberColumn(column.name, kind, scaling, bool(moments.missing), cycles, form)

    def _categories(self, column: Column, asked_for: bool) -> CategoryColumn | str:
        for counted in self._running_counts(column):
            if len(counted) > _MOST_CATEGORIES and not asked_for:
                return f"over {_MOST_CATEGORIES:,} different values"
        if unordered := asked_for and bool(cells.matching(counted["word"], r"(?s)^(\[.*\])?$").all()):
            counted = _with_orders_merged(counted)
        counts = np.asarray(counted["rows"])
        filled = counts[np.asarray(pc.not_equal(counted["word"], ""))]
        if not asked_for and not len(filled):
            return "empty"
        if not asked_for and filled.sum() >= _UNIQUE_FROM and len(filled) > min(0.9 * filled.sum(), 0.7 * self._count):
            return "nearly unique"
        values = counted["word"].filter(counts >= self._min_count)
        if self._settings.encode == "one_hot" and len(values) > _MOST_ONE_HOT:
            raise DataError(
                f"Column {column.name!r} has {len(values):,} categories, and encode='one_hot' takes up to "
                f"{_MOST_ONE_HOT:,}. Raise min_count, drop the column, or leave encode out and use embeddings."
            )
        return CategoryColumn(column.name, values.sort().to_pylist(), unordered)

    def _running_counts(self, column: Column) -> Iterator[pa.Table]:
        """Yield how many training rows have had each value so far, now and then and at the end."""
        tables: list[pa.Table] = []
        for part in column:
            words, codes = part.words(as_written=True)
            counts = np.bincount(self._trained(part, codes), minlength=len(words))
            tables.append(pa.table({"word": words, "rows": counts}).filter(counts > 0))
            if part.rows.stop == len(self._source) or sum(map(len, tables[1:])) > max(len(tables[0]), _MOST_CATEGORIES):
                summed = pa.concat_tables(tables).group_by("word", use_threads=False).aggregate([("rows", "sum")])
                tables = [pa.table({"word": summed["word"], "rows": summed["rows_sum"]})]
                yield tables[0]

    def _targets(self) -> list[ClassTarget | ValueTarget]:
        settings, column = self._settings, self._source.column
        classes = class_targets(self._source, settings)
        if settings.scale_target and classes and classes == settings.targets:
            raise DataError(
                f"scale_target=True is for regression, but {classes[0]!r} was inferred to hold classes. Pass task=."
            )
        targets = [
            class_target(column(name), settings) if name in classes else self._values(column(name))
            for name in settings.targets
        ]
        for target in targets if settings.masked else []:
            if not any(self._trained(part, target.labeled(part)).any() for part in column(target.name)):
                raise DataError(f"The target {target.name!r} is missing in every training row.")
        return targets

    def _values(self, column: Column) -> ValueTarget:
        moments, scaled, masked = Moments(), self._settings.scale_target, self._settings.masked
        for part in column:
            values = self._trained(part, target_numbers(part, masked))
            moments.add(values[~np.isnan(values)], np.s_[:0])  # a target needs no quantiles
        step = float(np.spacing(np.float32(abs(moments.mean))))
        if not scaled and 0 < moments.most - moments.least < _LEAST_STEPS * step:
            raise DataError(
                f"The values of {column.name!r}, from {moments.least} to {moments.most}, lie too close for float32, "
                f"which would round them to steps of {step:g}. Pass scale_target=True."
            )
        scaling = Scaling.fitted(moments, "standard" if scaled else None)
        return ValueTarget(column.name, scaling.center, scaling.spread, masked)

    def _untrained(self, target: ClassTarget) -> list[Any]:
        """Return the classes that no training row has."""
        seen = np.zeros(len(target.classes), bool)
        for part in self._source.column(target.name):
            codes = self._trained(part, target.encode(part))
            seen[codes[codes >= 0]] = True
        return [target.classes[code] for code in np.flatnonzero(~seen)]


def _holds_times(column: Column) -> bool:
    """Tell whether the first part with values has times of day."""
    part = next((part for part in column if part.array.null_count < len(part.array)), None)
    if part is None or not (part.is_text or pa.types.is_time(part.array.type)):
        return False
    return dates.are_times(cells.without_missing_words(cells.as_text(part.words()[0][:_TIMES_TRIED])))


def _with_orders_merged(counted: pa.Table) -> pa.Table:
    """Count the lists that have the same items as one, under the spelling that sorts first."""
    keyed_by_items = counted.append_column("items", sorted_lists(cells.contiguous(counted["word"])))
    merged = keyed_by_items.group_by("items", use_threads=False).aggregate([("word", "min"), ("rows", "sum")])
    return pa.table({"word": merged["word_min"], "rows": merged["rows_sum"]})
