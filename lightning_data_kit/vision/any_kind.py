"""The kind of the base DataModule, which those that may hold images build on."""

from typing import Any

from lightning_data_kit.engine.kind import Kind
from lightning_data_kit.engine.loading.transforms import Transform
from lightning_data_kit.vision.transforms.adapters import adapted


class AnyKind(Kind):
    """Samples of any form, whose transforms may be those of albumentations or torchvision."""

    takes_parts = True

    def transforms(self, value: Any, argument: str) -> list[Transform]:
        return super().transforms(adapted(value), argument)
