"""What ``targets=`` adds to detection: its fields, and the keypoints that all splits and a checkpoint share."""

import numbers
from collections.abc import Sequence
from typing import Any, get_args

import numpy as np

from lightning_data_kit.annotations.keypoints import flip_of, numbered
from lightning_data_kit.engine.arguments import check_choice, check_count, shown
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.vision.fields import Field
from lightning_data_kit.vision.fields.instance_masks import InstanceMasks
from lightning_data_kit.vision.fields.keypoints import ObjectKeypoints
from lightning_data_kit.vision.fields.rotated_boxes import RotatedBoxes
from lightning_data_kit.vision.shapes import Target

_SAMPLES_TO_PROBE = 100


def check_arguments(module: Any) -> None:
    """Refuse ``targets``, ``mask_stride`` and ``keypoint_pairs`` that make no sense."""
    if isinstance(module.targets, str) or not isinstance(module.targets, Sequence):
        raise DataError(f"targets={shown(module.targets)} must be a list, such as ['masks'].")
    for target in module.targets:
        check_choice("targets", target, get_args(Target))
    check_count("mask_stride", module.mask_stride or 0)
    if module.mask_stride != 1 and "masks" not in module.targets:
        raise DataError("mask_stride needs targets=['masks'].")
    if module.keypoint_pairs is not None and "keypoints" not in module.targets:
        raise DataError("keypoint_pairs needs targets=['keypoints'].")


def fields_of(module: Any, keypoints: State | None) -> dict[str, Field]:
    """Return the fields of a DataModule's ``targets``, given what `fit_keypoints` found."""
    fields: dict[str, Field] = {"masks": InstanceMasks(module.mask_stride), "rotated_boxes": RotatedBoxes()}
    if keypoints is not None:
        count, pairs = len(keypoints["names"]), module.keypoint_pairs
        fields["keypoints"] = ObjectKeypoints(count, keypoints["pairs"] if pairs is None else _checked(pairs, count))
    return {name: field for name, field in fields.items() if name in module.targets}


def fit_keypoints(sources: Sequence[Any]) -> State:
    """Return the ``names`` of the keypoints, and the ``pairs`` that a mirror swaps, or ``None`` if no source tells."""
    found = [own for source in sources if (own := keypoint_names(source))]
    names = next((own for own in found if own != numbered(len(own))), found[0] if found else _probed(sources[0]))
    for source in sources:
        check_keypoints(source, names, "another split")
    flips = (getattr(source, "keypoint_flip", None) for source in sources)
    flip = next((own for own in flips if own is not None), (0,) if len(names) == 1 else flip_of(names))
    if flip is None:
        return {"names": list(names), "pairs": None}
    if sorted(flip) != list(range(len(names))) or any(flip[other] != own for own, other in enumerate(flip)):
        raise DataError(f"The keypoints' flip order {list(flip)} must swap pairs of the {len(names)} keypoints.")
    return {"names": list(names), "pairs": [[own, int(other)] for own, other in enumerate(flip) if own < other]}


def keypoint_names(source: Any) -> tuple[str, ...]:
    """Return what a source calls its keypoints, if it says."""
    return tuple(map(str, getattr(source, "keypoint_names", ())))


def check_keypoints(source: Any, names: Sequence[str], origin: str) -> None:
    """Refuse a source with other keypoints than these, or with these in another order."""
    own, plain = keypoint_names(source), numbered(len(names))
    if own and own != tuple(names) and not (len(own) == len(names) and plain in (own, tuple(names))):
        raise DataError(
            f"The annotations have the keypoints {list(own)}, but {origin} has {list(names)}. Give both the same "
            "ones, in the same order."
        )


def _probed(source: Any) -> tuple[str, ...]:
    """Number the keypoints of a source that does not name them."""
    for index in range(min(len(source), _SAMPLES_TO_PROBE)):
        if len(shape := np.shape(source[index].get("keypoints"))) == 3 and shape[1]:
            return numbered(shape[1])
    raise DataError(
        "targets has 'keypoints', but the first samples have none of shape (n, K, 3). If later ones do, give the "
        "source a `keypoint_names` attribute."
    )


def _checked(pairs: Any, count: int) -> list[tuple[int, int]]:
    are_pairs = isinstance(pairs, Sequence) and all(isinstance(pair, Sequence) and len(pair) == 2 for pair in pairs)
    places = [place for pair in pairs for place in pair] if are_pairs else [None]
    if not all(isinstance(it, numbers.Integral) and it in range(count) and places.count(it) == 1 for it in places):
        raise DataError(
            f"keypoint_pairs={pairs!r} must be pairs of different keypoints, numbered from 0 to {count - 1}."
        )
    return [(first, second) for first, second in pairs]
