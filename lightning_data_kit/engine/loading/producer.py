"""Runs the jobs of a split's epochs for one rank, and finishes each batch for the model."""

import contextlib
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import torch

from lightning_data_kit.engine.epochs import Position
from lightning_data_kit.engine.loading.assembler import MOST_SKIPPED, Assembler, Loaded
from lightning_data_kit.engine.loading.batch import Batch, Packed
from lightning_data_kit.engine.loading.batch_transforms import BatchTransforms
from lightning_data_kit.engine.loading.devices import one_ahead, pinned
from lightning_data_kit.engine.loading.passes import Passes
from lightning_data_kit.engine.loading.placement import Placement, auto_workers
from lightning_data_kit.engine.loading.recent_ids import RecentIds
from lightning_data_kit.engine.loading.workers import InProcess
from lightning_data_kit.engine.parts.layout import Layout, layout_of
from lightning_data_kit.engine.parts.marking import marked, marked_like, unmarked
from lightning_data_kit.engine.run import Run
from lightning_data_kit.errors import DataError, first_few
from lightning_data_kit.messages import log
from lightning_data_kit.order.hashing import derive


class Producer:
    """Makes the batches at any position. It counts nothing, and a `Loader` takes a new one when an argument changes.

    Attributes:
        epochs: Those of the arguments as they were when it was made.
        skipped: What ``on_error="skip"`` has left out: the reason, by id.
        recent_ids: Those of the latest steps of a pass, for batches of the user's own form.
    """

    def __init__(self, run: Run, split: str, placement: Placement) -> None:
        self.run, self.split, self.placement = run, split, placement
        self.epochs = run.epochs(split, placement.world_size)
        self.skipped: dict[int, str] = {}
        self.recent_ids = RecentIds()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("assembler", "_passes")}

    @functools.cached_property
    def assembler(self) -> Assembler:
        """What makes the batches. It is made late, as a checkpoint may bring its own classes until the first batch."""
        return self.run.assembler(self.split, self.placement.rank, self.placement.world_size)

    @property
    def has_parts(self) -> bool:
        """Whether its batches are marked with their parts."""
        return self._layout is not None

    def worker_count(self) -> int:
        """Return the number of workers that a pass uses."""
        if (wanted := self.run.module.num_workers) == "auto":
            most = auto_workers(self.placement.local_processes) if self.assembler.wants_workers else 0
            wanted = min(most, self.epochs.length or most)
        return self.assembler.worker_count(int(wanted))

    def batches_from(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        """Yield each batch from a position to the end of its epoch, with its number of samples."""
        transforms, dtype = self.run.batch_transforms(self.split), self.placement.dtype
        self.recent_ids = RecentIds()
        is_finished = not transforms and dtype is torch.float32
        return self._epoch(start) if is_finished else self._finished(start, transforms, dtype)

    def batch_at(self, epoch: int, step: int) -> Any:
        """Build the batch of one step, in this process."""
        (loaded,) = InProcess(self.assembler).run([self.epochs.job_at(epoch, step, self.placement.rank)])
        (batch,) = self.unpacked(loaded)
        if transforms := self.run.batch_transforms(self.split):
            return self.transformed(batch, transforms, self.epochs.after(Position(epoch), step))
        return batch

    def unpacked(self, loaded: Loaded) -> Iterable[Any]:
        """Return the batches of a job's result, pinned or on the device."""
        if loaded.skipped:
            self._report(loaded.skipped)
        payload, device = loaded.payload, self.placement.device
        if isinstance(payload, Packed):
            batches = payload.unpack(device, self._passes.buffers)
        else:
            batches = [payload.to(device) if isinstance(payload, Batch) and device.type != "cpu" else payload]
        self.recent_ids.add(loaded)
        ready = map(pinned, batches) if device.type == "cuda" else batches  # a `Batch` is on the device already
        return list(marked(ready, loaded, layout)) if (layout := self._layout) else ready

    def transformed(self, batch: Any, transforms: BatchTransforms, at: Position) -> Any:
        """Return a batch after the batch transforms, with the draws of its position."""
        key = derive(self.run.epoch_key(at.epoch), "batch", at.offset, self.placement.rank)
        return marked_like(transforms.apply(unmarked(batch), self.placement.device, key), batch)

    def close(self) -> None:
        """Stop the workers and free their memory. Another pass starts new ones."""
        if passes := vars(self).pop("_passes", None):
            passes.close()
        if assembler := vars(self).pop("assembler", None):
            assembler.close()

    @functools.cached_property
    def _passes(self) -> Passes:
        module = self.run.module
        has_own_sampler = module.batch_sampler is not None or not isinstance(module.sampler, str | None)
        return Passes(self.epochs, self.placement, self.split == "train" and not has_own_sampler)

    @functools.cached_property
    def _layout(self) -> Layout | None:
        run = self.run
        if not run.kind.takes_parts:
            return None
        return layout_of(run.source(self.split if run.splits.is_separate(self.split) else "train"))

    def _finished(
        self, start: Position, transforms: BatchTransforms | None, dtype: torch.dtype
    ) -> Generator[tuple[Any, int], None, None]:
        """Yield what `_epoch` does, after the batch transforms and in the Trainer's precision."""

        def finish(sized: tuple[Any, int], step: int) -> tuple[Any, int]:
            batch, size = sized
            if transforms:
                batch = self.transformed(batch, transforms, self.epochs.after(start, step))
            return batch.cast(dtype) if dtype is not torch.float32 and isinstance(batch, Batch) else batch, size

        with contextlib.closing(self._epoch(start)) as batches:
            yield from map(finish, batches, itertools.count())

    def _epoch(self, start: Position) -> Generator[tuple[Any, int], None, None]:
        """Yield each untransformed batch from a position on, with its number of samples."""
        with contextlib.closing(self._passes.results(start, self.assembler, self.worker_count)) as loaded:
            results, device = map(self._sized, loaded), self.placement.device
            yield from itertools.chain.from_iterable(one_ahead(results, device) if device.type == "cuda" else results)

    def _sized(self, loaded: Loaded) -> Iterator[tuple[Any, int]]:
        """Pair a result's batches with their sizes. Nothing here keeps a lone batch, so the next can use its memory."""
        pairs = zip(self.unpacked(loaded), loaded.sizes, strict=True)
        return pairs if len(loaded.sizes) > 1 else _handed_over(list(pairs))

    def _report(self, skipped: dict[int, str]) -> None:
        for index in skipped.keys() - self.skipped.keys():
            log.warning("Skipped. %s", skipped[index])
        self.skipped.update(skipped)
        if len(self.skipped) > max(MOST_SKIPPED * len(self.run.splits[self.split].ids), 1):
            raise DataError(
                f"More than {MOST_SKIPPED:.0%} of the {self.split} split cannot be read, which is past what "
                f"on_error='skip' allows:{first_few(self.skipped.values(), len(self.skipped))}"
            )


def _handed_over(items: list[tuple[Any, int]]) -> Iterator[tuple[Any, int]]:
    while items:
        yield items.pop()
