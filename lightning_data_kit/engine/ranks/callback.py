"""What a Trainer on several ranks needs because its batches are not padded."""

import contextlib
from collections.abc import Mapping
from typing import Any

import lightning.pytorch as pl
import torch
from lightning_utilities import apply_to_collection

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.placement import process_group_rank, publish_binding
from lightning_data_kit.engine.progress.internals import put_first
from lightning_data_kit.engine.progress.monitors import callbacks_of
from lightning_data_kit.engine.progress.packages import Callback
from lightning_data_kit.engine.ranks.all_gather import checked_all_gather
from lightning_data_kit.engine.ranks.collectives import data_parallel_group
from lightning_data_kit.engine.ranks.metrics import Sizes, compute_unfinished, syncing_lists

# Kept by Trainer, because a callback may be pickled or replaced during a run.
_patches: dict[pl.Trainer, contextlib.ExitStack] = {}
_epochs: dict[pl.Trainer, dict[tuple[bool, int], Sizes]] = {}  # by whether it is training, and the loader's number


class UnevenRanks(Callback):
    """Keeps a model's collectives exact while a Trainer runs. The DataModule adds it, so users never do."""

    @classmethod
    def join(cls, trainer: pl.Trainer, loader: object) -> None:
        """Take effect in a running Trainer if it was handed this loader. A hook may read one on a single rank."""
        handed: list[object] = []
        loaders = [
            trainer.train_dataloader,
            trainer.val_dataloaders,
            trainer.test_dataloaders,
            trainer.predict_dataloaders,
        ]
        apply_to_collection(loaders, type(loader), handed.append)
        if trainer.world_size > 1 and loader in handed and not callbacks_of(trainer, cls):
            put_first(trainer, [cls()])
            _start(trainer)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        _start(trainer)

    def on_validation_batch_start(
        self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if trainer in _epochs:
            sizes = _epochs[trainer].setdefault((trainer.training, dataloader_idx), [])
            if not batch_idx:
                sizes.clear()
            sizes.append(_size_of(batch))

    on_train_batch_start = on_test_batch_start = on_predict_batch_start = on_validation_batch_start

    def teardown(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if trainer in _patches:
            compute_unfinished(pl_module, data_parallel_group(trainer))  # for a `compute` after the Trainer returns
        _stop(trainer)

    def on_exception(self, trainer: pl.Trainer, pl_module: pl.LightningModule, exception: BaseException) -> None:
        _stop(trainer)


def _start(trainer: pl.Trainer) -> None:
    if trainer not in _patches and trainer.world_size > 1 and process_group_rank()[1] > 1:
        publish_binding()
        stack = _patches[trainer] = contextlib.ExitStack()
        epochs = _epochs[trainer] = {}
        stack.enter_context(syncing_lists(data_parallel_group(trainer), epochs.values()))
        stack.enter_context(checked_all_gather(trainer))


def _stop(trainer: pl.Trainer) -> None:
    if trainer in _patches:
        del _epochs[trainer]
        _patches.pop(trainer).close()


def _size_of(batch: Any) -> int:
    """Return the length of a batch's first tensor, or 0. It only decides the order of a metric's items."""
    if isinstance(batch, Batch | torch.Tensor):
        tensor = batch.ids if isinstance(batch, Batch) else batch
        return len(tensor) if tensor.ndim else 0
    values = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    return next(filter(None, map(_size_of, values)), 0)
