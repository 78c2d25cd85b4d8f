"""The split arguments: check them against each other, and apply them to a source."""

import functools
import numbers
import re
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.engine.arguments import shown
from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.groups import (
    ACROSS_PARTS,
    ALONE,
    Groups,
    lookup_in,
    warn_of_parted,
    with_copies,
)
from lightning_data_kit.engine.selection.sources import Lookup, Source
from lightning_data_kit.errors import DataError
from lightning_data_kit.order import splits
from lightning_data_kit.order.hashing import Hashes, derive, digest, hash_names, keyed
from lightning_data_kit.order.orders import Ids, Order, Pick, Span, permutation

DEFAULT_VAL = 0.2

_TEST, _TRAIN, _VAL = range(3)  # test and validation take opposite ends of the line, so neither moves the other
_CODES = {"test": _TEST, "train": _TRAIN, "val": _VAL}
_WORDS = {
    **dict.fromkeys(["train", "training", "false"], _TRAIN),
    **dict.fromkeys(["val", "valid", "validate", "validation", "dev", "true"], _VAL),
    **dict.fromkeys(["test", "testing"], _TEST),
}
_NAMES_TRAINING = re.compile(r"(^|[^s]|is)train", re.IGNORECASE)  # not "strain" or "constraint"
_STORED_UP_TO = 1 << 24
_MOST_SINGLE_CLASSES = 100


def is_fraction(value: Any) -> bool:
    """Tell whether a ``val`` or ``test`` argument is a number."""
    return isinstance(value, numbers.Real)


def is_auto(value: Any) -> bool:
    """Tell whether ``val`` is left to the data."""
    return isinstance(value, str) and value == "auto"


def is_absent(value: Any) -> bool:
    """Tell whether a ``val`` or ``test`` argument asks for no split."""
    return value is None or (is_fraction(value) and not value)


def is_id_list(value: Any) -> bool:
    """Tell whether a ``val`` or ``test`` argument lists sample ids."""
    if isinstance(value, list | tuple | range | set):
        return all(isinstance(item, numbers.Integral) for item in value)
    return getattr(value, "ndim", None) == 1 and np.asarray(value).dtype.kind in "iu"


def is_separate(value: Any) -> bool:
    """Tell whether a ``val`` or ``test`` argument is data of its own."""
    return value is not None and not is_fraction(value) and not is_id_list(value)


def checked_ids(values: Any, length: int, argument: str) -> Ids:
    """Return a list of ids as an array, or say which one the source lacks."""
    given = np.asarray(values if hasattr(values, "ndim") else list(values))
    if given.ndim != 1 or (len(given) and given.dtype.kind not in "iu"):
        raise DataError(f"{argument} must give whole numbers, the ids of samples, but gives {given.ravel()[:3]}.")
    if len(outside := given[(given < 0) | (given >= length)]):
        raise DataError(f"{argument} lists id {outside[0]}, but the ids go from 0 to {length - 1}.")
    return given.astype(np.int64)


@dataclass(frozen=True, eq=False)
class SplitSettings:
    """The arguments of `DataModule` that decide the splits. Those that contradict each other are refused."""

    val: Any
    test: Any
    stratify: bool | Lookup | None
    group_by: Lookup | None
    order_by: Lookup | None
    split_column: str | None
    folds: int | None
    fold: int | None
    split_seed: int
    copies: Groups | None = None  # if ``group_by`` was given as such. The field then holds the groups' own

    @classmethod
    def of(cls, module: Any) -> Self:
        """Return a DataModule's."""
        given = {name: getattr(module, name) for name in SPLIT_SETTINGS}
        copies = module.group_by if isinstance(module.group_by, Groups) else None
        return cls(**given | {"group_by": lookup_in(module.group_by)}, copies=copies)

    def __post_init__(self) -> None:
        for name, value in (("val", self.val), ("test", self.test)):
            if is_fraction(value) and not 0 <= value < 1:
                raise DataError(f"{name}={value!r} must be a fraction below 1, a list of ids, data, or None.")
        if self.folds is None and self._share(self.val) + self._share(self.test) >= 1:
            raise DataError(f"val={self.val} and test={self.test} leave nothing to train on.")
        if self.order_by:
            self._refuse("order_by, which holds out the latest samples", "stratify", "group_by", "folds")
        if self.split_column:
            self._refuse("split_column", "folds")
        if self.folds is None:
            if self.fold is not None:
                raise DataError(f"fold={self.fold} needs folds, the number of them.")
        elif self.folds < 2 or not 0 <= (self.fold or 0) < self.folds:
            raise DataError(f"folds={self.folds} must be at least 2, and fold={self.fold} from 0 to one less.")
        elif not self._default_val:
            raise DataError("folds makes the validation split, so leave val out.")

    @property
    def _default_val(self) -> bool:
        return is_fraction(self.val) and self.val == DEFAULT_VAL

    @staticmethod
    def _share(value: Any) -> float:
        return float(value) if is_fraction(value) else 0.0

    def _refuse(self, reason: str, *names: str) -> None:
        for name in names:
            if getattr(self, name):
                raise DataError(f"{name} contradicts {reason}. Leave one of them out.")

    def cut(self, source: Source) -> dict[str, Order]:
        """Return the ids of the training split, and of those other splits that come from this source."""
        length = len(source)
        given = self._given(source)
        shares = self._shares(given)
        plain = not (self.stratify or self.group_by or self.order_by or self.folds or given is not None)
        if plain and shares[_TRAIN] == 1:
            return {"train": Span(0, length)}
        if (
            plain
            and self.copies is None
            and length > _STORED_UP_TO
            and all(getattr(source, name, None) is None for name in ("names", "groups"))
        ):
            return self._cut_lazily(length, shares)
        assigned = np.full(length, _TRAIN, np.int16) if given is None else given
        copies = None if self.copies is None else self.copies.numbers(source)
        if shares[_TRAIN] < 1 or self.folds:
            free = self._free(source, given, copies)
            assigned[free] = self._cut_fractions(source, free, shares, copies)
        elif given is not None:
            fixed_by = "split_column" if self.split_column else "the list of ids"
            self._refuse(f"{fixed_by}, which leaves no fraction to cut", "stratify", "order_by")
        if given is not None and self.group_by:
            self._check_groups(source, assigned)
        if given is not None and copies is not None:
            warn_of_parted(source, assigned, copies)
        found = {name: np.flatnonzero(assigned == code) for name, code in _CODES.items()}
        if not len(found["train"]):
            raise DataError("The split settings leave nothing to train on.")
        if self.val is None:
            del found["val"]
        return {name: ids for name, ids in found.items() if len(ids)}

    def shown(self) -> dict[str, str]:
        """Return the settings as text."""
        found = {name: shown(getattr(self, name)) for name in SPLIT_SETTINGS}
        if self.copies is not None:
            copies = f"groups of copies ({self.copies.digest})"
            found["group_by"] = f"{found['group_by']} and {copies}" if self.group_by else copies
        return found

    def described(self) -> dict[str, str]:
        """Return the settings as text, by what they cut: separate data counts as none, and a list by its ids.

        Groups of copies are left out, since a checkpoint's splits can be followed under those of a later check.
        """
        found = self.shown() | {"fold": str(self.fold or 0), "group_by": shown(self.group_by)}
        for name, value in (("val", self.val), ("test", self.test)):
            found[name] = (
                digest(np.sort(np.array(list(value), np.int64))) if is_id_list(value) else str(self._share(value))
            )
        return found

    def cuts_fractions(self, source: Source) -> bool:
        """Tell whether the library chooses any held-out samples, and not the user alone."""
        return bool(self.folds) or self._shares(self._given(source))[_TRAIN] < 1

    def marked(self, source: Source) -> dict[str, Ids]:
        """Return the samples of each held-out split that ``split_column`` marks."""
        assigned = self._from_column(source) if self.split_column else np.empty(0, np.int16)
        return {name: ids for name in ("val", "test") if len(ids := np.flatnonzero(assigned == _CODES[name]))}

    def leaked(self, source: Source, codes: NDArray) -> NDArray[np.bool_]:
        """Mark the samples that the library has placed, and whose group of copies lies in several splits or parts."""
        if self.copies is None:
            return np.zeros(len(source), bool)
        copies, groups = self.copies.numbers(source), self.groups_of(source)
        keys = with_copies(np.arange(len(source)) if groups is None else groups, copies)
        is_parted = (splits.greatest_in_group(codes, keys) != codes) | (copies == ACROSS_PARTS)
        is_leaked = splits.greatest_in_group(is_parted, keys) & splits.greatest_in_group(copies != ALONE, keys)
        return is_leaked if (given := self._given(source)) is None else is_leaked & (given == _TRAIN)

    def groupings(self, source: Source) -> dict[str, Hashes]:
        """Return each sample's group by ``group_by`` and by the source's own ``groups``, where there are such."""
        asked = sources.values_of(source, self.group_by, "group_by") if self.group_by else None
        found = {"group_by": asked, "groups": getattr(source, "groups", None)}
        return {name: sources.hash_values(values) for name, values in found.items() if values is not None}

    def times(self, source: Source, copies: NDArray | None = None) -> NDArray[np.int64]:
        """Rank the samples by ``order_by``. A group is as late as its latest sample."""
        assert self.order_by
        times, groups = sources.times_of(source, self.order_by), self.groups_of(source)
        if copies is not None:
            groups = with_copies(np.arange(len(source)) if groups is None else groups, copies)
        return times if groups is None else splits.greatest_in_group(times, groups)

    def _shares(self, given: splits.SplitNumbers | None) -> list[float]:
        shares = [self._share(self.test), 0.0, self._share(self.val)]
        if given is not None:
            shares = [0.0 if (given == code).any() else share for code, share in enumerate(shares)]
        shares[_TRAIN] = 1 - sum(shares)
        return shares

    def _given(self, source: Source) -> splits.SplitNumbers | None:
        """Return the splits that the user has fixed with a column or with lists."""
        lists = {name: value for name in ("val", "test") if is_id_list(value := getattr(self, name))}
        if not (self.split_column or lists):
            return None
        assigned = self._from_column(source) if self.split_column else np.full(len(source), _TRAIN, np.int16)
        for name, values in lists.items():
            ids = checked_ids(values, len(source), name)
            if len(taken := ids[assigned[ids] != _TRAIN]):
                raise DataError(f"{sources.describe(source, taken[0])} is in both val and test.")
            assigned[ids] = _CODES[name]
        return assigned

    def _from_column(self, source: Source) -> splits.SplitNumbers:
        assert self.split_column
        codes, words = pd.factorize(sources.values_of(source, self.split_column, "split_column"))
        spelled = [str(word).strip().casefold() for word in words]
        if {"true", "false"} & set(spelled) and _NAMES_TRAINING.search(self.split_column):
            raise DataError(
                f"split_column={self.split_column!r} seems to mark the training samples, but True means validation. "
                "Give the column the values train and val, or rename it if True is meant that way."
            )
        assigned = np.array([_WORDS.get(word, -1) for word in spelled], np.int16)[codes]
        if len(unknown := np.flatnonzero(assigned < 0)):
            raise DataError(
                f"split_column={self.split_column!r} holds {words[codes[unknown[0]]]!r} for "
                f"{sources.describe(source, unknown[0])}. Its values must be train, val or test."
            )
        for name, default in (("val", self._default_val), ("test", False)):
            if (assigned == _CODES[name]).any() and getattr(self, name) is not None and not default:
                raise DataError(
                    f"split_column={self.split_column!r} already marks {name} samples, so leave {name} out."
                )
        return assigned

    def _cut_lazily(self, length: int, shares: list[float]) -> dict[str, Order]:
        """Cut a very long source into stretches of one permutation, so that no split is ever stored."""
        line = permutation(length, derive("split", self.split_seed))
        edges = [0, *splits.split_ends(length, shares).tolist()]
        return {name: Pick(line, Span(*edges[code : code + 2])) for name, code in _CODES.items() if shares[code]}

    def _free(self, source: Source, given: NDArray | None, copies: NDArray | None) -> slice | NDArray[np.bool_]:
        """Pick the samples that fractions are cut from. Those with a copy in another part stay in training."""
        if copies is None or ACROSS_PARTS not in copies:
            return np.s_[:] if given is None else given == _TRAIN
        is_tied = copies == ACROSS_PARTS
        if (groups := self.groups_of(source)) is not None:
            is_tied = splits.greatest_in_group(is_tied, with_copies(groups, copies))
        if is_tied.all():
            raise DataError("Every sample of this part has a copy in another part, or its group has. Leave it out.")
        return ~is_tied if given is None else ~is_tied & (given == _TRAIN)

    def _cut_fractions(
        self, source: Source, free: slice | NDArray[np.bool_], shares: list[float], copies: NDArray | None
    ) -> splits.SplitNumbers:
        if self.order_by:
            in_time = np.array([_TRAIN, _VAL, _TEST], np.int16)
            return in_time[splits.cut_in_time(self.times(source, copies)[free], [shares[code] for code in in_time])]
        groups, names = self.groups_of(source), getattr(source, "split_names", sources.names_of(source))
        identities = groups if groups is not None else np.arange(len(source)) if names is None else hash_names(names)
        identities = identities if copies is None else with_copies(identities, copies)
        keys = keyed(derive("split", self.split_seed), identities)[free]
        labels = self._labels(source, free) if self.stratify else None
        grouped = any(it is not None for it in (groups, names, copies))  # samples of one name stay together
        if not self.folds:
            return splits.cut_at_random(keys, shares, grouped=grouped, labels=labels, train=_TRAIN)
        shares = [shares[_TEST], *[(1 - shares[_TEST]) / self.folds] * self.folds]
        roles = np.array(
            [_TEST, *[_VAL if fold == (self.fold or 0) else _TRAIN for fold in range(self.folds)]], np.int16
        )
        return roles[splits.cut_at_random(keys, shares, grouped=grouped, labels=labels)]

    def groups_of(self, source: Source) -> Hashes | None:
        """Return for each sample the group that no cut may separate it from, if there are groups."""
        found = list(self.groupings(source).values())
        return functools.reduce(splits.join_groups, found) if found else None

    def _labels(self, source: Source, free: slice | NDArray[np.bool_]) -> splits.Labels:
        assert self.stratify
        labels = sources.labels_of(source, self.stratify, "stratify")
        if (count := len(pd.unique(labels.classes))) > max(len(labels.classes) // 2, _MOST_SINGLE_CLASSES):
            raise DataError(
                f"stratify={self.stratify!r} gives {count:,} classes for {len(source):,} samples: too many."
            )
        return labels if isinstance(free, slice) else labels.among(np.flatnonzero(free))

    def _check_groups(self, source: Source, assigned: splits.SplitNumbers) -> None:
        assert self.group_by
        values = sources.values_of(source, self.group_by, "group_by")
        if len(torn := np.flatnonzero(splits.greatest_in_group(assigned, sources.hash_values(values)) != assigned)):
            raise DataError(
                f"group_by={self.group_by!r} contradicts the given splits, which separate group "
                f"{values.iloc[torn[0]]!r}. Move that group to one split, or leave group_by out."
            )


SPLIT_SETTINGS = [field.name for field in fields(SplitSettings) if field.name != "copies"]
