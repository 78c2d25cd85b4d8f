"""Refuse files that are named as several splits, since training would take in the test set."""

import posixpath
import re
from collections.abc import Collection, Sequence

from lightning_data_kit.errors import DataError
from lightning_data_kit.storage.files import Location

_SPLIT_WORD = re.compile(r"(?<![a-z=])(train|val|dev|test)(?:ing|id|idation)?(?![a-z])", re.IGNORECASE)


def refuse_mixed_files(origin: object, paths: Sequence[str]) -> None:
    """Refuse the files that a pattern or a dataset gathers, if their paths differ by naming splits."""
    root = posixpath.dirname(posixpath.commonprefix(paths))
    if splits := _mixed_splits([path[len(root) :].lstrip("/").partition("?")[0] for path in paths]):
        raise DataError(
            f"{origin} takes in several splits: {', '.join(splits.values())}. Pass the files to train on as the data, "
            "and the others as val= and test=. To join them on purpose, pass a list of them."
        )


def _mixed_splits(names: Collection[str]) -> dict[str, str]:
    """Return a name for each split, if the names are those of a training split and of others."""
    marked = [(match[1].lower(), name) for name in sorted(names) if (match := _SPLIT_WORD.search(name))]
    splits = dict(marked)
    return splits if "train" in splits and len(splits) > 1 and 2 * len(marked) >= len(names) else {}


def refuse_mixed_splits(folder: Location, names: Collection[str]) -> None:
    """Refuse a dataset's top folder, given the names in it, because training would take in its test set."""
    if splits := _mixed_splits(names):
        raise DataError(
            f"{folder} holds several splits: {', '.join(splits.values())}. Pass the one to train on, as in "
            f"'{folder.at(folder.path(splits['train']))}', as the data, and the others as val= and test=."
        )
