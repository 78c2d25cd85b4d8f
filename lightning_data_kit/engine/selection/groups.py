"""Groups of copies that a check has found, as a value for ``group_by``."""

import base64
import json
import os
import pkgutil
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.engine.selection import probes
from lightning_data_kit.engine.selection.identities import identified
from lightning_data_kit.engine.selection.sources import Lookup, Source, describe, fingerprint
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.errors import DataError
from lightning_data_kit.messages import warn
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.splits import greatest_in_group, join_groups
from lightning_data_kit.storage.files import PathLike

FORMAT = 1
ALONE, ACROSS_PARTS = -1, 0
"""In place of a group's number: the sample has no copy, or has one in another part, which is split by itself."""

Numbers = NDArray[np.int64]

_CLASS_PATH = "lightning_data_kit.Groups"
_FILE = r"[^()[\]*+?^$|]*(?<!\\)\.json"  # and no regular expression
_MEMBER = np.dtype([("key", "<u8"), ("group", "<i4")])


class Groups:
    """Samples that are copies of each other, from `Report.groups`. As ``group_by``, it keeps them in one split.

    Samples are known as a checkpoint knows them, so the data may be sorted, moved or added to.

    Args:
        sources: What is recorded of the data, or of each of its parts.
        by: The ``group_by`` that the check ran with. Its groups stay whole too.
        format: The version of ``sources``.

    Example:
        >>> samples = [(float(n % 45), 0) for n in range(50)]
        >>> DatasetDataModule(samples).check().groups()
        Groups(10 samples in 5 groups)
    """

    def __init__(self, sources: list[dict[str, Any]], by: Lookup | None = None, format: int = FORMAT) -> None:
        _require_known(format)
        for record in sources:
            _members(record)  # so that a damaged record fails here, and not at set-up
        self.sources, self.by = sources, by

    @classmethod
    def of(cls, each: Sequence[tuple[Source, Numbers]], by: Lookup | None, split_column: str | None) -> Self:
        """Record some sources, given the number of each sample's group."""
        ignored = [name for name in (by, split_column) if isinstance(name, str)]
        return cls([_recorded(source, numbers, ignored) for source, numbers in each], by)

    def save(self, path: PathLike) -> None:
        """Write a ``.json`` file, whose path ``group_by`` takes too."""
        if not re.fullmatch(_FILE, Path(path).name):
            raise DataError(f"group_by would take {os.fspath(path)!r} for a column or pattern. Name it as groups.json.")
        by = _import_path(self.by) if callable(self.by) else self.by
        Path(path).parent.mkdir(parents=True, exist_ok=True)
        Path(path).write_text(json.dumps({**self.to_config()["init_args"], "by": by}, indent=1), "utf-8")

    def to_config(self) -> dict[str, Any]:
        """Return the plain form that checkpoints hold, which ``group_by`` also takes."""
        return {"class_path": _CLASS_PATH, "init_args": {"format": FORMAT, "by": self.by, "sources": self.sources}}

    @property
    def digest(self) -> str:
        """What tells these groups from others."""
        return f"{derive(*(record['members'] for record in self.sources)):016x}"

    def numbers(self, source: Source) -> Numbers:
        """Return the number of each sample's group. Say so if the source has samples that were not checked."""
        numbers, is_known = np.full(len(source), ALONE), False
        for record in self.sources:
            members = _members(record)
            places, total = _places(source, record, members["key"])
            numbers = _joined(numbers, np.append(members["group"], ALONE)[places])
            found = len(np.unique(places[places >= 0]))
            is_same = found > 0 or (not len(members) and record["fingerprint"] == fingerprint(source))
            is_unedited = len(source) == record["samples"] and record.get("total") in (None, total)
            is_known |= is_same and found == len(members) and (is_unedited or len(source) < record["samples"])
        if not is_known:
            self._report_change(source, numbers)
        return numbers

    def __repr__(self) -> str:
        groups = np.concatenate([_members(record)["group"] for record in self.sources])
        grouped = sum(record["grouped"] for record in self.sources)
        by = "" if self.by is None else f", and by {getattr(self.by, '__name__', self.by)!r}"
        return f"Groups({counted(grouped, 'sample')} in {counted(len(np.unique(groups)), 'group')}{by})"

    def _report_change(self, source: Source, numbers: Numbers) -> None:
        listing = [record for record in self.sources if record["grouped"]]
        were_these = [it for it in listing if it["samples"] == len(source) or len(self.sources) == 1]
        is_lost = any(it["samples"] == len(source) or not (it["basis"] or identified(source)) for it in were_these)
        if is_lost and (numbers == ALONE).all():
            raise DataError(
                "None of the copies that group_by lists is in this data. They have been edited or re-encoded, or "
                f"reordered in a dataset without names. Check the data again with group_by={self.by!r}."
            )
        warn(
            f"The data has changed since the groups of group_by were found: {(numbers != ALONE).sum():,} of its "
            f"{len(source):,} samples are in them. New and edited samples are in none, so check the data again."
        )


def as_groups(value: Any) -> Any:
    """Return a ``group_by`` argument, as `Groups` if it is their file or their plain form."""
    if isinstance(value, Mapping) and value.get("class_path") == _CLASS_PATH:
        return _opened(value["init_args"])
    if isinstance(value, os.PathLike) or (isinstance(value, str) and re.fullmatch(_FILE, value.rpartition("/")[2])):
        try:
            return _opened(json.loads(Path(value).expanduser().read_text("utf-8")))
        except (OSError, ValueError, TypeError, KeyError) as error:
            raise DataError(
                f"group_by={os.fspath(value)!r} must be a file that `ldk check --groups` has written: {error}"
            ) from None
    return value


def lookup_in(group_by: Any) -> Any:
    """Return the column, pattern or function of a ``group_by`` argument, if it has one."""
    return group_by.by if isinstance(group_by, Groups) else group_by


def with_copies(keys: NDArray, numbers: Numbers) -> NDArray:
    """Give one key to all samples that keys and `Groups.numbers` join. The others keep theirs, and so their split."""
    return join_groups(keys, np.where(numbers == ALONE, -1 - np.arange(len(numbers)), numbers))


def warn_of_parted(source: Source, assigned: NDArray, numbers: Numbers) -> None:
    """Warn of copies that the user's own splits keep apart."""
    is_parted = (numbers > ACROSS_PARTS) & (greatest_in_group(assigned, numbers.astype(np.uint64)) != assigned)
    if len(parted := np.flatnonzero(is_parted)):
        warn(
            f"group_by cannot move what split_column or a list of ids has placed, so {describe(source, parted[0])} "
            f"and {len(parted) - 1:,} more still have a copy in another split. Move or remove them."
        )


def _opened(stored: Mapping[str, Any]) -> Groups:
    _require_known(stored["format"])  # first, as a later format may have other fields
    return Groups(**stored)


def _require_known(format: int) -> None:
    if format > FORMAT:
        raise DataError(f"These groups have format {format}. Upgrade lightning_data_kit, or check the data again.")


def _joined(one: Numbers, other: Numbers) -> Numbers:
    """Join what two records say of a source. Both fit it if its names are also those of another part."""
    if (one == ALONE).all() or (other == ALONE).all():
        return np.maximum(one, other)
    keys = with_copies(with_copies(np.arange(len(one), dtype=np.uint64), one), other)
    numbers = np.where(np.maximum(one, other) == ALONE, ALONE, keys.astype(np.int64) + 1)
    return np.where(greatest_in_group((one == ACROSS_PARTS) | (other == ACROSS_PARTS), keys), ACROSS_PARTS, numbers)


def _recorded(source: Source, numbers: Numbers, ignored: list[str]) -> dict[str, Any]:
    """Know the samples that have copies by their identities, or else by their ids and a digest of their values."""
    ids = np.flatnonzero(numbers != ALONE)
    known = identified(source) if len(ids) else None
    basis = known.identity_basis(ignored) if known else None
    identities = known.identities(basis or {}) if known else None
    keys, first = np.unique(ids if identities is None else identities[ids], return_index=True)
    members = np.rec.fromarrays([keys, numbers[ids[first]]], dtype=_MEMBER)
    return {
        "samples": len(source),
        "grouped": len(ids),
        "fingerprint": fingerprint(source),
        "basis": basis,
        "total": None if identities is None else _total(identities),
        "probe": probes.probed(source, {"": ids}).get("") if len(ids) and not known else None,
        "members": base64.b64encode(members.tobytes()).decode(),
    }


def _members(record: Mapping[str, Any]) -> NDArray:
    return np.frombuffer(base64.b64decode(record["members"]), _MEMBER)


def _total(identities: NDArray) -> str:
    """Return what changes with any sample, but not with their order."""
    return f"{identities.sum():016x}"


def _places(source: Source, record: Mapping[str, Any], keys: NDArray) -> tuple[Numbers, str | None]:
    """Return each sample's place among the recorded ones or -1, and the `_total` of samples that have identities."""
    places = np.full(len(source), -1)
    if record["basis"] is not None and (known := identified(source)):
        try:
            identities = known.identities(record["basis"])
        except DataError:  # another part's columns, or changed data, which the caller reports
            return places, None
        return pd.Index(keys.astype(np.uint64)).get_indexer(identities), _total(identities)
    if record["basis"] is None and len(ids := keys.astype(np.int64)) and ids[-1] < len(source):
        probe = record["probe"]
        if probes.still_fits(source, ids, probe) if probe else record["fingerprint"] == fingerprint(source):
            places[ids] = np.arange(len(ids))
    return places, None


def _import_path(function: Any) -> str:
    path = f"{getattr(function, '__module__', '')}.{getattr(function, '__qualname__', '<>')}"
    if "<" in path or path.startswith("__main__.") or pkgutil.resolve_name(path) != function:
        raise DataError(
            "A file cannot hold the function that group_by was. Move it to a module that can be imported, use a "
            "column or a pattern, or pass report.groups() itself."
        )
    return path
