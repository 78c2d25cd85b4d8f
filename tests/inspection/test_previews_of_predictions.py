"""Previews of crowds, and of predictions beside the truth."""

import json

import lightning.pytorch as pl
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import lightning_data_kit as ldk
from lightning_data_kit.vision.drawing import color

OWN = {"image_size": 64, "batch_size": 2, "num_workers": 0}


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    folder = ldk.toy.shapes(tmp_path_factory.mktemp("toy"), 20, 96, masks=True).parent
    boxes = pd.read_csv(folder / "boxes.csv")
    boxes.drop_duplicates("filename")[["filename", "class"]].to_csv(folder / "classes.csv", index=False)
    objects = [
        {"id": number, "image_id": int(name[:5]), "category_id": 1, "bbox": [x, y, right - x, bottom - y]}
        | {"segmentation": [[x, y, right, y, x, bottom]], "keypoints": [x + 4, y + 4, 2]}
        for number, (name, _, x, y, right, bottom) in enumerate(boxes.to_numpy().tolist())
    ]
    images = [{"id": number, "file_name": f"images/{number:05d}.jpg"} for number in range(20)]
    categories = [{"id": 1, "name": "shape", "keypoints": ["corner"]}]
    (folder / "coco.json").write_text(json.dumps({"images": images, "annotations": objects, "categories": categories}))
    return folder


def first_batch(module):
    return next(iter(module.val_dataloader()))


def changed(picture):
    """Return the share of pixels in which the first prediction clearly differs from the truth beside it."""
    pixels = np.asarray(picture).astype(int)
    return (np.abs(pixels[6:262, 6:262] - pixels[6:262, 268:524]).max(axis=2) > 30).mean()


@pytest.mark.parametrize("target_format", ["xyxy", "cxcywh"])
def test_right_detections_look_like_the_truth(toy, target_format):
    module = ldk.DetectionDataModule(
        toy / "coco.json", targets=["masks", "keypoints"], target_format=target_format, **OWN
    )
    batch = first_batch(module)
    right = [own | {"masks": own["masks"][:, None] * 0.9} for own in batch.targets]

    def difference(predictions, **arguments):
        return changed(module.preview("val", predictions=predictions, **arguments))

    assert difference(right) == 0
    for name in ("masks", "keypoints"):
        assert difference([own | {name: None} for own in right]) > 0
    unsure = [own | {"scores": torch.full((len(own["boxes"]),), 0.3)} for own in right]
    assert difference(unsure) > 2 * difference(unsure, min_score=0.2)
    assert difference(batch.to_original(right)) < difference(unsure) / 2
    assert difference([own | {"boxes": own["boxes"] * torch.nan} for own in right]) == difference(unsure)
    with pytest.raises(ldk.DataError, match="not COCO results"):
        difference(batch.to_coco(right))


@pytest.mark.parametrize("task", ["multiclass", "multilabel"])
def test_right_masks_look_like_the_truth(toy, task):
    module = ldk.SegmentationDataModule(images=toy / "images", masks=toy / "masks", num_classes=4, task=task, **OWN)
    batch = first_batch(module)
    planes = batch.masks if task == "multilabel" else torch.eye(4)[batch.masks.clamp(max=3)].movedim(3, 1)
    logits = planes * 8 - 4
    for form in (batch.masks, logits, {"out": logits.bfloat16()}):
        assert changed(module.preview("val", predictions=form)) == 0
    for form in (batch.to_original(logits), torch.nn.functional.avg_pool2d(logits, 2)):
        assert changed(module.preview("val", predictions=form)) < 0.02
    assert changed(module.preview("val", predictions=logits.roll(1, 1))) > 0.3
    with pytest.raises(ldk.DataError, match="B=2"):
        module.preview("val", predictions=logits[:1])


def test_images_without_masks_get_their_predictions(toy):
    folders = {"images": toy / "images", "masks": toy / "masks", "predict": toy / "images"}
    module = ldk.SegmentationDataModule(**folders, num_classes=4, **OWN)
    assert changed(module.preview("predict", predictions=torch.nn.Conv2d(3, 4, 1))) > 0.5


def banners(picture):
    return ["right" if green > red else "wrong" for red, green, _ in np.asarray(picture)[8, [258, 520]]]


def test_wrong_classes_are_red(toy):
    module = ldk.ImageClassificationDataModule(toy / "classes.csv", **OWN)
    guesses = (first_batch(module).labels + torch.tensor([0, 1])) % 3
    for form in (guesses, guesses.numpy(), torch.eye(3)[guesses], torch.eye(3)[guesses] * 9 - 20):
        assert banners(module.preview("val", predictions=form)) == ["right", "wrong"]
    with pytest.raises(ldk.DataError, match="3 scores"):
        module.preview("val", predictions=torch.zeros(2, 1000))


class Net(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.norm, self.frozen = torch.nn.BatchNorm1d(3), torch.nn.Dropout().eval()

    def forward(self, images):
        assert not self.norm.training and not torch.is_grad_enabled()
        return self.norm(images.mean((2, 3)))


class Oracle(Net):
    def predict_step(self, batch, batch_idx):
        assert self(batch.images).shape == (2, 3)
        return batch.labels


def test_a_model_is_left_as_it_was(toy):
    module, net = ldk.ImageClassificationDataModule(toy / "classes.csv", **OWN), Net().double()
    assert banners(module.preview("val", predictions=Oracle())) == ["right", "right"]
    by_hand = first_batch(module).images.mean((2, 3))
    assert module.preview("val", predictions=net).tobytes() == module.preview("val", predictions=by_hand).tobytes()
    net.forward = lambda images: 1 / 0
    with pytest.raises(ZeroDivisionError):
        module.preview("val", predictions=net)
    assert [it.training for it in net.modules()] == [True, True, False]
    assert net.norm.num_batches_tracked == 0 and net.norm.weight.dtype == torch.float64


def test_other_kinds_say_that_they_draw_none():
    with pytest.raises(ldk.DataError, match="not for a TabularBatch"):
        ldk.TabularDataModule(pd.DataFrame({"x": np.sin(range(50))})).preview(predictions=torch.zeros(3))


def test_a_crowd_leaves_the_image_to_be_seen(tmp_path):
    PIL.Image.new("RGB", (300, 300), "white").save(tmp_path / "0.png")
    rows = [("0.png", f"a long name {n % 40}", x := n % 15 * 20, y := n // 15 * 20, x + 16, y + 16) for n in range(225)]
    pd.DataFrame(rows, columns=["filename", "class", "xmin", "ymin", "xmax", "ymax"]).to_csv(
        tmp_path / "b.csv", index=False
    )
    pixels = np.asarray(ldk.DetectionDataModule(tmp_path / "b.csv", val=None, num_workers=0).preview())
    image, legend = pixels[6:902, 6:902], pixels[920:]
    assert (image == 255).all(axis=2).mean() > 0.8
    assert all((legend == color(label)).all(axis=2).any() for label in range(1, 41))
