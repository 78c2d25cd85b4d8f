"""The errors that the library raises, and the pieces that their messages share."""

import difflib
from collections.abc import Iterable, Sequence
from itertools import islice


class DataError(ValueError):
    """A file, row or argument cannot be used. The message names it and says what to change.

    Example:
        >>> DataModule([1, 2, 3], batch_size=8, global_batch_size=16)
        Traceback (most recent call last):
        lightning_data_kit.errors.DataError: Give batch_size or global_batch_size, not both.
    """


class ResumeError(DataError):
    """A checkpoint does not fit this DataModule. The message shows the saved and the current values.

    Example:
        >>> state = DataModule(list(range(100)), val=0.2).state_dict()
        >>> dm = DataModule(list(range(100)), val=0.5)
        >>> dm.load_state_dict(state)
        >>> dm.indices("val")
        Traceback (most recent call last):
        lightning_data_kit.errors.ResumeError: ...
    """


class CellError(DataError):
    """Cells of a table cannot be used.

    Attributes:
        cells: The message without its advice on reading the table another way.
    """

    def __init__(self, cells: str, advice: str = "") -> None:
        super().__init__(f"{cells}\n{advice}".strip())
        self.cells = cells


def first_few(items: Iterable[object], total: int, limit: int = 5) -> str:
    """List the first few of ``total`` items, one to an indented line."""
    lines = [f"\n  {item}" for item in islice(items, limit)]
    if total > len(lines):
        lines.append(f"\n  ... and {total - len(lines):,} more")
    return "".join(lines)


def some_of(items: Sequence[object], most: int = 30) -> str:
    """List the first items on one line."""
    return ", ".join(map(str, items[:most])) + f" and {len(items) - most:,} more" * (len(items) > most)


def suggestion(name: str, known: Iterable[str]) -> str:
    """Point a misspelled name to its closest match, and list what there is."""
    names = list(known)
    folded = {option.casefold(): option for option in names}
    close = difflib.get_close_matches(name.casefold(), folded, n=1)
    listing = ", ".join(map(repr, names[:30])) + (", ..." if len(names) > 30 else "")
    return (f"Did you mean {folded[close[0]]!r}? " if close else "") + f"There are: {listing or 'none'}."
