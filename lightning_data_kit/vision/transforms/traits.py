"""What is known of albumentations' and torchvision's transforms without running them."""

from collections.abc import Iterator
from typing import Any

import torch

_CONTAINERS = frozenset(
    {
        *("Compose", "ReplayCompose", "Sequential", "OneOf", "OneOrOther", "SomeOf"),
        *("RandomApply", "RandomChoice", "RandomOrder"),
    }
)
# Those that leave every pixel where it is. Most of albumentations' derive from the first two.
_NEVER_MOVE = _CONTAINERS | {
    *("ImageOnlyTransform", "BaseDropout", "PixelDropout", "MaskDropout", "Morphological", "NoOp", "ToTensorV2"),
    *("ColorJitter", "Grayscale", "RandomGrayscale", "RGB", "RandomChannelPermutation", "RandomPhotometricDistort"),
    *("RandomAdjustSharpness", "RandomAutocontrast", "RandomEqualize", "RandomInvert", "RandomPosterize"),
    *("RandomSolarize", "GaussianBlur", "GaussianNoise", "JPEG", "RandomErasing", "LinearTransformation"),
    *("Normalize", "ToDtype", "ConvertImageDtype", "ToImage", "ToTensor", "PILToTensor", "ToPILImage", "ToPureTensor"),
    *("ClampBoundingBoxes", "ClampKeyPoints", "ConvertBoundingBoxFormat", "SetClampingMode", "Identity"),
    *("SanitizeBoundingBoxes", "SanitizeKeyPoints", "SelectiveChannelTransform", "MixUp", "UniformTemporalSubsample"),
}
# The usual ones that fill in no pixel of a mask.
_NEVER_FILL = frozenset(
    {
        *("Compose", "OneOf", "SomeOf", "RandomApply", "RandomChoice", "RandomOrder"),
        *("Resize", "RandomResizedCrop", "RandomResize", "RandomScale", "LongestMaxSize", "SmallestMaxSize"),
        *("HorizontalFlip", "VerticalFlip", "RandomHorizontalFlip", "RandomVerticalFlip", "RandomRotate90"),
        *("ColorJitter", "RandomBrightnessContrast", "RandomPhotometricDistort", "HueSaturationValue", "GaussianBlur"),
        *("Normalize", "ToDtype", "ToImage", "ToPureTensor", "ToTensorV2"),
    }
)
_LISTS = (list, tuple, torch.nn.ModuleList, torch.nn.Sequential)


def members(transform: Any) -> Iterator[Any]:
    """Yield a transform and all that it holds, however deeply."""
    yield transform
    inner = transform if isinstance(transform, _LISTS) else ()
    for member in getattr(transform, "transforms", inner) or ():
        yield from members(member)


def may_move(transform: Any) -> bool:
    """Tell whether a transform may move pixels. One that is not known to leave them in place may."""
    return not all(map(_never_moves, members(transform)))


def may_fill(transform: Any) -> bool:
    """Tell whether a transform may fill in pixels of a mask. A subclass may do anything."""
    kinds = map(type, members(transform))
    return not all(kind in _LISTS or (is_from_library(kind) and kind.__name__ in _NEVER_FILL) for kind in kinds)


def may_write(transform: Any) -> bool:
    """Tell whether a transform may change its input in place. torchvision's own do so only if they are told to."""
    for member in members(transform):
        kind = type(member)
        is_torchvision = kind.__module__.startswith("torchvision.") and kind.__name__ != "Lambda"
        if not (kind in _LISTS or is_torchvision) or getattr(member, "inplace", False):
            return True
    return False


def is_from_library(kind: type) -> bool:
    """Tell whether a class is albumentations' or torchvision's own."""
    return kind.__module__.startswith(("albumentations.", "torchvision."))


def _never_moves(transform: Any) -> bool:
    if functions := getattr(transform, "custom_apply_fns", None):  # A.Lambda, where geometry needs one for masks
        return getattr(functions.get("mask"), "__name__", None) == "noop"
    names = {base.__name__ for base in type(transform).__mro__ if is_from_library(base)}
    return type(transform) in _LISTS or not names.isdisjoint(_NEVER_MOVE)
