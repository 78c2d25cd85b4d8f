"""Check and draw images."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.images.assembler import Fetched, ImageAssembler
from lightning_data_kit.images.overview import size_figures
from lightning_data_kit.inspection import MOST_SAMPLES, Copies, Inspector, Look, Place, Survey, copies
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.inspector import glimpses_of
from lightning_data_kit.inspection.overview import MOST_EXAMPLES, by_name
from lightning_data_kit.inspection.parallel import SAMPLES_IN_A_JOB, in_workers
from lightning_data_kit.inspection.plain_samples import class_of, content_hash
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tiles.source import Tile, TileSource, owned_part
from lightning_data_kit.vision import drawing, likeness
from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.fields import STANDARD_SCHEMA
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.samples import as_array, is_image_sample
from lightning_data_kit.vision.thumbnails import EXAMPLE_SIDE, thumbnail


class ImageInspector(Inspector):
    """Finds copies by small sketches, and then reads each pair again to be sure."""

    noun, counts = "image", "Images"
    examples = MOST_EXAMPLES

    def assembler(self, split: str) -> Assembler:
        if isinstance(assembler := super().assembler(split), ImageAssembler):
            assembler.cache = assembler.mixing = None  # it is the files that are checked, each on its own
            assembler.field_caches = {}
        return assembler

    def ids(self, split: str) -> Ids:
        """Return a split's ids. Training's random windows would miss pixels, so its scenes are read on their grid."""
        source = self.source(split)
        return source.grid_ids() if split == "train" and isinstance(source, TileSource) else super().ids(split)

    def look(self, sample: Any) -> Look:
        tile, sample = (sample.job.extra, sample.sample) if isinstance(sample, Fetched) else (None, sample)
        counted = owned_part(sample, tile) if isinstance(tile, Tile) else sample
        return Look(likeness.sketches(self.rgb(sample)), self.classes_in(counted))

    def rgb(self, sample: Any) -> Image:
        """Return a sample's picture as uint8 RGB."""
        if not is_image_sample(sample):
            STANDARD_SCHEMA.validate(sample)  # which says what it lacks
        return as_rgb(sample["image"])

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        """Count the classes in a sample."""
        return class_of(sample)

    def picture(self, split: str, index: int) -> Image:
        """Read a sample's picture again."""
        return self.rgb(self.source(split)[index])

    def copies(self, known: Survey, held_out: Survey) -> Copies:
        if isinstance(self.source(known.split), TileSource):  # any two scenes may have plain sea, or no data
            known, held_out = _without_plain(known), _without_plain(held_out)
            if not (len(known.ids) and len(held_out.ids)):
                return Copies(known.ids[:0], known.ids[:0], np.zeros(0, bool))
        theirs, own = np.array(known.marks), np.array(held_out.marks)[:, 0]
        found = copies.nearest(np.concatenate(theirs), own, likeness.MOST_BITS)
        ids, originals = held_out.ids[found >= 0], known.ids[found[found >= 0] // 2]
        # Pages, or frames of a fixed camera, share their sketches, so the nearest need not be the one that is equal.
        near = np.union1d(originals, known.ids[copies.nearest(own, theirs[:, 0], likeness.MOST_BITS) >= 0])
        title = f"Comparing {held_out.split} with {known.split}"
        equal = copies.equal(
            np.array(self._each(content_hash, title, {known.split: near}), np.uint64),
            np.array(self._each(content_hash, title, {held_out.split: ids}), np.uint64),
        )
        same = equal >= 0
        originals[same], kept = near[equal[same]], same.copy()
        kept[~same] = self._each(likeness.are_alike, title, {held_out.split: ids[~same], known.split: originals[~same]})
        return Copies(ids[kept], originals[kept], same[kept])

    def place(self, split: str, index: int, boxes: NDArray | None = None) -> Place:
        """Name a sample, with a thumbnail that zooms on any xyxy boxes in the pixels of its `picture`."""
        return Place(super().place(split, index).text, [thumbnail(self.picture(split, index), boxes)])

    def notes(self, sample: Any) -> Mapping[str, Any]:
        size, sample = (sample.size, sample.sample) if isinstance(sample, Fetched) else (None, sample)
        return {"size": size or self.rgb(sample).shape[:2]}

    def example(self, split: str, index: int, label: Any) -> Place:
        return Place(describe(self.source(split), index), [self.example_picture(split, index, label)])

    def example_picture(self, split: str, index: int, label: Any) -> bytes:
        """Return a thumbnail of what a sample has of a class."""
        return thumbnail(self.picture(split, index), side=EXAMPLE_SIDE)

    def sections(self, surveys: list[Survey]) -> list[Section]:
        title = "Tile sizes" if isinstance(self.source(surveys[0].split), TileSource) else "Image sizes"
        return [Section(title, size_figures(by_name(glimpses_of(surveys))["size"]), self.sampling_note(surveys))]

    def draw(self, batch: Any) -> PIL.Image.Image:
        if not isinstance(batch, ImageBatch):
            return super().draw(batch)
        targets = batch.targets if isinstance(getattr(batch, "targets", None), Mapping) else {}
        images = batch.normalization.undo(batch.images[:MOST_SAMPLES].float())
        ignored, classes = batch.ignore_index, self.run.fitted().get("classes") or ()
        draw_targets = functools.partial(batch.draw_targets, classes=classes)
        page = drawing.sheet(images, captions(batch.names, targets.values()), draw_targets)
        for name, field in batch.schema.fields_in(batch.columns()).items():
            if field.is_drawn_apart:
                alone = functools.partial(draw_targets, alone=name)
                page = drawing.stacked(page, drawing.sheet(images, [name] * len(images), alone))
        if (masks := _masks(batch)) is None:
            return page
        names = {**dict(enumerate(classes)), ignored: f"ignored ({ignored})"}
        return drawing.with_legend(page, {it: names.get(it, str(it)) for it in np.unique(masks).tolist()}, ignored)

    def _each(self, function: Callable[..., Any], title: str, ids: dict[str, Ids]) -> list[Any]:
        """Call a function, in workers, with one picture of each of these splits at a time."""
        rows = np.column_stack(list(ids.values()))
        jobs = (rows[first : first + SAMPLES_IN_A_JOB].tolist() for first in range(0, len(rows), SAMPLES_IN_A_JOB))

        def work(job: list[list[int]]) -> list[Any]:
            return [function(*map(self.picture, ids, row)) for row in job]

        return list(in_workers(work, jobs, len(rows), title, self.module.num_workers)) if len(rows) else []


def as_rgb(pixels: Any) -> Image:
    """Return an image of any type and bands as uint8 RGB."""
    image = as_array(pixels)
    if image.dtype != np.uint8:
        image = np.nan_to_num(image[..., :3].astype(np.float32), posinf=0, neginf=0)  # missing values
        image = ((image - image.min()) * (255 / (np.ptp(image) or 1))).astype(np.uint8)
    return np.ascontiguousarray(image[..., :3] if image.shape[2] > 2 else image[..., [0, 0, 0]])


def captions(names: Sequence[str], fields: Iterable[Any]) -> list[str]:
    """Put beside each sample's name those fields of a batch that are one number for each."""
    labels = [field.tolist() for field in fields if isinstance(field, torch.Tensor) and field.shape == (len(names),)]
    return [" ".join([name, *(f"[{it:g}]" for it in own)]) for name, *own in zip(names, *labels, strict=True)]


def _without_plain(survey: Survey) -> Survey:
    kept = np.array(survey.marks).any(axis=(1, 2))
    return Survey(survey.split, survey.ids[kept], np.array(survey.marks)[kept])


def _masks(batch: Any) -> NDArray | None:
    targets = getattr(batch, "targets", None)
    masks = targets.get("mask") if isinstance(targets, Mapping) else getattr(batch, "masks", None)
    return masks[:MOST_SAMPLES].numpy(force=True) if isinstance(masks, torch.Tensor) and masks.ndim == 3 else None
