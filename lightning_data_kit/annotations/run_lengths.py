"""The ways in which formats write masks as run lengths. All give runs as `Outlines` holds them."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.ragged import Ragged, offsets_of
from lightning_data_kit.vision.rasterizing import encode

MOST_PIXELS = 1 << 28
"""More than any image has that can be decoded."""

_OUT_OF_ORDER = 0.2  # the share of runs that start before the last one ends, above which starts must be gaps
_MUCH_BETTER = 1.5


def from_counts(counts: Sequence[int] | NDArray | str, pixels: int) -> NDArray[np.int64]:
    """Read COCO's lengths of background and object in turn, as a list or compressed to text."""
    lengths = _decompressed(counts) if isinstance(counts, str) else np.asarray(counts, np.int64)
    if not add_up_to(lengths, pixels):
        raise DataError(f"its RLE counts do not add up to the {pixels:,} pixels of the mask")
    runs = np.cumsum(lengths[: len(lengths) // 2 * 2]).reshape(-1, 2)
    return runs[runs[:, 1] > runs[:, 0]]


def add_up_to(lengths: NDArray[np.int64], pixels: int) -> bool:
    """Tell whether lengths cover a mask exactly. Each is checked first, since a sum of huge ones wraps around."""
    return bool(pixels <= MOST_PIXELS and ((lengths >= 0) & (lengths <= pixels)).all() and lengths.sum() == pixels)


def _decompressed(text: str) -> NDArray[np.int64]:
    """A number is groups of five bits, lowest first, with a sign. From the fourth on, each adds to the last but one."""
    groups = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(groups & 32 == 0)
    if not len(ends):
        return ends
    numbers = Ragged(groups[: ends[-1] + 1], np.append(0, ends + 1))
    shifts = 5 * (np.arange(len(numbers.values)) - numbers.repeated(numbers.offsets[:-1]))
    values = np.add.reduceat((numbers.values & 31) << shifts, numbers.offsets[:-1])
    values -= (groups[ends] & 16) << (shifts[ends] + 1)
    values[1::2], values[2::2] = np.cumsum(values[1::2]), np.cumsum(values[2::2])
    return values


def from_window(window: NDArray, left: int, top: int, height: int, width: int) -> NDArray[np.int64]:
    """Return the runs of a small mask that lies at some place in an image."""
    if height * width > MOST_PIXELS:
        raise DataError(f"its image has over {MOST_PIXELS:,} pixels")
    window = window[max(-top, 0) : max(height - top, 0), max(-left, 0) : max(width - left, 0)]
    left, top = max(left, 0), max(top, 0)
    columns = np.zeros((height, window.shape[1]), bool)
    columns[top : top + len(window)] = window
    return encode(columns) + left * height


def from_starts(pairs: Ragged) -> tuple[Ragged, bool]:
    """Read Kaggle's (start, length) pairs, and tell whether they are relative: each start a gap after the last run."""
    starts, lengths = pairs.values.T
    is_later = np.arange(len(starts)) > pairs.repeated(pairs.offsets[:-1])
    goes_back = is_later & (starts < np.roll(starts + lengths, 1))
    if is_relative := bool(goes_back.sum() > _OUT_OF_ORDER * is_later.sum()):
        totals = offsets_of(starts + lengths)
        starts = totals[1:] - lengths - pairs.repeated(totals[pairs.offsets[:-1]])
    elif starts.all():  # counted from 1, unless one shows otherwise
        starts = starts - 1
    return Ragged(np.column_stack([starts, starts + lengths]), pairs.offsets), is_relative


def go_along_rows(runs: Ragged, sizes: NDArray) -> bool:
    """Tell whether runs make connected shapes only if they count along rows. In square images nothing shows it."""
    bases = runs.repeated(offsets_of(2 * sizes.prod(axis=1, dtype=np.int64))[:-1])
    edges = np.sort((runs.values + bases[:, None]).ravel())
    middles = bases + runs.values.sum(axis=1) // 2
    down, along = ((np.searchsorted(edges, middles + runs.repeated(side), "right") % 2).sum() for side in sizes.T)
    return bool(along > _MUCH_BETTER * down + 2)


def to_counts(runs: NDArray, pixels: int) -> str:
    """Write runs that are in order, and do not touch, as COCO's compressed lengths."""
    lengths = np.diff(runs.ravel(), prepend=0, append=pixels)
    lengths = lengths[:-1] if len(runs) and not lengths[-1] else lengths
    values = np.concatenate([lengths[:3], lengths[3:] - lengths[1:-2]])[:, None]
    shifts = 5 * np.arange(7)
    goes_on = np.where(values < 0, ~values, values) >> (shifts + 4) > 0
    groups = (values >> shifts & 31 | 32 * goes_on) + 48
    return groups[shifts <= 5 * goes_on.sum(axis=1, keepdims=True)].astype(np.uint8).tobytes().decode()
