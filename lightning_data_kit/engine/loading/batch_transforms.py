"""What is done to a whole training batch, on its device."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from lightning_data_kit.engine.loading.batch import Batch
from lightning_data_kit.engine.loading.devices import all_to_device
from lightning_data_kit.engine.loading.transforms import Transform, returned
from lightning_data_kit.engine.randomness import seeded_on


class BatchTransforms(NamedTuple):
    """The ``batch_transforms`` argument, and the subclass's hook that follows them."""

    transforms: list[Callable[[Any], Any]]
    hook: Callable[[Any, torch.Generator], Any]
    adapt: Callable[[Any, str], list[Transform]]  # for a batch that is not a `Batch`

    def apply(self, batch: Any, device: torch.device, key: int) -> Any:
        """Return a batch transformed, with the draws that follow from the key."""
        batch = all_to_device(batch, device)
        with seeded_on(device, key) as generator:

            def augment_batch(batch: Any) -> Any:
                return self.hook(batch, generator)

            for transform in (*self.transforms, augment_batch):
                if isinstance(batch, Batch):
                    batch = returned(batch.transformed(transform), transform)
                else:
                    for adapted in self.adapt(transform, "batch_transforms"):
                        batch = adapted.apply_to_batch(batch)
        return batch
