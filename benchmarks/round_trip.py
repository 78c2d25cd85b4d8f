"""Score COCO's true masks after the loader and ``to_coco``: the best that any model can reach at an image size.

python -m benchmarks.round_trip instances_val2017.json IMAGES
"""

import argparse
import contextlib
import io

import torch
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from lightning_data_kit import DetectionDataModule

SIZES = [{}, {"image_size": 640}, {"image_size": 512}, {"image_size": 640, "mask_stride": 4}]


def as_prediction(target: dict) -> dict:
    kept = target["iscrowd"] == 0
    return {name: target[name][kept] for name in ("boxes", "labels", "masks")} | {"scores": torch.ones(int(kept.sum()))}


def average_precision(annotations: str, results: list[dict], kind: str) -> float:
    with contextlib.redirect_stdout(io.StringIO()):
        truth = COCO(annotations)
        scoring = COCOeval(truth, truth.loadRes(results), kind)
        scoring.evaluate()
        scoring.accumulate()
        scoring.summarize()
    return scoring.stats[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("annotations")
    parser.add_argument("images")
    options = parser.parse_args()
    for sizes in SIZES:
        data = DetectionDataModule(
            options.annotations, options.images, targets=["masks"], val=options.annotations, batch_size=2, **sizes
        )
        batches = data.val_dataloader()
        results = [row for batch in batches for row in batch.to_coco(list(map(as_prediction, batch.targets)))]
        boxes, masks = (average_precision(options.annotations, results, kind) for kind in ("bbox", "segm"))
        print(f"{sizes or 'not resized'}: boxes {boxes:.2f}, masks {masks:.2f}")


if __name__ == "__main__":
    main()
