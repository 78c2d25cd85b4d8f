"""`DatasetDataModule`: any map-style dataset."""

import contextlib
import time
from collections.abc import Iterator
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.utils.data import TensorDataset

from lightning_data_kit.engine.assembler import Assembler, Job, Loaded, Recipe
from lightning_data_kit.engine.sources import describe
from lightning_data_kit.engine.transport import Arena
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.assembler import SampleAssembler, Steps
from lightning_data_kit.generic.base import AnySamplesDataModule
from lightning_data_kit.generic.checks import DatasetInspector
from lightning_data_kit.generic.dataset_source import DatasetSource, unwrapped
from lightning_data_kit.order.plan import Plan

_HELD_OUT_LOOKED_AT = 8
_QUICK_STEP = 0.001  # seconds
_QUICK_STEPS_A_JOB = 16


class DatasetDataModule(AnySamplesDataModule):
    """Gives a map-style dataset splits, a transform for each split, and exact, repeatable and resumable epochs.

    A batch is what ``collate_fn`` returns. Draws from ``torch``, ``numpy`` and ``random`` inside the dataset repeat.

    Args:
        data: Anything with ``__len__`` and ``__getitem__``: a torchvision or Hugging Face dataset, a map datapipe, a
            list, or your own. Leave its random transforms out of it, and pass them as ``train_transforms``.
    """

    _inspector = DatasetInspector

    def __init__(self, data: Any, **kwargs: Any) -> None:
        super().__init__(data, **kwargs)

    @property
    def classes(self) -> list[Any]:
        """The class names that the dataset lists, or else the labels in it: all from 0 up, if they are numbers."""
        source: Any = self._source("train")
        if source.classes is not None:
            return list(source.classes)
        if source.labels is None or source.labels.dtype.kind == "f":
            raise DataError("The dataset lists no classes, and its samples have no class labels.")
        labels = pd.Series(list(source.labels)).explode().dropna().infer_objects()
        return list(range(labels.max() + 1)) if pd.api.types.is_integer_dtype(labels) else sorted(labels.unique())

    @property
    def num_classes(self) -> int:
        """The number of `classes`."""
        return len(self.classes)

    def setup(self, stage: str | None = None) -> None:
        """Split the dataset, and see that it does not augment the samples that are held out."""
        super().setup(stage)
        if stage in (None, "fit") and self.has_split("val"):
            self._refuse_augmented("val")

    def _read(self, split: str, data: Any) -> DatasetSource:
        return DatasetSource(self.read(data))

    def _recipe(self, split: str) -> Recipe:
        if split != "train":
            self._refuse_augmented(split)
        return super()._recipe(split)

    def _assembler(self, recipe: Recipe) -> Assembler:
        return DatasetAssembler(recipe, self._has_own_collate)

    def _refuse_augmented(self, split: str) -> None:
        if self._parts.is_separate(split):
            return
        source: Any
        source, held_out = self._part(split)
        ids = held_out.take(np.arange(min(len(held_out), _HELD_OUT_LOOKED_AT))).tolist()
        if (index := source.first_random(ids)) is not None:
            raise DataError(
                f"The dataset is random: {describe(source, index)} differs from one seed to the next, so the {split} "
                "split would be augmented. Move the dataset's random transform to train_transforms. If it has to "
                f"stay, pass {split} as a dataset of its own, or {split}=None."
            )


class DatasetAssembler(SampleAssembler):
    """Reads a step's samples in one go, unless reading draws random numbers."""

    source: DatasetSource

    def __init__(self, recipe: Recipe, own_collate: bool) -> None:
        super().__init__(recipe, own_collate, recipe.part.source.draws.owners)  # type: ignore[attr-defined]
        self._base, self._ids_in_base = unwrapped(self.source.dataset)
        self._has_getitems = _reads_batches(self._base)
        self._reads_quietly = not self.source.draws.has_own_generators
        self._is_tensors = type(self._base) is TensorDataset and not (recipe.steps or own_collate)
        self.wants_workers = not self._is_tensors

    def jobs(self, plan: Plan, rank: int, epoch: int, key: int) -> Iterator[Job]:
        """Yield jobs of several steps where they are quick. Ranks that wait for each other do better without bursts."""
        first = 0
        while first < len(plan):
            stop = min(first + (self.steps_per_job if first and plan.world_size == 1 else 1), len(plan))
            yield Job(plan.share(first, stop, rank), epoch, key)
            first = stop

    def load(self, job: Job, arena: Arena) -> Loaded:
        started = time.perf_counter()
        loaded = self._rows(job, arena) if self._is_tensors else super().load(job, arena)
        is_quick = time.perf_counter() - started < _QUICK_STEP * len(loaded.sizes)
        self.steps_per_job = _QUICK_STEPS_A_JOB if is_quick else 1  # on a worker's own copy this has no effect
        return loaded

    def together(self, job: Job) -> list[list[Any]] | None:
        # Otherwise each sample is transformed as it is read, so that only one is held at its full size.
        if not (self._reads_quietly and (self._has_getitems or (self.draws.are_none and not self.recipe.steps))):
            return None
        base, steps = self._base, [ids.tolist() for ids in self._in_base(job)]
        self.draws.seed_all(0)
        with contextlib.suppress(Exception):  # reading one by one will name the sample, or skip it
            read = [base.__getitems__(ids) if self._has_getitems else [base[index] for index in ids] for ids in steps]
            fits = all(isinstance(got, list) and len(got) == len(ids) for got, ids in zip(read, steps, strict=True))
            self._reads_quietly = fits and not self.draws.any_since_seed_all()
            return read if self._reads_quietly else None
        return None

    def _rows(self, job: Job, arena: Arena) -> Loaded:
        stacker, steps = self.stacker(arena), [torch.from_numpy(ids % len(self._base)) for ids in self._in_base(job)]
        batches = [[stacker.rows(tensor, ids.to(tensor.device)) for tensor in self._base.tensors] for ids in steps]
        return Loaded(Steps(batches), list(map(len, steps)), {})

    def _in_base(self, job: Job) -> list[np.ndarray]:
        ids = job.share.ids if self._ids_in_base is None else self._ids_in_base[job.share.ids]
        return [ids[start:stop] for start, stop in pairwise(job.share.offsets.tolist())]


def _reads_batches(dataset: Any) -> bool:
    """Tell whether there is a ``__getitems__`` that does not bypass a subclass's own ``__getitem__``."""
    defined = (vars(base).keys() & {"__getitem__", "__getitems__"} for base in type(dataset).__mro__)
    return "__getitems__" in next(filter(None, defined), ())
