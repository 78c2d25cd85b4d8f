"""Each kind of URL gives what a local copy gives, stays on its host, and is known to caches by its content."""

import ast
import glob
import io
import itertools
import json
import os
import pickle
import random
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

import lightning_data_kit
from lightning_data_kit import DataError, DetectionDataModule
from lightning_data_kit.storage import ranged
from lightning_data_kit.storage.files import Location
from lightning_data_kit.storage.shards import find_shards
from lightning_data_kit.storage.tables import read_table
from lightning_data_kit.storage.urls import unsigned, with_path
from lightning_data_kit.text.files import numbered_lines, text_files
from lightning_data_kit.vision.folders import files_key, find_images, scan_headers
from tests.servers import http_server
from tests.tars import write_tar


def picture(width=8, height=6):
    Image.new("RGB", (width, height)).save(file := io.BytesIO(), "BMP")
    return file.getvalue()


def write(root, files):
    for name, content in files.items():
        Location.of(root).write(name, content if isinstance(content, bytes) else content.encode())


def coco(*names):
    images = [{"id": number, "file_name": name} for number, name in enumerate(names)]
    boxes = [{"id": it["id"], "image_id": it["id"], "category_id": 1, "bbox": [1, 1, 3, 3]} for it in images]
    return json.dumps({"images": images, "annotations": boxes, "categories": [{"id": 1, "name": "cat"}]})


def voc(name):
    box = "<bndbox><xmin>1</xmin><ymin>1</ymin><xmax>4</xmax><ymax>4</ymax></bndbox>"
    return f"<annotation><filename>{name}</filename><object><name>cat</name>{box}</object></annotation>"


def trained_on(data, **arguments):
    dm = DetectionDataModule(data, val=0, num_workers=0, **arguments)
    dm.setup("fit")
    return sorted(name for batch in dm.train_dataloader() for name in batch.names)


def test_only_storage_touches_fsspec():
    package, found = Path(lightning_data_kit.__file__).parent, []
    for path in set(package.rglob("*.py")) - set(package.glob("storage/**/*.py")):
        for node in ast.walk(ast.parse(path.read_text())):
            modules = [it.name for it in node.names] if isinstance(node, ast.Import) else [getattr(node, "module", "")]
            if any(str(name).startswith("fsspec") for name in modules) or getattr(node, "attr", "") == "connect":
                found.append(f"{path.relative_to(package)}:{node.lineno}")
    assert not found


@pytest.mark.parametrize(
    ("data", "files"),
    [
        ("a.json", {"a.json": coco("a.bmp", "b.bmp")}),
        ("annotations/a.json", {"annotations/a.json": coco("a.bmp", "b.bmp")}),
        ("", {"a.xml": voc("a.bmp"), "b.xml": voc("b.bmp")}),
        ("Annotations", {"Annotations/a.xml": voc("a.bmp"), "Annotations/b.xml": voc("b.bmp")}),
    ],
)
def test_annotations_at_a_servers_root_find_their_images_there(tmp_path, data, files):
    write(tmp_path, {**files, "images/a.bmp": picture(), "images/b.bmp": picture()})
    with http_server(tmp_path) as server:
        assert trained_on(f"{server.url}/{data}") == ["a.bmp", "b.bmp"]


def test_signed_annotations_need_no_access_to_their_folder(tmp_path):
    write(tmp_path, {"a.json": coco("a b.bmp"), "images/a b.bmp": picture()})
    with http_server(tmp_path) as server:
        server.answers["/"] = itertools.repeat(403)
        assert trained_on(f"{server.url}/a.json?sig=x", images=tmp_path / "images") == ["a b.bmp"]
        assert trained_on(tmp_path / "a.json", images=f"{server.url}/images") == ["a%20b.bmp"]


def test_no_path_and_no_link_leaves_the_host(tmp_path):
    links = ["http://images/a.txt", "//images/b.txt", "../c.txt", "?C=N", "#top", "/d/e.txt", "./f.txt", "mailto:a@b"]
    write(tmp_path, {"d/index.html": "".join(f'<a class="x" href="{link}">' for link in links)})
    with http_server(tmp_path) as server:
        root = Location.of(f"{server.url}/d?token=x")
        assert [file.name for file in root.walk()] == ["e.txt", "f.txt"]
        for path in ("images", "//images", "http://images", "../../images", "@images"):
            assert not root.at(path).is_folder() and not pickle.loads(pickle.dumps(root.at(path))).is_folder()
        assert all(path.endswith("?token=x") for _, path, _ in server.requests)


@pytest.mark.parametrize(
    ("url", "old", "new", "expected"),
    [
        ("s3://b/a/x", "b/a/x", "b/c", "s3://b/c"),
        ("ftp://me:pw@h:21/a/x", "/a/x", "/c", "ftp://me:pw@h:21/c"),
        ("hdfs://h:9000/h/x", "/h/x", "/c", "hdfs://h:9000/c"),
        ("abfs://box@me.dfs.core.windows.net/a/x", "box/a/x", "box/c", "abfs://box@me.dfs.core.windows.net/c"),
        ("abfs://box@me.dfs.core.windows.net", "box", "box/c", "abfs://box@me.dfs.core.windows.net/c"),
        ("abfs://me.dfs.core.windows.net/box/x", "box/x", "box/c", "abfs://me.dfs.core.windows.net/box/c"),
        ("zip://a::https://h/a.zip?s=1", "a", "c", "zip://c::https://h/a.zip?s=1"),
    ],
)
def test_another_path_keeps_the_host_and_the_account(url, old, new, expected):
    assert with_path(url, old, new) == expected


def test_absolute_paths_list_only_their_own_folders(tmp_path, monkeypatch):
    paths = [tmp_path / "one/a/x.bmp", tmp_path / "two/b/y.bmp"]
    write(tmp_path, {str(path): picture() for path in paths} | {"elsewhere/z.bmp": picture()})
    listed, scandir = [], os.scandir
    monkeypatch.setattr(os, "scandir", lambda path: listed.append(path) or scandir(path))
    table = pd.DataFrame({"image": list(map(str, paths)), "xmin": 1, "ymin": 1, "xmax": 4, "ymax": 4, "label": "cat"})
    assert trained_on(table) == ["one/a/x.bmp", "two/b/y.bmp"]
    assert {Path(path) for path in listed if str(path).startswith(str(tmp_path))} == {path.parent for path in paths}


def test_an_image_that_is_a_link_to_nothing_is_named(tmp_path):
    write(tmp_path, {"a.json": coco("a.bmp", "b.bmp"), "a.bmp": picture()})
    (tmp_path / "b.bmp").symlink_to("gone.bmp")
    with pytest.raises(DataError, match=r"b\.bmp is a link to gone\.bmp"):
        trained_on(tmp_path / "a.json")


@pytest.mark.parametrize(("cache", "ending"), [("", ""), ("", "/"), ("simplecache::", "/")])
def test_a_folder_url_is_its_files_and_not_its_page(tmp_path, cache, ending):
    write(tmp_path, {"books/a.txt": "one\n", "books/more/b.txt": "two\n"})
    with http_server(tmp_path) as server:
        files = text_files(f"{cache}{server.url}/books{ending}", None, None)
        assert [line for file in files for _, line in numbered_lines(file)] == ["one\n", "two\n"]


def test_memory(tmp_path):
    write(root := f"memory://{tmp_path.name}", {"t.csv": "a,b\n1,2\n3,4\n", "a.bmp": picture(8, 4)})
    assert read_table(f"{root}/t.csv").numbers("b").tolist() == read_table(root).numbers("b").tolist() == [2, 4]
    before = scan_headers(*find_images(root, None))[0, :2].tolist()
    write(root, {"a.bmp": picture(4, 8)})
    assert scan_headers(*find_images(root, None))[0, :2].tolist() == before[::-1]


@pytest.mark.parametrize(("ranges", "lengths"), [(True, True), (False, True), (False, False)])
def test_parquet_and_archives_from_any_server(tmp_path, monkeypatch, ranges, lengths):
    monkeypatch.setattr(ranged, "STREAMED_AT_ONCE", 1000)
    for month in (1, 2):
        write(tmp_path, {f"hive/month={month}/a.parquet": pd.DataFrame({"x": np.arange(999) * month}).to_parquet()})
    shutil.make_archive(tmp_path / "hive", "zip", tmp_path / "hive")
    shutil.make_archive(tmp_path / "hive", "gztar", tmp_path / "hive")
    with http_server(tmp_path, ranges, lengths) as server:
        for name in ("hive", "hive/month=*/*.parquet", "hive.zip", "hive.tar.gz"):
            for table in (read_table(f"{server.url}/{name}"), read_table(tmp_path / name)):
                assert table.numbers("x").tolist() == [*range(999), *range(0, 1998, 2)]
                assert table.numbers("month").tolist() == [1] * 999 + [2] * 999


def test_patterns_match_what_pythons_glob_matches(tmp_path):
    generator = random.Random(0)
    for _ in range(40):
        folders = generator.choices(["a", "ab", "b=1", ".ipynb_checkpoints"], k=generator.randrange(4))
        write(tmp_path, {"/".join([*folders, generator.choice(["x.csv", "y.csv", "x.txt"])]): ""})
    for _ in range(100):
        folders = generator.choices(["a", "*", "**", "a?", "[ab]*", "none", ".i*"], k=generator.randrange(3))
        pattern = "/".join([str(tmp_path), *folders, generator.choice(["*", "**", "*.csv", "x.csv"])])
        expected = sorted(set(filter(os.path.isfile, glob.glob(pattern, recursive=True))))
        assert [file.name for file in Location.of(pattern).glob()] == expected


def test_a_pattern_follows_links_but_takes_no_folder_twice(tmp_path):
    write(tmp_path, {"data/v1/a.csv": "", "disk/b.csv": ""})
    for link, target in {"data/latest": "data/v1", "data/v2": "disk", "disk/loop": "disk", "disk/up": "."}.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    for pattern in ("data/*/*.csv", "data/**/*.csv"):
        found = [file.name for file in Location.of(tmp_path / pattern).glob()]
        assert found == [f"{tmp_path}/data/v1/a.csv", f"{tmp_path}/data/v2/b.csv"]


def test_a_rewritten_zip_is_read_anew(tmp_path):
    def rewritten(content):
        with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
            archive.writestr(zipfile.ZipInfo("a.bmp"), content)
        os.utime(tmp_path / "a.zip", (0, 0))
        return scan_headers(*find_images(tmp_path / "a.zip", None))[0, :2].tolist()

    assert len(picture(8, 4)) == len(picture(4, 8))
    assert rewritten(picture(8, 4)) == rewritten(picture(4, 8))[::-1]


def test_images_of_two_archives_are_not_read_from_one(tmp_path):
    write(tmp_path, {"in/a.bmp": picture()})
    with pytest.raises(DataError, match="differ in their server, archive"):
        find_images([shutil.make_archive(tmp_path / name, "zip", tmp_path / "in") for name in "ab"], None)


def test_keys_follow_the_content_and_not_the_signature(tmp_path):
    def keys(query):
        table = Location.of(f"{server.url}/t.csv?{query}")
        images = files_key(*find_images(f"{server.url}/in/?{query}", None))
        return {table.key_of(table.info()), images, find_shards(f"{server.url}/0.tar?{query}")[0].key}

    write(tmp_path, {"t.csv": "a\n1\n", "in/a.bmp": picture()})
    write_tar(tmp_path / "0.tar", [("a.txt", b"")])
    with http_server(tmp_path) as server:
        first = keys("v=1&X-Amz-Date=1&X-Amz-Signature=a")
        assert first == keys("v=1&X-Amz-Date=2&X-Amz-Signature=b") == keys("se=3&v=1&sig=c&token=d")
        assert not first & keys("v=2&sig=c")
        for name in ("t.csv", "in/a.bmp", "0.tar"):
            os.utime(tmp_path / name, (0, 0))
        assert not first & keys("v=1")
    assert unsigned("https://me:pw@h/get.php?token=a") == "https://me@h/get.php?token=a"
