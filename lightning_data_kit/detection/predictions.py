"""Detections as the prediction writer takes them: COCO results, or a table of boxes that reads as annotations."""

from typing import Any

import numpy as np
import pandas as pd

from lightning_data_kit.annotations.contents import CORNERS
from lightning_data_kit.detection.batch import DetectionBatch
from lightning_data_kit.engine.predicted import Predicted


def predicted(batch: DetectionBatch, output: Any, classes: list[str] | None, suffix: str) -> Predicted:
    """Return a row for each detection. A table also has one, with an empty box, for each image without any."""
    ids = batch.ids.cpu().numpy()
    if suffix == ".json":
        results = pd.DataFrame(batch.to_coco(output), columns=["image_id", "category_id", "bbox", "score"])
        return Predicted(results.set_axis(results["image_id"].map(dict(zip(batch.image_ids, ids, strict=True)))))
    images, corners, labels, scores = batch.detections(output)
    rows = pd.DataFrame(corners, images, list(CORNERS))
    rows.insert(0, "label", np.array(classes)[labels] if classes else labels)
    names = pd.DataFrame({"filename": batch.names})
    rows = names.join(rows.assign(score=scores))
    return Predicted(rows.set_axis(ids[rows.index]))
