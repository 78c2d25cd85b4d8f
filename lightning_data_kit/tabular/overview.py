"""The overview of a table: each column's distribution by split, in the file's units."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from lightning_data_kit.errors import some_of
from lightning_data_kit.inspection.figures import Bars, Histogram, Section
from lightning_data_kit.inspection.overview import commonest, distribution, number, sampled, sampling_note, shortened
from lightning_data_kit.inspection.pictures import brief
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.storage.tables.date_formats import DateFormat
from lightning_data_kit.tabular.columns import ColumnPart
from lightning_data_kit.tabular.encoder import TabularEncoder
from lightning_data_kit.tabular.features import CategoryColumn, NumberColumn, raw_values
from lightning_data_kit.tabular.list_features import TagColumn
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.targets import ValueTarget

SplitRows = Mapping[str, tuple[TableSource, Ids]]
"""Each split's table, and some of its rows in order."""

_MOST_COLUMNS, _CELLS_SHOWN = 60, 24


def column_sections(encoder: TabularEncoder, splits: SplitRows) -> list[Section]:
    """Show the regression targets and the features. Of a wide table, show those that differ most between splits."""
    rows = {split: (source, sampled(ids)) for split, (source, ids) in splits.items()}
    notes = [sampling_note((len(ids) for _, ids in splits.values()), "row")]
    targets = [target for target in encoder.targets if isinstance(target, ValueTarget)]
    order = {name: place for place, name in enumerate(next(iter(rows.values()))[0].store.names)}
    columns: list[Any] = [*encoder.numbers, *encoder.categories, *encoder.tags]
    figures = [column_figure(column, rows) for column in sorted(columns, key=lambda it: order.get(it.name, 0))]
    if len(figures) > _MOST_COLUMNS:
        which = "that differ most between the splits" if len(rows) > 1 else "that come first"
        notes.append(f"The {_MOST_COLUMNS} of {len(figures):,} columns {which}.")
        figures = sorted(figures, key=_shift, reverse=True)[:_MOST_COLUMNS]
    if encoder.vectors:
        notes.append(f"Vectors are not drawn: {some_of([column.name for column in encoder.vectors], 12)}.")
    if encoder.left_out:
        notes.append(f"Not given to the model: {some_of(list(encoder.left_out), 12)}.")
    rest = f"The first {_MOST_COLUMNS} of {len(targets):,}." * (len(targets) > _MOST_COLUMNS)
    return [
        Section("Targets", [column_figure(target, rows) for target in targets[:_MOST_COLUMNS]], rest),
        Section("Columns", list(figures), " ".join(notes).strip()),
    ]


def column_figure(column: NumberColumn | CategoryColumn | TagColumn | ValueTarget, rows: SplitRows) -> Bars | Histogram:
    """Show one column."""
    parts = {split: _parts(source, column.name, ids) for split, (source, ids) in rows.items()}
    if isinstance(column, CategoryColumn | TagColumn):
        tallies = {split: sum((_tally(column, *it) for it in own), Counter()) for split, own in parts.items()}
        return commonest(column.name, tallies)
    kind, dates = (column.kind, column.date_format) if isinstance(column, NumberColumn) else ("numeric", DateFormat())
    values = {
        split: np.concatenate([[], *(raw_values(part, kind, dates)[at] for part, at in own)])
        for split, own in parts.items()
    }
    return distribution(column.name, values, _date if kind == "date" else number)


def row_excerpt(source: TableSource, index: int) -> str:
    """Return the first cells of a row."""
    cells = source.cells(index, list(source.store.names)[:_CELLS_SHOWN])
    return shortened(", ".join(f"{name}: {brief(value)}" for name, value in cells.items()))


def _parts(source: TableSource, name: str, ids: Ids) -> Iterator[tuple[ColumnPart, Ids]]:
    """Yield the parts of a column that hold any of some rows, with those rows' places in them."""
    for part in source.column(name):
        if len(own := ids[slice(*np.searchsorted(ids, [part.rows.start, part.rows.stop]))]):
            yield part, own - part.rows.start


def _tally(column: CategoryColumn | TagColumn, part: ColumnPart, rows: Ids) -> Counter[str]:
    if isinstance(column, TagColumn):
        bits = np.unpackbits(column.encode(part)[:, rows], axis=0, count=len(column.suffixes))
        counts = bits.sum(axis=1, dtype=np.int64)
        return Counter(dict(zip(["(rare or unseen)", *column.values], counts.tolist(), strict=True)))
    words, codes = part.words(as_written=True)
    used, counts = np.unique(codes[rows], return_counts=True)
    tally = Counter[str]()
    for word, count in zip(words.take(used).to_pylist(), counts.tolist(), strict=True):
        tally[word or "(missing)"] += count
    return tally


def _date(seconds: float) -> str:
    return str(np.datetime64(round(seconds), "s").astype("M8[D]"))


def _shift(figure: Bars | Histogram) -> float:
    """Return the largest total variation distance between the first split and another."""
    first, *others = (np.divide(counts, sum(counts) or 1) for counts in figure.counts.values())
    return max((float(np.abs(own - first).sum()) / 2 for own in others), default=0)
