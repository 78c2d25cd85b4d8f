"""Draw a batch of images with its targets, alone or beside a model's predictions."""

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.inspection import MOST_SAMPLES
from lightning_data_kit.vision import drawing
from lightning_data_kit.vision.batch import ImageBatch


def batch_sheet(batch: ImageBatch, classes: Sequence[str]) -> PIL.Image.Image:
    """Draw the first samples with their targets: fewer and larger if any is crowded."""
    crowded = _is_crowded(batch)
    images = batch.normalization.undo(batch.images[: drawing.MOST_CROWDED if crowded else MOST_SAMPLES].float())
    targets = batch.targets if isinstance(getattr(batch, "targets", None), dict) else {}
    draw_targets = functools.partial(batch.draw_targets, classes=classes)
    page = drawing.sheet(images, captions(batch.names, targets.values()), draw_targets, crowded)
    for name, field in batch.schema.fields_in(batch.columns()).items():
        if field.is_drawn_apart:
            alone = functools.partial(draw_targets, alone=name)
            page = drawing.stacked(page, drawing.sheet(images, [name] * len(images), alone, crowded))
    return _explained(page, batch, len(images), classes, _mask_values(batch) | (_labels(batch) if crowded else set()))


def comparison_sheet(
    batch: ImageBatch,
    classes: Sequence[str],
    draw_predicted: drawing.DrawTargets,
    remarks: Sequence[str],
    labels: Iterable[int],
    crowded: bool = False,
) -> PIL.Image.Image:
    """Draw the first samples twice: with their targets, and to the right with what was predicted.

    Args:
        remarks: A caption for each sample's prediction.
        labels: The predicted classes, for the legend.
    """
    crowded = crowded or _is_crowded(batch)
    images = batch.normalization.undo(batch.images[: drawing.MOST_CROWDED if crowded else MOST_SAMPLES // 2].float())
    alone = "mask" if batch.schema.fields["mask"].is_drawn_apart else None

    def draw(picture: PIL.Image.Image, number: int, zoom: float) -> None:
        if number % 2:
            draw_predicted(picture, number // 2, zoom)
        else:
            batch.draw_targets(picture, number // 2, zoom, classes, alone)

    words = [word for name, remark in zip(batch.names, remarks, strict=False) for word in (f"{name}: truth", remark)]
    page = drawing.sheet(images.repeat_interleave(2, dim=0), words, draw, crowded, in_pairs=True)
    return _explained(page, batch, len(images), classes, _mask_values(batch) | _labels(batch) | set(labels))


def captions(names: Sequence[str], fields: Iterable[Any]) -> list[str]:
    """Put beside each sample's name those fields of a batch that are one number for each."""
    labels = [field.tolist() for field in fields if isinstance(field, torch.Tensor) and field.shape == (len(names),)]
    return [" ".join([name, *(f"[{it:g}]" for it in own)]) for name, *own in zip(names, *labels, strict=True)]


def _explained(
    page: PIL.Image.Image, batch: ImageBatch, shown: int, classes: Sequence[str], labels: set[int]
) -> PIL.Image.Image:
    """Add a legend of some classes, and say so if samples are left out."""
    if labels:
        ignored = batch.ignore_index if batch.ignore_index in _mask_values(batch) else None
        names: dict[int | None, str] = dict(enumerate(classes))
        names[ignored] = f"ignored ({ignored})"
        page = drawing.with_legend(page, {it: names.get(it, str(it)) for it in sorted(labels)}, ignored)
    return (
        page if shown == len(batch.ids) else drawing.with_note(page, f"The first {shown} of {len(batch.ids)} images.")
    )


def _is_crowded(batch: ImageBatch) -> bool:
    each = batch.columns().get("boxes", ())[:MOST_SAMPLES]
    return any(int((boxes[:, 2] > boxes[:, 0]).sum()) > drawing.CROWD for boxes in each)


def _labels(batch: ImageBatch) -> set[int]:
    """Return the classes of the objects."""
    each = batch.columns().get("labels", ())[:MOST_SAMPLES] if "boxes" in batch.columns() else ()
    return {int(label) for own in each for label in own.tolist() if label >= 0}


def _mask_values(batch: ImageBatch) -> set[int]:
    masks = batch.columns().get("mask")
    if not isinstance(masks, torch.Tensor) or masks.ndim != 3:
        return set()
    return set(np.unique(masks[:MOST_SAMPLES].numpy(force=True)).tolist())
