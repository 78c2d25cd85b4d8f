"""Masks from Kaggle's run lengths, and from the polygons of any format."""

import json

import numpy as np
import pandas as pd
import PIL.Image
import pytest

from lightning_data_kit import DataError, SegmentationDataModule, Tiles
from lightning_data_kit.testing import check_datamodule
from tests.annotations.test_shapes import SIZE, TRIANGLE, TRIANGLES, coco, drawn, folder
from tests.detection.test_formats import write, write_csv

__all__ = ["folder"]

SHAPE = drawn(TRIANGLE)


def module(images, masks, **arguments):
    return SegmentationDataModule(images=images, masks=masks, **({"val": None, "num_workers": 0} | arguments))


def masks_of(data, split="train"):
    batches = getattr(data, f"{split}_dataloader")()
    return {name: mask.numpy() for batch in batches for name, mask in zip(batch.names, batch.masks, strict=True)}


def run_lengths(mask, order="F", is_relative=False):
    edges = np.flatnonzero(np.diff(mask.ravel(order), prepend=0, append=0))
    if is_relative:
        return " ".join(map(str, np.diff(edges, prepend=0)))
    return " ".join(f"{start + 1} {stop - start}" for start, stop in edges.reshape(-1, 2))


def labelme(folder, name="a", labels=("bolt",)):
    shapes = [{"label": label, "points": np.reshape(TRIANGLE, (3, 2)).tolist()} for label in labels]
    return write(folder / f"{name}.json", json.dumps({"shapes": shapes, "imagePath": f"{name}.png"})).parent


@pytest.mark.parametrize("make", [*TRIANGLES, labelme])
def test_the_polygons_of_every_format(folder, make):
    data = module(folder, make(folder))
    assert np.array_equal(masks_of(data)["a.png"], SHAPE)
    assert data.num_classes == 2 and data.classes[0] == "background"


@pytest.mark.parametrize(
    ("cell", "empty"),
    [(run_lengths(SHAPE), ""), (run_lengths(SHAPE, is_relative=True), " -1"), (run_lengths(SHAPE, "C"), "1 0")],
    ids=["kaggle", "relative", "along rows"],
)
def test_run_lengths(folder, cell, empty):
    path = write_csv(folder / "train.csv", [["ImageId", " EncodedPixels"], ["a", cell], ["b", empty]])
    found = masks_of(module(folder, path, classes=["sea", "ship"]))
    assert np.array_equal(found["a.png"], SHAPE) and not found["b.png"].any()


def test_rows_of_a_square_image_can_be_declared(tmp_path):
    PIL.Image.new("RGB", (80, 80)).save(tmp_path / "a.png")
    table = pd.DataFrame({"id": ["a"], "mask": [run_lengths(SHAPE[:, :80], "C")]})
    assert np.array_equal(masks_of(module(tmp_path, table, columns={"rle_rows": "mask"}))["a.png"], SHAPE[:, :80])


@pytest.mark.parametrize("is_joined", [False, True])
def test_numbered_classes_keep_their_numbers_and_later_rows_lie_on_top(folder, is_joined):
    rows = [["ImageId", "ClassId", "EncodedPixels"], ["a.png", 3, "1 10"], ["a.png", 1, "6 10"], ["a.png", 2, ""]]
    rows = [[f"{image}_{label}", cell] for image, label, cell in rows] if is_joined else rows
    data = module(folder, write_csv(folder / "train.csv", rows), num_classes=5, unlisted="background")
    found = masks_of(data)
    assert found["a.png"][:16, 0].tolist() == [3] * 5 + [1] * 10 + [0] and not found["b.png"].any()
    assert data.classes == ["background", "1", "2", "3", "4"]
    assert data.class_frequencies()[3] == pytest.approx(5 / 2 / np.prod(SIZE))


def test_splits_and_checkpoints_share_one_numbering(folder):
    labelme(folder / "train", "a", ["nut"]), labelme(folder / "val", "b", ["nut", "bolt"])
    data = module(folder, folder / "train", val=folder / "val/b.json")
    assert masks_of(data)["a.png"].max() == 2 and masks_of(data, "val")["b.png"].max() == 1
    assert data.classes == ["background", "bolt", "nut"]
    counts = module(folder, folder / "train", val=folder / "val/b.json").check().classes.counts
    assert list(counts["train"][1:]) == [0, SHAPE.sum()]
    later = module(folder, folder / "train", on_resume_conflict="next_epoch")
    later.load_state_dict(data.state_dict())
    assert masks_of(later)["a.png"].max() == 2


@pytest.mark.parametrize(("label", "value"), [("__ignore__", 255), ("_background_", 0)])
def test_classes_that_are_none(folder, label, value):
    data = module(folder, labelme(folder, labels=["bolt", label]))
    assert np.array_equal(masks_of(data)["a.png"], SHAPE * value) and data.num_classes == 2


@pytest.mark.parametrize("classes", [None, ["background", "bolt", "nut", "screw"]])
@pytest.mark.parametrize(("name", "value"), [("bolt", 1), ("background", 0), (None, 255)])
def test_label_map(folder, classes, name, value):
    path = labelme(folder, labels=["bolt", "nut", "screw"])
    data = module(folder, path, classes=classes, label_map={"screw": name})
    assert np.array_equal(masks_of(data)["a.png"], SHAPE * value) and data.classes == ["background", "bolt", "nut"]
    with pytest.raises(DataError, match="matches no label"):
        module(folder, path, classes=classes, label_map={"skrew": name}).setup("fit")


def test_cached_masks_follow_the_annotations(folder):
    for labels, value in ((["bolt", "nut"], 2), (["nut", "bolt"], 1)):
        data = module(folder, labelme(folder, labels=labels), cache=folder.with_name("cache"))
        assert masks_of(data)["a.png"].max() == masks_of(data)["a.png"].max() == value


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (lambda f: coco(f, {}), {}, "have no polygons or run lengths"),
        (lambda f: write(f / "x.csv", "id,rle\na,1 9000"), {}, "end within their image"),
        (lambda f: write(f / "x.csv", "id,rle\na,1 9\na,1 9 30"), {}, r"(?s)pairs of a start and a length.*line 3"),
        (lambda f: write(f / "x.csv", "id,outline\na,1 9"), {}, "'polygon' and 'rle'"),
        (labelme, {"classes": ["bolt", "nut"]}, "Put 'background' before 'bolt'"),
        (labelme, {"classes": ["background", "nut"]}, "'bolt', which the classes lack"),
        (labelme, {"num_classes": 3}, "the annotations make 2 classes"),
        (labelme, {"mask_map": {1: 0}}, "are for mask files"),
    ],
)
def test_what_cannot_be_drawn_is_refused_at_set_up(folder, make, arguments, message):
    with pytest.raises(DataError, match=message):
        module(folder, make(folder), **arguments).setup("fit")


def test_yolo_validates_on_its_own_split(tmp_path):
    for split in ("train", "val"):
        write(tmp_path / f"labels/{split}/{split}.txt", "0 .2 .375 .6 .375 .2 .625")
        (tmp_path / "images" / split).mkdir(parents=True)
        PIL.Image.new("RGB", (100, 80)).save(tmp_path / f"images/{split}/{split}.png")
    path = write(tmp_path / "data.yaml", "train: images/train\nval: images/val\nnames: [bolt]")
    data = module(tmp_path / "images", path, val="auto")
    assert (list(masks_of(data)), list(masks_of(data, "val"))) == (["train.png"], ["val.png"])


@pytest.mark.slow
def test_the_contract(tmp_path):
    for number in range(30):
        PIL.Image.new("RGB", (100, 80), (number, 0, 0)).save(tmp_path / f"{number}.png")
        labelme(tmp_path, str(number))
    check_datamodule(
        lambda **kwargs: SegmentationDataModule(images=tmp_path, masks=tmp_path, **kwargs), world_sizes=(2,)
    )


@pytest.mark.parametrize("tiles", [None, Tiles(100)])
def test_polygons_of_a_tool_that_ignores_exif(folder, tiles):
    (exif := PIL.Image.Exif())[274] = 6
    PIL.Image.fromarray(SHAPE * 255).convert("RGB").save(folder / "a.png", exif=exif)
    path, cache = coco(folder, {"segmentation": [TRIANGLE]}), folder.parent / "decoded"
    for apply_exif, expected in ((True, np.rot90(SHAPE, -1)), (False, SHAPE)):  # which share a cache
        data = module(folder, path, apply_exif=apply_exif, predict=[folder / "a.png"], tiles=tiles, cache=cache)
        image = next(iter(data.predict_dataloader())).images[0, 0]
        assert np.array_equal(image.nonzero(), np.argwhere(expected))
        images, masks = data.batch_at(0, 0)
        assert (masks == 1).any() and (images[:, 0] == (masks == 1)).all() != apply_exif


def test_apply_exif_is_not_ignored_with_mask_files(folder):
    (folder / "masks").mkdir()
    for name in "ab":
        PIL.Image.fromarray(SHAPE).save(folder / "masks" / f"{name}.png")
    with pytest.raises(DataError, match="apply_exif=False is for annotations"):
        module(folder, folder / "masks", apply_exif=False).setup("fit")


def test_annotations_in_another_encoding(folder):
    (folder / "runs.csv").write_text(f"image,label,rle\na.png,écrou,{run_lengths(SHAPE)}\n", "cp1252")
    assert module(folder, folder / "runs.csv", encoding="cp1252").classes == ["background", "écrou"]


def test_a_class_that_is_dropped_needs_no_polygons(folder):
    categories = [{"id": 1, "name": "bolt"}, {"id": 2, "name": "sign"}]
    path = coco(folder, {"segmentation": [TRIANGLE]}, {"category_id": 2}, categories=categories)
    assert np.array_equal(masks_of(module(folder, path, label_map={"sign": None}))["a.png"], SHAPE)
