"""The splits of several parts, each of which is cut, recorded and followed by itself."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from lightning_data_kit.engine.parts.following import followed_parts
from lightning_data_kit.engine.parts.layout import Layout, Piece, joint_fingerprint
from lightning_data_kit.engine.parts.mixture import Ingredient, Mixture
from lightning_data_kit.engine.parts.part import Part
from lightning_data_kit.engine.parts.reading import leaves_validation_open, naming
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splits import SPLITS, Splits, described
from lightning_data_kit.engine.selection.splitting import checked_ids, is_fraction, is_id_list
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.messages import warn
from lightning_data_kit.order.orders import listed

_CUT = ("train", "val", "test")


class _Share(NamedTuple):
    """What one part gives to one split: ids of a piece, which begins at ``start``."""

    piece: Piece
    start: int
    subset: Split


class PartSplits(Splits):
    """Joins what the kind's own `Splits` make of each part. The state has each part's under ``parts``, by name."""

    def __init__(self, run: Any, parts: list[Part], earlier: State | None) -> None:
        super().__init__(run.source, run.kind.split_settings.of(run.module), run.module.predict, earlier)
        self._run, self._parts = run, parts
        self._separate: Splits = run.kind.splits(None)
        self._saved: dict[Any, State] = earlier.get("parts", {"": earlier}) if earlier else {}

    def find(self, split: str) -> Split | None:
        if split not in SPLITS or split == "predict" or self.is_separate(split):
            return self._separate.find(split)
        return Split(self._source("train"), self._ids[split]) if split in self._ids else None

    def check(self, split: str) -> None:
        if self._earlier is None or split == "predict" or self.is_separate(split):
            return
        for name, own in self._each.items():
            with naming(name):
                own.check(split)

    @functools.cached_property
    def mixture(self) -> Mixture:
        ingredients = [
            Ingredient(piece.name, subset, start, self._parts[piece.part].weight, self._followed_line(piece.name))
            for piece, start, subset in self._shares["train"]
        ]
        position = (self._earlier or {}).get("position")
        return Mixture(ingredients, position["epoch"] + bool(position["offset"]) if position else 0)

    def _followed_line(self, name: str) -> State | None:
        return self._saved.get(self._followed.get(name), {}).get("line")

    @functools.cached_property
    def has_changed(self) -> bool:
        if self._earlier is None:
            return False
        return self._earlier["data"] != self.identity["data"] or any(own.has_changed for own in self._each.values())

    @functools.cached_property
    def identity(self) -> State:
        return {
            "data": {"samples": self._layout.edges[-1], "fingerprint": joint_fingerprint(self._layout.sources)},
            "splits": described(self._ids),
            "split_settings": self._settings.shown(),
        }

    @functools.cached_property
    def state(self) -> State:
        states = {
            name: {**own.state, "line": self.mixture.state[name], "only_trained": name in self._only_trained}
            for name, own in self._each.items()
        }
        unclaimed = {name: own for name, own in self._saved.items() if name not in self._followed.values()}
        gone = {f"{name} (earlier)" if name in states else name: own for name, own in unclaimed.items()}
        return {**self.identity, "held_out": None, "probes": {}, "parts": gone | states}

    def changes(self) -> str:
        lines = [f"{name}: {text}" for name, own in self._each.items() if (text := own.changes())]
        gone = [name for name in self._saved if name not in self._followed.values()]
        lines += [f"The checkpoint's part {name!r} is gone, and what it held out is not scored." for name in gone]
        return "\n".join([*lines, *self._unsplit_notes()])

    def report_changes(self) -> None:
        for own in self._each.values():
            own.report_changes()
        for note in () if self._is_reported else self._unsplit_notes():
            warn(note)
        self._is_reported = True

    def _unsplit_notes(self) -> list[str]:
        return [
            f"All of the part {name!r} goes to training, as it may hold samples that the model was trained on in a "
            "part that has since shrunk or gone. To score on such data, give it in val_sets."
            for name in self._only_trained
        ]

    def size_of(self, split: str) -> str:
        if self.is_separate(split):
            return super().size_of(split)
        each = ", ".join(f"{len(share.subset.ids):,} of {share.piece.name}" for share in self._shares[split])
        return f"{super().size_of(split)} ({each})"

    @functools.cached_property
    def _layout(self) -> Layout:
        layout: Layout = self._run.source("train").part_layout
        return layout

    @functools.cached_property
    def _pieces(self) -> dict[str, Piece]:
        return {piece.name: piece for piece in self._layout.pieces if not piece.is_validation}

    @functools.cached_property
    def _followed(self) -> dict[str, str]:
        """The name in `_saved` of each part that the model has been trained with."""
        return followed_parts(self._pieces, self._saved, self._cut_part)

    @functools.cached_property
    def _only_trained(self) -> list[str]:
        """The parts of which no fraction is held out: those that came when trained samples had left their own."""
        sizes = dict.fromkeys(self._saved, 0)
        for name, then in self._followed.items():
            sizes[then] += len(self._pieces[name].source)
        have_left = any(size < self._saved[then]["data"]["samples"] for then, size in sizes.items())
        return [
            name
            for name, piece in self._pieces.items()
            if (self._saved[self._followed[name]].get("only_trained") if name in self._followed else have_left)
            and self._is_cut_by_chance(piece)
        ]

    def _is_cut_by_chance(self, piece: Piece) -> bool:
        view = self._view_of(piece)
        return bool(view.kind.split_settings.of(view.module).cuts_fractions(piece.source))

    @functools.cached_property
    def _each(self) -> dict[str, Splits]:
        return {
            name: self._cut_part(piece, self._saved.get(self._followed.get(name)), name in self._only_trained)
            for name, piece in self._pieces.items()
        }

    def _cut_part(self, piece: Piece, earlier: State | None, only_trained: bool = False) -> Splits:
        view = self._view_of(piece)
        if only_trained:
            fractions = [split for split in ("val", "test") if is_fraction(getattr(view.module, split))]
            vars(view.module).update(dict.fromkeys([*fractions, "folds", "fold", "stratify", "order_by"]))
        splits: Splits = view.kind.splits(earlier)
        return splits

    def _view_of(self, piece: Piece) -> Any:
        """Return a run that has this part as its only data."""
        start, read = self._start_of(piece.part, False), {"train": piece.source}
        arguments: dict[str, Any] = {}
        for split in ("val", "test"):
            if is_id_list(given := getattr(self._settings, split)):
                ids = checked_ids(given, self._layout.edges[-1], split) - start
                arguments[split] = ids[(ids >= 0) & (ids < len(piece.source))]
        for other in self._layout.pieces if leaves_validation_open(self._run.module) else ():
            if other.part == piece.part and other.is_validation:
                arguments["val"], read["val"] = "its own", other.source
        view = self._run.view(**arguments)
        view.sources = read
        return view

    def _start_of(self, part: int, is_validation: bool) -> int:
        kinds = [(piece.part, piece.is_validation) for piece in self._layout.pieces]
        return self._layout.edges[kinds.index((part, is_validation))]

    @functools.cached_property
    def _shares(self) -> dict[str, list[_Share]]:
        shares = {split: list(self._shares_of(split)) for split in _CUT if not self.is_separate(split)}
        self._refuse_leaks(shares)
        return shares

    def _shares_of(self, split: str) -> Iterator[_Share]:
        for piece, start in zip(self._layout.pieces, self._layout.edges, strict=False):
            if (own := self._each[piece.name]).is_separate(split) == piece.is_validation:
                with naming(piece.name):
                    subset = own.find(split)
                if subset is not None:
                    yield _Share(piece, start, subset)

    @functools.cached_property
    def _ids(self) -> dict[str, Any]:
        return {
            split: np.concatenate([listed(share.subset.ids) + share.start for share in shares])
            for split, shares in self._shares.items()
            if shares
        }

    def _refuse_leaks(self, shares: dict[str, list[_Share]]) -> None:
        """Refuse a file or a group that one part trains on and another holds out."""
        held_out = [share for split in ("val", "test") for share in shares.get(split, ())]
        if len(self._layout.pieces) == 1 or not held_out:
            return
        trained = [(share.piece, self._marks(share)) for share in shares["train"]]
        for share in held_out:
            own = self._marks(share)
            for piece, marks in trained:
                is_its_twin = piece.part == share.piece.part and (
                    sources.fingerprint(piece.source) == sources.fingerprint(share.piece.source)
                )
                if not is_its_twin and (both := [name for mark, name in own.items() if mark in marks]):
                    raise DataError(
                        f"Each part is split by itself, and {share.piece.name!r} holds out what {piece.name!r} trains "
                        f"on:{first_few(both, len(both))}\nKeep each in one part, or say what is held out with val= or "
                        "split_column. If groups only happen to have the same names, rename them."
                    )

    def _marks(self, share: _Share) -> dict[str, str]:
        """Return the files and groups of some samples, each with its name for a message."""
        marks: dict[str, str] = self._run.kind.files_of(share.subset)
        if group_by := self._settings.group_by:
            groups = sources.values_of(share.subset.source, group_by, "group_by").iloc[listed(share.subset.ids)]
            return marks | {(name := f"group {str(group)!r}"): name for group in pd.unique(groups)}
        return marks
