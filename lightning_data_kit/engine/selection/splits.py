"""A DataModule's sources and splits, each read or cut when it is first needed."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lightning_data_kit.engine.progress.state import State, differences
from lightning_data_kit.engine.selection import probes
from lightning_data_kit.engine.selection.held_out import Recorder, SampleRecorder, SplitIds
from lightning_data_kit.engine.selection.sources import Source, Split, fingerprint
from lightning_data_kit.engine.selection.splitting import SplitSettings, is_separate
from lightning_data_kit.errors import DataError, ResumeError, suggestion
from lightning_data_kit.messages import inform, warn, working
from lightning_data_kit.order.orders import Span, listed, probe

SPLITS = ("train", "val", "test", "predict")
SPLITS_OF_STAGE = {"fit": ["train", "val"], "validate": ["val"], "test": ["test"], "predict": ["predict"]}
STAGE_OF_SPLIT = {"train": "fit", "val": "validate", "test": "test", "predict": "predict"}

SPLIT_STATE = ("data", "splits", "split_settings", "held_out", "probes")
"""The entries of a DataModule's state that `Splits.state` gives."""


def argument_of(split: str) -> str:
    """Return the name of the argument that gives a split."""
    return "data" if split == "train" else split


class _Cut(NamedTuple):
    splits: SplitIds
    is_followed: bool = False  # from a record, so that no trained sample is held out
    obstacle: str = ""  # why a record could not be followed


class Splits:
    """Finds the samples of each split.

    Args:
        source: Returns the source of ``"train"``, or of a split that is separate data.
        settings: How the training source is cut.
        predict: The ``predict`` argument.
        earlier: The `state` with which the model was trained so far. What was held out then stays held out.
        recorder: Writes and follows the record of that.

    Attributes:
        mixture: What draws a training epoch from several parts, if the data is given as parts.
    """

    mixture: Any = None

    def __init__(
        self,
        source: Callable[[str], Source],
        settings: SplitSettings,
        predict: Any,
        earlier: State | None = None,
        recorder: type[Recorder] = SampleRecorder,
    ) -> None:
        self._source, self._settings, self._earlier, self._recorder = source, settings, earlier, recorder(settings)
        self._arguments = {"val": settings.val, "test": settings.test, "predict": predict}
        self._is_reported = False

    def __contains__(self, split: str) -> bool:
        return self.is_separate(split) or self.find(split) is not None

    def require(self, split: str) -> Split:
        """Return a split, which the arguments must give. ``splits[split]`` does the same."""
        if (subset := self.find(split)) is None:
            raise DataError(f"There is no {split} split. Pass {split}= to the DataModule.")
        return subset

    __getitem__ = require

    def for_evaluation(self, split: str) -> Split:
        """Return a split as it is to be predicted on, which for training may differ from what it draws."""
        return self[split]

    def is_labeled(self, split: str) -> bool:
        """Tell whether a split's samples must have their targets."""
        return split != "predict"

    def size_of(self, split: str) -> str:
        """Say how large a split is."""
        return f"{len(self[split].ids):,} samples"

    def is_separate(self, split: str) -> bool:
        """Tell whether a split is data of its own, so that the training data need not be read for it."""
        argument = self._arguments.get(split)
        return argument is not None if split == "predict" else is_separate(argument)

    def find(self, split: str) -> Split | None:
        """Return a split, or ``None`` if the arguments ask for none."""
        if split not in SPLITS:
            raise DataError(f"{split!r} is not a split. {suggestion(split, SPLITS)}")
        if self.is_separate(split):
            source = self._source(split)
            return Split(source, Span(0, len(source)))
        if split == "predict" or split not in self._cut.splits:
            return None
        return Split(self._source("train"), self._cut.splits[split])

    def check(self, split: str) -> None:
        """Refuse a split that could mix what the model was trained on with what it is scored on."""
        if self._earlier is None or split == "predict" or self.is_separate(split) or self._cut.is_followed:
            return
        if (ours := self.identity["splits"].get(split)) is None:
            return
        if not (self.has_changed or self._cut.obstacle):
            refuse_other_settings(self._earlier, self.identity, split, ours != self._earlier["splits"].get(split))
        elif self._settings.cuts_fractions(self._source("train")) or self._cut.obstacle:
            refuse_other_settings(self._earlier, self.identity, split, self._has_record and not self._cut.obstacle)
            raise changed_data_error(self._earlier, self.identity, self._cut.obstacle or self._why_no_record())

    @functools.cached_property
    def has_changed(self) -> bool:
        """Whether the training source differs from the earlier one."""
        if (earlier := self._earlier) is None or earlier["data"] != self.identity["data"]:
            return earlier is not None
        same = [split for split, ids in self.identity["splits"].items() if earlier["splits"].get(split) == ids]
        found = [(self._cut.splits[split], it) for split, it in earlier.get("probes", {}).items() if split in same]
        moved = self._cut.is_followed and len(same) < len(self._cut.splits)
        return moved or not all(probes.still_fits(self._source("train"), *each) for each in found)

    @functools.cached_property
    def identity(self) -> State:
        """What tells the training source and its splits from others."""
        source = self._source("train")
        return {
            "data": {"samples": len(source), "fingerprint": fingerprint(source)},
            "splits": described(self._cut.splits),
            "split_settings": self._settings.shown(),
        }

    @functools.cached_property
    def state(self) -> State:
        """The `identity`, and what finds the held-out samples again. It is made once for all checkpoints."""
        if (earlier := self._earlier) is not None:
            kept = {name: earlier[name] for name in SPLIT_STATE if name in earlier}
            try:
                self.check("train")
            except ResumeError:  # so nothing has been trained on these splits
                return kept
            if self._cut.is_followed and not self.has_changed:
                return kept
        source, splits = self._source("train"), self._cut.splits
        record = self._recorder.record(source, splits) if len(splits) > 1 else None
        held_out = record and {**record, "settings": self._settings.described()}
        return {**self.identity, "held_out": held_out, "probes": probes.probed(source, splits)}

    def changes(self) -> str:
        """Say what has become of the splits since the earlier ones, if anything has."""
        if self._earlier is None or not self._cut.is_followed or not self.has_changed:
            return ""
        before = self._earlier_sizes()
        sizes = ", ".join(
            f"{split} {len(ids):,} (was {before.get(split, 0):,})" for split, ids in self._cut.splits.items()
        )
        if self._settings.copies is not None:
            sizes += ". A held-out sample with a copy in another split goes to training"
        return (
            f"The data has changed since the splits were cut, and has {self.identity['data']['samples']:,} samples "
            f"(was {self._earlier['data']['samples']:,}). What was held out stays held out, and new or edited samples "
            f"go to training unless their group is held out: {sizes}."
        )

    def report_changes(self) -> None:
        """Log the `changes`, once, as a warning if a split has lost most of its samples."""
        if not self._is_reported and (changes := self.changes()):
            sizes = self._earlier_sizes()
            has_lost_most = any(2 * len(ids) < sizes.get(split, 0) for split, ids in self._cut.splits.items())
            (warn if has_lost_most else inform)(changes)
        self._is_reported = True

    def _earlier_sizes(self) -> dict[str, int]:
        assert self._earlier is not None
        return {split: int(text.partition(" ")[0].replace(",", "")) for split, text in self._earlier["splits"].items()}

    @property
    def _has_record(self) -> bool:
        return bool(self._earlier and self._earlier.get("held_out"))

    @functools.cached_property
    @working("Splitting the data")
    def _cut(self) -> _Cut:
        source, earlier = self._source("train"), self._earlier or {}
        obstacle, record = "", earlier.get("held_out")
        if record and record["settings"] == self._settings.described():
            try:
                splits = self._recorder.follow(source, record)
                if lost := sorted(earlier["splits"].keys() - splits.keys()):
                    raise DataError(f"every sample of its {lost[0]} split was removed, edited or renamed")
                return _Cut(self._as_ordered_then(source, splits), is_followed=True)
            except DataError as error:
                obstacle = str(error)
        splits = self._settings.cut(source)
        if earlier and not record and described(splits) != earlier["splits"] and hasattr(source, "as_in_format_1"):
            older = self._settings.cut(source.as_in_format_1())
            splits = older if described(older) == earlier["splits"] else splits
        return _Cut(splits, obstacle=obstacle)

    def _as_ordered_then(self, source: Source, splits: SplitIds) -> SplitIds:
        """Return the splits of unchanged data in the form that they were cut in, on which an epoch's order rests."""
        assert self._earlier is not None
        if described(splits) == self._earlier["splits"] or fingerprint(source) != self._earlier["data"]["fingerprint"]:
            return splits
        cut = self._settings.cut(source)
        is_same = all(
            name in cut and np.array_equal(np.sort(listed(cut[name])), listed(splits[name])) for name in splits
        )
        return cut if is_same else splits

    def _why_no_record(self) -> str:
        assert self._earlier is not None
        if "held_out" not in self._earlier:
            return "a checkpoint of format 1 does not record which samples it held out"
        if "parts" in self._earlier:
            return "its held-out samples are recorded by part, so it must stay a list of Parts, even of one"
        if len(self._earlier["splits"]) == 1:
            return "the model was trained on all of it"
        return "its samples have no names, or are too many, for the checkpoint to record which it held out"


def refuse_other_settings(earlier: State, current: State, split: str, differs: bool) -> None:
    """Refuse a split that ``differs`` from the one that other settings gave."""
    if differs:
        raise ResumeError(
            f"The {split} split is not the one that the model was trained with, so samples that it has trained on "
            f"would be scored.{differences(earlier['split_settings'], current['split_settings'])}"
            f"{differences({split: earlier['splits'].get(split)}, {split: current['splits'][split]}, ' split')}\n"
            "Use the saved settings, give val or test as separate data, or load the model's weights alone."
        )


def changed_data_error(earlier: State, current: State, cause: str) -> ResumeError:
    """Return the error for changed data whose held-out samples cannot be identified."""
    return ResumeError(
        f"The data has changed since the model was trained, and {cause}. Samples that it has trained on could be "
        f"scored.{differences(earlier['data'], current['data'])}\n"
        "Restore the data, or say what is held out: give val and test as separate data, as lists of ids, or as None. "
        "To start a new experiment, load the model's weights alone."
    )


def described(splits: SplitIds) -> dict[str, str]:
    """Return each split's size and fingerprint, as a checkpoint holds them."""
    return {split: f"{len(ids):,} samples ({probe(ids)})" for split, ids in splits.items()}
