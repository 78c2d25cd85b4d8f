"""Check and draw labeled images."""

from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image

from lightning_data_kit.classification.batch import ClassificationBatch, ViewsBatch
from lightning_data_kit.classification.previews import labels_sheet, spelled
from lightning_data_kit.classification.views import ViewsAssembler
from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.images.assembler import Fetched
from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.inspection import MOST_SAMPLES, Survey
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.models import output_of
from lightning_data_kit.inspection.overview import by_name, distribution
from lightning_data_kit.inspection.surveys import glimpses_of
from lightning_data_kit.vision import drawing

_IMAGES_WITH_VIEWS, _MOST_TARGETS = 4, 24


class ClassInspector(ImageInspector):
    """Counts the classes by name, and writes them below the pictures."""

    def assembler(self, split: str) -> Assembler:
        if isinstance(assembler := super().assembler(split), ViewsAssembler):
            assembler.reader.cache = None  # it is the files that are checked
        return assembler

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        label = sample.get("label")
        return dict.fromkeys(label if isinstance(label, list) else [label] * isinstance(label, str), 1)

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        return {name: name for name in self.run.fitted()["classes"] or ()} if found else {}

    def notes(self, sample: Any) -> Mapping[str, Any]:
        label = (sample.sample if isinstance(sample, Fetched) else sample).get("label")
        values = np.ravel(label)[:_MOST_TARGETS] if np.asarray(label).dtype.kind == "f" else ()
        return {**super().notes(sample), **{f"target {place}": value for place, value in enumerate(values)}}

    def sections(self, surveys: list[Survey]) -> list[Section]:
        notes, columns = by_name(glimpses_of(surveys)), self.run.fitted()["columns"] or ()
        found = ((name, notes.get(f"target {place}")) for place, name in enumerate(columns))
        return [Section("Targets", [distribution(name, own) for name, own in found if own]), *super().sections(surveys)]

    def draw(self, batch: Any) -> PIL.Image.Image:
        if isinstance(batch, ViewsBatch):
            sheets = [self._sheet(batch.view(number), _IMAGES_WITH_VIEWS) for number in range(len(batch.images))]
            page = sheets[0]
            for sheet in sheets[1:]:
                page = drawing.stacked(page, sheet)
            return page
        return self._sheet(batch, MOST_SAMPLES) if isinstance(batch, ClassificationBatch) else super().draw(batch)

    def compare(self, batch: Any, predictions: Any, min_score: float) -> PIL.Image.Image:
        if not isinstance(batch, ClassificationBatch):
            return super().compare(batch, predictions, min_score)
        return labels_sheet(batch, output_of(predictions, batch), self.run.fitted(), min_score)

    def _sheet(self, batch: ClassificationBatch, most: int) -> PIL.Image.Image:
        classes, captions = self.run.fitted()["classes"], batch.names[:most]
        if batch.labels is not None:
            captions = [f"{name} [{spelled(own, classes)}]" for name, own in zip(captions, batch.labels, strict=False)]
        return drawing.sheet(batch.normalization.undo(batch.images[:most].float()), captions)
