"""Mask R-CNN and Keypoint R-CNN train from YAML, and their own outputs are written as COCO results."""

import json
import math

import pytest
from pycocotools import mask as coco_mask

from examples import keypoint_rcnn, mask_rcnn
from lightning_data_kit import PredictionWriter
from tests.detection.painted import write
from tests.helpers import quiet_trainer

TINY = {"model.weights": "null", "model.backbone": "resnet18", "model.proposals": 4, "data.image_size": 64}
TINY |= {"data.batch_size": 2, "data.num_workers": 0, "data.val": 0.25, "trainer.accelerator": "cpu"}
TINY |= {"trainer.max_steps": 1, "trainer.val_check_interval": 1, "trainer.num_sanity_val_steps": 0}
TINY |= {"trainer.enable_checkpointing": "false", "trainer.devices": 1}


@pytest.mark.parametrize(("example", "metric"), [(mask_rcnn, "mask_map"), (keypoint_rcnn, "pck")])
def test_it_trains_and_predicts(example, metric, tmp_path):
    settings = TINY | {"data.annotations": write(tmp_path, 8), "data.predict": tmp_path / "0.png"}
    settings = {"config": example.__file__.replace(".py", ".yaml"), "trainer.default_root_dir": tmp_path} | settings
    run = example.main(["fit", *(f"--{name}={value}" for name, value in settings.items())])
    assert math.isfinite(run.trainer.callback_metrics["loss"]) and 0 <= run.trainer.callback_metrics[metric] <= 1
    run.model.detector.roi_heads.detections_per_img = 2
    quiet_trainer(callbacks=[PredictionWriter(tmp_path / "out.json")]).predict(run.model, datamodule=run.datamodule)
    result = json.loads((tmp_path / "out.json").read_text())[0]
    if example is mask_rcnn:
        assert coco_mask.decode(result["segmentation"]).shape == (121, 150)
    else:
        assert len(result["keypoints"]) == 12
