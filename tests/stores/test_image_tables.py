import functools
import shutil
import subprocess
import sys

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from lightning_data_kit import DataError, DetectionDataModule, SegmentationDataModule
from lightning_data_kit.cli import main
from lightning_data_kit.storage.cache import cache_folder
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.vision.stores import parquet
from tests.servers import http_server
from tests.stores.comparing import detection, objects_of
from tests.tars import encoded, pair


def dataset_of(rows, as_dicts=False):
    fields = {
        "id": datasets.Value("int64"),
        "bbox": datasets.List(datasets.Value("float32"), 4),
        "category": datasets.ClassLabel(names=["dog", "cat", "owl"]),
    }
    objects = datasets.List(fields) if as_dicts else {name: datasets.List(kind) for name, kind in fields.items()}
    numbers = dict.fromkeys(["image_id", "width", "height"], datasets.Value("int64"))
    if as_dicts:
        lists = (row["objects"].values() for row in rows)
        dicts = ([dict(zip(fields, it, strict=True)) for it in zip(*own, strict=True)] for own in lists)
        rows = [row | {"objects": own} for row, own in zip(rows, dicts, strict=True)]
    return datasets.Dataset.from_list(
        rows, datasets.Features(numbers | {"image": datasets.Image(), "objects": objects})
    )


def mask_rows(count=14):
    return [dict(zip(("pixel_values", "label"), map(encoded, pair(n)), strict=True)) | {"n": n} for n in range(count)]


def written(path, rows, **options):
    pq.write_table(pa.Table.from_pylist(rows), path, **options)
    return path


@pytest.mark.parametrize("as_dicts", [False, True])
def test_a_dataset_and_its_parquet_equal_the_folder(coco, rows, tmp_path, as_dicts):
    dataset, expected = dataset_of(rows, as_dicts), objects_of(detection(coco))
    (tmp_path / "data").mkdir()
    for number in range(2):
        dataset.shard(2, number).to_parquet(tmp_path / f"data/train-{number}.parquet", batch_size=3)
    assert main(["shard", str(tmp_path / "data"), str(tmp_path / "shards"), "--no-shuffle"]) == 0
    for data in (dataset, tmp_path / "data", tmp_path / "data/train-*", tmp_path / "shards"):
        module = detection(data)
        assert objects_of(module) == expected
        assert module.classes[1:] == ["dog", "cat", "owl"]
        assert sorted(module.batch_at(0, 0).image_ids) == list(range(100, 142, 3))
    assert objects_of(detection(dataset.select([9, 0, 4]), box_format="xywh")) == [expected[n] for n in (9, 0, 4)]


def test_a_dict_brings_its_labeled_splits(rows, summary):
    dataset, nothing = dataset_of(rows), {"objects": {"id": [], "bbox": [], "category": []}}
    parts = {"train": dataset.select(range(9)), "validation": dataset.select(range(9, 12))}
    splits = datasets.DatasetDict(parts | {"test": dataset.select([12, 13])})
    module = DetectionDataModule(splits, box_format="xywh")
    assert [len(module.indices(split)) for split in ("train", "val", "test")] == [9, 3, 2]
    splits["test"] = dataset_of([row | nothing for row in rows[12:]])
    module = DetectionDataModule(splits, predict=splits, box_format="xywh", num_workers=0)
    assert not module.has_split("test")
    assert list(next(iter(module.predict_dataloader())).names) == ["v1.12.png", "v1.13.png"]


def test_a_stray_wrong_size_is_set_aside_but_resized_images_are_refused(coco, rows):
    stray = [rows[0] | {"width": 500, "height": 500}, *rows[1:]]
    assert objects_of(detection(dataset_of(stray))) == objects_of(detection(coco))
    resized = [rows[0] | {"width": 96, "height": 160}, *rows[1:]]
    with pytest.raises(DataError, match="resized after labeling"):
        detection(dataset_of(resized)).setup("fit")


def test_images_that_are_paths_are_read_and_watched_but_never_fetched(coco, rows, tmp_path):
    linked = [row | {"image": str(coco.with_name(row["image"]["path"]))} for row in rows]
    dataset = dataset_of(linked)
    assert objects_of(detection(dataset)) == objects_of(detection(coco))
    coco.with_name("v1.03.png").write_bytes(b"gone")
    with pytest.raises(DataError, match=r"v1\.03\.png: it is damaged"):
        detection(dataset).setup("fit")
    assert len(detection(dataset, on_error="skip").indices()) == 14
    with http_server(coco.parent) as server:
        url = f"{server.url}/v1.00.png"
        for number, path in enumerate([url, f"zip://a.png::{url}", f"zip://a.png::{url}::{coco}"]):
            urls = [row | {"image": {"bytes": None, "path": path}} for row in rows]
            with pytest.raises(DataError, match="Only local paths"):
                detection(written(tmp_path / f"{number}.parquet", urls)).setup("fit")
        assert not server.requests


def test_a_relative_path_into_a_zip_starts_at_the_table(coco, rows, tmp_path):
    shutil.make_archive(tmp_path / "photos", "zip", coco.parent)
    zipped = [row | {"image": {"bytes": None, "path": f"zip://{row['image']['path']}::photos.zip"}} for row in rows]
    module = detection(written(tmp_path / "zipped.parquet", zipped), label_map={0: "dog", 1: "cat"})
    assert objects_of(module) == objects_of(detection(coco))


def test_datasets_that_share_rows_are_refused(rows):
    dataset = dataset_of(rows)
    parts = dataset.train_test_split(4, seed=0)
    detection(parts["train"], val=parts["test"], box_format="xywh").setup("fit")
    with pytest.raises(DataError, match=r"(?s)4 files of val=.* are also trained on.*row 0.*train_test_split"):
        detection(dataset, val=parts["test"], box_format="xywh").setup("fit")
    masks = datasets.Dataset.from_list(mask_rows())
    with pytest.raises(DataError, match="2 files of val="):
        SegmentationDataModule(masks.select(range(10)), val=masks.select(range(8, 14))).setup("fit")
    SegmentationDataModule(masks.select(range(3)), val=masks.select(range(2, 14))).setup("fit")  # one stray copy


def test_datasets_that_cannot_be_read_say_why(rows):
    dataset = dataset_of(rows)
    for data, message in [
        (dataset.to_iterable_dataset(), "streaming"),
        (dataset.with_transform(dict), "set_transform"),
        (dataset.remove_columns("image"), "which column.*holds the image"),
        (dataset.remove_columns("objects"), "have no boxes"),
    ]:
        with pytest.raises(DataError, match=message):
            detection(data).setup("fit")
    with pytest.raises(DataError, match=r"holds the mask files.*mask_key"):
        SegmentationDataModule(dataset).setup("fit")


@pytest.mark.parametrize("kind", [DetectionDataModule, SegmentationDataModule])
def test_a_saved_dataset_is_to_be_loaded(tmp_path, kind):
    dataset = datasets.Dataset.from_list(mask_rows(2))
    for name, data in {"one": dataset, "splits": datasets.DatasetDict(train=dataset)}.items():
        data.save_to_disk(tmp_path / name)
        with pytest.raises(DataError, match="load_from_disk"):
            kind(tmp_path / name).setup("fit")


@pytest.mark.parametrize("store", ["dataset", "parquet", "http", "http without ranges"])
def test_masks(tmp_path, store):
    path = written(tmp_path / "a.parquet", mask_rows(40), row_group_size=19)
    with http_server(tmp_path, ranges=store == "http") as server:
        data = path if store == "parquet" else f"{server.url}/a.parquet"
        if store == "dataset":
            features = {"pixel_values": datasets.Image(), "label": datasets.Image(), "n": datasets.Value("int64")}
            data = datasets.Dataset.from_list(mask_rows(40), datasets.Features(features))
        module = SegmentationDataModule(data, val=0.25, group_by="n", extra_keys=["n"], num_workers=0)
        assert module.num_classes == 3
        numbers = []
        for batch in [*module.train_dataloader(), *module.val_dataloader()]:
            numbers += batch.extras["n"].tolist()
            np.testing.assert_array_equal(batch.masks, [pair(n)[1] for n in batch.ids.tolist()])
        assert sorted(numbers) == list(range(40))


def test_parquet_larger_than_the_cache_is_fetched_once_an_epoch(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    rows = [row | {"pixel_values": encoded(rng.integers(0, 256, (24, 32, 3), np.uint8))} for row in mask_rows(400)]
    size = written(tmp_path / "a.parquet", rows, row_group_size=5).stat().st_size
    monkeypatch.setattr(parquet, "WINDOW", size // 16)
    with http_server(tmp_path) as server:
        arguments = {"num_classes": 3, "val": None, "num_workers": 0, "disk_cache_gb": 0, "seed": 0}
        module = SegmentationDataModule(f"{server.url}/a.parquet", batch_size=16, **arguments)
        module.setup("fit")
        server.served.clear()
        batches = [batch.ids.numpy() for batch in module.train_dataloader()]
        assert 0.5 * size < sum(size for _, size in server.served) < 1.1 * size
    assert sorted(np.concatenate(batches)) == list(range(400))
    assert np.mean([len(set(ids // 5)) for ids in batches]) > 4
    assert sum(path.stat().st_size for path in cache_folder("row-groups").glob("*.rows1")) < size / 2


def test_bad_parquet_is_named(tmp_path):
    path = written(tmp_path / "a.parquet", [*mask_rows(3), mask_rows(1)[0] | {"label": None}])
    with pytest.raises(DataError, match="1 of 4 samples have no mask"):
        SegmentationDataModule(path).setup("fit")
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=r"Could not read .*a\.parquet"):
        SegmentationDataModule(path).setup("fit")


@pytest.mark.slow
def test_datasets_is_not_imported(tmp_path):
    path = written(tmp_path / "a.parquet", mask_rows())
    code = (
        "import sys, lightning_data_kit as k; k.SegmentationDataModule(sys.argv[1]).setup('fit'); print(*sys.modules)"
    )
    result = subprocess.run([sys.executable, "-c", code, path], capture_output=True, text=True, check=True)
    assert "datasets" not in result.stdout.split()


@pytest.mark.slow
@pytest.mark.timeout(300)
@pytest.mark.parametrize("store", ["dataset", "parquet"])
@pytest.mark.parametrize("module", [DetectionDataModule, SegmentationDataModule])
def test_the_contract(rows, tmp_path, store, module):
    data = dataset_of(rows) if module is DetectionDataModule else datasets.Dataset.from_list(mask_rows())
    if store == "parquet":
        data.to_parquet(data := tmp_path / "a.parquet", batch_size=4)
    make = functools.partial(module, data, predict=data, image_size=32)
    check_datamodule(make, global_batch_size=4, world_sizes=(2,))
