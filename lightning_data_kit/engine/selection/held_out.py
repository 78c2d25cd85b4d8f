"""A checkpoint's record of its held-out samples, and the splits that follow from it once the data has changed."""

import re
from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.identities import identified
from lightning_data_kit.engine.selection.sources import Source
from lightning_data_kit.engine.selection.splitting import SplitSettings
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import Hashes, digest
from lightning_data_kit.order.membership import TRAINED, UNKNOWN, Codes, Membership, lowest
from lightning_data_kit.order.orders import Order, listed

MOST_SAMPLES = 1 << 24
MOST_HELD_OUT = 1 << 21
TRAINED_KEPT = 2048
"""How many trained samples are recorded too, where a group or a column could later hold one out."""

_CODES = {"train": TRAINED, "val": 1, "test": 2}
_UNUSED = 3  # marked for validation, under val=None
_ISO_DATE = r"\d{4}-\d\d-\d\d([T ].+)?"
_NO_GROUP_LEFT = "none of the groups that it held out is left under the name that it had"
_NO_SAMPLE_LEFT = (
    "none of its held-out samples is left as it was. A row counts as new once any of its cells is edited or rounded, "
    "and an image once it is re-encoded or resized"
)

Record = dict[str, Any]
SplitIds = dict[str, Order]


class Recorder(Protocol):
    """Writes down which samples are held out, and finds them again."""

    def __init__(self, settings: SplitSettings) -> None: ...

    def record(self, source: Source, splits: Mapping[str, Order]) -> Record | None:
        """Return plain values, or ``None`` if these samples cannot be recorded."""
        ...

    def follow(self, source: Source, record: Record) -> SplitIds:
        """Return splits in which no trained sample is held out, or raise a `DataError` that says why there are none."""
        ...


class SampleRecorder:
    """Records samples by their identities, and groups by their values. Under ``group_by`` the groups say it all."""

    def __init__(self, settings: SplitSettings) -> None:
        self._settings = settings

    def record(self, source: Source, splits: Mapping[str, Order]) -> Record | None:
        known, settings = identified(source), self._settings
        if known is None or len(source) > MOST_SAMPLES or len(source) - len(splits["train"]) > MOST_HELD_OUT:
            return None
        basis = known.identity_basis([it for it in (settings.split_column, settings.group_by) if isinstance(it, str)])
        identities, codes = known.identities(basis), np.full(len(source), _UNUSED, np.int8)
        for split, ids in splits.items():
            codes[listed(ids)] = _CODES[split]
        held_out = _is_held_out(codes)
        groupings = self._groupings(source)
        groups = {name: _by_group(it, codes, _only(it, held_out)) for name, it in groupings.items()}
        record: Record = {"basis": basis, "groups": groups}
        if settings.group_by:
            record["census"] = _census(groupings)
        else:
            record["samples"] = Membership.of(identities, codes, held_out).dumps()
        if groups or settings.split_column:
            only_trained = _only(identities, codes == TRAINED)
            record["trained"] = _by_group(identities, codes, lowest(identities, only_trained, TRAINED_KEPT))
        return record

    def follow(self, source: Source, record: Record) -> SplitIds:
        if (known := identified(source)) is None or "basis" not in record:
            raise DataError("its samples cannot be identified by name or by content")
        identities, codes = known.identities(record["basis"]), np.full(len(source), TRAINED, np.int8)
        found = [Membership.loads(record["samples"]).lookup(identities)] if "samples" in record else []
        for name, values in (groupings := self._groupings(source)).items():
            found += [_of_groups(record["groups"][name], values)] if name in record["groups"] else []
        for recorded in reversed(found):
            np.copyto(codes, recorded, where=_is_held_out(recorded))
        for split, marked in self._settings.marked(source).items():
            codes[codes == _CODES[split]] = TRAINED
            codes[marked] = _UNUSED if split == "val" and self._settings.val is None else _CODES[split]
        if not _is_held_out(codes).any():
            raise DataError(_NO_GROUP_LEFT if self._settings.group_by else _NO_SAMPLE_LEFT)
        codes[self._settings.leaked(source, codes)] = TRAINED  # the model may have seen their copies
        if "trained" in record:
            trained = _of_groups(record["trained"], identities) != UNKNOWN
            self._refuse_trained(source, identities, codes, trained)
            if "census" in record and not trained.any():
                _refuse_regrouped(record["census"], _census(groupings))
        if self._settings.order_by:
            self._refuse_late(source, codes)
        return {split: ids for split, code in _CODES.items() if len(ids := np.flatnonzero(codes == code))}

    def _groupings(self, source: Source) -> dict[str, Hashes]:
        """Know groups that are dates by their moment too, since each program writes dates its own way."""
        found = self._settings.groupings(source)
        if isinstance(lookup := self._settings.group_by, str):
            codes, values = pd.factorize(sources.values_of(source, lookup, "group_by"))
            if (seconds := _seconds(values)) is not None:
                found["moments"] = sources.hash_values(seconds)[codes]
        return found

    def _refuse_trained(self, source: Source, identities: Hashes, codes: Codes, trained: NDArray[np.bool_]) -> None:
        """Refuse a trained sample that has moved to a held-out split. A new one that only equals it has not."""
        suspects = np.flatnonzero(trained & _is_held_out(codes))
        if len(moved := suspects[~np.isin(identities[suspects], identities[trained & (codes == TRAINED)])]):
            cause = f"column {column!r}" if (column := self._settings.split_column) else "its group"
            raise DataError(
                f"the model was trained on {sources.describe(source, moved[0])}, which {cause} now holds out"
            )

    def _refuse_late(self, source: Source, codes: Codes) -> None:
        times, cut = self._settings.times(source), codes.copy()
        for marked in self._settings.marked(source).values():
            cut[marked] = _UNUSED
        first_held_out = times[_is_held_out(cut)].min(initial=len(times))
        if len(late := np.flatnonzero((cut == TRAINED) & (times >= first_held_out))):
            raise DataError(
                f"{len(late):,} new or edited samples, such as {sources.describe(source, late[0])}, would be trained "
                f"on although by order_by={self._settings.order_by!r} they are no earlier than the held-out ones"
            )


def has_recorded_samples(source: Source, record: Record) -> bool:
    """Tell whether a source has any sample of a record, whatever its split settings are now."""
    recorded = record.get("samples") or record.get("trained")
    if not recorded or "basis" not in record or (known := identified(source)) is None:
        return False
    try:
        return bool((_of_groups(recorded, known.identities(record["basis"])) != UNKNOWN).any())
    except DataError:  # a column is gone
        return False


def _census(groupings: Mapping[str, Hashes]) -> Record:
    """Fingerprint the sizes of the groups, without their names and with them."""
    names, sizes = np.unique(groupings.get("moments", groupings["group_by"]), return_counts=True)
    return {"sizes": digest(np.sort(sizes)), "named": digest(names, sizes)}


def _refuse_regrouped(then: Record, now: Record) -> None:
    """Refuse groups that have kept their sizes under other names, where no sample is left to vouch for the names."""
    if then["sizes"] == now["sizes"] and then["named"] != now["named"]:
        raise DataError("its groups were renumbered and every sample was edited, so they cannot be matched")


def _seconds(values: pd.Index) -> pd.Index | None:
    """Return distinct dates as seconds since 1970, which is how a table gives those that are not written year first."""
    if pd.api.types.is_float_dtype(values):
        return values
    if not re.fullmatch(_ISO_DATE, str(values[0])):
        return None
    moments = pd.to_datetime(values.astype(str), format="ISO8601", errors="coerce", utc=True)
    return None if moments.hasnans else (moments - pd.Timestamp(0, tz="UTC")).total_seconds()


def _is_held_out(codes: Codes) -> NDArray[np.bool_]:
    return (codes > TRAINED) & (codes != _UNUSED)


def _only(values: Hashes, among: NDArray[np.bool_]) -> NDArray[np.bool_]:
    """Mark those of some samples whose value no other sample has."""
    return among & ~np.isin(values, values[~among])


def _by_group(values: Hashes, codes: Codes, among: NDArray[np.bool_]) -> str:
    """Record each distinct value of some samples once."""
    distinct, first = np.unique(values[among], return_index=True)
    return Membership.of(distinct, codes[among][first], np.ones(len(distinct), bool)).dumps()


def _of_groups(recorded: str, values: Hashes) -> Codes:
    distinct, places = np.unique(values, return_inverse=True)
    return Membership.loads(recorded).lookup(distinct)[places]
