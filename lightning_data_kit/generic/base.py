"""What the DataModules over the user's own datasets and streams share."""

from collections.abc import Callable
from typing import Any

from lightning_data_kit.datamodule import AnyKind, DataModule
from lightning_data_kit.engine.loading.assembler import Recipe
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.transforms import routed


class AnySamplesKind(AnyKind):
    """Gives each transform the part of a sample that it is for, and stacks samples as torch does."""

    loading_arguments = AnyKind.loading_arguments | {"collate_fn"}

    def transforms(self, value: Any, argument: str) -> list[Transform]:
        found = super().transforms(value, argument)
        return found if argument == "batch_transforms" else list(map(routed, found))

    def collate(self, samples: list[Any]) -> Any:
        return (self.module.collate_fn or Stacker().samples)(samples)

    def with_collate_fn(self, recipe: Recipe) -> Recipe:
        """Return the recipe, with a ``collate_fn`` counted as the user's own ``collate``."""
        return recipe._replace(own_collate=recipe.own_collate or self.module.collate_fn is not None)


class AnySamplesDataModule(DataModule):
    """Transforms and collates samples of any form.

    Args:
        data: The training data.
        collate_fn: Makes a batch of a list of samples, in the workers. By default they are stacked as torch does.
    """

    def __init__(self, data: Any, *, collate_fn: Callable | None = None, **kwargs: Any) -> None:
        super().__init__(data, **kwargs)
        if collate_fn is not None and not callable(collate_fn):
            raise DataError(f"collate_fn={collate_fn!r} must be a function of a list of samples.")
        self.collate_fn = collate_fn
