"""Decide what each column becomes, and fit an encoder to the training rows."""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.arguments import check_choice, check_count
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import keyed, uniform
from lightning_data_kit.tabular import targets
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.features import CategoryColumn, Moments, NumberColumn, Scale, Scaling, years
from lightning_data_kit.tabular.kinds import is_named_like_id, kind_of
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.store import for_columns

MOST_SAMPLED = 1 << 21
MOST_CATEGORIES = 1_000_000

_UNIQUE_FROM = 16  # rows; in fewer, any values may be all different
_RARE_FROM = 100  # rows; in fewer, one row does not make a value rare
_LEAST_STEPS = 1000  # of float32, across an unscaled target's range
_MOST_ONE_HOT = 10_000

Names = str | Sequence[str] | None


@dataclass(frozen=True)
class Settings:
    """The arguments of `TabularDataModule` that decide the encoder."""

    target: Names
    task: targets.Task | None
    numeric: Names
    categorical: Names
    dates: Names
    drop: Names
    weight: str | None
    scale: Scale
    encode: str
    min_count: int | None
    scale_target: bool
    classes: Sequence[Any] | None
    label_map: Mapping[Any, Any] | None

    def __post_init__(self) -> None:
        check_choice("task", self.task, ("classification", "regression", None))
        check_choice("scale", self.scale, ("standard", "robust", "quantile", None))
        check_choice("encode", self.encode, ("codes", "one_hot"))
        check_count("min_count", self.min_count)
        if self.classes is not None and (len(listed(self.target)) != 1 or self.task == "regression"):
            raise DataError("classes= is for one target with task='classification'.")


def listed(names: Any) -> list[Any]:
    """Return none, one or several values as a list."""
    return [] if names is None else [names] if np.ndim(names) == 0 and not isinstance(names, set) else list(names)


def task_for(source: TableSource, settings: Settings) -> targets.Task | None:
    """Return the task that is given, or else the one that all targets are for."""
    names = list(map(source.find, listed(settings.target)))
    if not names or settings.task or settings.classes is not None:
        return (settings.task or "classification") if names else None
    tasks = {name: targets.task_of(source, name) for name in names}
    if len(set(tasks.values())) > 1:
        raise DataError(f"The targets are for different tasks: {tasks}. Pass task= to treat them alike.")
    return tasks[names[0]]


class Fitting:
    """One fit of an encoder. Kinds and classes follow from all rows of the table; all else from the training rows.

    Args:
        training: Whether each row is for training.
        splitters: The columns that only say which split a row is in.
    """

    def __init__(
        self, source: TableSource, training: NDArray[np.bool_], settings: Settings, splitters: Sequence[str]
    ) -> None:
        self._source, self._training, self._settings = source, training, settings
        self._splitters = {name.strip().casefold() for name in splitters}
        self._count = int(np.count_nonzero(training))

    def encoder(self) -> TabularEncoder:
        """Fit every column."""
        source, settings, roles = self._source, self._settings, self._roles()
        names = [name for name in source.column_names if roles.get(name) not in ("target", "weight")]
        self._sampled  # noqa: B018  (once, before the threads)
        fitted = for_columns(lambda name: self._column(name, roles.get(name)), names, len(source))
        fitted_targets = [self._target(source.find(name)) for name in listed(settings.target)]
        left_out = {name: why for name, why in zip(names, fitted, strict=True) if isinstance(why, str)}
        if len(left_out) == len(names):
            reasons = "".join(f"\n  {name}: {why}" for name, why in left_out.items())
            raise DataError(f"{source.origin} has no column to learn from.{reasons}")
        categories = [column for column in fitted if isinstance(column, CategoryColumn)]
        widest = max(categories, key=lambda column: len(column.values), default=None)
        if settings.encode == "one_hot" and widest and len(widest.values) > _MOST_ONE_HOT:
            raise DataError(
                f"Column {widest.name!r} has {len(widest.values):,} categories, and encode='one_hot' takes up to "
                f"{_MOST_ONE_HOT:,}. Raise min_count, drop the column, or leave encode out and use embeddings."
            )
        return TabularEncoder(
            numbers=[column for column in fitted if isinstance(column, NumberColumn)],
            categories=categories,
            targets=fitted_targets,
            stacked=not isinstance(settings.target, str | int),
            weight=None if settings.weight is None else source.find(settings.weight),
            one_hot=settings.encode == "one_hot",
            missing=source.missing,
            left_out=left_out,
            untrained=[label for target in fitted_targets for label in self._untrained(target)],
        )

    def _roles(self) -> dict[str, str]:
        """Return the argument that names each column."""
        roles: dict[str, str] = {}
        for argument in ("target", "weight", "drop", "numeric", "categorical", "dates"):
            for name in map(self._source.find, listed(getattr(self._settings, argument))):
                if roles.setdefault(name, argument) != argument:
                    raise DataError(f"Column {name!r} is in both {roles[name]} and {argument}. Leave it out of one.")
        return {name: "split" for name in self._source.column_names if name.casefold() in self._splitters} | roles

    def _column(self, name: str, role: str | None) -> NumberColumn | CategoryColumn | str:
        """Fit a column, or say why it is left out."""
        kind = {"dates": "date"}.get(role, role) if role else kind_of(self._source, name)
        reasons = {"drop": "dropped", "split": "decides the splits", "nested": "lists or bytes", "empty": "empty"}
        if kind in reasons:
            return reasons[kind]
        return self._categories(name, bool(role)) if kind == "categorical" else self._numbers(name, kind, bool(role))

    def _rows(self, part: int) -> NDArray[np.bool_]:
        return self._training[self._source.edges[part] : self._source.edges[part + 1]]

    @functools.cached_property
    def _sampled(self) -> list[Any]:
        """The places, among each part's training rows, of those that quantiles are taken from."""
        if self._count <= MOST_SAMPLED:
            return [np.s_[:]] * len(self._source.parts)
        draws = (keyed(part, np.arange(np.count_nonzero(self._rows(part)))) for part in self._source.parts)
        return [np.flatnonzero(uniform(hashes) < MOST_SAMPLED / self._count) for hashes in draws]

    def _numbers(self, name: str, kind: str, asked_for: bool) -> NumberColumn | str:
        source, moments, timed = self._source, Moments(), False
        dayfirst = source.dayfirst(name) if kind == "date" else None
        for part in source.parts:
            raw = source.seconds(part, name, dayfirst) if kind == "date" else source.numbers(part, name)
            values = raw.compress(self._rows(part))
            timed = timed or (kind == "date" and bool((values % 86_400 > 0).any()))
            moments.add(years(values) if kind == "date" else values, self._sampled[part])
        if not asked_for and not moments.count:
            return "empty"
        if not asked_for and kind == "numeric" and is_named_like_id(name):
            sample = moments.sample
            if not (sample % 1).any() and len(np.unique(sample)) >= max(0.95 * len(sample), 2):
                return "an id"
        scaling = Scaling.fitted(moments, None if kind == "boolean" else self._settings.scale)
        cycles = ["year", "month", "week", *["day"] * timed] if kind == "date" else []
        return NumberColumn(name, kind, scaling, bool(moments.gaps), cycles, dayfirst)

    def _categories(self, name: str, asked_for: bool) -> CategoryColumn | str:
        counted = pa.table({"word": pa.array([], pa.string()), "rows": pa.array([], pa.int64())})
        for counted in self._running_counts(name):
            if len(counted) > MOST_CATEGORIES and not asked_for:
                return f"over {MOST_CATEGORIES:,} different values"
        counts, empty = np.asarray(counted["rows"]), np.asarray(pc.equal(counted["word"], ""))
        filled, distinct = counts[~empty].sum(), np.count_nonzero(~empty)
        if not asked_for and filled >= _UNIQUE_FROM and distinct > min(0.9 * filled, 0.7 * self._count):
            return "nearly unique"
        least = self._settings.min_count or 1 + (self._count >= _RARE_FROM)
        return CategoryColumn(name, counted["word"].filter(counts >= least).sort().to_pylist())

    def _running_counts(self, name: str) -> Iterator[pa.Table]:
        """Yield how many training rows have had each value so far, now and then and at the end."""
        tables: list[pa.Table] = []
        for part in self._source.parts:
            words, codes = self._source.words(part, name, spelled=True)
            counts = np.bincount(codes.compress(self._rows(part)), minlength=len(words))
            tables.append(pa.table({"word": words, "rows": counts}).filter(counts > 0))
            if part == self._source.parts[-1] or sum(map(len, tables[1:])) > max(len(tables[0]), MOST_CATEGORIES):
                summed = pa.concat_tables(tables).group_by("word", use_threads=False).aggregate([("rows", "sum")])
                tables = [pa.table({"word": summed["word"], "rows": summed["rows_sum"]})]
                yield tables[0]

    @functools.cached_property
    def _task(self) -> targets.Task | None:
        return task_for(self._source, self._settings)

    def _target(self, name: str) -> targets.ClassTarget | targets.ValueTarget:
        source, settings = self._source, self._settings
        if self._task == "classification":
            if settings.scale_target:
                raise DataError(f"scale_target=True is for regression, but {name!r} is taken for classes. Pass task=.")
            return targets.class_target(source, name, settings.classes, settings.label_map or {})
        moments = Moments()
        for part in source.parts:
            moments.add(targets.filled_numbers(source, part, name).compress(self._rows(part)), self._sampled[part])
        step = float(np.spacing(np.float32(abs(moments.mean))))
        if not settings.scale_target and 0 < moments.most - moments.least < _LEAST_STEPS * step:
            raise DataError(
                f"The values of {name!r}, from {moments.least} to {moments.most}, lie too close for float32, which "
                f"would round them to steps of {step:g}. Pass scale_target=True."
            )
        scaling = Scaling.fitted(moments, "standard" if settings.scale_target else None)
        return targets.ValueTarget(name, scaling.center, scaling.spread)

    def _untrained(self, target: targets.ClassTarget | targets.ValueTarget) -> list[Any]:
        """Return the classes that no training row has."""
        if isinstance(target, targets.ValueTarget):
            return []
        seen = np.zeros(len(target.classes), bool)
        for part in self._source.parts:
            seen[target.values(self._source, part, target.name).compress(self._rows(part))] = True
        return [target.classes[code] for code in np.flatnonzero(~seen)]
