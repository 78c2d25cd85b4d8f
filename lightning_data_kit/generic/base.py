"""What the DataModules over the user's own datasets and streams share."""

from collections.abc import Callable
from typing import Any

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.loading.assembler import Recipe
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.transforms import routed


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

    def collate(self, samples: list[Any]) -> Any:
        """Return the samples as one batch, made by ``collate_fn`` if there is one."""
        return (self.collate_fn or Stacker().samples)(samples)

    @property
    def _has_own_collate(self) -> bool:
        return self.collate_fn is not None or self._overrides("collate", AnySamplesDataModule)

    def _recipe(self, split: str) -> Recipe:
        recipe = super()._recipe(split)
        hooked = recipe.training and self._overrides("augment")  # the hook, which comes last, takes whole samples
        count = len(recipe.steps) - hooked
        return recipe._replace(steps=[*map(routed, recipe.steps[:count]), *recipe.steps[count:]])
