"""Annotations at URLs, in shards, in Parquet and in Hugging Face datasets are parsed once a machine too."""

# ruff: noqa: F811 - the imported fixtures

import itertools
import os
import shutil

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import s3fs

from lightning_data_kit import DataError, DetectionDataModule, write_shards
from lightning_data_kit.storage import remote, watching
from tests.annotations.test_parsed_once import data, entries, files_in, outcome, picture, plain  # noqa: F401
from tests.servers import http_server, s3_server


class Url(str):
    def __truediv__(self, name):
        place, mark, query = self.partition("?")
        return f"{place}/{name}{mark}{query}"


@pytest.mark.parametrize("kind", ["yolo", "table", "zip", "drawn", "pairs", "classes"])
def test_a_warm_start_from_a_bucket_parses_nothing_and_keeps_no_credentials(kind, data, entries, monkeypatch):
    with s3_server(data) as options:
        uncached = outcome(kind, Url("s3://bucket"), storage_options=options, cache=False)
        assert not isinstance(uncached, str)
        assert outcome(kind, Url("s3://bucket"), storage_options=options) == uncached
        assert files_in(entries)
        assert not any(b"dummy" in path.read_bytes() for path in entries.iterdir())
        monkeypatch.setattr(watching, "Watch", None)  # which any parsing would need
        assert outcome(kind, Url("s3://bucket"), storage_options={**options, "key": "renewed"}) == uncached


@pytest.mark.parametrize(
    "change",
    [
        lambda fs: fs.pipe("bucket/labels/0.txt", b"1 0.5 0.5 0.75 0.5\n"),
        lambda fs: fs.rm("bucket/labels/1.txt"),
        lambda fs: fs.pipe("bucket/data.yaml", b"train: images\nnames: [rat, dog]\n"),
        lambda fs: fs.copy("bucket/images/0.bmp", "bucket/images/deeper/7.bmp"),
    ],
)
def test_a_change_in_a_bucket_is_noticed(data, change):
    with s3_server(data) as options:
        before = outcome("yolo", Url("s3://bucket"), storage_options=options)
        change(s3fs.S3FileSystem(**options))
        after = outcome("yolo", Url("s3://bucket"), storage_options=options)
        assert before != after == outcome("yolo", Url("s3://bucket"), storage_options=options, cache=False)


@pytest.mark.parametrize(
    ("kind", "name", "edit"),
    [
        ("yolo", "labels/3.txt", lambda path: path.write_text("0 0.5 0.5 0.75 0.5\n")),
        ("yolo", "images/3.bmp", lambda path: picture(path, 48, 32)),
        ("table", "boxes.csv", lambda path: path.write_text(path.read_text().replace(",20,20,", ",21,21,"))),
        ("zip", "images.zip", lambda path: shutil.make_archive(path.with_suffix(""), "zip", path.parent / "masks")),
    ],
)
def test_a_change_on_a_web_server_is_noticed_though_its_pages_list_only_names(data, entries, kind, name, edit):
    with http_server(data) as server:
        before, written = outcome(kind, Url(server.url)), files_in(entries)
        assert outcome(kind, Url(server.url)) == before
        assert files_in(entries) == written != {}
        edit(data / name)
        os.utime(data / name, (1, 1))
        assert before != outcome(kind, Url(server.url)) == outcome(kind, Url(server.url), cache=False)


def test_a_server_that_fails_is_not_covered_up_by_the_cache(data, monkeypatch):
    monkeypatch.setattr(remote, "ATTEMPTS", 1)
    with http_server(data) as server:
        assert not isinstance(outcome("coco", Url(server.url)), str)
        for status in (503, 403, 404):
            server.answers["/coco.json"] = itertools.repeat(status)
            assert isinstance(outcome("coco", Url(server.url)), str)


def test_a_signed_url_is_not_written_down(data, entries):
    with http_server(data) as server:
        module = DetectionDataModule(data / "coco.json", f"{server.url}/images?sig=private", val=None)
        assert len(module.indices("train")) == 6
    assert not files_in(entries)


def stored(kind, data, width):
    """Write six images with a box of this width, and one without area, in the place of the last ones."""
    objects = {"bbox": [[2, 2, width, 9], [3, 3, 0, 0]], "label": ["cat", "dog"]}
    rows = [
        {"image": path.read_bytes(), "objects": objects, "video": int(path.stem) // 2}
        for path in sorted(data.glob("images/*"))
    ]
    if kind == "shards":
        shutil.rmtree(data / "shards", ignore_errors=True)
        write_shards([{"bmp": row.pop("image"), "json": row} for row in rows], data / "shards", samples_per_shard=2)
        return data / "shards"
    if kind == "dataset":
        return datasets.Dataset.from_list(rows)
    pq.write_table(pa.Table.from_pylist(rows), data / "rows.parquet")
    os.utime(data / "rows.parquet", (1, 1))
    if kind == "mapped":
        return datasets.Dataset.from_parquet(str(data / "rows.parquet"), cache_dir=str(data / f"hub{width}"))
    return data / "rows.parquet"


@pytest.mark.parametrize("kind", ["shards", "parquet", "mapped"])
def test_labels_that_lie_with_their_images_are_parsed_once_and_again_after_a_change(kind, data, monkeypatch):
    def read(given, box_format="xywh", **more):
        module = DetectionDataModule(
            given, box_format=box_format, val=0.34, group_by="video", num_workers=0, seed=0, **more
        )
        return [plain(list(batch)) for batch in module.loader("val")], str(module.check())

    uncached = read(given := stored(kind, data, 10), cache=False)
    assert "object 1" in uncached[1]
    assert read(given) == uncached
    with monkeypatch.context() as patch:
        patch.setattr(watching, "Watch", None)
        assert read(given) == uncached
    with pytest.raises(DataError):
        read(given, columns={"label": "nowhere"})
    given = stored(kind, data, 20)
    assert uncached != read(given) == read(given, cache=False)


def test_a_dataset_in_memory_may_get_other_labels_under_one_fingerprint(data):
    rows = stored("dataset", data, 10)
    for label in ("cat", "dog"):
        objects = {"objects": {"bbox": [[2, 2, 9, 9]], "label": [label]}}
        mapped = rows.map(lambda _, objects=objects: objects, new_fingerprint="same")
        assert DetectionDataModule(mapped, box_format="xywh").classes[-1] == label
