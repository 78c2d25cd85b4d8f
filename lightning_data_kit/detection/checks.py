"""Check and draw boxes."""

from collections import Counter
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.images.checks import ImageInspector
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.inspection import Chart, Place, Survey, counted
from lightning_data_kit.vision import drawing

TINY = 2
"""A box with a side of fewer pixels, at the size that the model sees, is tiny."""


class BoxInspector(ImageInspector):
    """Checks and draws images with boxes."""

    counts = "Boxes"

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        return Counter(np.asarray(sample.get("labels", ())).tolist())

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        classes = list(enumerate(self.run.fitted()["classes"] or ()))[self.module.background :]
        by_name = not found or isinstance(next(iter(found)), str)
        return {name if by_name else number: name for number, name in classes} or super().class_names(found)

    def examine(self, surveys: list[Survey]) -> None:
        sources = [(survey, self.source(survey.split)) for survey in surveys]
        sizes = {it.split: self._examine_boxes(it, source) for it, source in sources if isinstance(source, BoxSource)}
        if any(map(len, sizes.values())):
            self.report.histograms.append(Chart.histogram("Boxes by the root of their area, in file pixels", sizes))

    def _examine_boxes(self, survey: Survey, source: BoxSource) -> NDArray:
        """Report a split's bad boxes, and return the sizes of all its boxes."""
        split, written = survey.split, source.provenance
        images = np.repeat(np.arange(len(source)), np.diff(source.offsets))
        own, sides = np.isin(images, survey.ids), source.boxes[:, 2:] - source.boxes[:, :2]

        def place(image: int, row: int | None, box: NDArray | None = None) -> Place:
            name = source.names[image]
            text = f"{written.where(row)} ({name})" if written and row is not None else name
            return Place(text, [drawing.thumbnail(self.picture(split, image), box)])

        def warn(kind: str, picked: NDArray[np.bool_], fault: str, advice: str) -> None:
            boxes = np.flatnonzero(own & picked)
            places = (place(images[box], written and written.rows[box], source.boxes[box]) for box in boxes.tolist())
            self.add(kind, "warning", split, f"{counted(len(boxes), 'box')} {fault}", advice, images[boxes], places)

        if written:
            rows, holders = written.empty[np.isin(written.empty[:, 1], survey.ids)].T
            summary = f"{counted(len(rows), 'box')} with no area"
            advice = "The loader drops these. Fix or remove them."
            self.add("empty_box", "error", split, summary, advice, holders, map(place, holders, rows))
        again = pd.DataFrame(np.column_stack([images, source.codes, source.boxes.round()])).duplicated().to_numpy()
        warn("duplicate_box", again, "given again, with the same class and place", "Remove the repeats.")
        canvas = cast(ImageKind, self.run.kind).canvas() if self.module.resize == "letterbox" else None
        zoom = 1 if canvas is None else (canvas / source.sizes).min(axis=1).clip(max=1)[images]
        fault = f"under {TINY} pixels wide or high{' at image_size' if canvas else ''}"
        advice = "Remove those that are slips of the mouse. For real objects, raise image_size."
        warn("tiny_box", sides.min(axis=1) * zoom < TINY, fault, advice)
        return np.sqrt(sides[own].prod(axis=1))
