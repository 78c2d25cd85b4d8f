"""What ``accelerator.prepare`` does for a loader."""

import functools
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from lightning_utilities import apply_to_collection

from lightning_data_kit.engine.frameworks.callers import arguments_of
from lightning_data_kit.engine.loading.placement import process_group_rank
from lightning_data_kit.engine.ranks.gather import gather
from lightning_data_kit.errors import DataError


@dataclass(eq=False)
class _ActivePass:
    """What Accelerate reads of the loader that is running, to end the last accumulation window of an epoch."""

    is_training: bool
    end_of_dataloader: bool = False
    remainder: int = 0  # the samples that ``gather_for_metrics`` keeps of a padded batch; 0 for all


def join(loader: Any) -> None:
    """Give a loader the data-parallel rank and the device of the Accelerator that is preparing it."""
    call = arguments_of("Accelerator.prepare_data_loader")
    accelerator = call["self"]
    parallelism = getattr(accelerator, "parallelism_config", None)
    peers = parallelism.non_data_parallel_size if parallelism else 1
    loader.place(rank=accelerator.process_index // peers, world_size=accelerator.num_processes // peers)
    moves = accelerator.device_placement if call["device_placement"] is None else call["device_placement"]
    if moves:
        loader.place(device=accelerator.device)
    if loader.split == "train" and loader.placement.world_size > 1:
        _check_step_counts(accelerator, loader)
    loader.relay = functools.partial(_relay, accelerator, loader.split == "train", moves)
    accelerator.save_state = functools.partial(_save_state, accelerator)
    if process_group_rank()[1] > 1:
        accelerator.gather = _gather_rows  # which ``gather_for_metrics`` calls


def _check_step_counts(accelerator: Any, loader: Any) -> None:
    """Refuse what would give other batches or another schedule than it does with a DataLoader."""
    if accelerator.split_batches:
        if not loader.module.global_batch_size:
            raise DataError(
                "split_batches=True asks for one batch that the ranks divide, but a DataModule's batch_size is each "
                "rank's. Pass global_batch_size in its place."
            )
        return
    together = arguments_of("Accelerator.prepare").get("args", ())
    has_scheduler = any(isinstance(each, torch.optim.lr_scheduler.LRScheduler) for each in together)
    if has_scheduler and loader.was_measured and accelerator.step_scheduler_with_optimizer:
        raise DataError(
            "len(loader) counts one rank's steps even before accelerator.prepare, unlike a DataLoader's, so a "
            f"scheduler that was sized by it would end {accelerator.num_processes} times too early. Prepare the loader "
            "first. Then size the scheduler by len(loader) * accelerator.num_processes an epoch, and prepare it."
        )


def _relay(accelerator: Any, is_training: bool, moves: bool, batches: Iterable[Any]) -> Iterator[Any]:
    """Yield the batches and their sizes, and tell Accelerate which is the last."""
    from accelerate.utils import send_to_device

    active, batches = _ActivePass(is_training), iter(batches)
    accelerator.gradient_state._add_dataloader(active)  # noqa: SLF001
    try:
        following = next(batches, None)
        while following is not None:
            (batch, size), following = following, next(batches, None)
            active.end_of_dataloader = following is None
            yield send_to_device(batch, accelerator.device) if moves else batch, size
    finally:
        accelerator.gradient_state._remove_dataloader(active)  # noqa: SLF001


def _save_state(accelerator: Any, *arguments: Any, **options: Any) -> Any:
    passes = accelerator.gradient_state.dataloader_references
    if not accelerator.sync_gradients and any(isinstance(each, _ActivePass) and each.is_training for each in passes):
        raise DataError(
            "save_state was called while gradients are being accumulated. It does not save them, so a resumed run "
            "would never train on their samples. Save only `if accelerator.sync_gradients`."
        )
    return type(accelerator).save_state(accelerator, *arguments, **options)


def _gather_rows(tensor: Any) -> Any:
    """Do what ``accelerator.gather`` does, for any number of rows on each rank."""
    return apply_to_collection(tensor, torch.Tensor, lambda rows: gather(rows.detach()))
