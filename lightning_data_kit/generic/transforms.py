"""Give each transform the part of a sample that it was written for."""

import copy
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import PIL.Image
import torch
from torchvision import tv_tensors

from lightning_data_kit.engine.loading.transforms import Call, Step, returned
from lightning_data_kit.engine.randomness import own_random_state, seed_globals
from lightning_data_kit.errors import DataError
from lightning_data_kit.generic.copying import copied
from lightning_data_kit.vision.samples import is_image_sample
from lightning_data_kit.vision.transforms.adapters import TorchvisionV1, TorchvisionV2

_TRIALS = 20
_GEOMETRY = {"boxes", "mask", "keypoints"}


class OnImage(Step):
    """An image transform on an ``(image, label)`` tuple or a row. A mask, boxes or keypoints move with the image."""

    def __init__(self, step: Step) -> None:
        self._step = step
        self.takes_rng = not isinstance(step, TorchvisionV1 | TorchvisionV2)

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        if type(sample) is tuple and len(sample) == 2 and type(sample[1]) is int:  # the usual case, made quick
            return self._step.apply(sample[0], rng), sample[1]
        if isinstance(self._step, TorchvisionV2) and _holds_tv_targets(sample):
            return self._step.transform(sample)
        if isinstance(sample, Mapping):
            if is_image_sample(sample) and _GEOMETRY & sample.keys():
                return self._step.apply(sample, rng)
            name = _image_field(sample)
            return {**sample, name: self._step.apply(sample[name], rng)}
        if not isinstance(sample, tuple | list):
            return self._step.apply(sample, rng)
        image, target = sample[0], sample[1] if len(sample) > 1 else ()
        if _size(image) and _size(image) in map(_size, sample[1 + _is_mask_of(target, image) :]):
            raise DataError(
                "An image transform would move the first item of the sample, but not another of the same size. Pass "
                "a function with a parameter for each item, or give masks as (H, W) or as tv_tensors.Mask."
            )
        if isinstance(target, Mapping) and _GEOMETRY & target.keys():
            target = self._step.apply({**target, "image": image}, rng)
            return _replaced(sample, target.pop("image"), target)
        if _is_mask_of(target, image):
            moved = self._step.apply({"image": image, "mask": np.asarray(target).squeeze().copy()}, rng)
            return _replaced(
                sample, moved["image"], moved["mask"].reshape(*np.shape(target)[:-2], *moved["mask"].shape)
            )
        return _replaced(sample, self._step.apply(image, rng))


class OnSample(Step):
    """The user's own function, which for a tuple may be written for its first item, for all of it, or for each item.

    One with several required parameters gets the items. Otherwise a trial on a copy of the first tuple decides: a
    function that turns the first item into a single thing is for that item, as torchvision's ``transform`` is.
    """

    takes_rng = False

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._form: str | None = "items" if _required_parameters(function) > 1 else None

    def apply(self, sample: Any, rng: np.random.Generator) -> Any:
        function, form = self._function, self._form
        if type(sample) is not tuple and not _is_pair(sample):
            return returned(function(sample), function)
        if form is None:
            form = self._form = self._form_for(sample)
        if form in ("items", "whole"):
            return returned(function(*sample) if form == "items" else function(sample), function)
        result = returned(function(sample[0]), function)
        if form == "first" and isinstance(result, tuple):
            raise DataError(
                f"It is unclear whether {function} is for a sample or for its first item. Give it a parameter for "
                "each item of the sample."
            )
        return (result, *sample[1:]) if type(sample) is tuple else _replaced(sample, result)

    def _form_for(self, sample: Any) -> str:
        if self._gives_one_thing(sample[0]):
            return "first"
        return "whole" if self._trial(sample, 0)[1] is not None else "views"  # such as two crops, or a tokeniser's dict

    def _gives_one_thing(self, item: Any) -> bool:
        for number in range(_TRIALS):
            given, result = self._trial(item, number)
            if result is not given:  # a transform that left it alone this time has shown nothing
                return result is not None and not _is_pair(result) and not isinstance(result, Mapping)
        return False

    def _trial(self, value: Any, key: int) -> tuple[Any, Any]:
        value = copy.deepcopy(copied(value))  # a deep copy alone would take along all that a tensor is a view of
        with own_random_state():
            seed_globals(key)
            try:
                return value, self._function(value)
            except Exception:
                return value, None


def routed(step: Step) -> Step:
    """Wrap a step of a transforms argument."""
    return OnSample(step.function) if isinstance(step, Call) else OnImage(step)


def _is_pair(sample: Any) -> bool:
    """Tell a tuple of fields from a list that is one value, such as token ids."""
    if isinstance(sample, tuple):
        return bool(sample)
    return isinstance(sample, list) and bool(sample) and not isinstance(sample[0], int | float | str)


def _replaced(sample: Any, *first: Any) -> Any:
    items = (*first, *sample[len(first) :])
    return sample._make(items) if hasattr(sample, "_make") else items


def _required_parameters(function: Callable[..., Any]) -> int:
    try:
        parameters = inspect.signature(function.forward if isinstance(function, torch.nn.Module) else function)
    except (TypeError, ValueError):  # a built-in
        return 1
    return sum(p.default is p.empty and p.kind <= p.POSITIONAL_OR_KEYWORD for p in parameters.parameters.values())


def _holds_tv_targets(value: Any) -> bool:
    if isinstance(value, Mapping | tuple):
        return any(map(_holds_tv_targets, value.values() if isinstance(value, Mapping) else value))
    return isinstance(value, tv_tensors.TVTensor) and not isinstance(value, tv_tensors.Image)


def _size(value: Any) -> tuple[int, ...] | None:
    """Return the (height, width) of an image, or ``None`` for anything else."""
    if isinstance(value, PIL.Image.Image):
        return value.height, value.width
    if not isinstance(value, torch.Tensor | np.ndarray) or value.ndim < 2:
        return None
    return tuple(value.shape[-2:] if isinstance(value, torch.Tensor) else value.shape[:2])


def _is_mask_of(target: Any, image: Any) -> bool:
    return (size := _size(target)) is not None and size == _size(image) and np.shape(target) in (size, (1, *size))


def _image_field(row: Mapping[str, Any]) -> str:
    names = [name for name, value in row.items() if _size(value)]
    if len(names) != 1:
        raise DataError(
            f"An image transform needs one image in each sample, but {list(row)} holds {len(names)}. Name the fields "
            "'image' and 'mask', or pass a function of the whole sample."
        )
    return names[0]
