"""Masks, keypoints and rotated boxes on their way back to the files' pixels, and in checks and previews."""

import json

import albumentations as A
import numpy as np
import pytest
import torch
from pycocotools import mask as coco_mask
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, DetectionDataModule
from lightning_data_kit.annotations.run_lengths import to_counts
from lightning_data_kit.vision.rasterizing import encode
from tests.detection.painted import ALL, corners_of, module, rewritten, write
from tests.detection.test_predictions import Oracle, predict
from tests.detection.test_targets import Samples, flip_image_and_masks


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return write(tmp_path_factory.mktemp("painted"))


def score(path, results, kind):
    truth = COCO(path)
    evaluation = COCOeval(truth, truth.loadRes(results), kind)
    evaluation.params.kpt_oks_sigmas = np.full(4, 0.025)
    evaluation.evaluate(), evaluation.accumulate(), evaluation.summarize()
    return evaluation.stats[0]


def first(data):
    return next(iter(data.val_dataloader()))


def as_torchvision(batch):
    """Return the truth in the form of Mask R-CNN's and Keypoint R-CNN's outputs."""
    return [
        {name: target[name] for name in ("boxes", "labels", "keypoints")}
        | {"masks": 0.9 * target["masks"][:, None], "scores": torch.ones(len(target["boxes"]))}
        | {"keypoints_scores": torch.ones(target["keypoints"].shape[:2])}
        for target in batch.targets
    ]


@pytest.mark.parametrize(
    "arguments",
    [
        {},
        {"image_size": 320},
        {"image_size": 641, "mask_stride": 4},
        {"image_size": 320, "eval_transforms": Augment(hflip=1)},
        {"eval_transforms": [A.HorizontalFlip(p=1), A.Resize(400, 380)]},
        {"eval_transforms": [v2.RandomHorizontalFlip(1), v2.Pad(7)]},
    ],
)
def test_the_truth_scores_near_one(path, arguments):
    batch = first(module(path, **arguments))
    for outputs in (batch.targets, batch.to_original(batch.targets), as_torchvision(batch)):
        results = json.loads(json.dumps(batch.to_coco(outputs)))
        least = 0.89 if "mask_stride" in arguments else 0.98
        assert score(path, results, "segm") > least and score(path, results, "keypoints") > 0.99


def test_to_original_keeps_each_form(path):
    batch, plain = first(module(path, image_size=320, eval_transforms=Augment(hflip=1))), first(module(path)).targets[1]
    truth, predicted = batch.to_original(batch.targets)[1], batch.to_original(as_torchvision(batch))[1]
    assert (truth["masks"].dtype, predicted["masks"].dtype) == (torch.uint8, torch.float32)
    assert predicted["masks"].shape == (4, 1, 160, 123) and predicted["masks"].max() == pytest.approx(0.9)
    for masks in (truth["masks"], predicted["masks"][:, 0] > 0.45):
        assert (masks != plain["masks"][..., :123]).sum() < 0.03 * plain["masks"].sum()
    assert np.allclose(predicted["keypoints"], plain["keypoints"], atol=0.01)
    assert np.allclose(truth["rotated_boxes"], plain["rotated_boxes"], atol=0.3)


def test_a_function_of_masks_is_traced(path):
    batch = first(module(path, targets=["masks"], eval_transforms=flip_image_and_masks))
    assert score(path, batch.to_coco(batch.targets), "segm") == pytest.approx(1)
    assert batch.matrix(2)[0, 0] == pytest.approx(-1)  # which has no objects


def test_keypoint_scores_are_not_taken_for_a_map(path):
    batch = first(module(path, targets=[], image_size=512))
    output = {"boxes": torch.ones(17, 4), "keypoints": torch.ones(17, 17, 3), "keypoints_scores": torch.rand(17, 17)}
    assert batch.to_original([output] * 6)[0]["keypoints_scores"] is output["keypoints_scores"]


def test_rotated_boxes_need_no_upright_ones(path):
    batch = first(module(path, image_size=320))
    results = batch.to_coco([{name: own[name] for name in ("rotated_boxes", "labels")} for own in batch.targets])
    expected = torch.cat([target["rotated_boxes"] for target in first(module(path)).targets])
    assert np.allclose([result["rotated_box"] for result in results], expected, atol=0.3)
    assert score(path, results, "bbox") > 0.9


def test_logits_are_refused(path):
    batch = first(module(path))
    with pytest.raises(DataError, match="sigmoid"):
        batch.to_coco([target | {"masks": 8.0 * target["masks"] - 4} for target in batch.targets])


@pytest.mark.parametrize("share", [0, 0.0001, 0.01, 0.5, 0.9999, 1])
def test_run_lengths_are_written_as_pycocotools_does(share):
    mask = (np.random.default_rng(0).random((300, 400)) < share).astype(np.uint8)
    assert to_counts(encode(mask), mask.size) == coco_mask.encode(np.asfortranarray(mask))["counts"].decode()


def test_the_writer_gives_coco_results(path, tmp_path):
    written = predict(module(path, predict=path, image_size=320), tmp_path / "out.json", model=Oracle(as_torchvision))
    assert score(path, str(written), "segm") > 0.98 and score(path, str(written), "keypoints") > 0.99


@pytest.mark.parametrize("suffix", ["csv", "parquet"])
def test_a_table_of_predictions_reads_as_annotations(path, tmp_path, suffix):
    class WithRotatedBoxes(Oracle):
        def predict_step(self, batch):
            return [truth.targets[index] for index in batch.ids]

    truth = first(module(path, image_size=160))
    data = module(path, predict=path.parent / "*.png", image_size=160, batch_size=1)
    table = predict(data, tmp_path / f"out.{suffix}", model=WithRotatedBoxes())
    again = DetectionDataModule(table, path.parent, targets=ALL, val=None, shuffle=False, batch_size=6, num_workers=0)
    for found, given in zip(again.batch_at(0, 0).targets, first(module(path)).targets, strict=True):
        assert (found["masks"] != given["masks"]).sum() <= 0.06 * given["masks"].sum()
        assert np.allclose(found["keypoints"], given["keypoints"], atol=0.01)
        centers = corners_of(found["rotated_boxes"]).mean(axis=1)
        assert np.allclose(centers, given["rotated_boxes"][:, :2], atol=1)


@pytest.mark.parametrize("target", ALL)
def test_each_is_drawn(path, target):
    stride = {"mask_stride": 4} if target == "masks" else {}
    plain, drawn = (
        np.array(own.preview()) for own in (module(path, targets=[]), module(path, targets=[target], **stride))
    )
    changed = (plain != drawn).any(axis=2)
    on_objects = changed & (plain[..., 0] >= 50)
    assert changed.sum() > 1000 and on_objects.sum() > 0.4 * changed.sum()


def test_check_finds_shapes_that_miss_their_box(path):
    def spoil(contents):
        polygon, points = [own for own in contents["annotations"] if own["category_id"] == 1][:2]
        polygon["segmentation"] = [[100, 100, 120, 100, 120, 120]]
        points["keypoints"][:9] = [110, 110, 2] * 3
        tiny = {"id": 99, "bbox": [3, 3, 2.5, 2.5], "segmentation": [[3, 3, 5.5, 3, 5.5, 5.5]], "keypoints": []}
        contents["annotations"].append(points | tiny)

    def kinds(annotations):
        return {finding.kind for finding in module(annotations, val=None, mask_stride=4).check().findings}

    assert kinds(rewritten(path, "spoilt.json", spoil)) - kinds(path) == {"stray_mask", "stray_keypoints", "empty_mask"}


def test_objects_without_labeled_keypoints_do_not_lower_the_truths_score(path):
    def unlabel(contents):
        for annotation in contents["annotations"][::2]:
            annotation.update(keypoints=[0] * 12, num_keypoints=0)

    partly = rewritten(path, "partly.json", unlabel)
    batch = first(module(partly, image_size=320))
    results = batch.to_coco(batch.targets)
    assert not any(results[0]["keypoints"][2::3]) and [own["score"] for own in results[:2]] == [0, 1]
    for own in (results, batch.to_coco(as_torchvision(batch))):
        assert score(partly, own, "keypoints") == pytest.approx(1)


def test_a_preview_does_not_hide_a_dense_scene():
    corners = np.mgrid[0:640:20, 0:640:20].reshape(2, -1).T
    sample = {"image": np.zeros((640, 640, 3), np.uint8), "boxes": np.hstack([corners, corners + 12])}
    sample["labels"] = ["small-vehicle"] * len(corners)
    data = Samples([sample], classes=["small-vehicle"], val=None, batch_size=1, num_workers=0)
    picture = np.array(data.preview())
    assert picture.shape[1] >= 640 and 0.8 < (picture[10:640, 10:640] == 0).all(axis=2).mean() < 0.95
