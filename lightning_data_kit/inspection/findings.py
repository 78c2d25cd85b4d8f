"""What a check has to say, as plain values."""

from dataclasses import dataclass, field
from itertools import pairwise
from typing import Literal, Self

import numpy as np
from numpy.typing import NDArray

Severity = Literal["error", "warning"]

MOST_PLACES = 12

_BINS = 12


@dataclass
class Place:
    """One case of a finding: the file or line, and JPEG thumbnails or texts of the samples that it is about."""

    text: str
    thumbnails: list[bytes] = field(default_factory=list, repr=False)
    excerpts: list[str] = field(default_factory=list, repr=False)


@dataclass
class Finding:
    """One kind of fault in one split.

    Attributes:
        kind: A name for programs, such as ``"empty_box"``.
        severity: An error is wrong for certain. A warning deserves a look.
        summary: What was found.
        advice: What to do.
        count: The number of cases.
        places: The first few of them.
        ids: All the samples that it is about.

    Example:
        >>> train, val = [(float(n), n % 2) for n in range(50)], [(7.0, 1), (99.0, 0)]
        >>> (finding,) = DatasetDataModule(train, val=val).check().findings
        >>> finding.kind, finding.split, finding.ids
        ('leak', 'val', [0])
    """

    kind: str
    severity: Severity
    split: str
    summary: str
    advice: str
    count: int = 1
    places: list[Place] = field(default_factory=list)
    ids: list[int] = field(default_factory=list, repr=False)


@dataclass
class Chart:
    """For each split, a count under each label."""

    title: str
    labels: list[str]
    counts: dict[str, list[int]]

    @classmethod
    def histogram(cls, title: str, values: dict[str, NDArray]) -> Self:
        """Count sizes, rounded down, in bins that grow by a constant factor."""
        least = min(int(some.min(initial=1 << 62)) for some in values.values())
        most = max(int(some.max(initial=0)) for some in values.values())
        edges = np.unique(np.geomspace(min(least, most) + 1, most + 2, _BINS + 1).round().astype(int)) - 1
        labels = [f"{a:,}" + f" to {b - 1:,}" * (b - 1 > a) for a, b in pairwise(edges.tolist())]
        return cls(title, labels, {split: np.histogram(some, edges)[0].tolist() for split, some in values.items()})
