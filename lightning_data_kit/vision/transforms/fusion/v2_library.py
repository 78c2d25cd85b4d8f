"""How torchvision v2 runs a list. Each transform draws from torch's global generator, as it does unfused."""

from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors
from torchvision.transforms import v2

from lightning_data_kit.vision.resampling import Image
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.fusion.rules import Library, Rule, Values, is_storable
from lightning_data_kit.vision.transforms.fusion.v2_rules import RULES, fills, image_dtype, uniform
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.torchvision import TorchvisionV2
from lightning_data_kit.vision.transforms.traits import may_move

_BY_NUMBER = {0: "nearest", 2: "bilinear", 3: "bicubic"}  # Pillow's
_NEAREST_BY_DEFAULT = (v2.RandomRotation, v2.RandomAffine, v2.RandAugment, v2.TrivialAugmentWide, v2.AutoAugment)
_BY_CHANCE = {name for name in RULES if "_RandomApplyTransform" in str(getattr(v2, name, object).__mro__)}
_NO_PIXELS = torch.empty(())


class V2Library(Library):
    """torchvision v2."""

    rules = RULES
    common = frozenset({"p", "interpolation", "antialias", "fill", "value", "inplace"})

    def rule(self, transform: Any) -> Rule | None:
        if type(transform) is v2.ToDtype and image_dtype(transform) == torch.uint8:
            return RULES["ToDtype(uint8)"]
        return super().rule(transform) if isinstance(transform, v2.Transform) else None

    def obstacle(self, transform: Any, values: Values, is_nested: bool = False) -> str | None:
        if type(transform) is v2.Normalize and values == Values.STORED:
            return "no ToDtype(torch.float32, scale=True) comes before it"
        if type(transform) is v2.RandomOrder and may_move(transform):
            return "it shuffles geometry"
        return super().obstacle(transform, values, is_nested)

    def paths(self, transform: Any) -> list[list[Any]] | None:
        if type(transform) is v2.RandomChoice:
            return [[member] for member in transform.transforms]
        if type(transform) is v2.RandomApply:
            return [list(transform.transforms), []]
        return [list(transform.transforms)] if type(transform) in (v2.Compose, v2.RandomOrder) else None

    def may_skip(self, transform: Any) -> bool:
        return type(transform).__name__ in _BY_CHANCE

    def unusual(self, transform: Any, values: Values) -> str | None:
        allowed = {"bilinear", "bicubic", *(["nearest"] if isinstance(transform, _NEAREST_BY_DEFAULT) else [])}
        if _interpolation(transform) not in allowed:
            return "interpolation"
        if hasattr(transform, "fill") and not is_storable(fills(transform)[0], values):
            return "fill"
        return None if is_storable(getattr(transform, "value", 0), values) else "value"

    def wrapped(self, transforms: list[Any]) -> Any:
        return v2.Compose(transforms)

    def adapter(self, transforms: list[Any]) -> LibraryTransform:
        return TorchvisionV2(self.wrapped(transforms))

    def perform(self, transforms: list[Any], draft: Draft, rng: np.random.Generator) -> None:
        for transform in transforms:
            if (rule := self.rule(transform)) is None:
                self.perform(_drawn_members(transform), draft, rng)
            elif not self.may_skip(transform) or uniform() < transform.p:
                draft.is_cubic |= _interpolation(transform) == "bicubic"
                rule.apply(draft, transform, _drawn(transform, draft, rng))

    def converted(self, image: Image, like: Any, conversions: list[Any]) -> Any:
        result: Any = image
        if isinstance(like, PIL.Image.Image):
            result = PIL.Image.fromarray(image[..., 0] if image.shape[2] == 1 else image)
        elif like is None or isinstance(like, torch.Tensor):
            result = torch.from_numpy(image).permute(2, 0, 1)
            result = result if type(like) is torch.Tensor else tv_tensors.Image(result)
        for conversion in conversions:
            result = conversion(result)
        return result


def _interpolation(transform: Any) -> Any:
    mode = vars(transform).get("interpolation", "bilinear")
    mode = getattr(mode, "value", mode)
    return _BY_NUMBER.get(mode, mode)


def _drawn(transform: Any, draft: Draft, rng: np.random.Generator) -> dict[str, Any]:
    if type(transform) is v2.RandomIoUCrop or type(transform).make_params is v2.Transform.make_params:
        return {"rng": rng}
    drawn: dict[str, Any] = transform.make_params([_NO_PIXELS.expand(draft.channels, *draft.size)])
    return drawn


def _drawn_members(container: Any) -> list[Any]:
    members = list(container.transforms)
    if type(container) is v2.RandomApply:
        return members if uniform() < container.p else []
    if type(container) is v2.RandomChoice:
        return [members[int(torch.multinomial(torch.tensor(container.p), 1))]]
    if type(container) is v2.RandomOrder:
        return [members[index] for index in torch.randperm(len(members)).tolist()]
    return members
