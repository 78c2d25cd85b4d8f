"""Which ids of a source belong to which part, and the source that is several others end to end."""

import bisect
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.engine.loading.devices import to_device
from lightning_data_kit.engine.selection import sources
from lightning_data_kit.engine.selection.sources import Source, Split
from lightning_data_kit.errors import DataError
from lightning_data_kit.order.hashing import digest, hash_names
from lightning_data_kit.order.orders import listed
from lightning_data_kit.order.splits import Labels


class Piece(NamedTuple):
    """What was read of a part: its data, or the validation split that the data declares."""

    part: int
    name: str
    source: Any
    is_validation: bool = False

    @property
    def title(self) -> str:
        """Its name, which tells a part's validation split from the rest of it."""
        return self.name + " (validation)" * self.is_validation


class Layout:
    """The pieces of a source, whose ids run on from each to the next. A source of parts has it as ``part_layout``."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = list(pieces)
        self.sources = [piece.source for piece in pieces]
        self.edges: list[int] = np.cumsum([0, *map(len, self.sources)]).tolist()

    def located(self, index: int) -> tuple[Piece, int]:
        """Return a sample's piece, and its id there."""
        if not 0 <= index < self.edges[-1]:
            raise IndexError(index)
        place = bisect.bisect_right(self.edges, index) - 1
        return self.pieces[place], index - self.edges[place]

    def parts_of(self, ids: torch.Tensor) -> torch.Tensor:
        """Return the number of each sample's part, on the device of the ids."""
        later = zip(self.pieces[1:], self.edges[1:], strict=False)
        starts = torch.tensor([start for piece, start in later if not piece.is_validation], dtype=torch.int64)
        return torch.bucketize(ids.contiguous(), to_device(starts, ids.device), right=True)


def layout_of(source: Any) -> Layout | None:
    """Return the layout of a source that was given as parts."""
    return layout if isinstance(layout := getattr(source, "part_layout", None), Layout) else None


def members(source: Any) -> list[Any]:
    """Return the sources that a `Joined` one reads, or else the source itself."""
    return source.part_layout.sources if isinstance(source, Joined) else [source]


def divided(subset: Split) -> Iterator[Split]:
    """Yield a split's samples in each of its source's `members`, by their ids there."""
    if not isinstance(subset.source, Joined):
        yield subset
        return
    layout, ids = subset.source.part_layout, listed(subset.ids)
    for source, start, stop in zip(layout.sources, layout.edges, layout.edges[1:], strict=False):
        if len(own := ids[(start <= ids) & (ids < stop)]):
            yield Split(source, own - start)


class _Names(Sequence[str]):
    def __init__(self, layout: Layout) -> None:
        self._layout = layout

    def __len__(self) -> int:
        return self._layout.edges[-1]

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[at] for at in range(*index.indices(len(self)))]
        piece, own = self._layout.located(int(index))
        names = sources.names_of(piece.source)
        return f"{piece.name}: {own if names is None else names[own]}"


class Joined:
    """The samples of several sources, end to end. Each is named after its part."""

    def __init__(self, layout: Layout) -> None:
        self.part_layout, self.names = layout, _Names(layout)

    def __len__(self) -> int:
        return self.part_layout.edges[-1]

    def __getitem__(self, index: int) -> Any:
        piece, own = self.part_layout.located(index)
        return piece.source[own]

    @functools.cached_property
    def fingerprint(self) -> str:
        """Changes with any member, and with their order."""
        return joint_fingerprint(self.part_layout.sources)

    @property
    def labels(self) -> Labels | None:
        """The classes in each sample, if all members have labels."""
        layout = self.part_layout
        try:
            found = [sources.labels_of(source, True, "") for source in layout.sources]
        except DataError:
            return None
        samples = [own.samples + start for own, start in zip(found, layout.edges, strict=False)]
        return Labels(np.concatenate(samples), np.concatenate([own.classes for own in found]))


def joint_fingerprint(each: Sequence[Source]) -> str:
    """Fingerprint some sources in their order."""
    return digest(hash_names([sources.fingerprint(source) for source in each]))
