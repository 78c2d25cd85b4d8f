"""What the DataModules over the user's own datasets and streams share."""

from collections.abc import Callable
from typing import Any

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.loading.assembler import Recipe
from lightning_data_kit.engine.loading.buffers import BufferPool
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.collation import Stacker
from lightning_data_kit.generic.fields import FinishFields
from lightning_data_kit.generic.transforms import routed
from lightning_data_kit.vision.any_kind import AnyKind
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.fields.declaring import declared_fields


class AnySamplesKind(AnyKind):
    """Gives each transform the part of a sample that it is for, and stacks samples as torch does."""

    loading_arguments = AnyKind.loading_arguments | {"collate_fn", "fields"}

    def check_arguments(self) -> None:
        super().check_arguments()
        declared_fields(self.module.fields)

    def transforms(self, value: Any, argument: str) -> list[Transform]:
        fields = declared_fields(self.module.fields)
        return [routed(step, fields, argument == "batch_transforms") for step in super().transforms(value, argument)]

    def collate(self, samples: list[Any]) -> Any:
        return (self.module.collate_fn or Stacker(BufferPool()).samples)(samples)

    def completed(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the last transform for ``fields``, and a ``collate_fn`` as the user's ``collate``."""
        fields = declared_fields(self.module.fields)
        last = [FinishFields(fields)] * any(field.has_valid_mask for field in fields.values())
        own_collate = recipe.own_collate or self.module.collate_fn is not None
        return recipe._replace(transforms=[*recipe.transforms, *last], own_collate=own_collate)


class AnySamplesDataModule(DataModule):
    """Transforms and collates samples of any form.

    Args:
        data: The training data.
        collate_fn: Builds a batch from a list of samples, in the workers. By default they are stacked as in a
            DataLoader.
        fields: Declares the extra arrays in a sample, so that image transforms move them with the image, as in
            ``{"depth": "dense", "after": "image"}``. For a tuple, the keys are positions.
    """

    def __init__(
        self,
        data: Any,
        *,
        collate_fn: Callable | None = None,
        fields: dict[Any, str | Field] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(data, **kwargs)
        if collate_fn is not None and not callable(collate_fn):
            raise DataError(f"collate_fn={collate_fn!r} must be a function of a list of samples.")
        self.collate_fn, self.fields = collate_fn, fields
