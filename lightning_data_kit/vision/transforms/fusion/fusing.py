"""`fuse`: divide the user's list into what runs as one and what stays as it is."""

import functools
import itertools
import random
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

from lightning_data_kit.engine.loading.transforms import Transform, Transforms, as_transforms, flattened
from lightning_data_kit.vision.transforms.adapters import adapted, library_of
from lightning_data_kit.vision.transforms.albumentations import Albumentations
from lightning_data_kit.vision.transforms.fusion.albumentations_library import AlbumentationsLibrary, is_named
from lightning_data_kit.vision.transforms.fusion.fused import FusedTransforms
from lightning_data_kit.vision.transforms.fusion.rules import Library, Values
from lightning_data_kit.vision.transforms.fusion.v2_library import V2Library
from lightning_data_kit.vision.transforms.torchvision import TorchvisionV1, TorchvisionV2, in_turn
from lightning_data_kit.vision.transforms.traits import members

# After one of these has run unfused, only the library knows what form the sample has.
_CHANGE_THE_FORM = {
    *("ToDtype", "ConvertImageDtype", "ToTensor", "Normalize", "ToFloat", "FromFloat", "ToTensorV2", "ToPILImage"),
    *("ConvertBoundingBoxFormat", "SetClampingMode", "FiveCrop", "TenCrop"),
}


class _Member(NamedTuple):
    transform: Any
    library: Library | None
    obstacle: str | None = None


class Fused(list[Any]):
    """What `fuse` returns: a list of transforms, which prints what has become of each of the user's."""

    lines: tuple[str, ...] = ()

    def __repr__(self) -> str:
        return "\n".join(["fuse(", *self.lines, ")"])

    def __call__(self, *sample: Any) -> Any:
        """Transform an image or a sample outside a DataModule, with draws that follow from the global generators."""
        rng, result = np.random.default_rng(random.getrandbits(64)), sample[0] if len(sample) == 1 else sample
        for transform in self._transforms:
            result = transform.apply(result, rng)
        return result

    @functools.cached_property
    def _transforms(self) -> list[Transform]:
        return as_transforms(adapted(self), "fuse")


def fuse(transforms: Transforms) -> Fused:
    """Speed up torchvision v2 or albumentations transforms by merging them into one resampling step.

    JPEGs are then decoded no larger than needed, and a final ``Normalize`` joins the batch's conversion to float.
    Random parameters keep the library's distributions, and pixels match the library's up to resampling differences.
    A transform that cannot be fused runs unchanged at its position. Print the result to see which were fused.

    Args:
        transforms: A list, a ``Compose`` or one transform, as ``train_transforms`` and ``eval_transforms`` take them.

    Example:
        >>> from torchvision.transforms import v2
        >>> fuse([v2.RandomResizedCrop(224), v2.RandomHorizontalFlip(), v2.RandomPerspective()])
        fuse(
          fused      RandomResizedCrop, RandomHorizontalFlip
          unchanged  RandomPerspective (it cannot be fused)
        )
    """
    fused, lines = Fused(), []
    judged = _judged(_members(transforms, V2Library(), AlbumentationsLibrary()))
    for (library, is_fused), group in itertools.groupby(judged, lambda own: (own.library, not own.obstacle)):
        found = list(group)
        run = [own.transform for own in found]
        if library and is_fused:
            fused.append(FusedTransforms(library, run))
            lines.append(f"  fused      {', '.join(map(_name, run))}")
        else:
            fused += [library.wrapped(run)] if library else run
            lines += [f"  unchanged  {_name(own.transform)} ({own.obstacle})" for own in found]
    fused.lines = tuple(lines)
    as_transforms(adapted(fused), "fuse")  # refuses what is no transform
    return fused


def _members(transforms: Any, v2: Library, albumentations: Library) -> Iterator[_Member]:
    """Take each ``Compose`` apart, and yield each transform with its library."""
    for transform in flattened(transforms):
        adapter = library_of(transform)
        if isinstance(transform, FusedTransforms):
            yield from _members(transform.unfused.transform, v2, albumentations)
        elif type(transform) is torch.nn.Sequential:
            yield from _members(list(transform), v2, albumentations)
        elif adapter is TorchvisionV2:
            yield from (_Member(own, v2) for own in in_turn(transform))
        elif adapter is Albumentations and not hasattr(sys.modules["albumentations"].BasicTransform, "should_apply"):
            yield _Member(transform, None, "AlbumentationsX draws its parameters in another way")
        elif adapter is Albumentations and not hasattr(transform, "is_check_shapes"):
            yield _Member(transform, albumentations)
        elif adapter is Albumentations and is_named(transform, "Compose"):
            library = AlbumentationsLibrary(transform)
            if obstacle := library.compose_obstacle():
                yield _Member(transform, None, obstacle)
            else:
                yield from (_Member(own, library) for own in transform.transforms)
        elif adapter is TorchvisionV1:
            yield _Member(transform, None, "only torchvision.transforms.v2 is fused")
        else:
            yield _Member(transform, None, "it cannot be fused" if adapter else "it is of neither library")


def _judged(found: Iterator[_Member]) -> Iterator[_Member]:
    """Yield each member with the reason, if there is one, that it cannot be fused where it stands."""
    values, barrier = Values.STORED, None
    for transform, library, obstacle in found:
        if library and not (obstacle := barrier or library.obstacle(transform, values)):
            values = max(values, getattr(library.rule(transform), "converts", None) or values)
        elif {base.__name__ for own in members(transform) for base in type(own).__mro__} & _CHANGE_THE_FORM:
            barrier = barrier or f"it comes after {_name(transform)}"
        yield _Member(transform, library, obstacle)


def _name(transform: Any) -> str:
    return str(getattr(transform, "__name__", type(transform).__name__))
