"""Find a table's copied rows and the columns that give its target away, and draw rows in the file's terms."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.selection.groups import lookup_in
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.inspection import (
    MOST_SAMPLES,
    Finding,
    Links,
    Place,
    Pool,
    Survey,
    copies,
    table_picture,
)
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.order.hashing import Hashes, derive, hash_contents, keyed
from lightning_data_kit.order.orders import Ids, shuffled
from lightning_data_kit.tabular import giveaways
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.columns import Mask
from lightning_data_kit.tabular.decoding import decoded_columns
from lightning_data_kit.tabular.features import NumberColumn, seconds
from lightning_data_kit.tabular.inspector import CellInspector
from lightning_data_kit.tabular.kind import TableKind
from lightning_data_kit.tabular.kinds import is_named_like_id
from lightning_data_kit.tabular.list_features import TagColumn, VectorColumn
from lightning_data_kit.tabular.lists import number_lists
from lightning_data_kit.tabular.overview import column_sections, row_excerpt
from lightning_data_kit.tabular.rows import Rows
from lightning_data_kit.tabular.source import TableSource
from lightning_data_kit.tabular.spellings import category_findings
from lightning_data_kit.tabular.targets import ClassTarget

_CELLS_TRIED, _ROWS_TRIED = 1 << 23, 20_000
_RARE, _RARE_CELLS = 0.001, 3
_MOST_COLUMNS = 24
_NUMBERS = ("numeric", "boolean")


class TableInspector(CellInspector):
    """Checks and draws tables."""

    noun, counts, stray_copies = "row", "Rows", 0.01

    def survey(self, split: str) -> Survey:
        survey, arrays = Survey(split, self.ids(split)), self._rows(split).arrays
        for number, target in enumerate(self.module.encoder.targets if "target" in arrays else []):
            if isinstance(target, ClassTarget):
                codes = np.atleast_2d(np.asarray(arrays["target"]).T)[number][survey.ids].astype(np.int64)
                counts = np.bincount(codes[codes >= 0]).tolist()
                survey.classes.update({(number, code): count for code, count in enumerate(counts)})
                earlier = np.uint64(0) if survey.labels is None else survey.labels
                survey.labels = keyed(0, earlier + (codes + 1).astype(np.uint64))  # which is 0 without any label
        return survey

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        encoder = self.module.encoder
        return {
            (number, code): f"{target.name}={label}" if encoder.stacked else label
            for number, target in enumerate(encoder.targets)
            for code, label in enumerate(getattr(target, "classes", ()))
        }

    def examine(self, surveys: list[Survey]) -> None:
        encoder, (survey, *_) = self.module.encoder, surveys
        rows = dataclasses.replace(self._rows(survey.split), one_hot=None)
        count = min(len(survey.ids), _ROWS_TRIED, max(4 * _CELLS_TRIED // rows.row_size, 1000))
        batch = rows.batch(shuffled(survey.ids, 0).take(np.arange(count)))
        features = (*encoder.numbers, *encoder.vectors, *encoder.tags)
        columns = {column.name + suffix: column.name for column in features for suffix in column.suffixes}
        for number, target in enumerate(encoder.targets):
            kept, values = _labeled(batch, number, isinstance(target, ClassTarget))
            numbers = dict(zip(encoder.feature_names, batch.numeric.numpy()[kept].T, strict=False))
            codes = zip(encoder.categories, batch.categorical.numpy()[kept].T, strict=True)
            if names := giveaways.found(numbers, {column.name: own for column, own in codes}, values):
                advice = "Pass drop=[...] for the columns that are not available at prediction time."
                self.warn_of_giveaway(survey.split, target.name, (columns.get(it, it) for it in names), advice)
        self.report.findings += category_findings(encoder)
        for known, held_out in itertools.combinations(surveys, 2):
            self._find_torn_groups(known, held_out)

    def links(self, pool: Pool) -> Links:
        """Match rows that are equal, or equal but for one feature and their group, and too unusual for chance."""
        features, others, groups = self._compared(*(split for split, _ in pool.sources()))

        def column(name: str) -> Hashes:
            return np.concatenate([self._hashes(split, ids, name) for split, ids in pool.sources()])

        rows = sum(map(column, features + others), np.zeros(len(pool), np.uint64))
        same = copies.repeats(sum(map(column, groups), rows))  # two shops may well have one day's weather
        distinct, originals = copies.others(len(pool), same), np.full(len(pool), -1)
        for name in reversed(features if len(features + others) > _RARE_CELLS else []):
            later, first = distinct[copies.repeats((rows - column(name))[distinct])].T
            originals[later] = first
        if groups:
            later, first = distinct[copies.repeats(rows[distinct])].T
            originals[later] = first
        links = Links.of(same, np.column_stack([np.flatnonzero(originals >= 0), originals[originals >= 0]]))
        if not len(links.copies):
            return links
        vectors = [it.name for it in self.module.encoder.vectors if _is_varied(column(it.name)[distinct])]
        evidence = features + others + vectors * (_RARE_CELLS - 1)  # a vector is several measurements
        return links.where(_unusual(map(column, evidence), links))

    def place(self, split: str, index: int) -> Place:
        source = self.source(split)
        return Place(source.where(index), excerpts=[row_excerpt(source, index)])

    def sections(self, surveys: list[Survey]) -> list[Section]:
        return column_sections(self.module.encoder, {it.split: (self.source(it.split), it.ids) for it in surveys})

    def draw(self, batch: Any) -> PIL.Image.Image:
        encoder = self.module.encoder
        if not isinstance(batch, TabularBatch) or batch.numeric.shape[1:] != (encoder.num_numeric,):
            return super().draw(batch)
        numeric, codes = (field[:MOST_SAMPLES].numpy(force=True).T for field in (batch.numeric, batch.categorical))
        features = dict(zip(encoder.feature_names, numeric, strict=False))
        columns = {"row": batch.ids[:MOST_SAMPLES].tolist()}
        if batch.group is not None:
            columns["group"] = batch.group[:MOST_SAMPLES].tolist()
        if batch.target is not None:
            labels = decoded_columns(encoder.targets, encoder.stacked, batch.target[:MOST_SAMPLES])
            for place, (target, own) in enumerate(zip(encoder.targets, labels, strict=True)):
                shown = [f"{it:.6g}" if isinstance(it, float) else str(it) for it in own.ravel().tolist()]
                kept = _labeled(batch, place, is_classes=False)[0][:MOST_SAMPLES]
                columns[f"target: {target.name}"] = np.where(kept, shown, "missing").tolist()
        for vector in encoder.vectors:
            rows = numeric[encoder.feature_slices[vector.name]].T
            shown = [f"[{', '.join(f'{it:.3g}' for it in row[:3])}{', ...' * (len(row) > 3)}]" for row in rows]
            absent = features.get(f"{vector.name}:missing", 0)
            columns[vector.name] = np.where(absent > 0, "missing", shown).tolist()
        for tags in encoder.tags:
            names, rows = np.array(["<other>", *tags.values]), numeric[encoder.feature_slices[tags.name]].T
            columns[tags.name] = [f"{', '.join(names[row > 0]):.40}" for row in rows]
        for number in encoder.numbers:
            columns[number.name] = _number_cells(number, features[number.name], features.get(f"{number.name}:missing"))
        for place, column in enumerate(encoder.categories):
            values = ["<other>", *column.values]
            own = np.argmax([features[f"{column.name}={it}"] for it in values], 0) if encoder.one_hot else codes[place]
            columns[column.name] = [f"{values[code] or 'missing':.30} ({code})" for code in own]
        header = list(columns)[:_MOST_COLUMNS]
        return table_picture(header, list(zip(*map(columns.__getitem__, header), strict=True)))

    @functools.cached_property
    def _columns(self) -> dict[str, Any]:
        encoder = self.module.encoder
        return {column.name: column for column in (*encoder.numbers, *encoder.vectors, *encoder.tags)}

    def _rows(self, split: str) -> Rows:
        return cast(TableKind, self.run.kind).rows(split)

    def _find_torn_groups(self, known: Survey, held_out: Survey) -> None:
        """Warn of groups of ``batch_by`` that two tables share. It is no error, as each may number its own from 0."""
        theirs, own = (self.source(survey.split).groups for survey in (known, held_out))
        if own is None:
            return
        ids = held_out.ids[pd.Series(own).take(held_out.ids).isin(pd.Series(theirs).take(known.ids))]
        if len(ids):
            summary = f"{counted(len(ids), 'row')} of groups that {known.split} has too"
            advice = "Move each group of batch_by to one table, unless the tables number their groups apart."
            places = [self.place(held_out.split, int(ids[0]))]
            finding = Finding("torn_group", "warning", held_out.split, summary, advice, len(ids), places, ids.tolist())
            self.report.findings.append(finding)

    def _compared(self, *splits: str) -> tuple[list[str], list[str], list[str]]:
        """Return the features, and the left-out columns of text that tell rows apart: any names, and ``group_by``."""
        encoder, sources = self.module.encoder, list(map(self.source, splits))
        features = [it.name for it in (*encoder.numbers, *encoder.categories, *encoder.vectors, *encoder.tags)]
        texts = [
            name
            for name in encoder.left_out
            if not is_named_like_id(name)
            and name.casefold() != str(self.module.split_column).casefold()
            and all(_has_text(source, name) for source in sources)
        ]
        groups = [name for name in texts if name.casefold() == str(lookup_in(self.module.group_by)).casefold()]
        return features, [name for name in texts if name not in groups], groups

    def _hashes(self, split: str, ids: Ids, name: str) -> Hashes:
        """Hash a column's cells: numbers to about eight digits, and text in any letter case."""
        parts, column = [], self._columns.get(name)
        for part in self.source(split).column(name):
            if isinstance(column, VectorColumn):
                parts.append(number_lists(part).hashes())
            elif isinstance(column, TagColumn):
                bits = np.ascontiguousarray(column.encode(part).T)
                parts.append(hash_contents(map(bytes, bits)))
            elif isinstance(column, NumberColumn) and column.kind in _NUMBERS:
                values = np.nan_to_num(part.numbers(), nan=np.inf)
                parts.append(np.ascontiguousarray(values + 0.0).view(np.uint64) + np.uint64(1 << 23) >> np.uint64(24))
            else:
                words, codes = part.words()
                parts.append(pd.util.hash_array(pc.utf8_lower(words).to_numpy(zero_copy_only=False))[codes])
        return keyed(derive(name), np.concatenate(parts)[ids])


def _labeled(batch: TabularBatch, number: int, is_classes: bool) -> tuple[Mask, NDArray]:
    """Tell which rows of a batch have a target, and return theirs: integers for classes."""
    assert batch.target is not None
    values = batch.target.numpy(force=True).reshape(len(batch.ids), -1)[:, number]
    kept = values >= 0 if is_classes else np.isfinite(values)
    if batch.target_mask is not None:
        kept &= batch.target_mask.numpy(force=True).reshape(len(batch.ids), -1)[:, number]
    return kept, values[kept].astype(np.int64 if is_classes else values.dtype)


def _has_text(source: TableSource, name: str) -> bool:
    """Tell whether a table has a column of text. A separate split need not have those that are left out."""
    return name.casefold() in map(str.casefold, source.store.names) and next(iter(source.column(name))).is_text


def _is_varied(hashes: Hashes) -> bool:
    return 2 * len(pd.unique(hashes)) > len(hashes)


def _unusual(columns: Iterable[Hashes], links: Links) -> Mask:
    """Tell which matches are beyond chance, given each column's cells. A copy is no witness of how usual it is."""
    log_probability, rare, is_exact = np.zeros(len(links.copies)), np.zeros(len(links.copies)), links.is_exact
    left_out = links.copies[np.unique(2 * links.originals + is_exact, return_index=True)[1]]
    for cells in columns:
        known, matching = np.delete(cells, left_out), cells[links.copies]
        tally = pd.Series(known).value_counts()
        counts = np.where(cells[links.originals] == matching, tally.reindex(matching, fill_value=1), len(known))
        # A value that was seen once comes again only as often as the column's values recur at all.
        recurring = (len(known) - (tally == 1).sum() + 1) / (len(known) + 1)
        log_probability += np.log(np.where((counts == 1) & is_exact, recurring, counts) / len(known))
        rare += counts <= max(_RARE * len(known), 1)
    return copies.beyond_chance(log_probability, len(known)) & (is_exact | (rare >= _RARE_CELLS))


def _number_cells(column: NumberColumn, scaled: NDArray, absent: NDArray | None) -> list[str]:
    """Show each value in the file's units, and as the model gets it."""
    scaling, scaled = column.scaling, scaled.astype(float)
    raw = (
        np.interp(scaled, scaling.scores, scaling.knots) if scaling.knots else scaled * scaling.spread + scaling.center
    )
    if column.kind == "date":
        cells = (seconds(raw) / 3600).round().astype(int).astype("M8[h]").astype("M8[D]").astype(str)
    else:
        rounded = raw.round(5 - int(np.log10(scaling.spread)))  # float32 leaves noise where the file has 0
        cells = np.array([f"{value + 0.0:.6g}" for value in rounded])
    cells = cells if absent is None else np.where(absent > 0, "missing", cells)
    return [f"{cell} ({value:+.2f})" for cell, value in zip(cells, scaled, strict=True)]
