"""The translations of albumentations' transforms. In each, ``d`` is the draft and ``p`` what ``t`` has drawn."""

import functools
from typing import Any

import numpy as np

from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.normalization import Normalization
from lightning_data_kit.vision.resampling import Size, scaled
from lightning_data_kit.vision.transforms.algebra import geometry
from lightning_data_kit.vision.transforms.algebra import operations as ops
from lightning_data_kit.vision.transforms.algebra.draft import Draft
from lightning_data_kit.vision.transforms.fusion.rules import Extremes, Rule, Values, do_nothing, resized, resized_crop

Drawn = dict[str, Any]

_color = functools.partial(Rule, until=Values.STORED)
# Each symmetry of the square as quarter turns, and whether a left-right flip comes first.
_SYMMETRIES = {
    "e": (0, 0),
    "r90": (1, 0),
    "r180": (2, 0),
    "r270": (3, 0),
    "h": (0, 1),
    "t": (1, 1),
    "v": (2, 1),
    "hvt": (3, 1),
}


def _symmetry(d: Draft, name: str) -> None:
    quarters, flips = _SYMMETRIES[name]
    if flips:
        ops.flip(d, horizontal=True)
    ops.turn(d, quarters)


def _either_way_up(t: Any, size: Size) -> Extremes:
    return [(size, 1), ((size[1], size[0]), 1)]


def _pad(d: Draft, t: Any, p: Drawn) -> None:
    ops.pad(d, p["pad_left"], p["pad_top"], p["pad_right"], p["pad_bottom"], t.fill, t.fill_mask)


def _crop(d: Draft, t: Any, p: Drawn) -> None:
    if p.get("pad_params"):
        _pad(d, t, p["pad_params"])
    left, top, right, bottom = p["crop_coords"]
    if bottom > d.size[0] or right > d.size[1]:
        raise DataError(f"{type(t).__name__} reaches {(bottom, right)}, outside an image of {d.size}.")
    ops.crop(d, top, left, bottom - top, right - left)


def _resized_crop(d: Draft, t: Any, p: Drawn) -> None:
    _crop(d, t, p)
    ops.resize(d, t.size)


def _at_most(side: Any, t: Any, size: Size) -> Extremes:
    return resized(size, scaled(size, np.max(t.max_size).item() / side(size)))


def _affine(d: Draft, t: Any, p: Drawn) -> None:
    d.move(np.asarray(p["bbox_matrix"], float), None, t.fill, t.fill_mask)


def _zoomed(t: Any, size: Size) -> Extremes:
    return [(size, geometry.detail_for(max(*t.scale["x"], *t.scale["y"])))]


def _jitter(d: Draft, t: Any, p: Drawn) -> None:
    ops.jitter(d, [p[name] for name in ops.JITTER], p["order"])


def _own(t: Any, p: Drawn) -> Any:
    """Return the library's own function of an image, with these draws."""
    return lambda image: t.apply(image.copy(), **p)


def _normalize(d: Draft, mean: Any, std: Any, white: float) -> None:
    d.normalization = Normalization(*(tuple((np.ravel(own) * white / d.white).tolist()) for own in (mean, std)))


def _has_a_black(t: Any) -> bool:
    """Tell whether a Normalize's zero, which pads the batch, is a color."""
    return bool(np.min(t.mean) >= 0 and np.max(t.mean) * t.max_pixel_value <= 255 and np.min(t.std) > 0)


_CROP = Rule(_crop, "height width pad_if_needed pad_position", extremes=lambda t, size: [((t.height, t.width), 1)])
_BY_SCALE = Rule(lambda d, t, p: ops.resize(d, scaled(d.size, p["scale"])), "max_size")
_SYMMETRY = Rule(lambda d, t, p: _symmetry(d, p["group_element"]), extremes=_either_way_up)
_CURVE = _color(lambda d, t, p: ops.curve(d, _own(t, p)), "*")
_FILTER = _color(lambda d, t, p: d.filter(_own(t, p)), "*", needs_pixels=True)

RULES = {
    "HorizontalFlip": Rule(lambda d, t, p: ops.flip(d, horizontal=True)),
    "VerticalFlip": Rule(lambda d, t, p: ops.flip(d, horizontal=False)),
    "Transpose": Rule(lambda d, t, p: _symmetry(d, "t"), extremes=_either_way_up),
    "RandomRotate90": Rule(lambda d, t, p: ops.turn(d, p["factor"]), extremes=_either_way_up),
    "D4": _SYMMETRY,
    "SquareSymmetry": _SYMMETRY,
    "Resize": Rule(
        lambda d, t, p: ops.resize(d, (t.height, t.width)),
        "height width",
        extremes=lambda t, size: resized(size, (t.height, t.width)),
    ),
    "LongestMaxSize": _BY_SCALE._replace(extremes=functools.partial(_at_most, max)),
    "SmallestMaxSize": _BY_SCALE._replace(extremes=functools.partial(_at_most, min)),
    "RandomScale": Rule(
        lambda d, t, p: ops.resize(d, [int(side * p["scale"]) for side in d.size]),
        "scale_limit",
        extremes=lambda t, size: resized(size, scaled(size, 1 + max(t.scale_limit))),
        resamples=True,
    ),
    "RandomCrop": _CROP,
    "CenterCrop": _CROP,
    "Crop": Rule(_crop, "x_min y_min x_max y_max", extremes=lambda t, _: [((t.y_max - t.y_min, t.x_max - t.x_min), 1)]),
    "RandomResizedCrop": Rule(_resized_crop, "size scale ratio", extremes=resized_crop, resamples=True),
    "PadIfNeeded": Rule(_pad, "min_height min_width pad_height_divisor pad_width_divisor position"),
    "Affine": Rule(
        _affine,
        "scale translate_percent translate_px rotate shear keep_ratio balanced_scale",
        extremes=_zoomed,
        resamples=True,
    ),
    "ShiftScaleRotate": Rule(
        _affine, "shift_limit shift_limit_x shift_limit_y scale_limit rotate_limit", extremes=_zoomed, resamples=True
    ),
    "Rotate": Rule(_affine, "limit", resamples=True),
    "RandomBrightnessContrast": _color(
        lambda d, t, p: ops.multiply_add(d, p["alpha"], p["beta"]), "brightness_limit contrast_limit ensure_safe_range"
    ),
    "ColorJitter": _color(_jitter, "brightness contrast saturation hue"),
    "ToGray": _color(
        lambda d, t, p: ops.grayscale(d, t.num_output_channels) if d.channels > 1 else None, "num_output_channels"
    ),
    "ChannelShuffle": _color(
        lambda d, t, p: ops.permute_channels(d, p["channels_shuffled"]) if d.channels > 1 else None
    ),
    "HueSaturationValue": _color(lambda d, t, p: ops.per_pixel(d, _own(t, p)), "*"),
    **dict.fromkeys(("RandomGamma", "Solarize", "Posterize", "InvertImg", "RGBShift"), _CURVE),
    **dict.fromkeys(("Blur", "GaussianBlur", "MedianBlur", "MotionBlur", "Sharpen", "CLAHE", "GaussNoise"), _FILTER),
    "NoOp": Rule(do_nothing),
    "ToTensorV2": Rule(do_nothing, converts=Values.STORED),
    "ToFloat": _color(lambda d, t, p: _normalize(d, 0, 1, d.white), converts=Values.SCALED),
    "Normalize": _color(
        lambda d, t, p: _normalize(d, t.mean, t.std, t.max_pixel_value),
        "mean std max_pixel_value",
        _has_a_black,
        converts=Values.NORMALIZED,
    ),
}
