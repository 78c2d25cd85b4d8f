"""Masks, keypoints and rotated boxes are read when they are asked for, and stay with their boxes."""

import json
import math
import pickle

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
from pycocotools import mask as coco_mask
from torchvision.ops import box_convert

from lightning_data_kit import DataError
from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import read_annotations
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.vision.rasterizing import rasterize
from tests.detection.test_formats import write, write_csv

SIZE = (80, 100)
TRIANGLE = [20, 30, 60, 30, 20, 50]
ALL = ("masks", "keypoints", "rotated_boxes")
WRAPPING = [2**62] * 4  # whose sum in int64 is 0


@pytest.fixture
def folder(tmp_path):
    for name in "ab":
        PIL.Image.new("RGB", SIZE[::-1]).save(tmp_path / f"{name}.png")
    return tmp_path


def read(path, *targets, columns=None, box_format=None, apply_exif=True, notes=None):
    reader = Reader(columns or {}, box_format, "ignore", apply_exif, "raise", (), targets)
    source = reader.labeled(read_annotations(path, Request(targets=targets, box_format=box_format)), None, True, None)
    if notes is not None:
        notes += reader.notes
    return pickle.loads(pickle.dumps(source))


def masks(source, index=0):
    return rasterize(source.shapes_of(index).masks, tuple(source.sizes[index]))


def drawn(*polygons):
    return coco_mask.decode(coco_mask.merge(coco_mask.frPyObjects(list(polygons), *SIZE)))


def coco(folder, *changes, categories=({"id": 1, "name": "bolt"},)):
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [20, 30, 40, 20]} | change for change in changes]
    images = [{"id": 2, "file_name": "b.png"}, {"id": 1, "file_name": "a.png"}]
    return write(folder / "boxes.json", json.dumps({"images": images, "categories": categories, "annotations": boxes}))


def yolo(folder, text, settings=""):
    write(folder / "a.txt", text)
    return write(folder / "data.yaml", f"train: .\nnames: [bolt]\n{settings}")


def table(folder, header, *cells):
    return write_csv(folder / "boxes.csv", [["image", *header.split(",")], ["a.png", *cells]])


def cvat_mask(folder, lengths):
    mask = f'<mask label="bolt" left="0" top="0" width="2" height="2" rle="{",".join(map(str, lengths))}"/>'
    image = f'<image name="a.png" width="100" height="80">{mask}</image>'
    return write(folder / "cvat.xml", f"<annotations>{image}</annotations>")


def counts_of(mask):
    edges = np.flatnonzero(np.diff(mask.ravel("F"), prepend=0))
    return np.diff([0, *edges, mask.size]).tolist()


def test_coco_masks_of_every_kind_follow_their_boxes(folder):
    noise = np.asfortranarray(np.random.default_rng(0).random((2, *SIZE)).transpose(1, 2, 0) < [0.4, 0.002], np.uint8)
    compressed = [code | {"counts": code["counts"].decode()} for code in coco_mask.encode(noise)]
    parts = [TRIANGLE, [70.7, 10.1, 90, 10, 90, 40.3]]
    path = coco(
        folder,
        {"segmentation": compressed[0], "image_id": 2},
        {"segmentation": parts},
        {"segmentation": [TRIANGLE], "bbox": [5, 5, 0, 0]},
        {"segmentation": {"counts": counts_of(noise[..., 0]), "size": SIZE}, "iscrowd": 1},
        {"segmentation": compressed[1], "image_id": 2},
        {"segmentation": TRIANGLE, "bbox": []},
    )
    source = read(path, "masks")
    assert np.array_equal(masks(source), [drawn(*parts), noise[..., 0], drawn(TRIANGLE)])
    assert np.array_equal(masks(source, 1), noise.transpose(2, 0, 1))
    assert source.fields(0)["iscrowd"].tolist() == [0, 1, 0]
    assert source.fields(0)["boxes"][2].tolist() == [20, 30, 60, 50]
    fewer = source.with_objects(np.array([False, True, True, True, False]))
    assert np.array_equal(masks(fewer), masks(source)[1:]) and np.array_equal(masks(fewer, 1), masks(source, 1)[:1])


def via(folder):
    shape = {"name": "polygon", "all_points_x": TRIANGLE[::2], "all_points_y": TRIANGLE[1::2]}
    return write_csv(
        folder / "v.csv", [["filename", "region_shape_attributes", "region_attributes"], ["a.png", shape, {}]]
    )


def label_studio(folder, value):
    value = value | {"original_width": 100, "original_height": 80}
    rows = [["annotation_id", "annotator", "lead_time", "image", "tag"], [1, 1, 1, "a.png", [value]]]
    return write_csv(folder / "studio.csv", rows)


def voc(folder, inside):
    return write(folder / "a.xml", f"<annotation><object><name>bolt</name>{inside}</object></annotation>")


BNDBOX = "<bndbox><xmin>20</xmin><ymin>30</ymin><xmax>60</xmax><ymax>50</ymax></bndbox>"
TRIANGLES = [
    lambda f: yolo(f, "0 .2 .375 .6 .375 .2 .625"),
    lambda f: coco(f, {"segmentation": [[0.2, 0.375, 0.6, 0.375, 0.2, 0.625]]}),
    via,
    lambda f: label_studio(f, {"points": [[20, 37.5], [60, 37.5], [20, 62.5]], "polygonlabels": ["bolt"]}),
    lambda f: voc(f, BNDBOX + "<polygon><x1>20</x1><y1>30</y1><x2>60</x2><y2>30</y2><x3>20</x3><y3>50</y3></polygon>"),
    lambda f: table(f, "xmin,ymin,xmax,ymax,segmentation", 20, 30, 60, 50, [TRIANGLE]),
    lambda f: table(f, "polygon", "20 30 60 30 20 50"),
    lambda f: table(f, "points", "[(20, 30), (60, 30), (20, 50)]"),
    lambda f: table(f, "geometry", "POLYGON ((20 30, 60 30, 20 50, 20 30))"),
    lambda f: pd.DataFrame({"image": [str(f / "a.png")], "polygon": [[0.2, 0.375, 0.6, 0.375, 0.2, 0.625]]}),
]


@pytest.mark.parametrize("make", TRIANGLES)
def test_every_format_gives_the_same_mask_only_when_asked(folder, make):
    source = read(path := make(folder), "masks")
    assert np.array_equal(masks(source), [drawn(TRIANGLE)])
    assert source.boxes == pytest.approx(np.array([[20, 30, 60, 50]]))
    plain = read(path, notes=(notes := []))
    assert not plain.shapes.targets() and plain.fingerprint != source.fingerprint
    assert any("masks are not read" in note or "'segmentation'" in note for note in notes)


def test_wkt_has_parts_and_holes(folder):
    cell = "MULTIPOLYGON (((0 0, 30 0, 30 30, 0 30), (10 12, 20 12, 20 22, 10 22)), ((50 50, 60 50, 60 60, 50 60)))"
    expected = np.zeros(SIZE)
    expected[:30, :30], expected[12:22, 10:20], expected[50:60, 50:60] = 1, 0, 1
    assert np.array_equal(masks(read(table(folder, "wkt", cell), "masks")), [expected])


def test_run_lengths_must_be_of_the_image_as_it_is_shown(folder):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGB", SIZE[::-1]).save(folder / "a.png", "JPEG", exif=exif)
    path = coco(folder, {"segmentation": {"counts": counts_of(drawn(TRIANGLE)), "size": SIZE}})
    with pytest.raises(DataError, match=r"(?s)another size.*apply_exif=False"):
        read(path, "masks")
    assert np.array_equal(masks(read(path, "masks", apply_exif=False)), [drawn(TRIANGLE)])
    assert np.array_equal(masks(read(yolo(folder, "0 0 0 .5 0 .5 1 0 1"), "masks"))[0].sum(axis=1), [40] * 100)


def test_coco_keypoints_have_names_and_pairs(folder):
    categories = [
        {"id": 1, "name": "person", "keypoints": ["nose", "left_eye", "right_eye"]},
        {"id": 2, "name": "car", "keypoints": ["RWheel", "LWheel"]},
    ]
    changes = {"keypoints": [21, 31, 2, 22, 32, 1, 9, 9, 0]}, {}, {"category_id": 2, "keypoints": [1, 2, 2, 3, 4, 2]}
    shapes = read(coco(folder, *changes, categories=categories), "keypoints").shapes_of(0)
    assert shapes.keypoint_names == ("nose", "left_eye", "right_eye", "RWheel", "LWheel")
    assert shapes.keypoint_flip == (0, 2, 1, 4, 3)
    none = [0, 0, 0]
    assert shapes.keypoints.tolist() == [
        [[21, 31, 2], [22, 32, 1], none, none, none],
        [none] * 5,
        [none, none, none, [1, 2, 2], [3, 4, 2]],
    ]


@pytest.mark.parametrize(
    ("points", "size"), [(".25 .5 2 nan nan 2 .3 .4 0", 3), (".25 .5 0 0 -1 -1", 2), (".25 .5 .9 0 0 0 0 0 0", 3)]
)
def test_yolo_pose(folder, points, size):
    path = yolo(folder, f"0 .4 .5 .4 .25 {points}\n0 .4 .5 .2 .2", f"kpt_shape: [3, {size}]\nflip_idx: [0, 2, 1]")
    shapes = read(path, "keypoints").shapes_of(0)
    assert shapes.keypoints.tolist() == [[[25, 40, 2], [0, 0, 0], [0, 0, 0]], [[0, 0, 0]] * 3]
    assert shapes.keypoint_flip == (0, 2, 1)


ROTATED = [50, 40, 40, 10, 30]
CORNERS = box_convert(torch.tensor([ROTATED], dtype=torch.float64), "cxcywhr", "xyxyxyxy")[0].numpy()
FRACTIONS = CORNERS / ([100, 80] * 4)
CVAT = {"bbox": [30, 35, 40, 10], "attributes": {"rotation": 330}}
STUDIO = {"x": CORNERS[0], "y": CORNERS[1] / 0.8, "width": 40, "height": 12.5, "rotation": 330}


@pytest.mark.parametrize(
    ("make", "columns"),
    [
        (lambda f: yolo(f, " ".join(map(str, [0, *FRACTIONS]))), None),
        (lambda f: table(f, "x1,y1,x2,y2,x3,y3,x4,y4", *CORNERS), None),
        (lambda f: table(f, "x1,y1,x2,y2,x3,y3,x4,y4", *FRACTIONS), None),
        (lambda f: table(f, "cx,cy,w,h,angle", *ROTATED), {"degrees_ccw": "angle"}),
        (lambda f: table(f, "cx,cy,w,h,t", 0.5, 0.5, 0.4, 0.125, -math.pi / 6), {"radians_cw": "t"}),
        (lambda f: coco(f, CVAT), None),
        (lambda f: coco(f, {"segmentation": [CORNERS.tolist()]}), None),
        (lambda f: coco(f, {"segmentation": [[*CORNERS[4:], *CORNERS[:4], 55, 38]]}), None),
        (lambda f: voc(f, "<robndbox><cx>50</cx><cy>40</cy><w>40</w><h>10</h><angle>5.7596</angle></robndbox>"), None),
        (lambda f: label_studio(f, STUDIO | {"rectanglelabels": ["bolt"]}), None),
    ],
)
def test_rotated_boxes_are_torchvisions(folder, make, columns):
    source = read(make(folder), "rotated_boxes", columns=columns)
    assert source.shapes.targets().keys() == {"rotated_boxes"}
    assert source.shapes_of(0).rotated_boxes[0].tolist() == pytest.approx(ROTATED, abs=0.01)


def test_a_rotated_box_around_run_lengths(folder):
    path = coco(folder, {"segmentation": {"counts": counts_of(drawn(CORNERS.tolist())), "size": SIZE}})
    assert read(path, "rotated_boxes").shapes.rotated_boxes[0].tolist() == pytest.approx(ROTATED, abs=1.6)


@pytest.mark.parametrize(
    ("make", "target", "message"),
    [
        *[(lambda f: coco(f, {}), target, "are asked for, but the objects of boxes.json have no") for target in ALL],
        *[(lambda f: yolo(f, "0 .5 .5 .2 .2"), target, "are asked for") for target in ALL],
        *[(lambda f: voc(f, BNDBOX), target, "are asked for") for target in ALL],
        (lambda f: coco(f, {"segmentation": [TRIANGLE]}, {"id": 7}), "masks", r"(?s)but no mask.*annotation 7 \(a.png"),
        (lambda f: yolo(f, "0 .1 .1 .5 .1 .1 .5\n0 .5 .5 .2 .2"), "masks", r"(?s)but no mask.*a.txt line 2"),
        (lambda f: coco(f, {"segmentation": [TRIANGLE[1:]]}), "masks", "odd count"),
        (lambda f: coco(f, {"segmentation": "none"}), "masks", "neither polygons nor run lengths"),
        (lambda f: coco(f, {"segmentation": {"counts": "0a", "size": SIZE}}), "masks", "do not add up"),
        (lambda f: coco(f, {"segmentation": {"counts": [*WRAPPING, 8000], "size": SIZE}}), "masks", "do not add up"),
        (lambda f: cvat_mask(f, [*WRAPPING, 4]), "masks", "do not add up"),
        (lambda f: coco(f, {"segmentation": [[9 * v for v in TRIANGLE]]}), "masks", "far outside"),
        (lambda f: coco(f, {"keypoints": [1, 2]}), "keypoints", "a visibility for each"),
        (lambda f: yolo(f, "0 .5 .5 .2 .2 50 40", "kpt_shape: [1, 2]"), "keypoints", "far outside"),
        (lambda f: yolo(f, "0 .5 .5 .2 .2 .5 .4", "kpt_shape: [1, 2]\nflip_idx: [1]"), "keypoints", "flip_idx"),
        (lambda f: table(f, "polygon", "1 2 3"), "masks", r"(?s)must hold polygons.*line 2"),
        (lambda f: table(f, "cx,cy,w,h,angle", *ROTATED), "rotated_boxes", "degrees_cw"),
    ],
)
def test_targets_that_are_absent_or_damaged_are_refused(folder, make, target, message):
    with pytest.raises(DataError, match=message):
        read(make(folder), target)
