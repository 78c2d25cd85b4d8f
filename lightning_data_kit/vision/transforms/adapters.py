"""Recognize albumentations' and torchvision's transforms in a transforms argument, and wrap them."""

import itertools
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torchvision.transforms import v2

from lightning_data_kit.engine.loading.transforms import flattened
from lightning_data_kit.vision.transforms.albumentations import Albumentations
from lightning_data_kit.vision.transforms.augment import CLASS_PATH, Augment
from lightning_data_kit.vision.transforms.library import LibraryTransform
from lightning_data_kit.vision.transforms.torchvision import TorchvisionV1, TorchvisionV2


def _unpacked(transforms: Iterable[Any]) -> Iterator[Any]:
    """Take each ``nn.Sequential`` apart. It would hand its members a sample that they do not recognize."""
    for transform in transforms:
        yield from _unpacked(transform) if type(transform) is torch.nn.Sequential else [transform]


def library_of(transform: Any) -> type[LibraryTransform] | None:
    """Return the adapter that runs a transform, or ``None`` if it is not another library's."""
    modules = [base.__module__ for base in type(transform).__mro__]
    if any(module.startswith("albumentations.") for module in modules):
        return Albumentations
    if isinstance(transform, v2.Transform):
        return TorchvisionV2
    return TorchvisionV1 if any(module.startswith("torchvision.transforms.") for module in modules) else None


def _kind(transform: Any) -> tuple[type[LibraryTransform] | None, bool]:
    return library_of(transform), hasattr(transform, "is_check_shapes")


def _is_saved_augment(transform: Any) -> bool:
    return isinstance(transform, Mapping) and transform.get("class_path") == CLASS_PATH


def adapted(transforms: Any) -> list[Any]:
    """Wrap each run of one library's transforms in one adapter."""
    wrapped: list[Any] = []
    for (library, is_compose), group in itertools.groupby(_unpacked(flattened(transforms)), _kind):
        run = list(group)
        if library is None:
            wrapped += [Augment(**item.get("init_args", {})) if _is_saved_augment(item) else item for item in run]
        elif library is Albumentations:
            wrapped += map(library, run) if is_compose else [library(run)]  # a Compose has box filters of its own
        else:
            wrapped.append(library(run[0] if len(run) == 1 else v2.Compose(run)))
    return wrapped
