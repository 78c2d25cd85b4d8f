"""The translations of torchvision v2's transforms. In each, ``d`` is the draft and ``p`` what ``t`` has drawn."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torchvision import tv_tensors

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields.boxes import areas, shorter_sides
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Size, scaled, translation
from lightning_data_kit.vision.transforms.algebra import geometry, policies
from lightning_data_kit.vision.transforms.algebra import operations as ops
from lightning_data_kit.vision.transforms.algebra.colors import stored
from lightning_data_kit.vision.transforms.algebra.draft import Draft, Fill
from lightning_data_kit.vision.transforms.fusion.iou_crop import iou_crop
from lightning_data_kit.vision.transforms.fusion.rules import Rule, Values, do_nothing, resized, resized_crop

Drawn = dict[str, Any]

_color = functools.partial(Rule, until=Values.SCALED)
_filter = functools.partial(_color, needs_pixels=True)
_to_float = functools.partial(Rule, lambda d, t, p: _scale(d), converts=Values.SCALED)
_REWRAP = Rule(do_nothing, converts=Values.STORED)


def fills(t: Any) -> tuple[Fill, float]:
    """Return what a transform pads images with, and masks."""
    if not isinstance(t.fill, dict):
        return t.fill or 0, 0
    image, mask = (t.fill.get(kind, t.fill.get("others")) or 0 for kind in (tv_tensors.Image, tv_tensors.Mask))
    return image, np.ravel(mask)[0].item()


def image_dtype(t: Any) -> Any:
    """Return the type that ``ToDtype`` gives images, unless it also converts boxes or keypoints."""
    if not isinstance(t.dtype, dict):
        return t.dtype
    others = (dtype for kind, dtype in t.dtype.items() if kind not in (tv_tensors.Image, tv_tensors.Mask))
    return None if any(others) else t.dtype.get(tv_tensors.Image)


def _fitted(size: Size, wanted: list[int] | None, cap: int | None) -> Size:
    """Return what ``Resize`` makes of a size."""
    if wanted and len(wanted) == 2:
        return wanted[0], wanted[1]
    short, long = sorted(size)
    if wanted:
        short, long = wanted[0], int(wanted[0] * long / short)
    if cap and (not wanted or long > cap):
        short, long = int(cap * short / long), cap
    return (long, short) if size[1] <= size[0] else (short, long)


def _resized_crop(d: Draft, t: Any, p: Drawn) -> None:
    ops.crop(d, **p)
    ops.resize(d, t.size)


def _center_crop(d: Draft, t: Any, p: Drawn) -> None:
    spare = d.size[0] - t.size[0], d.size[1] - t.size[1]
    top, left = (round(pixels / 2) if pixels > 0 else -(-pixels // 2) for pixels in spare)
    ops.crop(d, top, left, t.size[0], t.size[1])


def _random_crop(d: Draft, t: Any, p: Drawn) -> None:
    ops.crop(d, p["top"] - p["padding"][1], p["left"] - p["padding"][0], p["height"], p["width"], *fills(t))


def _pad(d: Draft, t: Any, padding: Any) -> None:
    left, top, right, bottom = np.resize(padding, 4).tolist()
    ops.pad(d, left, top, right, bottom, *fills(t))


def _affine(d: Draft, t: Any, angle: float, translate: Any = (0, 0), scale: float = 1, shear: Any = (0, 0)) -> None:
    matrix = geometry.affine(t.center or geometry.middle(d.size), -angle, scale, shear)
    d.move(translation(*translate) @ matrix, None, *fills(t))


def _jittered(t: Any, size: Size) -> Size:
    return scaled(size, min(t.target_size[1] / size[0], t.target_size[0] / size[1]) * max(t.scale_range))


def _jitter(d: Draft, p: Drawn, order: list[int]) -> None:
    ops.jitter(d, [p[f"{name}_factor"] for name in ops.JITTER], order)


def _distort(d: Draft, t: Any, p: Drawn) -> None:
    _jitter(d, p, [0, 1, 2, 3] if p["contrast_before"] else [0, 2, 3, 1])
    if p["channel_permutation"] is not None:
        ops.permute_channels(d, p["channel_permutation"].tolist())


def _solarize(d: Draft, t: Any, p: Drawn) -> None:
    if t.threshold > (white := 1 if d.normalization else d.white):
        raise DataError(f"RandomSolarize's threshold is {t.threshold}, but this image's values are from 0 to {white}.")
    ops.solarize(d, t.threshold / white)


def _erase(d: Draft, t: Any, p: Drawn) -> None:
    if p["v"] is not None:
        ops.erase(d, p["i"], p["j"], p["h"], p["w"], t.value)


def _sanitize(d: Draft, t: Any, p: Drawn) -> None:
    if (boxes := d.boxes()) is not None:
        d.keep((shorter_sides(boxes) >= t.min_size - 1e-4) & (areas(boxes) >= t.min_area - 1e-4))


def _scale(d: Draft) -> None:
    d.normalization = d.normalization or Normalization()


def _normalize(d: Draft, t: Any, p: Drawn) -> None:
    d.normalization = Normalization(tuple(map(float, t.mean)), tuple(map(float, t.std)))


def _to_uint8(d: Draft, t: Any, p: Drawn) -> None:
    if d.dtype != np.uint8:
        d.filter(lambda image: stored(image * 255, np.dtype(np.uint8)))


def _pick(count: int) -> int:
    return int(torch.randint(count, ()))


def uniform() -> float:
    """Draw from 0 to 1 as torchvision does."""
    return torch.rand(()).item()


def _policy(d: Draft, t: Any, space: policies.Space, strength: Callable[[], float], name: str | None = None) -> None:
    choice = policies.chosen(name or policies.NAMES[_pick(len(policies.NAMES))], space, strength, uniform)
    if (matrix := choice.matrix(d.size)) is not None:
        d.move(matrix, None, *fills(t))
    choice.recolor(d)


def _rand_augment(d: Draft, t: Any, p: Drawn) -> None:
    for _ in range(t.num_ops):
        _policy(d, t, policies.STANDARD, lambda: t.magnitude / (t.num_magnitude_bins - 1))


def _trivial_augment(d: Draft, t: Any, p: Drawn) -> None:
    _policy(d, t, policies.WIDE, lambda: _pick(t.num_magnitude_bins) / (t.num_magnitude_bins - 1))


def _auto_augment(d: Draft, t: Any, p: Drawn) -> None:
    learned = vars(t)["_policies"]  # torchvision has no public way to read them
    for name, probability, magnitude in learned[_pick(len(learned))]:
        if uniform() <= probability:
            _policy(d, t, policies.STANDARD, lambda magnitude=magnitude: magnitude / 9, name)  # type: ignore[misc]


RULES = {
    "RandomHorizontalFlip": Rule(lambda d, t, p: ops.flip(d, horizontal=True)),
    "RandomVerticalFlip": Rule(lambda d, t, p: ops.flip(d, horizontal=False)),
    "Resize": Rule(
        lambda d, t, p: ops.resize(d, _fitted(d.size, t.size, t.max_size)),
        "size max_size",
        accepts=lambda t: not (t.size and t.max_size) or (len(t.size) == 1 and t.size[0] < t.max_size),
        extremes=lambda t, size: resized(size, _fitted(size, t.size, t.max_size)),
    ),
    "RandomResize": Rule(
        lambda d, t, p: ops.resize(d, _fitted(d.size, p["size"], None)),
        "min_size max_size",
        extremes=lambda t, size: resized(size, _fitted(size, [t.max_size], None)),
    ),
    "RandomShortestSize": Rule(
        lambda d, t, p: ops.resize(d, p["size"]),
        "min_size max_size",
        extremes=lambda t, size: resized(size, _fitted(size, [max(t.min_size)], t.max_size)),
    ),
    "ScaleJitter": Rule(
        lambda d, t, p: ops.resize(d, p["size"]),
        "target_size scale_range",
        extremes=lambda t, size: resized(size, _jittered(t, size)),
        resamples=True,
    ),
    "RandomResizedCrop": Rule(_resized_crop, "size scale ratio", extremes=resized_crop, resamples=True),
    "CenterCrop": Rule(_center_crop, "size", extremes=lambda t, size: [(tuple(t.size), 1)]),
    "RandomCrop": Rule(_random_crop, "size padding pad_if_needed", extremes=lambda t, size: [(tuple(t.size), 1)]),
    "RandomIoUCrop": Rule(
        lambda d, t, p: iou_crop(d, t, p["rng"]),
        "min_scale max_scale min_aspect_ratio max_aspect_ratio sampler_options trials",
        extremes=lambda t, size: [(size, 1), (scaled(size, t.min_scale), 1)],
        resamples=True,
    ),
    "Pad": Rule(lambda d, t, p: _pad(d, t, t.padding), "padding", accepts=lambda t: np.min(t.padding) >= 0),
    "RandomZoomOut": Rule(lambda d, t, p: _pad(d, t, p["padding"]), "side_range"),
    "RandomRotation": Rule(lambda d, t, p: _affine(d, t, -p["angle"]), "degrees center", resamples=True),
    "RandomAffine": Rule(
        lambda d, t, p: _affine(d, t, **p),
        "degrees translate scale shear center",
        extremes=lambda t, size: [(size, geometry.detail_for(max(t.scale or [1])))],
        resamples=True,
    ),
    "ColorJitter": _color(lambda d, t, p: _jitter(d, p, p["fn_idx"].tolist()), "brightness contrast saturation hue"),
    "RandomPhotometricDistort": _color(_distort, "brightness contrast saturation hue"),
    "RandomChannelPermutation": _color(lambda d, t, p: ops.permute_channels(d, p["permutation"].tolist())),
    "Grayscale": _color(lambda d, t, p: ops.grayscale(d, t.num_output_channels), "num_output_channels"),
    "RandomGrayscale": _color(lambda d, t, p: ops.saturation(d, 0)),
    "RGB": _color(lambda d, t, p: ops.grayscale(d, 3) if d.channels == 1 else None),
    "RandomInvert": _color(lambda d, t, p: ops.invert(d)),
    "RandomPosterize": _color(lambda d, t, p: ops.posterize(d, t.bits), "bits"),
    "RandomSolarize": _color(_solarize, "threshold"),
    "RandomAutocontrast": _filter(lambda d, t, p: ops.autocontrast(d)),
    "RandomEqualize": _filter(lambda d, t, p: ops.equalize(d)),
    "RandomAdjustSharpness": _filter(lambda d, t, p: ops.sharpness(d, t.sharpness_factor), "sharpness_factor"),
    "GaussianBlur": Rule(
        lambda d, t, p: ops.blur(d, p["sigma"][0], t.kernel_size), "kernel_size sigma", needs_pixels=True
    ),
    "RandomErasing": Rule(_erase, "scale ratio", needs_pixels=True),
    "RandAugment": _filter(
        _rand_augment, "num_ops magnitude num_magnitude_bins", lambda t: 0 <= t.magnitude < t.num_magnitude_bins != 1
    ),
    "TrivialAugmentWide": _filter(_trivial_augment, "num_magnitude_bins", lambda t: t.num_magnitude_bins > 1),
    "AutoAugment": _filter(_auto_augment, "policy"),
    "SanitizeBoundingBoxes": Rule(_sanitize, "min_size min_area labels_getter"),
    "ClampBoundingBoxes": Rule(do_nothing),
    "ConvertBoundingBoxFormat": Rule(do_nothing, "format", lambda t: str(t.format).upper().split(".")[-1] == "XYXY"),
    "Identity": Rule(do_nothing),
    "ToImage": _REWRAP,
    "PILToTensor": _REWRAP,
    "ToPureTensor": _REWRAP,
    "ToTensor": _to_float(),
    "ConvertImageDtype": _to_float("dtype", lambda t: t.dtype == torch.float32),
    "ToDtype": _to_float("dtype scale", lambda t: t.scale and image_dtype(t) == torch.float32),
    "ToDtype(uint8)": Rule(_to_uint8, "dtype scale", lambda t: t.scale, until=Values.STORED, converts=Values.STORED),
    "Normalize": Rule(
        _normalize,
        "mean std",
        lambda t: 0 <= min(t.mean) <= max(t.mean) <= 1 and min(t.std) > 0,
        until=Values.SCALED,
        converts=Values.NORMALIZED,
    ),
}
