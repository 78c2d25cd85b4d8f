"""Check a stream."""

from collections import Counter
from typing import Any

from lightning_data_kit.engine.run import Run
from lightning_data_kit.generic.checks import SampleInspector, image_in
from lightning_data_kit.images.checks import as_rgb
from lightning_data_kit.inspection import Look, Place, Survey
from lightning_data_kit.inspection.overview import MOST_GALLERIES, Glimpse, shortened
from lightning_data_kit.inspection.pictures import brief
from lightning_data_kit.messages import progress
from lightning_data_kit.vision.thumbnails import EXAMPLE_SIDE, thumbnail


class StreamInspector(SampleInspector):
    """Reads each split of a stream once, and finds exact copies."""

    has_groups = False

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._examples: dict[tuple[str, int], Place] = {}

    def survey(self, split: str) -> Survey:
        samples = progress(self.module.datapipe(split), f"Reading {split}")
        first, seen = Glimpse(), Counter[Any]()

        def look(index: int, sample: Any) -> tuple[int, Look]:
            """Keep the first samples of each class as they go by, since none can be read again."""
            own = self.look(sample)._replace(notes=self.notes(sample))
            label = next(iter(own.classes), None)
            if seen[label] < self.examples and (label in seen or len(seen) < MOST_GALLERIES):
                seen[label] += 1
                first.add(index, own.classes)
                self._examples[split, index] = _shown(sample)
            return index, own

        survey = self.gathered(split, (look(index, sample) for index, sample in enumerate(samples)))
        survey.glimpse.examples = first.examples
        return survey

    def example(self, split: str, index: int, label: Any) -> Place:
        return self._examples[split, index]

    def place(self, split: str, index: int) -> Place:
        return Place(f"sample {index} of {split}")


def _shown(sample: Any) -> Place:
    if (image := image_in(sample)) is None:
        return Place(shortened(brief(sample)))
    return Place("", [thumbnail(as_rgb(image), side=EXAMPLE_SIDE)])
