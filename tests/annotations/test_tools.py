"""The same objects as each labeling tool exports them, and what goes wrong with those exports."""

import ast
import base64
import io
import itertools
import json
import re
import shutil

import numpy as np
import PIL.Image
import pytest

from lightning_data_kit import DataError, DetectionDataModule
from tests.annotations.test_shapes import CORNERS, ROTATED, masks, read
from tests.detection.test_annotations import contents
from tests.detection.test_formats import OF, WITH_EMPTY, folder, module, write
from tests.detection.test_omissions import damaged
from tests.servers import http_server

__all__ = ["folder"]

SIZE = {"original_width": 200, "original_height": 100}


def labelme_file(name, shapes):
    return {"shapes": shapes, "imagePath": f"..\\images\\{name}.jpg", "imageWidth": 200, "imageHeight": 100}


def labelme(folder):
    for name, boxes in OF.items():
        shapes = [{"label": c, "points": [[r, y], [x, b]], "shape_type": "rectangle"} for c, x, y, r, b in boxes]
        write(folder / f"drawn/{name.replace('b', 'renamed')}.json", json.dumps(labelme_file(name, shapes)))
    return folder / "drawn"


def cvat_file(folder, inside, labels=""):
    meta = f"<version>1.1</version><meta><task><labels>{labels}</labels></task></meta>"
    return write(folder / "annotations.xml", f"<annotations>{meta}{inside}</annotations>")


def cvat(folder):
    def image(name):
        boxes = "".join(f'<box label="{c}" xtl="{x}" ytl="{y}" xbr="{r}" ybr="{b}"/>' for c, x, y, r, b in OF[name])
        return f'<image name="{name}.jpg" width="200" height="100">{boxes}<tag label="day"/></image>'

    return cvat_file(folder, "".join(map(image, OF)))


def createml(folder):
    def boxes(name):
        for c, x, y, r, b in OF[name]:
            yield {"label": c, "coordinates": {"x": (x + r) / 2, "y": (y + b) / 2, "width": r - x, "height": b - y}}

    entries = [{"image": f"{name}.jpg", "annotations": list(boxes(name))} for name in "cba"]
    return write(folder / "boxes.json", json.dumps(entries))


def via_entries(name):
    shapes = [(c, {"name": "rect", "x": x, "y": y, "width": r - x, "height": b - y}) for c, x, y, r, b in OF[name]]
    return [{"shape_attributes": shape, "region_attributes": {"animal": c}} for c, shape in shapes]


def via_project(folder):
    images = {f"{name}.jpg9": {"filename": f"{name}.jpg", "regions": via_entries(name)} for name in OF}
    return write(folder / "via.json", json.dumps({"_via_settings": {}, "_via_img_metadata": images}))


def via_1(folder):
    images = {name: {"filename": f"{name}.jpg", "regions": dict(enumerate(via_entries(name)))} for name in OF}
    return write(folder / "via.json", json.dumps(images))


def task(name, *results):
    done = [{"id": number, "result": [SIZE | own for own in result]} for number, result in enumerate(results)]
    return {"annotations": done, "data": {"photo": f"/data/upload/1/0a1b2c3d-{name}.jpg"}}


def label_studio(folder):
    def result(name):
        for c, x, y, r, b in OF[name]:
            value = {"x": x / 2, "y": y, "width": (r - x) / 2, "height": b - y}
            yield {"id": c, "type": "rectangle", "value": value}
            yield {"id": c, "type": "labels", "value": value | {"labels": [c]}}

    tasks = [task("a", result("b"), result("a")), task("b", result("b")), task("c", []), task("never")]
    return write(folder / "export.json", json.dumps(tasks))


def label_files(folder, line, first=""):
    for name, boxes in OF.items():
        write(folder / f"{name}.txt", first + "".join(f"{line(*box)}\r\n" for box in boxes))
    return folder


def yolo_line(c, x, y, r, b):
    return f"{int(c == 'cat')} {(x + r) / 400} {(y + b) / 200} {(r - x) / 200} {(b - y) / 100}"


def yolo_export(folder):
    write(folder / "classes.txt", "dog\ncat\n")
    write(folder / "notes.json", '{"categories": []}')
    return label_files(folder / "labels", yolo_line).parent


def labelimg(folder):
    write(folder / "images/classes.txt", "dog\ncat\n")
    return label_files(folder / "images", yolo_line)


def darknet(folder, images="images"):
    label_files(folder / images, yolo_line)
    write(folder / "obj.names", "dog\ncat\n")
    write(folder / "train.txt", "".join(f"data/{images}/{name}.jpg\n" for name in OF))
    return write(folder / "obj.data", "classes = 2\ntrain  = data/train.txt\nnames = data/obj.names\nbackup = backup/")


def kitti(folder):
    write(folder / "calib/a.txt", "P0: 7 0 6 0 0 7 1 0 0 0 1 0")
    unlabeled = "DontCare -1 -1 -10 1 1 9 9 -1 -1 -1 -1000 -1000 -1000 -10\n"
    label_files(
        folder / "label_2", lambda c, *box: f"{c} 0.00 0 -1.5 {' '.join(map(str, box))} 1 1 1 0 0 9 0", unlabeled
    )
    return folder


def dota(folder):
    header = "imagesource:GoogleEarth\ngsd:null\n"
    return label_files(folder / "labelTxt", lambda c, x, y, r, b: f"{x} {y} {r} {y} {r} {b} {x} {b} {c} 0", header)


TOOLS = [labelme, cvat, createml, via_project, via_1, label_studio, yolo_export, labelimg, darknet, kitti, dota]


@pytest.mark.parametrize("make", TOOLS)
def test_every_export_gives_the_same_boxes_on_disk_in_a_zip_and_at_a_url(folder, make):
    path = make(folder)
    assert contents(module(path)) == WITH_EMPTY
    assert contents(module(path, images=folder / "images")) == WITH_EMPTY
    assert contents(module(shutil.make_archive(f"{folder}-all", "zip", folder))) == WITH_EMPTY
    with http_server(folder) as server:
        assert contents(module(f"{server.url}/{path.relative_to(folder)}".removesuffix("."))) == WITH_EMPTY


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (cvat, ["'tag'"]),
        (kitti, ["calib/a.txt", "3 DontCare"]),
        (label_studio, ["1 tasks that were not labeled", "1 earlier"]),
        (dota, ["rotated boxes give the upright box"]),
        (lambda f: write(labelme(f) / "other.json", "[1]").parent, ["other.json"]),
        (lambda f: write(yolo_export(f) / "labels/gone.txt", "").parent, ["labels/gone.txt"]),
    ],
)
def test_what_is_left_out_is_named(folder, summary, make, named):
    module(make(folder)).setup()
    assert [name for name in named if name not in summary()] == []


@pytest.mark.parametrize(
    ("make", "file", "good", "bad", "place"),
    [
        (labelme, "drawn/renamed.json", "points", "dots", "renamed.json"),
        (labelme, "drawn/renamed.json", "}]", "", "renamed.json"),
        (cvat, "annotations.xml", 'xtl="150"', "", "'b.jpg'"),
        (createml, "boxes.json", "175.0", "null", "image 2"),
        (via_1, "via.json", '"x": 150', '"x": []', "image 'b'"),
        (kitti, "label_2/b.txt", "cat 0.00", "cat", "b.txt line 2"),
        (dota, "labelTxt/b.txt", " cat 0", "", "b.txt line 3"),
    ],
)
def test_a_bad_annotation_stops_a_run_but_not_a_check(folder, make, file, good, bad, place):
    path = make(folder)
    write(folder / file, (folder / file).read_text().replace(good, bad))
    assert sum(module(path).check().classes.counts["train"]) == 2
    with pytest.raises(DataError, match=place):
        module(path).setup()


@pytest.mark.parametrize(
    ("name", "text"), [("x.json", '{"a": {"b": 1}}'), ("x.pbtxt", "item {\n id: 1\n}"), ("x.csv", "a,b\n1,2")]
)
def test_an_unknown_file_gets_the_list_of_what_is_read(folder, name, text):
    with pytest.raises(DataError, match=r"(?s)LabelMe.*CVAT.*KITTI"):
        module(write(folder / name, text)).setup()


def test_a_text_table_is_no_label_file(folder):
    assert contents(module(write(folder / "boxes.txt", "a.jpg,1,2,3,4,cat\n"))) == {"a.jpg": [("cat", 1, 2, 3, 4)]}


def test_darknet_without_its_images(folder, summary):
    path = darknet(folder, "obj_train_data")
    write(folder / "obj_train_data/spare.txt", "")
    with pytest.raises(DataError, match="images="):
        module(path).setup()
    assert contents(module(path, images=folder / "images")) == WITH_EMPTY
    assert "spare.txt" in summary()


def test_darknet_predicts_on_its_valid_images(folder):
    write(folder / "valid.txt", "data/images/a.jpg\n")
    path = write(folder / "both.data", darknet(folder).read_text() + "\nvalid = data/valid.txt")
    data = DetectionDataModule(path, val=None, predict=path, num_workers=0)
    assert [name for batch in data.predict_dataloader() for name in batch.names] == ["a.jpg"]


@pytest.mark.parametrize("layout", ["{kind}/{split}", "{split}/{kind}"])
def test_yolo_folders_keep_their_splits(folder, layout):
    yolo_export(folder)
    for file in [*folder.glob("images/*"), *folder.glob("labels/*")]:
        part = folder / layout.format(kind=file.parent.name, split={"a": "train", "b": "valid", "c": "test"}[file.stem])
        part.mkdir(parents=True, exist_ok=True)
        file.rename(part / file.name)
    for images in (None, folder):
        data = DetectionDataModule(folder, images, test=folder, num_workers=0)
        found = [list(contents(data, split).values()) for split in ("train", "val", "test")]
        assert found == [[boxes] for boxes in WITH_EMPTY.values()]


def test_yolo_classes_without_a_list_are_numbers_or_the_users(folder):
    path = label_files(folder / "labels", yolo_line)
    assert module(path).classes[1:] == ["0", "1"]
    assert contents(module(path, classes=["dog", "cat"])) == WITH_EMPTY


def test_yolo_folders_must_number_their_classes_alike(folder):
    shutil.copytree(labelimg(folder), folder / "more")
    write(folder / "more/classes.txt", "cat\ndog")
    with pytest.raises(DataError, match="number the classes differently"):
        module(folder).setup()


@pytest.mark.parametrize("make", [labelme, dota])
def test_folders_of_several_splits_are_not_trained_on_together(folder, make):
    for split in ("train", "test"):
        make(folder / "set" / split)
    with pytest.raises(DataError, match="several splits"):
        module(folder / "set").setup()


def test_dota_gives_rotated_boxes_and_difficult_objects(folder):
    source = read(write(folder / "labelTxt/a.txt", f"{' '.join(map(str, CORNERS))} small-vehicle 1"), "rotated_boxes")
    assert source.shapes.rotated_boxes[0].tolist() == pytest.approx(ROTATED, abs=0.01)
    assert source.iscrowd.tolist() == [True]


def test_a_folder_of_label_files_can_be_predicted_on(folder):
    labels = labelme(folder)
    data = DetectionDataModule(labels, folder / "images", val=None, predict=labels, num_workers=0)
    assert sorted(name for batch in data.predict_dataloader() for name in batch.names) == [f"{it}.jpg" for it in OF]


WINDOW = np.array([[0, 1, 1], [1, 1, 0]], np.uint8)
EXPECTED = np.zeros((100, 200), np.uint8)
EXPECTED[5:7, 8:11] = WINDOW
EXPECTED[20:30, 40:60] = 1
SQUARE = [[40, 20], [60, 20], [60, 30], [40, 30]]


def grouped_labelme(folder):
    PIL.Image.fromarray(WINDOW * 255).save(png := io.BytesIO(), "PNG")
    shapes = [
        {"label": "cat", "points": SQUARE},
        {"label": "right_ear", "points": [[90, 21]], "shape_type": "point"},
        {
            "label": "cat",
            "points": [[8, 5], [10, 6]],
            "shape_type": "mask",
            "mask": base64.b64encode(png.getvalue()).decode(),
        },
    ]
    shapes = [shape | {"group_id": 0} for shape in shapes]
    shapes.append({"label": "left_ear", "points": [[41, 22]], "shape_type": "point"})
    return write(folder / "images/a.json", json.dumps(labelme_file("a", shapes)))


def grouped_cvat(folder):
    return cvat_file(
        folder,
        """<image name="a.jpg" width="200" height="100">
        <polygon label="cat" points="40,20;60,20;60,30;40,30" group_id="1"/>
        <mask label="cat" rle="1, 4, 1" left="8" top="5" width="3" height="2" group_id="1"/>
        <points label="right_ear" points="90,21" group_id="1"/><points label="left_ear" points="41,22"/></image>""",
    )


def brushed_label_studio(folder):
    values = np.repeat(EXPECTED.ravel() * 255, 4)
    edges = [0, *np.flatnonzero(np.diff(values)) + 1, len(values)]
    bits = f"{len(values):032b}{7:05b}" + "1111" * 4
    for start, stop in itertools.pairwise(edges):
        bits += f"100{stop - start - 1:016b}{values[start]:08b}"
    code = [int(bits[at : at + 8].ljust(8, "0"), 2) for at in range(0, len(bits), 8)]
    result = [
        {"id": "x", "type": "brushlabels", "value": {"rle": code, "brushlabels": ["cat"]}},
        {"type": "keypointlabels", "parentID": "x", "value": {"x": 45, "y": 21, "keypointlabels": ["right_ear"]}},
        {"type": "keypointlabels", "value": {"x": 20.5, "y": 22, "keypointlabels": ["left_ear"]}},
    ]
    return write(folder / "export.json", json.dumps([task("a", result)]))


@pytest.mark.parametrize("make", [grouped_labelme, grouped_cvat, brushed_label_studio])
def test_parts_and_points_make_one_object(folder, make):
    source = read(make(folder), "masks", "keypoints")
    assert np.array_equal(masks(source), [EXPECTED])
    assert source.boxes == pytest.approx(np.array([[8, 5, 60, 30]]))
    assert source.shapes.keypoints == pytest.approx(np.array([[[41, 22, 2], [90, 21, 2]]]))
    assert (source.shapes.keypoint_names, source.shapes.keypoint_flip) == (("left_ear", "right_ear"), (1, 0))


def test_cvat_tracks_skeletons_and_rotation(folder):
    (folder / "images/a.jpg").rename(folder / "images/frame_000007.jpg")
    labels = "<label><name>cat</name></label>" + "".join(
        f"<label><name>{name}</name><parent>cat</parent></label>" for name in ("tail", "nose", "ear")
    )
    inside = """<track label="cat"><box frame="7" xtl="30" ytl="35" xbr="70" ybr="45" rotation="330" outside="0"/>
        <box frame="8" xtl="30" ytl="35" xbr="70" ybr="45" outside="1"/></track>
        <track label="cat"><skeleton frame="7"><points label="nose" points="1,2" occluded="1"/>
        <points label="tail" points="5,9"/><points label="ear" points="50,50" outside="1"/></skeleton></track>"""
    source = read(cvat_file(folder, inside, labels), "keypoints", "rotated_boxes")
    assert source.shapes.rotated_boxes == pytest.approx(np.array([ROTATED, [3, 5.5, 4, 7, 0]]), abs=0.01)
    assert source.shapes.keypoints[1].tolist() == [[5, 9, 2], [1, 2, 1], [0, 0, 0]]


def test_cvat_subsets_are_splits(folder):
    path = cvat(folder)
    write(path, path.read_text().replace('name="b.jpg"', 'name="b.jpg" subset="Validation"'))
    assert list(contents(module(path, val=0.2, split_column="split"), "val")) == ["b.jpg"]


@pytest.mark.parametrize("make", [grouped_labelme, createml, via_project, label_studio, brushed_label_studio])
def test_missing_keys_and_wrong_types_never_show_a_raw_error(folder, make):
    path, messages = make(folder), []
    good = json.loads(path.read_text())
    for bad in damaged(good[::-1] if make is createml else good):
        try:
            read(write(path, json.dumps(bad)), "rotated_boxes" if make is not createml else "masks")
        except DataError as error:
            messages.append(str(error))
    assert len(messages) > 20 and [message for message in messages if "Error" in message] == []


def test_labelmes_ignored_regions_are_no_objects(folder):
    shapes = [
        {"label": label, "points": [[1, 1], [9, 9]], "shape_type": "rectangle"} for label in ("__ignore__", "cat")
    ]
    write(folder / "drawn/a.json", json.dumps(labelme_file("a", shapes)))
    write(folder / "drawn/b.json", json.dumps(labelme_file("b", shapes[:1])))
    data = DetectionDataModule(folder / "drawn", val=None, shuffle=False, batch_size=2, num_workers=0)
    assert data.classes == ["__background__", "cat"]
    assert [target["labels"].tolist() for target in data.batch_at(0, 0).targets] == [[1], []]


def test_the_advice_on_unlisted_classes_can_be_pasted(folder):
    shapes = [{"label": label, "points": [[1, 1], [9, 9]], "shape_type": "rectangle"} for label in "abcdefghij"]
    path = write(folder / "drawn/a.json", json.dumps(labelme_file("a", shapes)))
    with pytest.raises(DataError, match="'f' and 4 more") as raised:
        DetectionDataModule(path, classes=["a"], val=None).setup("fit")
    advised = ast.literal_eval(re.search(r"label_map=(\{.*\})", str(raised.value))[1])
    data = DetectionDataModule(path, classes=["a"], label_map=advised, val=None, batch_size=1, num_workers=0)
    assert data.batch_at(0, 0).targets[0]["labels"].tolist() == [1]


def test_a_binary_file_is_first_said_to_be_of_no_known_format(folder):
    (path := folder / "train.tfrecord").write_bytes(bytes(range(128, 256)))
    with pytest.raises(DataError, match=r"^\S*train.tfrecord is in no known format"):
        DetectionDataModule(path).setup("fit")
