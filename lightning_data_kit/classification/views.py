"""The argument ``views``: several augmented views of each training image, from one decode."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch

from lightning_data_kit.classification.batch import ViewsBatch
from lightning_data_kit.engine.arguments import check_count, shown
from lightning_data_kit.engine.loading.assembler import Assembler, Job, Recipe
from lightning_data_kit.engine.loading.batch import Packed
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.copying import copied
from lightning_data_kit.engine.loading.transport import Arena
from lightning_data_kit.errors import DataError, suggestion
from lightning_data_kit.images.assembler import Fetched, ImageAssembler
from lightning_data_kit.order.hashing import derive
from lightning_data_kit.order.plan import Plan
from lightning_data_kit.vision.normalization_checks import Normalizers
from lightning_data_kit.vision.samples import Sample
from lightning_data_kit.vision.transforms.resizing import checked_size

_LARGE_IMAGE = 1 << 14, 1 << 14


class View(NamedTuple):
    """One entry of ``views``. What it leaves out is the DataModule's."""

    transforms: Any = None
    image_size: Any = None
    repeats: int = 1


def checked_views(given: Any, train_transforms: Any) -> list[View]:
    """Return the argument ``views`` as a list."""
    if given is None:
        return []
    if isinstance(given, numbers.Integral):
        given = [{"count": given}]
    if not (isinstance(given, Sequence) and given) or isinstance(given, str):
        raise DataError(f"views={shown(given)} must be a number, or a list with a dict or a transform for each view.")
    views = list(map(_view, given))
    if train_transforms and all(view.transforms is not None for view in views):
        raise DataError("Every view has transforms of its own, so train_transforms would not be run. Leave it out.")
    if Normalizers({"views": [view.transforms for view in views if view.transforms]}, None).normalizers:
        raise DataError("A view's transforms normalize its images. Use normalize=, which applies to all views.")
    has_own = any(view.transforms is not None for view in views)
    if has_own and Normalizers({"train_transforms": train_transforms}, None).normalizers:
        raise DataError("train_transforms would normalize only some of the views. Use normalize=, which does all.")
    return views


def _view(entry: Any) -> View:
    if not isinstance(entry, Mapping) or "class_path" in entry:
        return View(entry)
    known = ("count", "image_size", "transforms")
    if unknown := [str(name) for name in entry if name not in known]:
        raise DataError(f"A view has no {unknown[0]!r}. {suggestion(unknown[0], known)}")
    check_count("The count of views", entry.get("count"))
    checked_size("A view's image_size", entry.get("image_size"))
    return View(entry.get("transforms"), entry.get("image_size"), entry.get("count") or 1)


class ViewsAssembler(Assembler):
    """Hands one decoded image to the assembler of each view.

    Attributes:
        reader: That of the view which needs the most detail. It decodes, and caches.
    """

    def __init__(self, recipe: Recipe, views: list[ImageAssembler]) -> None:
        super().__init__(recipe)
        self._views = views
        self.reader = max(views, key=lambda view: view.pipeline.working_size(_LARGE_IMAGE))
        self.runs_user_code = any(view.runs_user_code for view in views)
        self.can_run_early = not self.runs_user_code
        for view in views:
            view.cache = view.cache if view is self.reader else None

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        return self.reader.jobs(plan, rank, epoch, key)

    def close(self) -> None:
        self.reader.close()

    def fetch(self, index: int, job: Job) -> Fetched:
        return self.reader.fetch(index, job)

    def process(self, sample: Fetched, key: int) -> list[Sample]:
        finished = []
        for number, view in enumerate(self._views):
            own = sample._replace(sample=copied(sample.sample)) if view.needs_copies else sample
            finished.append(view.process(own, derive(key, "view", number)))
        return finished

    def gather(self, samples: Iterator[list[Sample]], job: Job, ids: list[int], arena: Arena) -> Any:
        if self.recipe.own_collate:
            return super().gather(samples, job, ids, arena)
        by_view = zip(self._views, zip(*samples, strict=True), strict=True)
        return _PackedViews([view.gather(iter(own), job, ids, arena) for view, own in by_view])


@dataclass
class _PackedViews(Packed):
    views: list[Packed]

    def unpack(self, device: torch.device, buffers: BufferPool) -> Sequence[ViewsBatch]:
        return [ViewsBatch([next(iter(view.unpack(device, buffers))) for view in self.views])]
