"""Check and draw images."""

import functools
from collections.abc import Mapping
from typing import Any

import numpy as np
import PIL.Image
from numpy.typing import NDArray

from lightning_data_kit.engine.loading.assembler import Assembler
from lightning_data_kit.engine.selection.sources import describe
from lightning_data_kit.engine.wording import counted
from lightning_data_kit.images import likeness, quality
from lightning_data_kit.images.assembler import Fetched, ImageAssembler
from lightning_data_kit.images.overview import size_figures
from lightning_data_kit.images.previews import batch_sheet
from lightning_data_kit.images.thumbnails import EXAMPLE_SIDE, thumbnail
from lightning_data_kit.inspection import Inspector, Links, Look, Place, Pool, Survey, copies
from lightning_data_kit.inspection.figures import Section
from lightning_data_kit.inspection.overview import MOST_EXAMPLES, by_name
from lightning_data_kit.inspection.parallel import in_workers
from lightning_data_kit.inspection.plain_samples import class_of, content_hash
from lightning_data_kit.inspection.surveys import glimpses_of
from lightning_data_kit.order.orders import Ids
from lightning_data_kit.tiles.source import Tile, TileSource, owned_part
from lightning_data_kit.vision.batch import ImageBatch
from lightning_data_kit.vision.fields import STANDARD_SCHEMA
from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.samples import as_array, is_image_sample

_MARK = np.dtype([("miniature", "u1", likeness.MINIATURE), ("quality", quality.QUALITY)])
_ENOUGH = 0.75  # of the size at which sharpness is measured
_PAIRS_IN_A_JOB = 128
_OWN_STANDARD_FROM = 20  # images, from which a split is compared with itself alone, as one of night scenes must be
_QUALITY_FAULTS = {
    "blank": ("of one plain color", "Remove these, unless they are meant as empty examples."),
    "dark": ("much darker than the rest", "Remove those in which the labeled things cannot be seen."),
    "blurred": ("much more blurred than the rest", "Remove those in which the labeled things cannot be made out."),
}


class ImageInspector(Inspector):
    """Finds copies by small sketches, and then reads each pair again to be sure."""

    examples = MOST_EXAMPLES
    noun, counts, near_copies_share_labels = "image", "Images", True

    def assembler(self, split: str) -> Assembler:
        self._reading = self.source(split)
        if isinstance(assembler := super().assembler(split), ImageAssembler):
            assembler.cache = assembler.mixing = None  # it is the files that are checked, each on its own
            assembler.field_caches = {}
        return assembler

    def ids(self, split: str) -> Ids:
        """Return a split's ids. Training's random windows would miss pixels, so its scenes are read on their grid."""
        source = self.source(split)
        return source.grid_ids() if split == "train" and isinstance(source, TileSource) else super().ids(split)

    def look(self, sample: Any) -> Look:
        mark = self._mark(self._large_enough(sample) if isinstance(sample, Fetched) else sample)
        tile, sample = (sample.job.extra, sample.sample) if isinstance(sample, Fetched) else (None, sample)
        counted = owned_part(sample, tile) if isinstance(tile, Tile) else sample
        return Look(mark, self.classes_in(counted))

    def pixels(self, sample: Any) -> NDArray:
        """Return a sample's picture as it is stored."""
        if not is_image_sample(sample):
            STANDARD_SCHEMA.validate(sample)  # which says what it lacks
        return as_array(sample["image"])

    def rgb(self, sample: Any) -> Image:
        """Return a sample's picture as uint8 RGB."""
        return as_rgb(self.pixels(sample))

    def classes_in(self, sample: Any) -> Mapping[Any, int]:
        """Count the classes in a sample."""
        return class_of(sample)

    def picture(self, split: str, index: int) -> Image:
        """Read a sample's picture again."""
        return self.rgb(self.source(split)[index])

    def examine(self, surveys: list[Survey]) -> None:
        if not isinstance(self.source(surveys[0].split), TileSource):  # a scene may well have plain sea, or no data
            each = [_marks(survey)["quality"] for survey in surveys]
            for survey, own in zip(surveys, each, strict=True):
                self._report_quality(survey, own, own if len(own) >= _OWN_STANDARD_FROM else np.concatenate(each))

    def links(self, pool: Pool) -> Links:
        sketches = pool.gathered(lambda survey: likeness.sketches(_marks(survey)["miniature"]))
        source = self.source(pool.sample(0)[0])
        pairs = copies.close_pairs(sketches, likeness.MOST_BITS)
        if is_tiled := isinstance(source, TileSource):  # any two scenes may have plain sea
            pairs = pairs[np.isin(pairs, np.flatnonzero(sketches.any(axis=(1, 2)))).all(axis=1)]
        compared = np.array(self._compared(pool, pairs), np.uint64).reshape(-1, 3)
        # Pages, or frames of a fixed camera, share their sketches, so the nearest need not be the one that is equal.
        places, first = np.unique(pairs, return_index=True)
        links = Links.of(places[copies.repeats(compared[:, :2].ravel()[first])], pairs[compared[:, 2] > 0])
        return links.where(self._are_apart(pool, links)) if is_tiled else links

    def are_alike(self, pool: Pool, pairs: NDArray) -> NDArray[np.bool_]:
        return np.array([one == other or is_near for one, other, is_near in self._compared(pool, pairs)], bool)

    def units(self, ids: Ids) -> Ids:
        return source.scenes_of(ids) if isinstance(source := self.source("train"), TileSource) else ids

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

    def typicality(self, survey: Survey) -> NDArray:
        return quality.typicality(_marks(survey)["quality"])

    def sections(self, surveys: list[Survey]) -> list[Section]:
        title = "Tile sizes" if isinstance(self.source(surveys[0].split), TileSource) else "Image sizes"
        return [Section(title, size_figures(by_name(glimpses_of(surveys))["size"]), self.sampling_note(surveys))]

    def draw(self, batch: Any) -> PIL.Image.Image:
        if not isinstance(batch, ImageBatch):
            return super().draw(batch)
        return batch_sheet(batch, self.run.fitted().get("classes") or ())

    def _large_enough(self, fetched: Fetched) -> Any:
        """Return a sample, decoded anew if ``image_size`` has left too little of it to tell whether it is sharp."""
        if fetched.size is None or isinstance(self._reading, TileSource):
            return fetched.sample
        size = quality.measured_size(fetched.size)
        if max(self.pixels(fetched.sample).shape[:2]) >= _ENOUGH * max(size):
            return fetched.sample
        return {"image": self._reading.pixels(fetched.id, lambda _: size, fetched.job.extra).image}

    def _report_quality(self, survey: Survey, own: NDArray, usual: NDArray) -> None:
        for name, picked in quality.faults(own, usual).items():
            ids, (fault, advice) = survey.ids[picked], _QUALITY_FAULTS[name]
            places = (self.place(survey.split, index) for index in ids.tolist())
            self.add(
                f"{name}_image", "warning", survey.split, f"{counted(len(ids), 'image')} {fault}", advice, ids, places
            )

    def _mark(self, sample: Any) -> bytes:
        small = quality.halved(as_rgb(stored := self.pixels(sample)))
        values = None if stored.dtype == np.uint8 else _finite(stored)
        return np.array((likeness.miniature(small), quality.measured(small, values)), _MARK).tobytes()

    def _compared(self, pool: Pool, pairs: NDArray) -> list[tuple[Any, Any, bool]]:
        """Read pairs again, in workers. Return the hash of each image, and whether they differ but are alike."""
        if not len(pairs):
            return []

        def read(place: int) -> tuple[Any, Image]:
            picture = self.picture(*pool.sample(place))
            return content_hash(picture), quality.halved(picture)

        def work(job: list[list[int]]) -> list[tuple[Any, Any, bool]]:
            read_once = functools.cache(read)
            each = (map(read_once, pair) for pair in job)
            return [(one, other, one != other and likeness.are_alike(a, b)) for (one, a), (other, b) in each]

        jobs = (pairs[first : first + _PAIRS_IN_A_JOB].tolist() for first in range(0, len(pairs), _PAIRS_IN_A_JOB))
        return list(in_workers(work, jobs, len(pairs), "Comparing images", self.module.num_workers))

    def _are_apart(self, pool: Pool, links: Links) -> NDArray[np.bool_]:
        """Tell which pairs of tiles are of two scenes or two splits. Others overlap, or show more of the same."""
        scenes = np.concatenate([self.source(split).scenes_of(ids) for split, ids in pool.sources()])
        first, second = links.copies, links.originals
        is_apart: NDArray[np.bool_] = (scenes[first] != scenes[second]) | (pool.owners[first] != pool.owners[second])
        return is_apart


def as_rgb(pixels: Any) -> Image:
    """Return an image of any type and bands as uint8 RGB."""
    image = as_array(pixels)
    if image.dtype != np.uint8:
        image = _finite(image)
        image = ((image - image.min()) * (255 / (np.ptp(image) or 1))).astype(np.uint8)
    return np.ascontiguousarray(image[..., :3] if image.shape[2] > 2 else image[..., [0, 0, 0]])


def _marks(survey: Survey) -> NDArray:
    return np.frombuffer(b"".join(survey.marks), _MARK)


def _finite(image: NDArray) -> NDArray[np.float32]:
    """Return an image's first bands, with 0 for missing values."""
    return np.nan_to_num(image[..., :3].astype(np.float32), posinf=0, neginf=0)
