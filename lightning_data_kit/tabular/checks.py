"""Find a table's copied rows and the columns that give its target away, and draw rows in the file's terms."""

import dataclasses
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
import PIL.Image
import pyarrow.compute as pc
from numpy.typing import NDArray

from lightning_data_kit.inspection import (
    MOST_SAMPLES,
    Copies,
    Finding,
    Inspector,
    Place,
    Survey,
    copies,
    table_picture,
)
from lightning_data_kit.order.hashing import Hashes, derive, keyed
from lightning_data_kit.order.orders import Ids, shuffled
from lightning_data_kit.tabular import giveaways
from lightning_data_kit.tabular.batch import TabularBatch
from lightning_data_kit.tabular.columns import Mask
from lightning_data_kit.tabular.features import NumberColumn, seconds
from lightning_data_kit.tabular.kind import TableKind
from lightning_data_kit.tabular.kinds import is_named_like_id
from lightning_data_kit.tabular.rows import Rows

_CELLS_TRIED, _ROWS_TRIED = 1 << 23, 20_000
_RARE, _RARE_CELLS = 0.001, 3
_MOST_COLUMNS = 24
_NUMBERS = ("numeric", "boolean")


class TableInspector(Inspector):
    """Checks and draws tables."""

    noun, counts, stray_copies = "row", "Rows", 0.01

    def survey(self, split: str) -> Survey:
        survey, arrays = Survey(split, self.ids(split)), self._rows(split).arrays
        if "target" in arrays and self.module.task == "classification":
            codes = np.asarray(arrays["target"])[survey.ids].reshape(len(survey.ids), -1)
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
                places = [Place(f"column {name!r} of {self.source(survey.split).origin}") for name in names]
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
        if len(matched):
            pairs = ((theirs, own[matched]) for theirs, own in columns(features + others))
            matched = matched[_unusual(pairs, found[matched], is_exact[matched])]
        return Copies(held_out.ids[matched], known.ids[found[matched]], is_exact[matched])

    def place(self, split: str, index: int) -> Place:
        return Place(self.source(split).where(index))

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

    def _rows(self, split: str) -> Rows:
        return cast(TableKind, self.run.kind).rows(split)

    def _compared(self, *splits: str) -> tuple[list[str], list[str]]:
        """Return the features, and the columns of text that are left out but tell rows apart, such as names."""
        encoder, sources = self.module.encoder, list(map(self.source, splits))
        others = [
            name
            for name in encoder.left_out
            if not is_named_like_id(name)
            and name.casefold() != str(self.module.split_column).casefold()
            and all(next(iter(source.column(name))).is_text for source in sources)
        ]
        return [column.name for column in (*encoder.numbers, *encoder.categories)], others

    def _hashes(self, survey: Survey, name: str) -> Hashes:
        """Hash a column's cells: numbers to about eight digits, and text in any letter case."""
        parts = []
        is_number = any(column.name == name and column.kind in _NUMBERS for column in self.module.encoder.numbers)
        for part in self.source(survey.split).column(name):
            if is_number:
                values = np.nan_to_num(part.numbers(), nan=np.inf)
                parts.append(np.ascontiguousarray(values + 0.0).view(np.uint64) + np.uint64(1 << 23) >> np.uint64(24))
            else:
                words, codes = part.words()
                parts.append(pd.util.hash_array(pc.utf8_lower(words).to_numpy(zero_copy_only=False))[codes])
        return keyed(derive(name), np.concatenate(parts)[survey.ids])


def _unusual(columns: Iterable[tuple[Hashes, Hashes]], originals: Ids, is_exact: Mask) -> Mask:
    """Tell which matches are beyond chance, given each column's cells in all known rows and in the matching rows."""
    log_probability, rare = np.zeros(len(originals)), np.zeros(len(originals))
    for known, matching in columns:
        tally = pd.Series(known).value_counts()
        counts = np.where(known[originals] == matching, tally.reindex(matching).to_numpy(), len(known))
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
