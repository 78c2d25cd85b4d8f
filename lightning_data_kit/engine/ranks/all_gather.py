"""Make Lightning's ``all_gather`` refuse unequal shapes, on which it would abort, hang or return stray memory."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.apply_func import convert_to_tensors
from lightning_utilities import apply_to_collection

from lightning_data_kit.engine.progress.packages import twin_for
from lightning_data_kit.engine.ranks.collectives import Group, backend_device, gather_equal, gather_objects
from lightning_data_kit.engine.ranks.patching import patched
from lightning_data_kit.errors import DataError


@contextlib.contextmanager
def checked_all_gather(trainer: pl.Trainer) -> Iterator[None]:
    """Check each tensor that the strategy gathers, and the number of tensors that a model asks it for."""
    model_class = twin_for(trainer, pl.LightningModule)
    of_strategy, gather_collection = refusing_unequal_shapes(trainer.strategy.all_gather), model_class.all_gather

    def of_model(model: pl.LightningModule, data: Any, group: Group = None, sync_grads: bool = False) -> Any:
        if not isinstance(data, torch.Tensor) and model.trainer is trainer:
            tensors: list[torch.Tensor] = []
            apply_to_collection(data := convert_to_tensors(data, model.device), torch.Tensor, tensors.append)
            _require_equal([len(tensors)], f"{len(tensors)} values", group)
        return gather_collection(model, data, group, sync_grads)

    with patched(trainer.strategy, "all_gather", of_strategy), patched(model_class, "all_gather", of_model):
        yield


def refusing_unequal_shapes(all_gather: Callable[..., torch.Tensor]) -> Callable[..., torch.Tensor]:
    """Return a strategy's ``all_gather`` with a check before it."""

    def checked(tensor: torch.Tensor, group: Group = None, sync_grads: bool = False) -> torch.Tensor:
        _require_equal([*tensor.shape, tensor.itemsize], f"{tensor.dtype} of shape {list(tensor.shape)}", group)
        return all_gather(tensor, group=group, sync_grads=sync_grads)

    return checked


def _require_equal(numbers: list[int], description: str, group: Group) -> None:
    """Raise on every rank unless all have the same numbers. That takes one collective of one integer."""
    mark = torch.tensor([hash(tuple(numbers))], device=backend_device(group, ()))
    if len(set(torch.cat(gather_equal(mark, group)).tolist())) > 1:
        ranks: dict[str, int] = {}
        for rank, other in enumerate(gather_objects(description, group)):
            ranks.setdefault(other, rank)
        raise DataError(
            "all_gather needs the same shape on every rank, but "
            f"{' and '.join(f'rank {rank} has {other}' for other, rank in ranks.items())}. Batches are not padded, so "
            "their sizes can differ. Use `lightning_data_kit.gather(tensor)`, which joins any numbers of rows. For "
            "equal training batches, pass batch_size and drop_last=True to the DataModule."
        )
