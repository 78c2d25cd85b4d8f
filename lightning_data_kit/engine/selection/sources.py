"""What `DataModule.read` returns, and the engine's view of its optional parts."""

import contextlib
import pkgutil
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sized
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.order.hashing import Hashes, digest, hash_names
from lightning_data_kit.order.orders import Ids, Order
from lightning_data_kit.order.splits import Labels

Lookup = str | Callable  # in this order, or jsonargparse cannot save a string

_MOST_FLOAT_CLASSES = 20
_FLOAT_BINS = 10


class Source(Protocol):
    """Samples that can be read by number. A sample's number is its id.

    A source may also have any of these attributes, each with one entry for each sample:

    - ``names``: distinct strings. Splits go by name, so they do not depend on the order of the samples, and errors
      name the sample.
    - ``columns``: a mapping or DataFrame of values that ``stratify``, ``group_by``, ``order_by`` and
      ``split_column`` can name.
    - ``labels``: a class, or a list of classes, for ``stratify=True`` and ``sampler="balanced"``.
    - ``groups``: values that fractions must never separate, or ``None``.

    It may have a ``fingerprint`` too: a string that changes with its content but not with its location.

    Example:
        >>> class Visits(list):
        ...     columns = {"patient": [n // 5 for n in range(50)]}
        >>> len(DataModule(Visits(range(50)), group_by="patient").indices("val"))
        10
    """

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class Split(NamedTuple):
    """One split: these ids of this source."""

    source: Source
    ids: Order


class LazyColumns(Mapping[str, Any]):
    """A source's ``columns``, each of which is read only when it is asked for."""

    def __init__(self, names: Collection[str], read: Callable[[str], Any]) -> None:
        self._names, self._read = names, read

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Any:
        return self._read(name)


def names_of(source: Source) -> Any:
    """Return the samples' names, or ``None``. An attribute of another length, as a tensor has, is something else."""
    names = getattr(source, "names", None)
    return names if isinstance(names, Sized) and len(names) == len(source) else None


def describe(source: Source, index: int) -> str:
    """Name a sample for a message."""
    names = names_of(source)
    return f"sample {index}" if names is None else f"{str(names[index])!r} (sample {index})"


def fingerprint(source: Source) -> str:
    """Return the source's own fingerprint, or else one of its length and names."""
    if own := getattr(source, "fingerprint", None):
        return str(own)
    names = names_of(source)
    return digest([len(source)], [] if names is None else hash_names(names))


def columns_of(source: Source) -> Mapping[Any, Any]:
    """Return a source's ``columns``, which are optional."""
    return {} if (columns := getattr(source, "columns", None)) is None else columns


def values_of(source: Source, lookup: Lookup, argument: str, *, allow_missing: bool = False) -> pd.Series:
    """Return a value for each sample: from a column, a pattern over the names, or a function of the name (or id)."""
    names = names_of(source)
    columns = columns_of(source)
    known = {str(column).strip().casefold(): column for column in columns}
    if isinstance(lookup, str) and lookup.casefold() not in known and re.fullmatch(r"\w+(\.\w+)+", lookup):
        with contextlib.suppress(ImportError, AttributeError, ValueError):
            lookup = function if callable(function := pkgutil.resolve_name(lookup)) else lookup  # as YAML names one
    if callable(lookup):
        values = pd.Series([lookup(key) for key in (range(len(source)) if names is None else map(str, names))])
    elif lookup in list(columns) or lookup.strip().casefold() in known:
        values = pd.Series(columns[lookup if lookup in list(columns) else known[lookup.strip().casefold()]])
    elif names is None or re.fullmatch(r"[\w -]*", lookup):
        raise DataError(f"{argument}={lookup!r} is not a column. {suggestion(lookup, map(str, columns))}")
    else:
        values = pd.Series(_matches(lookup, names, argument))
    if len(values) != len(source):
        raise DataError(f"{argument}={lookup!r} has {len(values):,} values for {len(source):,} samples.")
    if not allow_missing and values.dtype == object and values.map(type).eq(list).any():
        raise DataError(f"{argument}={lookup!r} must give one value for each sample, but gives some several.")
    if not allow_missing and len(missing := np.flatnonzero(values.isna())):
        raise DataError(
            f"{argument}={lookup!r} gives no value for {describe(source, missing[0])} and {len(missing) - 1:,} more. "
            "It must be a column without missing values, a pattern that matches every name, or a function."
        )
    return values


def hash_values(values: Any) -> Hashes:
    """Hash values by their text, so that a number from a DataFrame equals the same number from a file."""
    codes, distinct = pd.factorize(pd.Series(values), use_na_sentinel=False)
    return hash_names(distinct.to_numpy(object))[codes]


def labels_of(source: Source, lookup: Lookup | bool, argument: str, among: Ids | None = None) -> Labels:
    """Return the classes that each sample holds: the source's own for ``True``.

    Regression targets count by their decile, ``among`` these ids if only those are of interest.
    """
    if not isinstance(lookup, bool):
        values = values_of(source, lookup, argument, allow_missing=True)
    elif isinstance(own := getattr(source, "labels", None), Labels):
        return own
    elif own is None:
        raise DataError(f"{argument} needs the samples' classes, but this data has no labels.")
    else:
        values = pd.Series(own if np.ndim(own[0]) == 0 else list(own))
    values = values.reset_index(drop=True)
    if values.dtype == object and not isinstance(values.iloc[0], tuple):
        values = values.explode()
    if pd.api.types.is_float_dtype(values) and values.nunique() > _MOST_FLOAT_CLASSES:
        values = values if among is None else values.where(values.index.isin(among))
        values = pd.qcut(values, _FLOAT_BINS, labels=False, duplicates="drop")
    return Labels(values.index.to_numpy(np.int64), hash_values(values))


def times_of(source: Source, lookup: Lookup) -> NDArray[np.int64]:
    """Rank the samples by a column of numbers or dates, earliest first."""
    values = values_of(source, lookup, "order_by")
    if not (pd.api.types.is_numeric_dtype(values) or pd.api.types.is_datetime64_any_dtype(values)):
        text = values.astype(str)
        values = pd.to_numeric(text, errors="coerce")
        if values.isna().any():
            values = pd.to_datetime(text, format="ISO8601", errors="coerce", utc=True)
        if values.isna().all():  # times of day
            values = pd.to_datetime(text.str.replace(".", ":"), format="%H:%M:%S", errors="coerce")
        if len(unread := np.flatnonzero(values.isna())):
            raise DataError(
                f"order_by={lookup!r} holds {text.iloc[unread[0]]!r} for {describe(source, unread[0])}, which is "
                "neither a number nor a year-first date. Rewrite the column, or pass a function that parses it."
            )
    return pd.factorize(values, sort=True)[0]


def _matches(pattern: str, names: Any, argument: str) -> list[str | None]:
    """Return the pattern's groups, or its whole match, in each name."""
    try:
        search = re.compile(pattern).search
    except re.error as error:
        raise DataError(f"{argument}={pattern!r} is neither a column nor a regular expression: {error}.") from None
    found = (search(str(name)) for name in names)
    return [match and ("/".join(match.groups("")) if match.re.groups else match[0]) for match in found]
