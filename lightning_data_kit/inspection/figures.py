"""The overview as plain values. Each kind of data fills them, and `markup` draws them."""

from dataclasses import dataclass, field

from lightning_data_kit.inspection.findings import Place


@dataclass
class Bars:
    """For each split, a count under each label. Shares are of ``totals``, or else of the counts' sums."""

    title: str
    labels: list[str]
    counts: dict[str, list[int]]
    note: str = ""
    totals: dict[str, int] | None = None


@dataclass
class Histogram:
    """For each split, a count in each bin. ``ticks`` are evenly spaced from the first edge to the last."""

    title: str
    ticks: list[str]
    counts: dict[str, list[int]]
    note: str = ""


@dataclass
class Heatmap:
    """Counts in a grid, from the top row down, and the names of each axis's ends."""

    title: str
    counts: list[list[int]]
    across: tuple[str, str]
    down: tuple[str, str]
    note: str = ""


@dataclass
class Lines:
    """For each split, a value or NaN at each of the same steps."""

    title: str
    ticks: list[str]
    values: dict[str, list[float]]
    note: str = ""


@dataclass
class Gallery:
    """Some samples: each a thumbnail with its name, or else a text."""

    title: str
    samples: list[Place]
    note: str = ""


Figure = Bars | Histogram | Heatmap | Lines | Gallery


@dataclass
class Section:
    """Panels under a heading. The note says what they leave out."""

    title: str
    figures: list[Figure] = field(default_factory=list)
    note: str = ""
