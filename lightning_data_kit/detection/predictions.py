"""Detections as the prediction writer takes them: COCO results, or a table of boxes that reads as annotations."""

import json
from typing import Any

import numpy as np
import pandas as pd

from lightning_data_kit.annotations.contents import CORNERS
from lightning_data_kit.detection.batch import DetectionBatch
from lightning_data_kit.engine.predicted import Predicted
from lightning_data_kit.vision.fields.rotated_boxes import corners_of

_QUADRILATERAL = [f"{axis}{corner}" for corner in range(1, 5) for axis in "xy"]


def predicted(batch: DetectionBatch, output: Any, classes: list[str] | None, suffix: str) -> Predicted:
    """Return a row for each detection. A table also has one, with an empty box, for each image without any."""
    ids = batch.ids.cpu().numpy()
    if suffix == ".json":
        found = batch.to_coco(output)
        results = pd.DataFrame(found, columns=None if found else ["image_id", "category_id", "bbox", "score"])
        return Predicted(results.set_axis(results["image_id"].map(dict(zip(batch.image_ids, ids, strict=True)))))
    images, corners, labels, scores = batch.detections(output)
    rows, shapes = pd.DataFrame(corners, images, list(CORNERS)), batch.shapes(output)
    held = set.intersection(*map(set, shapes or output))
    if "rotated_boxes" in held:
        turned = corners_of(np.array([shape["rotated_boxes"] for shape in shapes]))
        rows = pd.DataFrame(turned.reshape(-1, 8), images, _QUADRILATERAL)
    if "masks" in held:
        rows["rle"] = pd.array([_starts_and_lengths(shape["masks"]) for shape in shapes], "string")
    if "keypoints" in held:
        rows["keypoints"] = pd.array([json.dumps(own["keypoints"].round(3).tolist()) for own in shapes], "string")
    rows.insert(0, "label", np.array(classes)[labels] if classes else labels)
    names = pd.DataFrame({"filename": batch.names})
    rows = names.join(rows.assign(score=scores))
    return Predicted(rows.set_axis(ids[rows.index]))


def _starts_and_lengths(runs: np.ndarray) -> str:
    """Write runs as Kaggle does: down the columns, from 1."""
    return " ".join(f"{start + 1} {stop - start}" for start, stop in runs.tolist())
