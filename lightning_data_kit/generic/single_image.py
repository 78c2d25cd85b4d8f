"""Run torchvision's v2 transforms on a single image, without searching it for further inputs.

For a 32 px image, that search takes a fifth of the time.
"""
# ruff: noqa: SLF001

from typing import Any

import PIL.Image
import torch
from torchvision.transforms import v2

IMAGE_TYPES = (PIL.Image.Image, torch.Tensor)


def call_v2(transform: Any, image: Any) -> Any:
    """Return ``transform(image)``."""
    forward = getattr(getattr(transform, "forward", None), "__func__", None)
    is_standard = forward in (v2.Transform.forward, v2.Compose.forward) and isinstance(image, IMAGE_TYPES)
    if not is_standard or transform._forward_hooks or transform._forward_pre_hooks:
        return transform(image)
    if type(transform) is v2.Compose:
        for step in transform.transforms:
            image = call_v2(step, image)
        return image
    if not type(transform).__module__.startswith("torchvision.") or not transform._needs_transform_list([image])[0]:
        return transform(image)
    transform.check_inputs([image])
    return transform.transform(image, transform.make_params([image]))
