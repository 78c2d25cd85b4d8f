"""An angle gives the upright box around the object where its meaning is certain, and is refused elsewhere."""

import json
import math

import numpy as np
import pandas as pd
import PIL.Image
import PIL.ImageDraw
import pytest

from lightning_data_kit import DataError
from tests.detection.test_annotations import contents
from tests.detection.test_formats import module, write

AS_WRITTEN = {"a.png": [("bolt", 20, 35, 80, 45)]}
TURNED = {"a.png": [("bolt", 45, 10, 55, 70)]}
BNDBOX = "<bndbox><xmin>20</xmin><ymin>35</ymin><xmax>80</xmax><ymax>45</ymax>{}</bndbox>"
ROBNDBOX = "<robndbox><cx>50</cx><cy>40</cy><w>60</w><h>10</h><angle>{}</angle></robndbox>"
CVAT = "<attributes><attribute><name>rotation</name><value>{}</value></attribute></attributes>"


@pytest.fixture
def folder(tmp_path):
    PIL.Image.new("RGB", (100, 80)).save(tmp_path / "a.png")
    return tmp_path


def coco(folder, *changes):
    boxes = [{"image_id": 1, "category_id": 1, "bbox": [20, 35, 60, 10]} | change for change in changes]
    file = {"images": [{"id": 1, "file_name": "a.png"}], "categories": [{"id": 1, "name": "bolt"}]}
    return write(folder / "boxes.json", json.dumps(file | {"annotations": boxes}))


def voc(folder, inside):
    return write(folder / "a.xml", f"<annotation><object><name>bolt</name>{inside}</object></annotation>")


def table(folder, header, cells):
    return write(folder / "boxes.csv", f"image,label,{header}\na.png,bolt,{cells}\n")


def yolo(folder, line):
    write(folder / "a.txt", line)
    return write(folder / "data.yaml", "train: .\nnames: [bolt]")


@pytest.mark.parametrize(
    "make",
    [
        lambda f: coco(f, {"attributes": {"rotation": 90.0, "occluded": False}, "segmentation": []}),
        lambda f: voc(f, BNDBOX.format("") + CVAT.format(270.0)),
        lambda f: voc(f, ROBNDBOX.format(math.pi / 2)),
        lambda f: voc(f, "<bndbox><xmin>45</xmin><ymin>10</ymin><xmax>55</xmax><ymax>70</ymax></bndbox><robndbox/>"),
        lambda f: voc(
            f,
            "<angle>90</angle><robndbox>{}</robndbox>".format(
                "".join(
                    f"<x_{at}>{x}</x_{at}><y_{at}>{y}</y_{at}>"
                    for at, x, y in [
                        ("left_top", 55, 10),
                        ("right_top", 55, 70),
                        ("right_bottom", 45, 70),
                        ("left_bottom", 45, 10),
                    ]
                )
            ),
        ),
        lambda f: table(f, "x1,y1,x2,y2,x3,y3,x4,y4,angle", "50,10,55,12,50,70,45,68,5"),
        lambda f: table(f, "cx,cy,w,h,angle", "50,40,60,10,-90"),
        lambda f: table(f, "cx,cy,w,h,angle_rad", f"50,40,60,10,{math.pi / 2}"),
        lambda f: table(f, "x0,y0,x1,y1,x2,y2,x3,y3", "50,10,55,12,50,70,45,68"),
        lambda f: write(f / "vertex.csv", "TRAIN,a.png,bolt,.5,.125,.55,.2,.5,.875,.45,.8"),
        lambda f: yolo(f, "0 .5 .125 .55 .2 .5 .875 .45 .8"),
    ],
)
def test_a_rotated_box_gives_the_upright_box_around_it(folder, make):
    assert contents(module(make(folder))) == TURNED


def test_rotation_agrees_with_painted_pixels_also_past_the_edge(folder):
    rng = np.random.default_rng(0)
    boxes = [
        (*rng.integers(30, 50, 2).tolist(), *rng.integers(8, 50, 2).tolist(), rng.uniform(0, 360)) for _ in "x" * 20
    ]
    boxes.append((5, 40, 70, 10, 90))  # which lies far outside the image until it is turned
    path = coco(
        folder, *({"bbox": [x - w / 2, y - h / 2, w, h], "attributes": {"rotation": a}} for x, y, w, h, a in boxes)
    )
    for (_, *found), (x, y, w, h, angle) in zip(contents(module(path))["a.png"], boxes, strict=True):
        picture = PIL.Image.new("L", (1200, 1200))
        PIL.ImageDraw.Draw(picture).rectangle([4 * (100 + v) for v in (x - w / 2, y - h / 2, x + w / 2, y + h / 2)], 1)
        painted = np.array(picture.rotate(-angle, center=(4 * (100 + x), 4 * (100 + y))).getbbox()) / 4 - 100
        assert found == pytest.approx(painted.clip(0, [100, 80] * 2), abs=0.6)


UNCERTAIN = [
    lambda f, a: table(f, "cx,cy,w,h,angle", f"50,40,60,10,{a}°"),
    lambda f, a: table(f, "x1,y1,w,h,r", f"20,35,60,10,{a}"),
    lambda f, a: table(f, "xmin,ymin,xmax,ymax,Rotation (deg)", f"20,35,80,45,{a}°"),
    lambda f, a: table(f, "xmin,ymin,xmax,ymax,angle,theta", f"20,35,80,45,0,{a}"),
    lambda f, a: pd.read_csv(table(f, "x1,y1,w,h,theta", f"20,35,60,10,{a}")).assign(image=str(f / "a.png")),
    lambda f, a: coco(f, {"bbox": [20, 35, 60, 10, a]}),
    lambda f, a: coco(f, {"angle": a}),
    lambda f, a: coco(f, {"attributes": {"rotation": a}, "segmentation": [[20, 35, 80, 35, 80, 45]]}),
    lambda f, a: voc(f, BNDBOX.format(f"<angle>{a}</angle>")),
    lambda f, a: voc(f, ROBNDBOX.format(a)),
    lambda f, a: yolo(f, f"0 .5 .5 .6 .125 {a}"),
]


@pytest.mark.parametrize("make", UNCERTAIN)
def test_an_angle_of_unknown_meaning_is_refused_unless_it_is_zero(folder, make):
    assert contents(module(make(folder, 0.0))) == AS_WRITTEN
    with pytest.raises(DataError, match=r"(?s)rotated.*: 30.*columns=\{'angle': None\}"):
        module(make(folder, 30)).setup()
    assert contents(module(make(folder, 30), columns={"angle": None})) == AS_WRITTEN


def test_a_column_of_words_is_no_angle(folder):
    assert contents(module(table(folder, "cx,cy,w,h,angle", "50,40,60,10,front"))) == AS_WRITTEN


def test_an_angle_is_never_the_class(folder):
    path = write(folder / "boxes.csv", "image,cx,cy,w,h,angle\na.png,50,40,60,10,30\na.png,50,40,6,9,60")
    assert module(path, columns={"angle": None}).classes[1:] == ["object"]
    with pytest.raises(DataError, match="has no header"):
        module(write(path, "a.png,20,35,80,45,30,bolt")).setup()
    with pytest.raises(DataError, match="rotated"):
        module(
            write(path, "a.png,50,40,60,10,1.5,bolt"), columns=["image", "cx", "cy", "w", "h", "angle", "class"]
        ).setup()
