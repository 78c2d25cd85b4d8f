"""The same boxes in every format, and what each format gets wrong in the wild."""

import csv
import json
import shutil

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from torchmetrics.detection import MeanAveragePrecision

from lightning_data_kit import DataError, DetectionDataModule
from tests.detection.test_annotations import BOXES, CLEAN, contents

WITH_EMPTY = CLEAN | {"c.jpg": []}
OF = {name: [box[1:] for box in BOXES if box[0] == name] for name in "abc"}


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "images").mkdir()
    for name in "abc":
        PIL.Image.new("RGB", (200, 100)).save(tmp_path / "images" / f"{name}.jpg")
    return tmp_path


def module(annotations, **arguments):
    return DetectionDataModule(annotations, **({"val": None, "num_workers": 0} | arguments))


def write(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return path


def write_csv(path, rows):
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([json.dumps(c) if isinstance(c, dict | list) else c for c in row] for row in rows)
    return path


def coco(folder, change=lambda file: None, name="annotations/instances_train.json"):
    ids = {"a": 70, "b": 5, "c": 9, "dog": 3, "cat": 17}
    file = {
        "images": [{"id": ids[name], "file_name": f"{name}.jpg", "width": 200, "height": 100} for name in "abc"],
        "annotations": [
            {"id": n, "image_id": ids[i], "category_id": ids[c], "bbox": [x, y, x2 - x, y2 - y], "iscrowd": n % 2}
            | {"segmentation": {"counts": [1, 2]} if n % 2 else [[1, 2, 3, 4, 5, 6]]}
            for n, (i, c, x, y, x2, y2) in enumerate(BOXES)
        ],
        "categories": [{"id": 0, "name": "pets", "supercategory": "none"}]
        + [{"id": n, "name": name, "supercategory": "pets"} for n, name in ((17, "cat"), (3, "dog"), (20, "emu"))],
    }
    change(file)
    return write(folder / name, json.dumps(file))


def voc(folder):
    for name, boxes in OF.items():
        objects = "".join(
            f"<object><part><name>ear</name><bndbox><xmin>1</xmin></bndbox></part><name> {c}\n</name>"
            f"<bndbox><xmax>{x2}</xmax><xmin>{x}.0</xmin><ymin>{y}</ymin><ymax>{y2}</ymax></bndbox></object>"
            for c, x, y, x2, y2 in boxes
        )
        size = "<size><width>200</width><height>100</height></size>"
        file, inside = ("renamed", "b.jpg") if name == "b" else (name, "stale.jpg")
        write(
            folder / f"Annotations/{file}.xml", f"<annotation><filename>{inside}</filename>{size}{objects}</annotation>"
        )
    return folder / "Annotations"


def yolo(folder, paths="train: images\nval: images"):
    for name in "ab":
        lines = [
            f"{int(c == 'cat')} {(x + r) / 400} {(y + b) / 200} {(r - x) / 200} {(b - y) / 100}"
            for c, x, y, r, b in OF[name]
        ]
        write(
            folder / f"labels/{name}.{'TXT' if name == 'a' else 'txt'}",
            "\r\n".join(lines) if name == "a" else "1 .75 .4 1 .5 .8 1\n\n",
        )
    return write(folder / "data.yaml", f"{paths}\nnames: [dog, cat, no]\n")


def via(folder, attributes=lambda name: {"animal": name}):
    rows = [
        ["#filename", "file_size", "file_attributes", "region_count", "region_shape_attributes", "region_attributes"]
    ]
    shapes = [
        {"name": "ellipse", "cx": 30, "cy": 40, "rx": 20, "ry": 20, "theta": 1},
        {"name": "rect", "x": 100, "y": 5, "width": 90, "height": 90},
        {"name": "polygon", "all_points_x": [150, 200, 160], "all_points_y": [40, 50, 100]},
    ]
    rows += [[f"{box[0]}.jpg", 9, {}, 2, shape, attributes(box[1])] for box, shape in zip(BOXES, shapes, strict=True)]
    rows += [["b.jpg", 9, {}, 2, {"name": "point", "cx": 1, "cy": 1}, {}], ["c.jpg", 9, {}, 0, {}, {}]]
    return write_csv(folder / "via.csv", rows)


def label_studio(folder):
    def regions(boxes):
        size = {"original_width": 200, "original_height": 100}
        return [  # each is turned a quarter about its first corner
            {"x": r / 2, "y": y, "width": (b - y) / 2, "height": r - x, "rotation": 90, "rectanglelabels": [c], **size}
            for c, x, y, r, b in boxes
        ]

    rows = [
        [7, 1, 1, "/data/upload/3/0a1b2c3d-a.jpg", regions(OF["a"]), 2.5],
        [2, 2, 1, "/data/upload/3/0a1b2c3d-a.jpg", regions(OF["b"]), 2.5],
        [3, 1, 2, "/data/local-files/?d=%62.jpg", regions(OF["b"]), 2.5],
        [4, 1, 3, "s3://bucket/c.jpg", "", 1.5],
        ["", "", 4, "/data/upload/3/0a1b2c3d-never.jpg", "", ""],
    ]
    return write_csv(folder / "studio.csv", [["annotation_id", "annotator", "id", "photo", "tag", "lead_time"], *rows])


def vertex(folder):
    lines = [
        "TRAINING,gs://bucket/x/a.jpg,cat,.05,.2,,,.25,.6,,",
        "gs://bucket/x/a.jpg,dog,0.5,0.05,0.95,0.05,0.95,0.95,0.5,0.95",
        "VALIDATION,gs://bucket/x/b.jpg,cat,0.75,0.4,,,1,1",
        "UNASSIGNED,gs://bucket/x/c.jpg,,,,,,,,,",
    ]
    return write(folder / "vertex.csv", "\n".join(lines))


FORMATS = [coco, voc, yolo, via, label_studio, vertex]


@pytest.mark.parametrize("make", FORMATS)
def test_every_format_gives_the_same_boxes_on_disk_and_at_a_url(folder, make):
    path = make(folder)
    assert contents(module(path)) == WITH_EMPTY
    archive = shutil.make_archive(f"{folder}-all", "zip", folder)
    assert contents(module(f"zip://{path.relative_to(folder)}::{archive}")) == WITH_EMPTY


@pytest.mark.parametrize(
    ("make", "file", "good", "bad", "place"),
    [
        (coco, "annotations/*.json", '"image_id": 5', '"image_id": 6', "annotation 2"),
        (voc, "Annotations/renamed.xml", "</annotation>", "", "renamed.xml"),
        (voc, "Annotations/renamed.xml", "<ymin>40", "<ymin>forty", "renamed.xml object 1"),
        (yolo, "labels/b.txt", ".75", "x", "b.txt line 1"),
        (via, "via.csv", "all_points_y", "points", "via.csv line 4"),
        (label_studio, "studio.csv", '%62.jpg,"[{""x', '%62.jpg,"[{""z', "studio.csv line 4"),
        (vertex, "vertex.csv", "0.75,0.4,,,1,1", "", "vertex.csv line 3"),
    ],
)
def test_a_bad_annotation_stops_a_run_but_not_a_check(folder, make, file, good, bad, place):
    path, (file,) = make(folder), folder.glob(file)
    file.write_text(file.read_text().replace(good, bad))
    report = module(path).check()
    assert [place in it.advice for it in report.findings if it.severity == "error"] == [True]
    assert sum(report.classes.counts["train"]) == 2
    with pytest.raises(DataError, match=place):
        module(path).setup()


def test_difficult_objects_are_trained_on_and_ignored_by_map(folder):
    file = voc(folder) / "a.xml"
    file.write_text(file.read_text().replace("<name> cat", "<difficult>1</difficult><name> cat"))
    data = module(file.parent, shuffle=False)
    assert contents(data) == WITH_EMPTY
    targets = next(iter(data.train_dataloader())).targets
    assert [target["iscrowd"].tolist() for target in targets] == [[1, 0], [0], []]
    for first in (0, 1):  # found or missed
        found = [
            {name: target[name][first * (n == 0) :] for name in ("boxes", "labels")} for n, target in enumerate(targets)
        ]
        found = [own | {"scores": torch.ones(len(own["labels"]))} for own in found]
        assert MeanAveragePrecision()(found, targets)["map"] == 1


def test_images_in_a_zip(folder):
    archive = shutil.make_archive(folder / "photos", "zip", folder / "images")
    shutil.rmtree(folder / "images")
    assert contents(module(coco(folder), images=archive)) == WITH_EMPTY


def test_coco_keeps_its_ids_order_and_crowds(folder):
    data = module(coco(folder), shuffle=False)
    assert (data.classes[1:], data.category_ids) == (["dog", "cat", "emu"], [-1, 3, 17, 20])
    batch = next(iter(data.train_dataloader()))
    assert [(int(t["image_id"]), t["iscrowd"].tolist()) for t in batch.targets] == [(70, [0, 1]), (5, [0]), (9, [])]
    assert [(r["image_id"], r["category_id"]) for r in batch.to_coco(batch.targets)] == [(70, 17), (70, 3), (5, 17)]


def test_unlisted_images_get_ids_after_the_listed_ones(folder):
    path = coco(folder, lambda file: file["images"].pop())
    batch = next(iter(module(path, unlisted="background", shuffle=False).train_dataloader()))
    assert [int(target["image_id"]) for target in batch.targets] == [70, 5, 71]


def test_class_names_do_not_steer_the_terminal(folder, summary):
    module(coco(folder, lambda file: file["categories"][1].update(name="\x1b[2J"))).setup()
    assert r"\x1b[2J" in summary() and "\x1b" not in summary()


def test_results_have_the_ids_of_their_own_split(folder):
    def only(name, shift):
        def change(file):
            file["images"] = [image | {"id": name} for image in file["images"] if image["file_name"][0] == name]
            file["annotations"] = [file["annotations"][0] | {"image_id": name, "category_id": 17 + shift}]
            file["categories"] = [category | {"id": category["id"] + shift} for category in file["categories"]]

        return coco(folder, change, f"{name}.json")

    batch = next(iter(module(only("a", 0), val=only("b", 100)).val_dataloader()))
    assert batch.to_coco(batch.targets) == [{"image_id": "b", "category_id": 117, "bbox": [10, 20, 40, 40], "score": 1}]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda file: file["annotations"][1].pop("bbox"), "annotation 1 has no `bbox`"),
        (lambda file: file["annotations"][1].update(image_id=1), "annotation 1 has image_id 1"),
        (lambda file: file["annotations"][1].update(category_id=1), "annotation 1 has category_id 1"),
        (lambda file: file["annotations"][2].update(bbox=[0, 0, 900, 9]), r"annotation 2 \(b.jpg\)"),
        (lambda file: file["images"][2].update(id=5), "image id '5' more than once"),
        (lambda file: file["images"][2].update(file_name="a.jpg"), "'a.jpg' more than once"),
        (lambda file: file["images"][0].update(width=400), "other image sizes"),
    ],
)
def test_bad_coco_is_named(folder, change, message):
    with pytest.raises(DataError, match=message):
        module(coco(folder, change)).setup()


def test_json_of_rows_is_still_a_table(folder):
    pd.DataFrame(BOXES, columns=["image", "label", "x1", "y1", "x2", "y2"]).to_json(folder / "b.json", orient="records")
    assert contents(module(folder / "b.json")) == CLEAN


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("x.xml", '<!DOCTYPE a [<!ENTITY e "text">]><annotation>&e;</annotation>', "x.xml declares entities"),
        ("x.xml", "<annotation>" + "<a>" * 50_000 + "</a>" * 50_000 + "</annotation>", "x.xml is nested too deeply"),
        ("x.xml", "\0".join('<!DOCTYPE a [<!ENTITY e "text">]><annotation>&e;</annotation>') + "\0", "NUL bytes"),
        ("x.xml", " " * (9 << 20), "x.xml has 9 MiB"),
        ("x.xml", "<annotation><object>", "x.xml is not well-formed XML"),
        ("x.xml", "<annotations/>", "x.xml is not Pascal VOC"),
        ("x.xml", "<annotation><object><name>cat</name></object></annotation>", "x.xml object 1 has no <bndbox>"),
        ("x.json", '{"images": [], "info": ' + "[" * 100_000, "x.json is nested too deeply"),
        ("x.json", '{"images": [{"id": 1', "x.json is not COCO JSON"),
        ("x.yaml", "names: " + "[" * 100_000, "x.yaml is nested too deeply"),
        ("x.yaml", "names: !!python/name:builtins.dict ''\ntrain: images", "x.yaml is not a YOLO dataset"),
        ("x.yaml", "a: &a [x, x]\nb: &b [*a, *a]\nnames: [*b, *b]", "x.yaml is not a YOLO dataset"),
        ("x.yaml", "names: [cat]\ntrain: images", "No image of x.yaml has labels"),
    ],
    ids=range(13),
)
def test_unusable_files_are_refused_by_name(folder, name, text, message):
    with pytest.raises(DataError, match=message):
        module(write(folder / name, text)).setup()


@pytest.mark.parametrize(("line", "message"), [("0 .5 .5 .1", "must be"), ("3 .5 .5 .1 .1", "has class 3")])
def test_bad_yolo_lines_are_named(folder, line, message):
    write(folder / "labels/c.txt", f"\n{line}")
    with pytest.raises(DataError, match=f"c.txt line 2 {message}"):
        module(yolo(folder)).setup()


@pytest.mark.parametrize(
    "paths",
    ["train: ../images/t\nval: ../images/v", "path: C:\\old\\set\ntrain: [images/t]\nval: val.txt"],
    ids=["roboflow", "moved"],
)
def test_yolo_has_its_own_classes_and_splits(folder, paths):
    path = yolo(folder, paths)
    write(folder / "val.txt", "./images/v/b.jpg\n")
    for file in [*folder.glob("images/*"), *folder.glob("labels/*")]:
        (part := file.parent / ("v" if file.stem == "b" else "t")).mkdir(exist_ok=True)
        file.rename(part / file.name)
    data = DetectionDataModule(path, num_workers=0)
    assert data.classes[1:] == ["dog", "cat", "no"]
    assert (contents(data).keys(), contents(data, "val")) == ({"a.jpg", "c.jpg"}, {"b.jpg": CLEAN["b.jpg"]})
    assert contents(module(folder, val=0.5), "val").keys() < {"a.jpg", "c.jpg"}
    with pytest.raises(DataError, match="no images for test"):
        module(path, test=path).setup("test")


@pytest.mark.parametrize("val", ["../valid/images", "images/typo"])
def test_yolo_validation_that_is_missing_is_not_made_up(folder, val):
    path = yolo(folder, f"train: images/train\nval: {val}")
    for kind in ("images", "labels"):
        shutil.copytree(folder / kind, folder / kind / "train")
    with pytest.raises(DataError, match="for val, but some of those paths do not exist"):
        DetectionDataModule(path).setup()
    assert contents(module(path)) == WITH_EMPTY


def test_yolo_never_validates_on_its_training_images_by_default(folder):
    data = DetectionDataModule(yolo(folder), num_workers=0)
    assert sorted([*contents(data), *contents(data, "val")]) == list(WITH_EMPTY)


@pytest.mark.parametrize(
    ("attributes", "columns"),
    [
        (lambda name: {"animal": {name: True, "emu": False}}, None),
        (lambda name: {name: ""}, None),
        (lambda name: {"label": name, "quality": {"good": True, "frontal": True}}, None),
        (lambda name: {"name": "Rex", "type": name}, {"label": "type"}),
    ],
)
def test_where_via_keeps_the_class(folder, attributes, columns):
    assert contents(module(via(folder, attributes), columns=columns)) == WITH_EMPTY


def test_via_asks_which_attribute_is_the_class(folder):
    with pytest.raises(DataError, match=r"\['name', 'type'\] could be the class"):
        module(via(folder, lambda name: {"name": "Rex", "type": name})).setup()


def test_two_images_never_fall_back_on_one_file(folder):
    path = vertex(folder)
    with pytest.raises(DataError, match="images are missing"):
        module(write(path, path.read_text().replace("x/c.jpg", "y/a.jpg"))).setup()


def test_vertex_splits(folder):
    assert list(contents(module(vertex(folder), val=0.2, split_column="split"), "val")) == ["b.jpg"]


def test_real_xml_and_csv_agree(real_data):
    xml, table = (module(path).read(path) for path in (real_data / "bccd/Annotations", real_data / "bccd/test.csv"))
    assert (len(xml.boxes), xml.fingerprint) == (4886, table.fingerprint)


def test_real_coco_and_yolo(real_data):
    assert module(real_data / "chess/_annotations.coco.json").category_ids == [-1, *range(1, 14)]
    data = DetectionDataModule(real_data / "coco128/detection.yaml", background=False, num_workers=0)
    found = contents(data) | contents(data, "val")
    assert (data.num_classes, data.classes[0], len(found)) == (80, "person", 32)
    lines = sum(len(np.loadtxt(file, ndmin=2)) for file in (real_data / "coco128/labels").iterdir())
    assert sum(map(len, found.values())) == lines
