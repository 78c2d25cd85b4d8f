"""What a check keeps of each sample and of each split."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from numpy.typing import NDArray

from lightning_data_kit.inspection.overview import Glimpse
from lightning_data_kit.order.orders import Ids


class Look(NamedTuple):
    """What is kept of a sample."""

    mark: Any  # what its copies are found by, or None
    classes: Mapping[Any, int]
    notes: Mapping[str, Any] | None = None  # for the overview
    label: int | None = None  # a hash of its label, if its classes do not tell that


@dataclass
class Survey:
    """What is kept of the samples of a split that could be read."""

    split: str
    ids: Ids
    marks: Any = None
    classes: Counter[Any] = field(default_factory=Counter)
    glimpse: Glimpse = field(default_factory=Glimpse)
    labels: NDArray | None = None  # a number for each sample's label, or 0 for none


def glimpses_of(surveys: list[Survey]) -> dict[str, Glimpse]:
    """Return what the overview has of each split."""
    return {survey.split: survey.glimpse for survey in surveys}
