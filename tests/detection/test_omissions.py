"""What the annotations hold is used, named in the summary, or refused with its cause."""

import copy
import json

import pytest

from lightning_data_kit import DataError
from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.documents import resolve
from lightning_data_kit.annotations.finding import read_annotations
from lightning_data_kit.storage.files import Location
from tests.detection.test_annotations import CLEAN, HEADER, contents, rows
from tests.detection.test_formats import (
    FORMATS,
    WITH_EMPTY,
    coco,
    folder,
    label_studio,
    module,
    via,
    voc,
    write,
    write_csv,
    yolo,
)
from tests.servers import http_server

__all__ = ["folder"]

OBJECT = "<object><name>{}</name><bndbox><xmin>1</xmin><ymin>2</ymin><xmax>3</xmax><ymax>4</ymax></bndbox></object>"


def table(folder, header, template):
    return write(folder / "boxes.csv", "\n".join([header, *rows(template)]))


@pytest.mark.parametrize(
    "cells", ["{x1},{y1},{x2},{y2},{w},{h}", "{X1},{Y1},{X2},{Y2},{W},{H}", "{X1},{Y1},{X2},{Y2},{w},{h}"]
)
def test_width_and_height_may_be_the_boxes_own(folder, cells):
    assert contents(module(table(folder, f"{HEADER},width,height", "{i}.jpg,{c}," + cells))) == CLEAN


def test_a_box_that_fills_a_resized_image_is_still_refused(folder):
    with pytest.raises(DataError, match="other image sizes"):
        module(write(folder / "boxes.csv", f"{HEADER},width,height\na.jpg,cat,0,0,100,50,100,50")).setup()


def test_a_listed_background_is_label_0(folder):
    path = coco(folder, lambda file: file["categories"][0].update(name="_background_"))
    data = module(path)
    assert (data.classes, data.category_ids) == (["__background__", "dog", "cat", "emu"], [-1, 3, 17, 20])
    assert contents(data) == WITH_EMPTY
    assert module(path, background=False).classes == ["_background_", "dog", "cat", "emu"]


def test_boxes_of_the_background_are_refused(folder):
    path = write(folder / "boxes.csv", f"{HEADER}\na.jpg,__background__,1,2,3,4")
    with pytest.raises(DataError, match="background=False"):
        module(path).setup("fit")


def test_coco_in_fractions(folder):
    def change(file):
        for box in file["annotations"]:
            box["bbox"] = [value / side for value, side in zip(box["bbox"], (200, 100) * 2, strict=True)]

    assert contents(module(coco(folder, change))) == WITH_EMPTY


@pytest.mark.parametrize(
    ("declared", "encoding"), [("gb2312", "gb2312"), ("Shift_JIS", "sjis"), ("utf8", "utf-8"), ("UTF-16", "utf-16")]
)
def test_xml_is_decoded_as_it_declares(folder, declared, encoding):
    text = f'<?xml version="1.0" encoding="{declared}"?><annotation>{OBJECT.format("螺母")}</annotation>'
    (folder / "images/a.xml").write_bytes(text.encode(encoding))
    assert contents(module(folder / "images")) == {"a.jpg": [("螺母", 1, 2, 3, 4)]}


def test_xml_that_declares_nothing_asks_for_its_encoding(folder):
    (folder / "images/a.xml").write_bytes(f"<annotation>{OBJECT.format('螺母')}</annotation>".encode("gbk"))
    with pytest.raises(DataError, match="encoding='gbk'"):
        module(folder / "images").setup()
    assert module(folder / "images", encoding="gbk").classes[1:] == ["螺母"]


def test_no_voc_box_is_passed_over(folder):
    twice = OBJECT.format("cat").replace("</object>", OBJECT.partition("</name>")[2].replace("3", "9"))
    path = write(folder / "images/a.xml", f"<annotation><objects>{twice}</objects></annotation>")
    assert contents(module(path)) == {"a.jpg": [("cat", 1, 2, 3, 4), ("cat", 1, 2, 9, 4)]}
    with pytest.raises(DataError, match="must each be in an <object>"):
        module(write(path, path.read_text().replace("object>", "Object>"))).setup()


def test_via_attributes_that_were_never_set(folder):
    path = via(folder, lambda name: f'{{"label":"{name}","note":undefined,"tag":"undefined"}}')
    assert contents(module(path)) == WITH_EMPTY
    assert module(path, columns={"label": "tag"}).classes[1:] == ["undefined"]
    with pytest.raises(DataError, match=r"(?s)a class in every row.*line 3"):
        module(write(path, path.read_text().replace('""dog""', "undefined"))).setup()


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda f: table(f, f"{HEADER},blur", "{i}.jpg,{c},{x1},{y1},{x2},{y2},1"), ["'blur'", "c.jpg"]),
        (lambda f: write(f / "b.csv", f"{HEADER}\na.jpg,cat,1,2,3,4\nb.jpg,emu,,,,"), ["'emu'"]),
        (
            lambda f: coco(f, lambda file: file["annotations"][0].update(ignore=1)),
            ["'ignore'", "masks are not read", "'pets'"],
        ),
        (lambda f: [voc(f), coco(f)], ["'part'", "instances_train.json"]),
        (lambda f: [coco(f), via(f)], ["via.csv"]),
        (lambda f: via(f, lambda name: {"label": name, "age": "old"}), ["'age'"]),
        (lambda f: write(p := label_studio(f), p.read_text().replace("id,photo", "ellipses,photo")), ["'ellipses'"]),
    ],
)
def test_what_is_left_out_is_named(folder, summary, make, named):
    module(make(folder), images=folder / "images").setup()
    assert [name for name in named if name not in summary()] == []


def damaged(value):
    """Yield copies of some JSON that each lack one key, or have one value of another type."""
    for key in value if isinstance(value, dict) else range(min(len(value), 1)) if isinstance(value, list) else ():
        for other in (..., None, "x", [], {"k": [1]}, -1.5, *damaged(value[key])):
            changed = copy.copy(value)
            if other is ...:
                del changed[key]
            else:
                changed[key] = other
            yield changed


SIZE = {"original_width": 200, "original_height": 100}
JSON_IN = {
    "coco": (
        lambda f, file: write(f / "x.json", json.dumps(file)),
        {
            "images": [{"id": 1, "file_name": "a.jpg", "width": 200}],
            "annotations": [{"image_id": 1, "category_id": 1, "bbox": [1, 2, 3, 4], "attributes": {"rotation": 9}}],
            "categories": [{"id": 1, "name": "cat", "supercategory": "pet"}],
        },
    ),
    "yolo": (
        lambda f, file: write(f / "labels/a.txt", "0 .5 .5 .1 .1") and write(f / "x.yaml", json.dumps(file)),
        {"path": ".", "train": ["images"], "val": "images", "nc": 1, "names": {"0": "cat"}, "kpt_shape": [1, 2]},
    ),
    "via": (
        lambda f, cells: write_csv(
            f / "x.csv",
            [["filename", "region_shape_attributes", "region_attributes"], ["a.jpg", *cells.values(), ""][:3]],
        ),
        {"shape": {"name": "ellipse", "cx": 9, "cy": 9, "rx": 2, "ry": 3, "theta": 1}, "attributes": {"label": "cat"}},
    ),
    "label studio": (
        lambda f, cell: write_csv(
            f / "x.csv", [["annotation_id", "annotator", "lead_time", "image", "label"], [1, 1, 1, "a.jpg", cell]]
        ),
        [{"x": 1, "y": 2, "width": 3, "height": 4, "rotation": 5, "rectanglelabels": ["cat"], **SIZE}],
    ),
}


@pytest.mark.parametrize(("make", "good"), JSON_IN.values(), ids=JSON_IN)
def test_missing_keys_and_wrong_types_never_show_a_raw_error(folder, make, good):
    assert len(read_annotations(make(folder, good), Request()).table)
    messages = []
    for bad in damaged(good):
        try:
            path = make(folder, bad)
            module(path).read(path)
        except DataError as error:
            messages.append(str(error))
    assert len(messages) > 20 and [message for message in messages if "Error" in message] == []


@pytest.mark.parametrize(
    ("url", "base", "path", "expected"),
    [
        ("http://127.0.0.1:1/x", "/", "../images", "/images"),
        ("s3://bucket/a", "bucket/a", "/content/images", "bucket/content/images"),
        ("s3://bucket/a", "bucket/a", "../..", "bucket"),
        ("zip://a::/x.zip", "a", "../images", "images"),
        ("/a/b", "/a/b", "/c", "/c"),
    ],
)
def test_paths_never_leave_the_host(url, base, path, expected):
    assert resolve(Location(url), base, path) == expected


@pytest.mark.parametrize("make", FORMATS)
def test_every_format_is_read_from_a_servers_root(folder, make):
    path = make(folder)
    with http_server(folder) as server:
        assert contents(module(f"{server.url}/{path.relative_to(folder)}")) == WITH_EMPTY


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("images/a.jpg", {}, "is an image"),
        ("images", {}, "the YAML of a YOLO dataset"),
        ("data.yaml", {"classes": {0: "dog", 1: "cat"}}, "must be a list"),
    ],
)
def test_wrong_arguments_are_named(folder, name, arguments, message):
    yolo(folder)
    with pytest.raises(DataError, match=message):
        module(folder / name, **arguments).setup()
