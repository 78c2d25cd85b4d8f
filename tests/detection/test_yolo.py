"""Each YOLO label file, and each image that has one, is used or named."""

import numpy as np
import PIL.Image
import pytest

from lightning_data_kit import DataError, DetectionDataModule
from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import read_annotations
from tests.detection.test_annotations import contents
from tests.detection.test_formats import module, write
from tests.servers import http_server, s3_server

LINE, BOX = "0 0.3 0.5 0.2 0.25", [("bolt", 20, 30, 40, 50)]


def dataset(folder, images, labels, settings="train: images"):
    for name in images:
        (folder / "images" / name).parent.mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (100, 80)).save(folder / "images" / name, "JPEG")
    for name, text in labels.items() if isinstance(labels, dict) else dict.fromkeys(labels, LINE).items():
        write(folder / "labels" / name, text)
    return write(folder / "data.yaml", f"{settings}\nnames: [bolt]")


@pytest.mark.parametrize(
    ("image", "label"),
    [
        ("café.jpg", "caf%C3%A9.txt"),
        ("my%20b.jpg", "my b.txt"),
        ("café.jpg", "cafe\u0301.txt"),
        ("IMG_1.JPG", "img_1.txt"),
        ("b.jpg", "b.jpg.txt"),
        ("b.mpo", "b.txt"),
    ],
)
def test_a_label_file_finds_its_image(tmp_path, image, label):
    assert contents(module(dataset(tmp_path, ["a.jpg", image], ["a.txt", label]))) == {"a.jpg": BOX, image: BOX}


def test_files_that_are_left_out_are_named(tmp_path, summary):
    labels = ["a.txt", "gone.txt", "deep/lost.txt", "classes.txt"]
    assert contents(module(dataset(tmp_path, ["a.jpg", "bare.jpg", "c.heic"], labels))) == {
        "a.jpg": BOX,
        "bare.jpg": [],
    }
    for name in ("labels/gone.txt", "labels/deep/lost.txt", "images/bare.jpg", "images/c.heic"):
        assert name in summary()
    assert "classes.txt" not in summary() and "a.txt" not in summary()


def test_a_labeled_image_that_cannot_be_decoded_is_refused(tmp_path):
    path = dataset(tmp_path, ["a.jpg"], ["a.txt", "b.txt"])
    write(tmp_path / "images/b.heic", "another format")
    with pytest.raises(DataError, match=r"b\.heic"):
        module(path).setup()


def test_lists_share_a_folder_and_images_in_no_list_are_named(tmp_path, summary):
    settings = "train: [images/a.jpg, more.txt]\nval: [./images/c.jpg]"
    path = dataset(tmp_path, [f"{n}.jpg" for n in "abcd"], [f"{n}.txt" for n in "abcd"], settings)
    write(tmp_path / "more.txt", "./images/b.jpg\n")
    data = DetectionDataModule(path, num_workers=0)
    assert (contents(data), contents(data, "val")) == ({"a.jpg": BOX, "b.jpg": BOX}, {"c.jpg": BOX})
    assert "labels/d.txt" in summary() and "labels/c.txt" not in summary() and "labels/a.txt" not in summary()


def test_remote_datasets_with_spaces_and_paths_of_another_machine(tmp_path):
    settings = "path: /content/set\ntrain: [images/my t]\nval: val.txt"
    dataset(tmp_path, ["my t/a b.jpg", "v/c d.jpg"], ["my t/a b.txt", "v/c d.txt"], settings)
    write(tmp_path / "val.txt", "./images/v/c d.jpg")
    with http_server(tmp_path) as server, s3_server(tmp_path) as options:
        for root, own in ((server.url, None), ("s3://bucket", options)):
            data = DetectionDataModule(f"{root}/data.yaml", storage_options=own, num_workers=0)
            assert [*contents(data).values(), *contents(data, "val").values()] == [BOX, BOX]


def split_dataset(folder, settings):
    names = ["train/a", "train/b", "val/c", "test/d"]
    return dataset(folder, [f"{name}.jpg" for name in names], [f"{name}.txt" for name in names], settings)


@pytest.mark.parametrize("val", ["images/val", "images/typo"])
def test_a_fraction_is_cut_from_the_train_images_alone(tmp_path, val):
    path = split_dataset(tmp_path, f"train: images/train\nval: {val}\ntest: images/test")
    if "typo" in val:
        with pytest.raises(DataError, match=r"pass val=0\.2"):
            DetectionDataModule(path).setup()
    data = module(path, val=0.2)
    assert sorted([*contents(data), *contents(data, "val")]) == ["a.jpg", "b.jpg"]


@pytest.mark.parametrize("images", ["", "images", "images/train"])
def test_a_yaml_kept_elsewhere_finds_its_split_in_images(tmp_path, images):
    path = split_dataset(tmp_path / "set", "path: /old/set\ntrain: images/train\nval: images/val")
    path = path.rename(tmp_path / "data.yaml")
    write(path, path.read_text().replace("/old/set", "/old/name"))
    with pytest.raises(DataError, match="pass the folder as images="):
        module(path).setup()
    assert contents(module(path, images=tmp_path / "set" / images)) == {"a.jpg": BOX, "b.jpg": BOX}


def test_images_stands_in_for_a_list_of_folders_that_is_partly_missing(tmp_path):
    path = split_dataset(tmp_path, "train: [images/train, images/typo]")
    with pytest.raises(DataError, match="pass the folder as images="):
        module(path).setup()
    assert list(contents(module(path, images=tmp_path / "images/train"))) == ["a.jpg", "b.jpg"]


def test_a_missing_train_folder_is_not_replaced_by_the_test_images(tmp_path):
    with pytest.raises(DataError, match="for train"):
        module(split_dataset(tmp_path, "train: images/typo\ntest: images/test")).setup()


@pytest.mark.parametrize(
    ("points", "shape"),
    [
        (".25 .45 .35 .45 .3 .55", "[3, 2]"),
        (".25 .45 -1 -1 .3 .55", "[3, 2]"),
        (".25 .45 2 0 0 0", "[2, 3]"),
        (".25 .45 2 .35 .45 1 .3 .55 2", "[3, 3]"),
    ],
)
def test_keypoints_are_not_taken_for_a_polygon(tmp_path, points, shape):
    path = dataset(tmp_path, ["a.jpg"], {"a.txt": f"{LINE} {points}"})
    with pytest.raises(DataError) as error:
        module(path).setup()
    assert f"kpt_shape: {shape}" in str(error.value)
    assert contents(module(path, box_format="cxcywhn")) == {"a.jpg": BOX}
    assert contents(module(write(path, f"{path.read_text()}\nkpt_shape: {shape}"))) == {"a.jpg": BOX}


def test_a_polygon_that_looks_like_keypoints_can_be_declared(tmp_path):
    path = dataset(tmp_path, ["a.jpg"], {"a.txt": f"{LINE} .25 .45 .35 .45 .3 .55"})
    assert contents(module(path, box_format="xyxyn")) == {"a.jpg": [("bolt", 20, 20, 35, 44)]}


def test_polygons_are_not_taken_for_keypoints(tmp_path):
    path = dataset(tmp_path, ["a.jpg"], {"a.txt": "0 .1 .1 .5 .1 .5 .5 .1 .5"}, "train: images\nkpt_shape: [3, 3]")
    with pytest.raises(DataError, match=r"a\.txt line 1 has 8 numbers.*make 13"):
        module(path).setup()


@pytest.mark.parametrize("seed", range(30))
def test_keypoints_and_polygons_are_told_apart(tmp_path, seed):
    rng = np.random.default_rng(seed)
    count, spread, size = rng.integers(3, 18), rng.choice([0.02, 0.25]), rng.choice([0.03, 0.1, 0.24])
    polygons, keypoints = [], []
    for center in 0.5 + rng.uniform(-spread, spread, (8, 2)):
        sides = size * rng.uniform(0.4, 1, 2)
        angles = (np.arange(count) + rng.uniform(0, 0.5, count)) * 2 * np.pi / count + rng.uniform(0, 7)
        polygons.append(center + sides * np.column_stack([np.cos(angles), np.sin(angles)]))
        keypoints.append(np.vstack([center, 2 * sides, center + sides * rng.uniform(-1, 1, (count, 2))]))

    def read(objects):
        text = "\n".join(" ".join(map(str, [0, *points.ravel()])) for points in objects)
        return read_annotations(dataset(tmp_path, ["a.jpg"], {"a.txt": text}), Request()).table

    assert read(polygons).numbers("w") == pytest.approx([np.ptp(points[:, 0]) for points in polygons])
    with pytest.raises(DataError, match="kpt_shape"):
        read(keypoints)


def test_a_score_is_named(tmp_path, summary):
    assert contents(module(dataset(tmp_path, ["a.jpg"], {"a.txt": f"{LINE} 0.9"}))) == {"a.jpg": BOX}
    assert "confidence score" in summary()


def test_pixels_get_no_advice_that_has_no_effect(tmp_path):
    with pytest.raises(DataError, match="fractions of the image size") as error:
        module(dataset(tmp_path, ["a.jpg"], {"a.txt": "0 30 40 20 20"})).setup()
    assert "box_format" not in str(error.value)
