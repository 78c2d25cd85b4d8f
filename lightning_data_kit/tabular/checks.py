"""Find a table's copied rows and the columns that give its target away, and draw rows in the file's terms."""

import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.engine.inspector import Copies, Inspector, Survey
from lightning_data_kit.inspection import copies
from lightning_data_kit.inspection.findings import Finding, Place
from lightning_data_kit.inspection.pictures import MOST_SAMPLES, table_picture
from lightning_data_kit.order.hashing import Hashes, derive, keyed
from lightning_data_kit.order.orders import listed, shuffled
from lightning_data_kit.tabular import giveaways
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.features import NumberColumn, years
from lightning_data_kit.tabular.kinds import is_named_like_id
from lightning_data_kit.tabular.rows import Mapped, Rows
from lightning_data_kit.tabular.source import TableSource

_CELLS_TRIED, _ROWS_TRIED = 1 << 23, 20_000
_RARE, _RARE_CELLS = 0.001, 3
_MOST_COLUMNS = 24


class TableInspector(Inspector):
    """Checks and draws tables."""

    noun, counts, stray_copies = "row", "Rows", 0.01

    def survey(self, split: str) -> Survey:
        survey, arrays = Survey(split, np.sort(listed(self.module._part(split).ids))), self._rows(split).arrays
        if "target" in arrays and self.module.task == "classification":
            held = arrays["target"]
            codes = (held.array if isinstance(held, Mapped) else held)[survey.ids].reshape(len(survey.ids), -1)
            for target, column in enumerate(codes.T):
                survey.classes.update({(target, code): n for code, n in enumerate(np.bincount(column).tolist())})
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
        numeric, codes, values = rows.batch(shuffled(survey.ids, 0).take(np.arange(count)))
        numbers = dict(zip(encoder.feature_names, numeric.numpy().T, strict=False))
        categories = {column.name: own for column, own in zip(encoder.categories, codes.numpy().T, strict=True)}
        columns = {column.name + suffix: column.name for column in encoder.numbers for suffix in column.suffixes}
        for number, target in enumerate(encoder.targets):
            if names := giveaways.found(numbers, categories, values.numpy().reshape(count, -1)[:, number]):
                names = list(dict.fromkeys(columns.get(name, name) for name in names))
                summary = f"the target {target.name!r} can be read off {', '.join(map(repr, names))}"
                advice = "Leave out, with drop=[...], what is not known before the target is."
                places = [Place(f"column {name!r} of {self._source(survey.split).origin}") for name in names]
                finding = Finding("giveaway", "warning", survey.split, summary, advice, len(names), places)
                self.report.findings.append(finding)

    def copies(self, known: Survey, held_out: Survey) -> Copies:
        """Match rows that are equal, or equal but for one feature, and too unusual to be so by chance."""
        features, others = self._compared(known.split, held_out.split)

        def columns(names: list[str]) -> Iterator[tuple[Hashes, Hashes]]:
            return ((self._hashes(known, name), self._hashes(held_out, name)) for name in names)

        rows, asked = np.zeros(len(known.ids), np.uint64), np.zeros(len(held_out.ids), np.uint64)
        for theirs, own in columns(features + others):
            rows, asked = rows + theirs, asked + own
        found = copies.equal(rows, asked)
        is_exact = found >= 0
        for theirs, own in columns(features if len(features + others) > _RARE_CELLS else []):
            found = np.where(found < 0, copies.equal(rows - theirs, asked - own), found)
        matched = np.flatnonzero(found >= 0)
        log_probability, rare = np.zeros(len(matched)), np.zeros(len(matched))
        for theirs, own in columns(features + others if len(matched) else []):
            tally = pd.Series(theirs).value_counts()
            counts = tally.reindex(own[matched]).to_numpy()
            counts = np.where(theirs[found[matched]] == own[matched], counts, len(rows))
            # A value that was seen once comes again only as often as the column's values recur at all.
            recurring = (len(rows) - (tally == 1).sum() + 1) / (len(rows) + 1)
            log_probability += np.log(np.where((counts == 1) & is_exact[matched], recurring, counts) / len(rows))
            rare += counts <= max(_RARE * len(rows), 1)
        matched = matched[
            copies.beyond_chance(log_probability, len(rows)) & (is_exact[matched] | (rare >= _RARE_CELLS))
        ]
        return Copies(held_out.ids[matched], known.ids[found[matched]], is_exact[matched])

    def place(self, split: str, index: int) -> Place:
        source = self._source(split)
        part = int(np.searchsorted(source.edges, index, side="right")) - 1
        return Place(source.store.cells(part, source.store.names[0]).where(index - source.edges[part]))

    def draw(self, batch: Any) -> PIL.Image.Image:
        encoder = self.module.encoder
        if not isinstance(batch, TabularBatch) or batch.numeric.shape[1:] != (encoder.num_numeric,):
            return super().draw(batch)
        numeric, codes = (field[:MOST_SAMPLES].numpy(force=True).T for field in (batch.numeric, batch.categorical))
        features = dict(zip(encoder.feature_names, numeric, strict=False))
        columns = {"row": batch.ids[:MOST_SAMPLES].tolist()}
        if batch.target is not None:
            labels = encoder.decode(batch.target[:MOST_SAMPLES]).reshape(len(columns["row"]), -1).T.tolist()
            for target, own in zip(encoder.targets, labels, strict=True):
                columns[f"target: {target.name}"] = [f"{it:.6g}" if isinstance(it, float) else it for it in own]
        for number in encoder.numbers:
            columns[number.name] = _number_cells(number, features[number.name], features.get(f"{number.name}:missing"))
        for place, column in enumerate(encoder.categories):
            values = ["<other>", *column.values]
            own = np.argmax([features[f"{column.name}={it}"] for it in values], 0) if encoder.one_hot else codes[place]
            columns[column.name] = [f"{values[code] or 'missing':.30} ({code})" for code in own]
        header = list(columns)[:_MOST_COLUMNS]
        return table_picture(header, list(zip(*map(columns.__getitem__, header), strict=True)))

    def _source(self, split: str) -> TableSource:
        source: TableSource = self.module._part(split).source
        return source

    def _rows(self, split: str) -> Rows:
        rows: Rows = self.module._rows(split if self.module._parts.is_separate(split) else "train")
        return rows

    def _compared(self, *splits: str) -> tuple[list[str], list[str]]:
        """Return the features, and the columns of text that are left out but tell rows apart, such as names."""
        encoder, sources = self.module.encoder, list(map(self._source, splits))
        others = [
            name
            for name in encoder.left_out
            if not is_named_like_id(name)
            and name.casefold() != str(self.module.split_column).casefold()
            and all(pa.types.is_dictionary(source.array(0, name).type) for source in sources)
        ]
        return [column.name for column in (*encoder.numbers, *encoder.categories)], others

    def _hashes(self, survey: Survey, name: str) -> Hashes:
        """Hash a column's cells: numbers to about eight digits, and text in any letter case."""
        source, key, parts = self._source(survey.split), derive(name), []
        is_number = any(column.name == name and column.kind != "date" for column in self.module.encoder.numbers)
        for part in source.parts:
            if is_number:
                values = np.nan_to_num(source.numbers(part, source.find(name)), nan=np.inf)
                parts.append(np.ascontiguousarray(values + 0.0).view(np.uint64) + np.uint64(1 << 23) >> np.uint64(24))
            else:
                words, codes = source.words(part, source.find(name))
                parts.append(pd.util.hash_array(pc.utf8_lower(words).to_numpy(zero_copy_only=False))[codes])
        return keyed(key, np.concatenate(parts)[survey.ids])


def _number_cells(column: NumberColumn, scaled: NDArray, absent: NDArray | None) -> list[str]:
    """Show each value in the file's units, and as the model gets it."""
    scaling, scaled = column.scaling, scaled.astype(float)
    raw = (
        np.interp(scaled, scaling.scores, scaling.knots) if scaling.knots else scaled * scaling.spread + scaling.center
    )
    if column.kind == "date":
        epoch, hour = years(np.array([0.0, 3600.0]))
        cells = ((raw - epoch) / (hour - epoch)).round().astype(int).astype("datetime64[h]").astype("M8[D]").astype(str)
    else:
        rounded = raw.round(5 - int(np.log10(scaling.spread)))  # float32 leaves noise where the file has 0
        cells = np.array([f"{value + 0.0:.6g}" for value in rounded])
    cells = cells if absent is None else np.where(absent > 0, "missing", cells)
    return [f"{cell} ({value:+.2f})" for cell, value in zip(cells, scaled, strict=True)]
