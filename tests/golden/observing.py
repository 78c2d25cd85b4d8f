"""Reduce what a DataModule gives to plain values, and compare those with the pinned ones."""

import contextlib
import hashlib
import itertools
import math
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import torch

import lightning_data_kit as ldk

HERE = Path(__file__).parent
STEPS_BEFORE_SAVING = 2
TOLERANCE = 0.002  # half a gray level, in the mean over an image

_LONGEST_LIST = 48
_ATTRIBUTES = (
    *("ids", "names", "original_sizes", "images", "targets", "masks", "extras"),
    *("numeric", "categorical", "target", "tokens", "lengths", "inputs"),
)


def exact(numbers):
    """Return a few integers as they are, and many as a digest."""
    numbers = np.asarray(numbers, "<i8").ravel()
    if len(numbers) <= _LONGEST_LIST:
        return " ".join(map(str, numbers))
    return f"{len(numbers)} numbers, sha256 {hashlib.sha256(numbers.tobytes()).hexdigest()[:16]}"


def moments(array):
    """Return the mean, and the means under a ramp along each axis, which a flip, shift or swap changes."""
    if not array.size:
        return []
    ramps = np.meshgrid(*(np.linspace(-2, 2, side) for side in array.shape), indexing="ij", sparse=True)
    return [round(float((array * weights).mean()), 4) for weights in (1.0, *ramps)]


def summarised(array, name):
    """Integers are pinned exactly. Floats and resampled masks, which vary with the CPU, by their moments."""
    kind = f"{array.dtype}{list(array.shape)}"
    if name == "masks":
        array = np.minimum(array, 3) / 4  # or one pixel of ignore_index would outweigh a class
    elif array.dtype.kind != "f":
        return f"{kind} {exact(array)}"
    if name == "area":
        array = np.sqrt(array)
    rows = array if array.ndim > 2 else [array]
    return [kind, *(moment for row in rows for moment in moments(row))]


def described(value, summarise, name=""):
    """Return a batch, or a part of one, with each array summarized."""
    if isinstance(value, ldk.Batch):
        value = {field: getattr(value, field) for field in _ATTRIBUTES if getattr(value, field, None) is not None}
    if isinstance(value, Mapping):
        return {field: described(item, summarise, field) for field, item in value.items()}
    if isinstance(value, list | tuple):
        return [described(item, summarise, name) for item in value]
    return summarise(np.asarray(value), name) if isinstance(value, torch.Tensor | np.ndarray) else value


def ids_of(batches):
    return [exact(batch.ids if isinstance(batch, ldk.Batch) else batch["id"]) for batch in batches]


def in_original_pixels(batch):
    with contextlib.suppress(ldk.DataError):  # mosaics and other libraries' training transforms cannot be undone
        return mapped_back(batch)


def mapped_back(batch):
    if isinstance(batch, ldk.DetectionBatch):
        return {"boxes": batch.to_original([target["boxes"] for target in batch.targets])}
    if isinstance(batch, ldk.SegmentationBatch):
        return {"masks": batch.to_original(batch.masks), "scores": batch.to_original(batch.images[:, 0])}
    return None


def epoch(module, number, rank=0, world_size=1):
    loader = module.loader("train", rank=rank, world_size=world_size)
    loader.set_epoch(number)
    return list(loader)


def observed(make, summarise=summarised, batches=1):
    """Return the splits, the orders and the values of the first batches of a DataModule."""
    module, found = make(), {}
    epochs = {f"train, epoch {number}": epoch(module, number) for number in (0, 1)}
    epochs |= {split: list(module.loader(split)) for split in ("val", "test") if module.has_split(split)}
    for name, steps in epochs.items():
        found[f"ids of {name}"] = ids_of(steps)
        for step, batch in enumerate(steps[:batches]):
            found[f"batch {step} of {name}"] = described(batch, summarise)
            if name != "train, epoch 1" and (original := in_original_pixels(batch)):
                found[f"batch {step} of {name}, in original pixels"] = described(original, summarise)
    for rank in range(3):
        found[f"ids of train, epoch 1, rank {rank} of 3"] = ids_of(epoch(module, 1, rank, 3))
        found[f"ids of val, rank {rank} of 3"] = ids_of(module.loader("val", rank=rank, world_size=3))
    if not isinstance(module, ldk.StreamDataModule):
        found |= {f"split {name}": exact(module.indices(name)) for name in ("train", "val")}
    return found


def observed_at_scale(make):
    """Return some ids of a source that is too long for its splits and orders to be listed."""
    module = make(length=100_000_000)
    return {
        "train": ids_of(module.batch_at(1, step, rank=2, world_size=3) for step in (0, 1, 10_000_000)),
        "val": ids_of(itertools.islice(module.loader("val"), 3)),
    }


def interrupted(make):
    """Return the state in the middle of the second epoch, and the ids that are left of that epoch and the next."""
    module = make()
    loader = module.loader("train")
    list(loader)
    batches = iter(loader)
    list(itertools.islice(batches, STEPS_BEFORE_SAVING))
    state = module.state_dict()
    return {"state": state, "rest of the epoch": ids_of(batches), "next epoch": ids_of(loader)}


def differences(found, pinned, place=""):
    """Yield a line for each pinned value that is missing or has changed. A dict may have gained keys."""
    if isinstance(pinned, dict) and isinstance(found, dict):
        for key, value in pinned.items():
            yield from differences(found.get(key, "<missing>"), value, f"{place}/{key}")
    elif isinstance(pinned, list) and isinstance(found, list) and len(found) == len(pinned):
        for index, pair in enumerate(zip(found, pinned, strict=True)):
            yield from differences(*pair, f"{place}/{index}")
    elif isinstance(pinned, float) and isinstance(found, float):
        if not math.isclose(found, pinned, abs_tol=TOLERANCE):
            yield f"{place}: {found}, pinned {pinned}"
    elif found != pinned:
        yield f"{place}: {found!r}, pinned {pinned!r}"
