"""Class folders, tables, shards and Hugging Face data give each image its own label."""

import shutil

import datasets
import numpy as np
import pandas as pd
import pytest
from torchvision.datasets import ImageFolder

from lightning_data_kit import DataError, ImageClassificationDataModule, write_shards
from lightning_data_kit.cli import main as ldk
from tests.classification.pictures import (
    CLASSES,
    assert_labels_fit,
    class_folders,
    labels_by_name,
    module,
    picture,
    png,
    write,
)
from tests.servers import http_server


@pytest.mark.parametrize("names", [["2", "10", "1"], ["bus", "train", "Zebra", "test_tube"], ["b", "a a", "é", "nan"]])
def test_folders_are_numbered_as_by_image_folder(tmp_path, names):
    for name in names:
        write(tmp_path / name / "0.png", 0, 0)
    write(tmp_path / names[0] / "deeper" / "9.png", 0, 9)
    theirs, dm = ImageFolder(tmp_path), module(tmp_path, val=None)
    assert dm.classes == theirs.classes
    assert labels_by_name(dm) == {path[len(str(tmp_path)) + 1 :]: label for path, label in theirs.samples}


@pytest.mark.parametrize("form", ["folder", "zip", "gztar", "url", "zip at a url"])
def test_a_folder_for_each_split(tmp_path, form):
    root = tmp_path / "top" / "pets"
    class_folders(root / "seg_train" / "seg_train", each=4)
    class_folders(root / "Testing", each=1, first=30)
    write(root / "valid" / "dog" / "20.png", 2, 20)  # alone, ImageFolder would call this class 0
    write(root / "extra" / "0.png", 0, 40)
    packed = shutil.make_archive(tmp_path / "all", "gztar" if form == "gztar" else "zip", tmp_path / "top")
    with http_server(tmp_path) as server:
        urls = {"folder": root, "url": f"{server.url}/top/pets/", "zip at a url": f"{server.url}/all.zip"}
        dm = module(urls.get(form, packed))
        assert [len(dm.indices(split)) for split in ("train", "val", "test")] == [12, 1, 3]
        assert_labels_fit(dm, "train", "val", "test")
        assert "not read as a split: 'extra'" in str(dm)


def test_what_is_left_out_is_named(tmp_path):
    class_folders(tmp_path / "train")
    write(tmp_path / "test" / "unknown" / "0.png", 0, 0)
    write(tmp_path / "train" / "cover.png", 0, 0)
    write(tmp_path / "train" / ".ipynb_checkpoints" / "0.png", 0, 0)
    (tmp_path / "train" / "empty").mkdir()
    (tmp_path / "train" / "cat" / "a.gif").write_text("")
    dm = module(tmp_path, predict=tmp_path / "test")
    assert dm.classes == CLASSES and not dm.has_split("test") and len(dm.indices("val")) == 6
    assert all(words in str(dm) for words in ("'test'", "1 image outside", "'empty'", "1 .gif"))
    assert next(iter(dm.predict_dataloader())).labels is None


@pytest.mark.parametrize(
    ("files", "words"),
    [
        (["0.png", "1.png"], "no folder for each class"),
        (["images/0.png", "images/1.png"], "only the classes"),
        (["Cat/0.png", "cat/1.png"], "both 'Cat' and 'cat'"),
        (["a/0.png", "b/0.png", "c/0.ppm"], "no image that can be read"),
        (["train/a/0.png", "train/b/0.png", "other/a/0.png"], "Cannot tell the splits"),
        (["train/0.png", "test/0.png"], "no folder for each class"),
        (["train/a/0.png", "train/b/0.png", "val/a/1.png", "val/c/0.png"], "labels that are not classes"),
    ],
)
def test_unclear_folders_are_refused(tmp_path, files, words):
    for number, name in enumerate(files):
        write(tmp_path / name, 0, number)
    with pytest.raises(DataError, match=words):
        dm = module(tmp_path, val="auto" if "val/a/1.png" in files else None)
        dm.setup("fit")
        list(dm.val_dataloader())


def test_a_validation_folder_that_appears_late_is_not_passed_over(tmp_path):
    dm = module(tmp_path / "later")
    for split in ("train", "val"):
        class_folders(tmp_path / "later" / split, each=1)
    with pytest.raises(DataError, match="has a val folder"):
        dm.setup("fit")


def test_held_out_files_that_are_trained_on_are_refused(tmp_path):
    class_folders(tmp_path / "all")
    (tmp_path / "some").mkdir()
    (tmp_path / "some" / "cat").symlink_to(tmp_path / "all" / "cat")
    with pytest.raises(DataError, match="also trained on"):
        list(module(tmp_path / "all", test=tmp_path / "some").test_dataloader())


@pytest.fixture
def table(tmp_path):
    """Return a function that writes a table whose first rows name images 000 and on, without their extension."""
    for number in range(30):
        write(tmp_path / "images" / f"{number:03d}.png", number % 3, number)

    def written(name="labels.csv", ids=None, **columns):
        ids = ids or range(len(next(iter(columns.values()))))
        rows = pd.DataFrame({"id": [f"{number:03d}" for number in ids], **columns})
        (rows.to_parquet if name.endswith(".parquet") else rows.to_csv)(tmp_path / name, index=False)
        return tmp_path / name

    return written


@pytest.mark.parametrize("name", ["labels.csv", "labels.parquet"])
def test_a_table_of_names_without_extensions(table, name):
    dm = module(table(name, breed=CLASSES * 10, owner=np.arange(30) // 5), group_by="owner")
    assert dm.classes == CLASSES and len(set(dm.indices("val") // 5)) * 5 == len(dm.indices("val"))
    assert_labels_fit(dm)


def test_class_numbers_are_named_by_classes(table):
    path = table(label=[0, 1, 2] * 10)
    with pytest.raises(DataError, match="classes or amounts"):
        module(path).setup("fit")
    assert_labels_fit(dm := module(path, classes=["z", "y", "x"]))
    assert dm.classes == ["z", "y", "x"]


HOT = [[1, 1, 0], [0, 0, 0], [0, 0, 1], [1, 0, 0], [0, 1, 0]]


@pytest.mark.parametrize(
    ("columns", "options"),
    [
        ({"tags": ["a b", "", "c", "a", "b"]}, {"task": "multilabel"}),
        ({"tags": ["a, b", "", "c", "a", "b"]}, {"task": "multilabel"}),
        ({"tags": ["b/a/b", "", "c", "a", "b"]}, {"label_separator": "/"}),
        ({"tags": [["a", "b"], [], ["c"], ["a"], ["b"]]}, {}),
        ({"tags": [np.array(it) for it in (["a", "b"], [], ["c"], ["a"], ["b"])]}, {}),
        ({"name": "labels.parquet", "tags": [["a", "b"], [], ["c"], ["a"], ["b"]]}, {}),
        ({"ids": [0, 1, 2, 3, 4, 0], "tags": ["a", "", "c", "a", "b", "b"]}, {"task": "multilabel"}),
        ({"x": ["a", "", "c", "a", "b"], "y": ["b", "", "", "", ""]}, {"target": ["x", "y"], "task": "multilabel"}),
        (dict(zip("abc", np.array(HOT).T, strict=True)), {"target": list("abc")}),
        (dict(zip("abc", np.array(HOT).T * 2 - 1, strict=True)), {"target": list("abc")}),
        (dict(zip("abc", np.array(HOT).T > 0, strict=True)), {"target": list("abc")}),
    ],
)
def test_several_labels(table, columns, options):
    dm = module(table(**columns), val=None, **options)
    assert dm.classes == list("abc")
    assert labels_by_name(dm) == {f"{number:03d}.png": row for number, row in enumerate(HOT)}


def test_one_hot_columns_and_names_with_spaces_are_single_classes(table):
    one_hot = table(**dict(zip("abc", np.tile(np.eye(3), 10), strict=True)))
    assert_labels_fit(module(one_hot, target=list("abc"), task="classification"))
    assert module(table(label=["hot dog", "dog", "tench, Tinca tinca"] * 3)).num_classes == 3


def test_regression(table):
    path = table(age=np.arange(30) + 0.5, weight=np.arange(30) * 100)
    one, two = module(path, target="age", val=None), module(path, target=["age", "weight"], stratify=True)
    assert (one.num_classes, two.num_classes) == (1, 2)
    assert labels_by_name(one)["007.png"] == 7.5
    assert all(own == [int(name[:3]) + 0.5, int(name[:3]) * 100] for name, own in labels_by_name(two).items())


def test_a_validation_table_is_read_for_the_task_of_training(table):
    dm = module(table(age=np.arange(20) + 0.5), val=table("val.csv", [20, 21], age=[0, 1]))
    assert next(iter(dm.val_dataloader())).labels.is_floating_point()


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ({"label": ["a b", "a", "b"]}, {}, "label_separator=' '"),
        ({"label": ["0 5", "7", "12 3"]}, {}, "label_separator=' '"),
        ({"label": ["a|b", "c", "d"]}, {}, r"label_separator='\|'"),
        ({"label": ["a", "", "b"]}, {}, "without a label:\n  001.png"),
        ({"label": ["a", "b", "b"], "ids": [0, 1, 0]}, {}, "line 4(.|\n)*multilabel"),
        ({"label": ["a", "b"], "ids": [0, 99]}, {}, "1 of the 2 images are missing"),
        ({"x": ["a", "b"], "y": ["c", "d"]}, {}, "Pass target="),
        ({"age": ["1.5", "old", "2.5"]}, {}, "line 3"),
        ({"age": [1.5, None, 2.5]}, {}, "finite"),
        ({"a": [1, 0, -1], "b": [0, 1, 1]}, {"target": ["a", "b"]}, "1 or 0"),
        ({"a": [1, 0, None], "b": [0, 1, 1]}, {"target": ["a", "b"]}, "1 or 0"),
        ({"label": ["a", "b"]}, {"classes": ["a", "c"]}, "not classes"),
        ({"label": ["a", "b"]}, {"label_map": {"x": None}}, "matches no label"),
    ],
)
def test_unclear_tables_are_refused(table, columns, options, words):
    with pytest.raises(DataError, match=words):
        module(table(**columns), val=None, **options).setup("fit")


def test_a_list_without_a_header(table, tmp_path):
    (tmp_path / "list.txt").write_text("".join(f"images/{n:03d}.png {n % 3}\n" for n in range(30)))
    options = {"read_options": {"sep": " ", "format": "csv"}, "task": "classification"}
    with pytest.raises(DataError, match="column_names"):
        module(tmp_path / "list.txt", **options).setup("fit")
    assert_labels_fit(module(tmp_path / "list.txt", column_names=["image", "label"], **options))


def test_a_table_to_predict_on_does_not_take_training_images_of_the_same_names(table, tmp_path):
    write(tmp_path / "test" / "000.png", 2, 0)
    arguments = table(label=CLASSES * 10), tmp_path / "images"
    submission = table("submission.csv", label=[0.5])
    with pytest.raises(DataError, match="predict_images"):
        module(*arguments, predict=submission).setup("predict")
    (batch,) = module(*arguments, predict=submission, predict_images=tmp_path / "test").predict_dataloader()
    assert batch.images[0, 0].mean() * 255 == pytest.approx(200)


def test_a_subclass_may_return_a_table(table, tmp_path):
    class Own(ImageClassificationDataModule):
        def read(self, data):
            return pd.DataFrame({"file": [f"{n:03d}.png" for n in range(data)], "kind": CLASSES * (data // 3)})

    assert_labels_fit(Own(30, tmp_path / "images", image_size=16, num_workers=0))


@pytest.mark.parametrize("per_shard", [7, 99])
def test_shards_keep_their_class_numbers(tmp_path, per_shard):
    paths = write_shards(((picture(n % 2 * 2, n), n % 2 * 2) for n in range(20)), tmp_path, samples_per_shard=per_shard)
    for data in (tmp_path, paths, paths[0], tmp_path / "*.tar"):
        assert_labels_fit(dm := module(data, stratify=True))
        assert dm.classes == ["0", "1", "2"]
    assert module(tmp_path, classes=CLASSES).classes == CLASSES


def test_the_labels_of_indexed_shards_come_without_their_images(tmp_path):
    write_shards(((picture(n % 3, n), n % 3) for n in range(60)), tmp_path, samples_per_shard=30)
    assert ldk(["index", str(tmp_path)]) == 0
    with http_server(tmp_path) as server:
        dm = module([f"{server.url}/{path.name}" for path in sorted(tmp_path.glob("*.tar"))])
        assert dm.num_classes == 3
        assert sum(size for name, size in server.served if name.endswith(".tar")) < 4096
        assert_labels_fit(dm)


def test_shards_with_json_or_no_labels(tmp_path):
    samples = ({"image": picture(n % 3, n), "json": {"kind": CLASSES[n % 3], "site": n // 5}} for n in range(30))
    write_shards(samples, tmp_path, samples_per_shard=20)
    assert_labels_fit(module(tmp_path, target="kind", group_by="site"))
    with pytest.raises(DataError, match="target="):
        module(tmp_path).setup("fit")
    assert module(tmp_path, target=False).batch_at(0, 0).labels is None


def hugging_face(numbers, label=lambda number: number % 3):
    features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=["z", "y", "x", "unused"])}
    rows = {"image": [{"bytes": png(n % 3, n), "path": None} for n in numbers], "label": list(map(label, numbers))}
    return datasets.Dataset.from_dict(rows, datasets.Features(features))


def test_hugging_face_data_has_its_own_class_names(tmp_path):
    splits = {"train": hugging_face(range(20)), "validation": hugging_face(range(20, 25))}
    splits["test"] = hugging_face(range(25, 30), lambda _: -1)
    splits["train"].to_parquet(tmp_path / "train.parquet")
    write(tmp_path / "cover.png", 0, 0)
    for data in (datasets.DatasetDict(splits), splits["train"], tmp_path / "train.parquet"):
        assert_labels_fit(dm := module(data))
        assert dm.classes == ["z", "y", "x", "unused"] and not dm.has_split("test")
    with pytest.raises(DataError, match="'-1'"):
        list(module(splits["train"], test=splits["test"]).test_dataloader())
