"""Write labels on a batch's images, and a model's predictions beside them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch

from lightning_data_kit.classification.batch import ClassificationBatch
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import MOST_SAMPLES
from lightning_data_kit.inspection.models import probabilities, tensor_in
from lightning_data_kit.inspection.pictures import INK
from lightning_data_kit.vision import drawing

_RIGHT, _WRONG = (26, 127, 55), (207, 34, 46)


def spelled(label: torch.Tensor, classes: Sequence[str] | None) -> str:
    """Spell out one sample's class, its classes with their shares, or its regression targets."""
    values = np.atleast_1d(label.float().numpy(force=True))
    if not classes:
        return ", ".join(f"{value:.4g}" for value in values)
    if not label.ndim:
        return classes[int(label)]
    shown = np.flatnonzero(values >= 0.005).tolist()
    return ", ".join(classes[at] + (f" {values[at]:.2f}" if values[at] < 0.995 else "") for at in shown) or "none"


def labels_sheet(batch: ClassificationBatch, output: Any, fitted: State, min_score: float) -> PIL.Image.Image:
    """Write the truth and the prediction on each image: on green if it is right, and on red if it is wrong."""
    classes, task = fitted["classes"], fitted["task"]
    predicted = tensor_in(output, len(batch.ids), "class numbers or values of [B], or scores of [B, classes]")
    if classes:
        predicted = _class_shares(predicted, len(classes), task == "multilabel", min_score)

    def draw(picture: PIL.Image.Image, index: int, zoom: float) -> None:
        own, fill = predicted[index], INK
        lines = [f"predicted: {spelled(own, classes)}"]
        if batch.labels is not None:
            lines.insert(0, f"truth: {spelled(truth := batch.labels[index].cpu(), classes)}")
            if classes:
                best = truth.argmax() if truth.ndim else truth
                is_right = torch.equal(own > 0, truth > 0.5) if task == "multilabel" else own[best] > 0
                fill = _RIGHT if is_right else _WRONG
                lines[1] += "" if is_right else " (wrong)"
        drawing.banner(picture, lines, fill)

    return drawing.sheet(batch.normalization.undo(batch.images[:MOST_SAMPLES].float()), batch.names, draw)


def _class_shares(output: torch.Tensor, count: int, is_multilabel: bool, min_score: float) -> torch.Tensor:
    """Return [B, classes], with the probability of each predicted class and 0 for the others."""
    if output.shape[1:] in ((), (1,)) and not is_multilabel:
        output = output.reshape(-1)
        if output.is_floating_point() and count == 2:
            output = torch.stack([1 - probabilities(output), probabilities(output)], dim=1)
        elif not output.is_floating_point() and ((output >= 0) & (output < count)).all():
            return torch.nn.functional.one_hot(output.long(), count).float()
    if output.shape[1:] != (count,):
        raise DataError(f"predictions must be class numbers under {count:,}, or {count:,} scores for each image.")
    if is_multilabel:
        return (shares := probabilities(output)).where(shares >= min_score, 0)
    are_shares = (output >= 0).all() and (output.sum(dim=1) - 1).abs().max() < 0.02
    shares = output.float() if are_shares else output.float().softmax(dim=1)
    return shares.clamp(min=0.005) * torch.nn.functional.one_hot(shares.argmax(dim=1), count)
