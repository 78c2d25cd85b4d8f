"""Other loaders of instance masks. ultralytics is optional, and is imported only where it cannot reach a network."""

import importlib.util
import os
import socket
import subprocess
import sys
from pathlib import Path

import torch
from torchvision import datasets
from torchvision.transforms import v2

SCALE, SHIFT, BRIGHTNESS, SATURATION, HUE = 0.5, 0.1, 0.4, 0.7, 0.015  # YOLO's recipe

_RESTARTED = "LDK_BENCHMARK_RESTARTED"
_NEW_NAMESPACE = ["unshare", "--net", "--map-root-user", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]


def is_offline() -> bool:
    """Tell whether loopback is this process's only network interface."""
    return [name for _, name in socket.if_nameindex()] == ["lo"]


def has_ultralytics() -> bool:
    return importlib.util.find_spec("ultralytics") is not None


def restart_offline() -> None:
    """Start this command again in a network namespace of its own, if ultralytics needs one and the system gives it."""
    if not has_ultralytics() or is_offline() or _RESTARTED in os.environ:
        return
    try:
        subprocess.run([*_NEW_NAMESPACE, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError):
        return
    os.execvpe("unshare", [*_NEW_NAMESPACE, sys.executable, *sys.orig_argv[1:]], os.environ | {_RESTARTED: "1"})


def with_ultralytics(folder: Path, options, cache: bool):
    """Its dataset for training, with its defaults, in a DataLoader whose workers do not run ahead of the epoch."""
    if not is_offline():
        raise RuntimeError("ultralytics runs only in a network namespace that has just loopback.")
    os.environ.update(YOLO_OFFLINE="true", YOLO_AUTOINSTALL="false", YOLO_VERBOSE="false", YOLO_CONFIG_DIR=str(folder))
    from ultralytics.cfg import get_cfg
    from ultralytics.data import build_yolo_dataset

    recipe = {"scale": SCALE, "translate": SHIFT, "hsv_v": BRIGHTNESS, "hsv_s": SATURATION, "hsv_h": HUE}
    settings = get_cfg(overrides={"task": "segment", "imgsz": options.size, "cache": cache and "ram", **recipe})
    settings.augmentations = []  # no albumentations on top
    data = {"names": {0: "object"}, "nc": 1, "channels": 3}
    dataset = build_yolo_dataset(settings, str(folder / "images"), options.batch_size, data)
    loader = _loader(dataset, dataset.collate_fn, options)

    def epoch():
        for batch in loader:
            yield batch["img"].float().div_(255), len(batch["cls"]), batch["masks"]

    return epoch


def with_v2(folder: Path, options):
    """CocoDetection as torchvision's tutorial uses it, but resized first, which is faster."""
    size = options.size
    steps = [
        v2.ToImage(),
        v2.Resize(None, max_size=size),
        v2.CenterCrop(size),
        v2.RandomAffine(0, (SHIFT, SHIFT), (1 - SCALE, 1 + SCALE), interpolation=v2.InterpolationMode.BILINEAR),
        v2.RandomHorizontalFlip(),
        v2.ColorJitter(BRIGHTNESS),
        v2.SanitizeBoundingBoxes(),
    ]
    dataset = datasets.CocoDetection(folder / "images", folder / "coco.json", transforms=v2.Compose(steps))
    loader = _loader(datasets.wrap_dataset_for_transforms_v2(dataset, ("boxes", "labels", "masks")), _stacked, options)

    def epoch():
        for images, counts, masks in loader:
            yield images.float().div_(255), sum(counts), masks.split(counts)

    return epoch


def _stacked(samples):
    images, targets = zip(*samples, strict=True)
    masks = [target["masks"] for target in targets]
    return torch.stack(images), list(map(len, masks)), torch.cat(masks)


def _loader(dataset, collate, options):
    workers = {"num_workers": options.workers, "persistent_workers": options.workers > 0}
    return torch.utils.data.DataLoader(dataset, options.batch_size, shuffle=True, collate_fn=collate, **workers)
