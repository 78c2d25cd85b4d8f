"""What Accelerate and Fabric see of a loader: a DataLoader that is sharded already.

Neither has a hook for other loaders. Each asks ``isinstance(loader, DataLoader)`` and reads some attributes, so these
answer by who asks. To everyone else, above all to a Trainer, the loader is no DataLoader and has none of them.
"""

import inspect
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler

from lightning_data_kit.engine.frameworks import accelerate, fabric
from lightning_data_kit.engine.frameworks.skipping import LazySteps
from lightning_data_kit.errors import DataError

_SKIPPING = "skip_first_batches"


class DataLoaderStandIn:
    """The part of `Loader` that ``accelerator.prepare``, ``skip_first_batches`` and ``setup_dataloaders`` read."""

    split: str
    prefetch_factor = None  # the default of ``skip_first_batches`` is one that torch refuses without workers

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if (caller := _caller()).startswith("Fabric._validate_setup_dataloaders"):
            fabric.join(self)
            return DataLoader
        return DataLoader if caller.startswith("Accelerator.") else type(self)

    @property
    def dataset(self: Any) -> Any:
        """The split's ids. Lightning's batch size finder reads their number."""
        if (caller := _caller()) in (_SKIPPING, "save_accelerator_state", "load_accelerator_state"):
            return LazySteps(self)
        if caller == "prepare_data_loader":
            raise DataError("This loader is sharded already. Use accelerator.prepare(loader), which leaves it so.")
        if not self.maker.kind.has_random_access:
            raise AttributeError("dataset")
        return self.maker.splits[self.split].ids

    @property
    def _is_accelerate_prepared(self) -> bool:
        _only_for("Accelerator.")
        accelerate.join(self)
        return True

    @_is_accelerate_prepared.setter
    def _is_accelerate_prepared(self, _: bool) -> None:
        pass

    @property
    def use_stateful_dataloader(self) -> bool:
        """Has ``save_state`` and ``load_state`` take the position along."""
        return self.split == "train"

    @property
    def batch_size(self: Any) -> int:
        """Accelerate fills DeepSpeed's settings with it."""
        _only_for("Accelerator.")
        return -(-self.epochs.batching.size // self.placement.world_size)

    @property
    def sampler(self) -> DistributedSampler:
        """Tells Fabric to add none."""
        _only_for("Fabric.", _SKIPPING)
        return DistributedSampler((), num_replicas=1, rank=0)  # type: ignore[arg-type]

    @property
    def batch_sampler(self) -> LazySteps:
        """What ``skip_first_batches`` skips the start of."""
        _only_for(_SKIPPING)
        return LazySteps(self)

    @property
    def collate_fn(self) -> object:
        """The batches are finished."""
        _only_for(_SKIPPING)
        return _unchanged

    @property
    def generator(self) -> torch.Generator:
        """Keeps the DataLoader of ``skip_first_batches`` from drawing on the generator that dropout uses."""
        _only_for(_SKIPPING)
        return torch.Generator()


def _caller(depth: int = 2) -> str:
    """Return the qualified name of the function that reads a property."""
    frame = inspect.currentframe()
    for _ in range(depth):
        frame = frame and frame.f_back
    return frame.f_code.co_qualname if frame else ""


def _only_for(*callers: str) -> None:
    if not _caller(3).startswith(callers):
        raise AttributeError("This loader is not a DataLoader. Its settings are attributes of `loader.module`.")


def _unchanged(value: Any) -> Any:
    return value
