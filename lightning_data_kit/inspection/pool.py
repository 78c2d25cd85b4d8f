"""The samples of all splits in one line, whose order does not depend on how the data was cut."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.inspection.copies import Places
from lightning_data_kit.inspection.surveys import Survey
from lightning_data_kit.order.orders import Ids


class Pool:
    """Copies are looked for in this line, so a check finds the same ones after the data has been cut anew.

    Args:
        surveys: Each split's.
        is_separate: Tells a split that is data of its own from one that is cut from the training data.

    Attributes:
        ids: Each sample's id in its source.
        owners: Which of the surveys each sample is from.
        origins: Which source each is from: 0 for the training data.
    """

    def __init__(self, surveys: Sequence[Survey], is_separate: Callable[[str], bool]) -> None:
        self.surveys = surveys
        owners = np.repeat(np.arange(len(surveys), dtype=np.int8), [len(survey.ids) for survey in surveys])
        origins = np.array([(at + 1) * is_separate(survey.split) for at, survey in enumerate(surveys)], np.int8)[owners]
        ids = np.concatenate([survey.ids for survey in surveys])
        self._order = np.lexsort((ids, origins))
        self.ids, self.owners, self.origins = ids[self._order], owners[self._order], origins[self._order]

    def __len__(self) -> int:
        return len(self.ids)

    def gathered(self, values_of: Callable[[Survey], Any]) -> NDArray:
        """Line up the values that each survey has for its samples."""
        return np.concatenate([np.asarray(values_of(survey)) for survey in self.surveys])[self._order]

    def sources(self) -> Iterator[tuple[str, Ids]]:
        """Yield, in order, the ids from each source, after a split that it is the source of."""
        starts = np.flatnonzero(np.diff(self.origins, prepend=-1))
        for start, ids in zip(starts.tolist(), np.split(self.ids, starts[1:]), strict=True):
            yield self.sample(start)[0], ids

    def sample(self, place: int) -> tuple[str, int]:
        """Return the split and the id at a place."""
        return self.surveys[self.owners[place]].split, int(self.ids[place])

    def places(self, survey: Survey, ids: Ids) -> Places:
        """Return where some of a survey's samples are."""
        own = np.flatnonzero(self.owners == [it.split for it in self.surveys].index(survey.split))
        return own[self.ids[own].searchsorted(ids)]
