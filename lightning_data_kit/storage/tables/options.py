"""What a user can say about how a table's files are to be read."""

import codecs
import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, Literal

from lightning_data_kit.errors import DataError, suggestion


@dataclasses.dataclass(frozen=True)
class ReadOptions:
    """The reading arguments. Those of ``read_options`` have pandas' names where it has them."""

    encoding: str = "utf-8-sig"
    column_names: tuple[str, ...] | None = None
    format: str | None = None
    sep: str | None = None
    quotechar: str | None = None  # "" for no quoting
    escapechar: str | None = None
    comment: str | None = None
    decimal: Literal[".", ","] | None = None
    skiprows: int | Sequence[int] | None = None
    skipfooter: int | None = None
    sheet_name: str | int | None = None
    dayfirst: bool | None = None
    yearfirst: bool | None = None
    first_year: int | Mapping[str, int] | None = None  # that a two-digit year can mean, perhaps for each column
    empty_formulas: bool | None = None

    @classmethod
    def of(
        cls, encoding: str | None, column_names: Sequence[str] | None, read_options: Mapping[str, Any] | None
    ) -> "ReadOptions":
        """Check and gather the arguments."""
        if not isinstance(read_options or {}, Mapping):
            raise DataError(f"read_options={read_options!r} must be a dict, such as {{'sep': ';'}}.")
        given = {"sep" if name == "delimiter" else str(name): value for name, value in (read_options or {}).items()}
        known = [field.name for field in dataclasses.fields(cls)][2:]
        for name, value in given.items():
            if name not in known:
                raise DataError(f"read_options has no {name!r}. {suggestion(name, known)}")
            if value is not None and (wanted := _wanted_instead(name, value)):
                raise DataError(f"read_options gives {name}={value!r}, which must {wanted}.")
        if isinstance(column_names, str):
            raise DataError(f"column_names={column_names!r} must be a list of names.")
        try:
            codec = codecs.lookup(encoding or "utf-8").name
        except LookupError:
            raise DataError(f"encoding={encoding!r} is unknown. Usual ones are cp1252, latin-1 and utf-16.") from None
        names = None if column_names is None else tuple(str(name).strip() for name in column_names)
        return cls("utf-8-sig" if codec == "utf-8" else codec, names, **given)

    def arguments(self) -> dict[str, Any]:
        """Return what `of` takes, by name."""
        given = {name: value for name, value in vars(self).items() if value is not None}
        given |= {"skiprows": list(self.skiprows)} if isinstance(self.skiprows, range) else {}
        own = {name: given.pop(name, None) for name in ("encoding", "column_names")}
        return {**own, "read_options": given}

    @property
    def skipped_lines(self) -> frozenset[int]:
        """The lines that ``skiprows`` leaves out, counted from 1."""
        rows = range(self.skiprows) if isinstance(self.skiprows, int) else self.skiprows or ()
        return frozenset(row + 1 for row in rows)


def _wanted_instead(name: str, value: Any) -> str | None:
    if name in ("sep", "quotechar", "escapechar"):
        return None if isinstance(value, str) and len(value) < 2 else "be one character"
    if name in ("skiprows", "skipfooter"):
        counts = value if name == "skiprows" and isinstance(value, list | tuple | range) else [value]
        return None if all(isinstance(count, int) and count >= 0 for count in counts) else "count rows from 0 up"
    if name in ("dayfirst", "yearfirst", "empty_formulas"):
        return None if value in (True, False) else "be True or False"
    if name == "first_year":
        years = value.values() if isinstance(value, Mapping) else [value]
        fits = all(isinstance(year, int) and 1700 <= year <= 2100 for year in years)
        return None if fits else "be a year from 1700 to 2100, or a dict with one for each column"
    if name in ("format", "comment"):
        return None if isinstance(value, str) else "be a string"
    if name == "sheet_name":
        return None if isinstance(value, str | int) else "be one sheet's name or number"
    return "be '.' or ','" if name == "decimal" and value not in (".", ",") else None
