"""Check a stream."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lightning_data_kit.engine.run import Run
from lightning_data_kit.generic.checks import SampleInspector, image_in
from lightning_data_kit.images import quality
from lightning_data_kit.images.checks import as_rgb
from lightning_data_kit.images.thumbnails import EXAMPLE_SIDE, thumbnail
from lightning_data_kit.inspection import Look, Place, Survey
from lightning_data_kit.inspection.overview import CANDIDATES, MOST_GALLERIES, Glimpse, shortened
from lightning_data_kit.inspection.pictures import brief
from lightning_data_kit.messages import progress


class StreamInspector(SampleInspector):
    """Reads each split of a stream once, and finds exact copies."""

    has_groups, remedy = False, "Filter one of each pair out of the stream, or remove it from the files."

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._examples: dict[tuple[str, int], Place] = {}
        self._qualities: dict[str, dict[int, Any]] = defaultdict(dict)

    def survey(self, split: str) -> Survey:
        samples = progress(self.module.datapipe(split), f"Reading {split}")
        first, seen = Glimpse(), Counter[Any]()

        def look(index: int, sample: Any) -> tuple[int, Look]:
            """Keep the first samples of each class as they go by, since none can be read again."""
            own = self.look(sample)._replace(notes=self.notes(sample))
            label = next(iter(own.classes), None)
            if seen[label] < CANDIDATES and (label in seen or len(seen) < MOST_GALLERIES):
                seen[label] += 1
                first.add(index, own.classes)
                self._examples[split, index] = self._shown(split, index, sample)
            return index, own

        survey = self.gathered(split, (look(index, sample) for index, sample in enumerate(samples)))
        survey.glimpse.examples = first.examples
        return survey

    def example(self, split: str, index: int, label: Any) -> Place:
        return self._examples[split, index]

    def place(self, split: str, index: int) -> Place:
        return Place(f"sample {index} of {split}")

    def typicality(self, survey: Survey) -> NDArray:
        scores = super().typicality(survey)
        if kept := self._qualities[survey.split]:
            scores[list(kept)] = quality.typicality(np.array(list(kept.values()), quality.QUALITY))
        return scores

    def _shown(self, split: str, index: int, sample: Any) -> Place:
        if (image := image_in(sample)) is None:
            return Place(shortened(brief(sample)))
        self._qualities[split][index] = quality.measured(small := quality.halved(as_rgb(image)))
        return Place("", [thumbnail(small, side=EXAMPLE_SIDE)])
