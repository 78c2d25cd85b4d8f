"""Check and draw boxes, and the shapes that go with them."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any, cast

import cv2
import numpy as np
import pandas as pd
import PIL.Image
from numpy.typing import NDArray

from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.detection import overlaps
from lightning_data_kit.detection.batch import DetectionBatch
from lightning_data_kit.detection.overview import box_figures
from lightning_data_kit.detection.previews import detections_sheet
from lightning_data_kit.engine.parts.layout import layout_of
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.images.assembler import Fetched
from lightning_data_kit.images.checks import ImageInspector, as_rgb
from lightning_data_kit.images.kind import ImageKind
from lightning_data_kit.images.thumbnails import EXAMPLE_SIDE, YELLOW, thumbnail, view_of
from lightning_data_kit.inspection import Chart, Place, Survey
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.models import output_of
from lightning_data_kit.inspection.overview import by_name
from lightning_data_kit.inspection.surveys import glimpses_of
from lightning_data_kit.tiles.sampling import centers_in
from lightning_data_kit.tiles.source import TileSource
from lightning_data_kit.tiles.windows import Window
from lightning_data_kit.vision.ragged import Ragged

TINY = 2
"""A box with a side of fewer pixels, at the size that the model sees, is tiny."""
_MASK_SLACK = 0.25  # how far a mask's edge may be from its box's, as a share of the box's side, plus two pixels
_KEYPOINT_SLACK = 0.5


class BoxInspector(ImageInspector):
    """Checks and draws images with boxes."""

    counts = "Boxes"

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        return Counter(np.asarray(sample.get("labels", ())).tolist())

    def class_names(self, found: Counter[Any]) -> Mapping[Any, Any]:
        classes = list(enumerate(self.run.fitted()["classes"] or ()))[self.module.background :]
        by_name = not found or isinstance(next(iter(found)), str)
        return {name if by_name else number: name for number, name in classes} or super().class_names(found)

    def notes(self, sample: Any) -> Mapping[str, Any]:
        own = sample.sample if isinstance(sample, Fetched) else sample
        notes, boxes = super().notes(sample), np.asarray(own.get("boxes", ()), np.float32)
        boxes = boxes if boxes.shape[1:] == (4,) else np.empty((0, 4), np.float32)  # the transforms will refuse others
        boxes = boxes[own["owned"]] if "owned" in own else boxes
        return {**notes, "boxes": boxes / np.array(notes["size"][::-1] * 2, np.float32)}

    def example_picture(self, split: str, index: int, label: Any) -> bytes:
        sample, classes = self.source(split)[index], self.run.fitted()["classes"]
        labels = np.asarray(sample.get("labels", ())).tolist()
        name = classes[label] if classes and isinstance(label, int) else label
        rows = [row for row, own in enumerate(labels) if own in (label, name)]
        image = self.rgb(sample)
        box = _clearest(np.asarray(sample["boxes"])[rows], *image.shape[:2]) if rows else None
        return thumbnail(image, box, EXAMPLE_SIDE, [YELLOW])

    def sections(self, surveys: list[Survey]) -> list[Section]:
        notes = by_name(glimpses_of(surveys))
        boxes = Section("Boxes", box_figures(notes["boxes"], notes["size"]), self.sampling_note(surveys))
        return [*super().sections(surveys), boxes]

    def compare(self, batch: Any, predictions: Any, min_score: float) -> PIL.Image.Image:
        if not isinstance(batch, DetectionBatch):
            return super().compare(batch, predictions, min_score)
        return detections_sheet(batch, output_of(predictions, batch), self.run.fitted()["classes"] or (), min_score)

    def examine(self, surveys: list[Survey]) -> None:
        super().examine(surveys)
        kind = cast(ImageKind, self.run.kind)
        sources = [(survey, kind.whole(self.run.splits[survey.split]).source) for survey in surveys]
        sizes = {it.split: np.concatenate(found) for it, own in sources if (found := self._examine_parts(it, own))}
        if any(map(len, sizes.values())):
            self.report.histograms.append(Chart.histogram("Boxes by the root of their area, in file pixels", sizes))

    def _around(self, tiled: TileSource, scene: int, boxes: NDArray) -> bytes:
        """Return a thumbnail of some boxes in a scene, of which only their surroundings are read."""
        left, top, right, bottom = view_of(boxes.reshape(-1, 4), *tiled.scenes.size(scene))
        pixels = tiled.scenes.pixels(scene, Window.between(top, left, bottom, right))
        return thumbnail(as_rgb(pixels.image), boxes - np.array([left, top, left, top]))

    def _examine_parts(self, survey: Survey, source: Any) -> list[NDArray]:
        layout = layout_of(source)
        each = zip(layout.sources, layout.edges, strict=False) if layout else [(source, 0)]
        return [self._examine_boxes(survey, own, start) for own, start in each if isinstance(own, BoxSource)]

    def _examine_boxes(self, survey: Survey, source: BoxSource, start: int) -> NDArray:
        """Report a split's bad boxes in a source whose ids begin at ``start``, and return the sizes of them all."""
        split, written = survey.split, source.provenance
        images = np.repeat(np.arange(len(source)), np.diff(source.offsets))
        tiled, sides = self.source(split), source.boxes[:, 2:] - source.boxes[:, :2]
        if is_tiled := isinstance(tiled, TileSource):
            ids, own = np.unique(tiled.scenes_of(survey.ids)), np.zeros(len(images), bool)
            for scene, window in tiled.regions_of(survey.ids):
                boxes = slice(*source.offsets[scene : scene + 2])
                own[boxes] |= centers_in(source.boxes[boxes], window)
        else:
            ids, own = survey.ids - start, np.isin(images + start, survey.ids)

        def place(image: int, row: int | None, box: NDArray | None = None) -> Place:
            name = source.names[image]
            text = f"{written.where(row)} ({name})" if written and row is not None else name
            if is_tiled:
                return Place(text, [] if box is None else [self._around(tiled, image, box)])
            return Place(text, self.place(split, start + image, box).thumbnails)

        def warn(kind: str, picked: NDArray[np.bool_], fault: str, advice: str) -> None:
            boxes = np.flatnonzero(own & picked)
            places = (place(images[box], written and written.rows[box], source.boxes[box]) for box in boxes.tolist())
            summary = f"{counted(len(boxes), 'box')} {fault}"
            self.add(kind, "warning", split, summary, advice, start + images[boxes], places)

        def both(pair: NDArray) -> Place:
            first = place(images[pair[0]], written and written.rows[pair[0]], source.boxes[pair])
            label, other = source.classes[source.codes[pair]].tolist()
            where = f" of {written.where(written.rows[pair[1]])}" if written else ""
            return Place(f"{first.text}: {label!r} on {other!r}{where}", first.thumbnails)

        def warn_of_pairs(kind: str, pairs: NDArray, fault: str, advice: str) -> None:
            summary = f"{counted(len(pairs), 'box')} {fault}"
            self.add(kind, "warning", split, summary, advice, start + images[pairs[:, 0]], map(both, pairs))

        if written:
            rows, holders = written.empty[np.isin(written.empty[:, 1], ids)].T
            summary = f"{counted(len(rows), 'box')} with no area"
            advice = "The loader drops these. Fix or remove them."
            self.add("empty_box", "error", split, summary, advice, start + holders, map(place, holders, rows))
        again = pd.DataFrame(np.column_stack([images, source.codes, source.boxes.round()])).duplicated().to_numpy()
        warn("duplicate_box", again, "repeated with the same class and corners", "Remove the repeats.")
        pairs = overlaps.twins(source, images, own & ~again)
        is_one_class = source.codes[pairs[:, 0]] == source.codes[pairs[:, 1]]
        advice = "Remove one of each pair, unless they are two objects."
        warn_of_pairs("near_duplicate_box", pairs[is_one_class], "nearly on top of another of the same class", advice)
        conflicts = pairs[~is_one_class][~overlaps.by_design(source.codes, pairs[~is_one_class])]
        advice = "If they are one object, decide which class it has."
        warn_of_pairs("conflicting_box", conflicts, "on top of one of another class", advice)
        canvas = cast(ImageKind, self.run.kind).canvas() if self.module.resize == "letterbox" else None
        sizes = np.broadcast_to(tiled.tiles.shape, source.sizes.shape) if is_tiled else source.sizes
        zoom = 1 if canvas is None else (canvas / sizes).min(axis=1).clip(max=1)[images]
        fault = f"under {TINY} pixels wide or high{' at image_size' if canvas else ''}"
        advice = "Remove those that are labeling mistakes. For real objects, raise image_size."
        warn("tiny_box", sides.min(axis=1) * zoom < TINY, fault, advice)
        for finding in _shape_faults(source, images, zoom / self.module.mask_stride):
            warn(*finding)
        return np.sqrt(sides[own].prod(axis=1))


def _clearest(boxes: NDArray, height: int, width: int) -> NDArray:
    """Return the largest box that the image's edge does not cut, or else the largest."""
    is_whole = (boxes[:, :2] > 1).all(axis=1) & (boxes[:, 2:] < (width - 1, height - 1)).all(axis=1)
    return np.asarray(boxes[np.lexsort(((boxes[:, 2:] - boxes[:, :2]).prod(axis=1), is_whole))[-1]])


def _shape_faults(source: BoxSource, images: NDArray, zoom: Any) -> Iterator[tuple[str, NDArray[np.bool_], str, str]]:
    """Yield each kind of fault, the objects that have it, and its wording. ``zoom`` is the scale of a batch's masks."""
    boxes, masks, points = source.boxes, source.shapes.masks, source.shapes.keypoints
    sides = np.tile(boxes[:, 2:] - boxes[:, :2], 2)
    if masks is not None:
        bounds = masks.bounds(source.sizes[images, 0]).clip(0, np.tile(source.sizes[images, ::-1], 2))
        has_pixels = (masks.polygons.lengths > 0) | (_run_areas(masks.runs) > 0)
        is_stray = (np.abs(bounds - boxes) > _MASK_SLACK * sides + 2).any(axis=1)
        advice = "Check that masks and boxes are in the same order and units."
        yield "stray_mask", is_stray & has_pixels, "with a mask that is far from filling it, or far outside it", advice
        fault = "with a mask of less than a pixel at image_size and mask_stride"
        advice = "Such a mask may be empty in a batch. Remove labeling mistakes. For real objects, lower mask_stride."
        yield "empty_mask", (_polygon_areas(masks.polygons) + _run_areas(masks.runs)) * zoom**2 < 1, fault, advice
    if points is not None:
        reach = (boxes + (_KEYPOINT_SLACK * sides + 2) * (-1, -1, 1, 1))[:, None]
        is_far = ((points[..., :2] < reach[..., :2]) | (points[..., :2] > reach[..., 2:])).any(axis=2)
        advice = "Check that they belong to that object, and are x, y and visibility in the units of the boxes."
        yield "stray_keypoints", (is_far & (points[..., 2] == 2)).any(axis=1), "with visible keypoints far away", advice


def _run_areas(runs: Ragged) -> NDArray:
    return Ragged(runs.values[:, 1] - runs.values[:, 0], runs.offsets).reduced(np.add, 0)


def _polygon_areas(objects: Ragged) -> NDArray:
    areas = np.array([cv2.contourArea(points) if len(points) else 0 for points in objects.values], float)
    return Ragged(areas, objects.offsets).reduced(np.add, 0)
