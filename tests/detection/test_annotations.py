"""Box tables as people have them."""

import os
import shutil
import zipfile

import numpy as np
import pandas as pd
import PIL.Image
import pytest

from lightning_data_kit import DataError, DetectionDataModule

BOXES = [("a", "cat", 10, 20, 50, 60), ("a", "dog", 100, 5, 190, 95), ("b", "cat", 150, 40, 200, 100)]
CLEAN = {"a.jpg": [("cat", 10, 20, 50, 60), ("dog", 100, 5, 190, 95)], "b.jpg": [("cat", 150, 40, 200, 100)]}
HEADER = "filename,class,xmin,ymin,xmax,ymax"


@pytest.fixture
def folder(tmp_path):
    for name in "abc":
        PIL.Image.new("RGB", (200, 100)).save(tmp_path / f"{name}.jpg")
    return tmp_path


def module(folder, *lines, **arguments):
    (folder / "boxes.csv").write_text("\n".join(lines) + "\n")
    return DetectionDataModule(folder / "boxes.csv", **({"val": None, "num_workers": 0} | arguments))


def contents(data, split="train"):
    return {
        name: [(data.classes[n], *np.round(box, 2)) for n, box in zip(t["labels"], t["boxes"].tolist(), strict=True)]
        for batch in data.loader(split)
        for name, t in zip(batch.names, batch.targets, strict=True)
    }


def rows(template):
    for i, c, x1, y1, x2, y2 in BOXES:
        pixels = {"x1": x1, "y1": y1, "x2": x2, "y2": y2, "w": x2 - x1, "h": y2 - y1}
        pixels |= {"xc": (x1 + x2) / 2, "yc": (y1 + y2) / 2}
        fractions = {name.upper(): value / (200 if name[0] in "xw" else 100) for name, value in pixels.items()}
        yield template.format(i=i, c=c, **pixels, **fractions)


DIALECTS = {
    "tensorflow": ("filename,width,height,class,xmin,ymin,xmax,ymax", "{i}.jpg,200,100,{c},{x1},{y1},{x2},{y2}"),
    "fractions": ("filename,width,height,class,xmin,ymin,xmax,ymax", "{i}.jpg,200,100,{c},{X1},{Y1},{X2},{Y2}"),
    "x1": ("image_name,label_name,x1,y1,x2,y2", "{i}.jpg,{c},{x1}.0,{y1},{x2},{y2}"),
    "xywh": ("image,x,y,w,h,category", "{i}.jpg,{x1},{y1},{w},{h},{c}"),
    "centers": ("file,class,x_center,y_center,width,height", "{i}.jpg,{c},{XC},{YC},{W},{H}"),
    "yolo": ("file,class,x,y,w,h", "{i}.jpg,{c},{XC},{YC},{W},{H}"),
    "cell of sizes": ("image_id,label,bbox", '{i},{c},"[{x1}, {y1}, {w}, {h}]"'),
    "cell of corners": ("image_id,label,bbox", "{i},{c},{x1} {y1} {x2} {y2}"),
    "open images": (
        "ImageID,Source,LabelName,Confidence,XMin,XMax,YMin,YMax,IsOccluded,IsGroupOf",
        "{i},xclick,{c},1,{X1},{X2},{Y1},{Y2},-1,0",
    ),
    "deepforest": ("image_path,xmin,ymin,xmax,ymax,label", "{i}.jpg,{x1},{y1},{x2},{y2},{c}"),
    "makesense": (
        "label_name,bbox_x,bbox_y,bbox_width,bbox_height,image_name,image_width,image_height",
        "{c},{x1},{y1},{w},{h},{i}.jpg,200,100",
    ),
    "vinbig": ("image_id,class_name,class_id,rad_id,x_min,y_min,x_max,y_max", "{i},{c},7,R1,{x1},{y1},{x2},{y2}"),
    "retinanet": ("", "{i}.jpg,{x1},{y1},{x2},{y2},{c}"),
    "sku110k": ("", "{i}.jpg,{x1},{y1},{x2},{y2},{c},200,100"),
    "own words": ("Image; Animal ;X Min;Y Min;X Max;Y Max", "C:\\old\\{i}.JPG;{c};{x1},0;{y1};{x2};{y2}"),
}


@pytest.mark.parametrize(("header", "template"), DIALECTS.values(), ids=DIALECTS)
def test_dialects(folder, header, template):
    assert contents(module(folder, header, *rows(template))) == CLEAN


@pytest.mark.parametrize(
    "lines",
    [
        ["patientId,x,y,width,height,Target", "a,10,20,40,40,1", "c,,,,,0"],
        ["image_id,width,height,bbox,source", 'a,200,100,"[10.0, 20.0, 40.0, 40.0]",usask', "c,200,100,[],usask"],
        ["image_name,BoxesString,domain", "a,10 20 50 60;0 0 0 0,3", "c,no_box,3"],
        ["c.jpg,,,,,", "a.jpg,10,20,50,60,object"],
    ],
    ids=["rsna", "wheat 2020", "wheat 2021", "retinanet"],
)
def test_one_class_and_images_without_objects(folder, lines):
    assert contents(module(folder, *lines)) == {"a.jpg": [("object", 10, 20, 50, 60)], "c.jpg": []}


def test_columns_and_box_format_cover_the_rest(folder):
    lines = list(rows("{XC},{YC},{W},{H},{i},{c}"))
    columns = {"image": "pic", "label": "what", "box": ["p", "q", "r", "s"]}
    assert contents(module(folder, "p,q,r,s,pic,what", *lines, columns=columns, box_format="cxcywhn")) == CLEAN
    assert contents(module(folder, *lines, columns=["cx", "cy", "w", "h", "image", "label"])) == CLEAN


def test_dataframes(folder):
    table = pd.DataFrame(BOXES, columns=HEADER.split(","), index=[7, 7, 3])
    assert contents(DetectionDataModule(table, folder, val=None, num_workers=0)) == CLEAN
    table = pd.DataFrame(
        [(str(folder / f"{i}.jpg"), c, box) for i, c, *box in BOXES], columns=["path", "label", "bbox"]
    )
    assert contents(DetectionDataModule(table, val=None, num_workers=0)) == CLEAN


def test_inside_a_zip(folder):
    module(folder, HEADER, *rows("{i}.jpg,{c},{x1},{y1},{x2},{y2}"))
    with zipfile.ZipFile(folder / "all.zip", "w") as archive:
        archive.write(folder / "boxes.csv", "set/boxes.csv")
        for name in "ab":
            archive.write(folder / f"{name}.jpg", f"set/pictures/{name}.jpg")
    url = f"zip://set/boxes.csv::{folder / 'all.zip'}"
    assert contents(DetectionDataModule(url, val=None, batch_size=1, num_workers=2, cache=False)) == CLEAN


def test_names_with_subfolders(folder):
    for camera in ("left", "right"):
        (folder / "images" / camera).mkdir(parents=True)
        shutil.copy(folder / "a.jpg", folder / "images" / camera / "x.1.jpg")
    lines = [HEADER, "left\\x.1.jpg,cat,1,2,3,4", "./left/x.1,cat,1,2,5,6", "right/x.1,dog,1,2,3,4"]
    found = contents(module(folder, *lines))
    assert {name: len(boxes) for name, boxes in found.items()} == {"left/x.1.jpg": 2, "right/x.1.jpg": 1}
    assert contents(module(folder, *lines, images=folder / "images")) == found
    with pytest.raises(DataError, match=r"left/x\.1\.jpg or images/right"):
        module(folder, HEADER, "x.1.jpg,cat,1,2,3,4").setup()
    with pytest.raises(DataError, match="missing"):
        module(folder, HEADER, "middle/x.1.jpg,cat,1,2,3,4").setup()


@pytest.mark.parametrize("template", ["{}\\img1\\{}.jpg", "/old/train/{}/img1/{}.jpg", "{}/IMG1/{}"])
def test_frames_of_one_name_in_many_folders(folder, template):
    for video in "ab":
        (folder / "train" / video / "img1").mkdir(parents=True)
        shutil.copy(folder / "a.jpg", folder / "train" / video / "img1/1.jpg")
    found = contents(module(folder, HEADER, *(f"{template.format(video, 1)},{video},1,2,3,4" for video in "ab")))
    assert [(name.split("/")[-3], boxes[0][0]) for name, boxes in sorted(found.items())] == [("a", "a"), ("b", "b")]


def test_classes_that_look_alike_are_pointed_out(folder, summary):
    module(folder, HEADER, "a.jpg,t-shirt,1,2,3,4", "a.jpg,t shirt,1,2,3,4").setup()
    assert "'t shirt' and 't-shirt' count as different classes" in summary()


def test_small_faults_are_mended_with_one_summary(folder, summary):
    (folder / "._a.jpg").write_text("a macOS side file")
    data = module(folder, HEADER, "a.jpg,cat,-2,10,203,101", "a.jpg,cat,5,5,5,9", "b.jpg,dog,7,7,7,7")
    assert contents(data) == {"a.jpg": [("cat", 0, 10, 200, 100)], "b.jpg": []}
    for part in ("left out 1 images", "clipped 1 boxes", "dropped 2 boxes", "boxes.csv line 3 (a.jpg)"):
        assert summary().count(part) == 1


@pytest.mark.parametrize(
    ("lines", "message"),
    [
        ([HEADER, "a.jpg,cat,1,2,3,4", "", "gone.jpg,cat,1,2,3,4"], r"(?s)1 of the 2 images.*line 4: 'gone\.jpg'"),
        (["a.jpg,1E1,n/a,30,40,cat"], "line 1: 'n/a'"),
        ([HEADER, "a.jpg,cat,1,2,3,4", "a.jpg,cat,1,two,3,4"], "line 3: 'two'"),
        ([HEADER, "a.jpg,cat,1,2,3,4", "a.jpg,cat,1,2,3,"], "(?s)'ymax'.*line 3"),
        ([HEADER, "a.jpg,cat,1,2,3,4", "a.jpg,,1,2,3,4"], "(?s)a class in every row.*line 3"),
        ([HEADER, "a.jpg,cat,1,2,3,4", ",cat,1,2,3,4"], "(?s)an image's name.*line 3"),
        ([HEADER, "a.jpg,cat,10,20,90,190"], "(?s)far outside.*line 2.*200x100"),
        ([HEADER, "a.jpg,cat,100,50,30,30"], "All would fit as box_format='xywh'"),
        ([HEADER, "a.jpg,cat,0,0,1,1"], "cannot tell pixels from fractions"),
        ([HEADER, "a.jpg,cat,1,2,30,40", "b.jpg,cat,0.1,0.2,0.3,0.4"], "(?s)look like fractions.*line 3"),
        (["image,label,bbox", "a.jpg,cat,10 10 40 40"], "Pass box_format='xyxy' or 'xywh'"),
        (["image,label,x,y,w,h", "a.jpg,cat,.4,.4,.2,.2"], "Pass box_format='xywhn' or 'cxcywhn'"),
        (["image,label,bbox", "a.jpg,cat,10 10 40"], "(?s)four numbers.*line 2"),
        (["image,label,p,q,r,s", "a.jpg,cat,1,2,3,4"], "Name them, as in columns="),
        (["image,color,animal,x1,y1,x2,y2", "a.jpg,red,cat,1,2,3,4"], "'animal', 'color' could be the class"),
        ([f"{HEADER},width,height", "a.jpg,cat,1,2,3,4,400,200"], "400x200, but the image is 200x100"),
        ([HEADER, "x/a.jpg,cat,1,2,3,4", "y/a.jpg,cat,1,2,3,4"], "are different images"),
        ([HEADER, "boxes.csv,cat,1,2,3,4"], r"boxes\.csv: it is damaged, or not a JPEG"),
    ],
)
def test_faults_are_named_at_set_up(folder, lines, message):
    with pytest.raises(DataError, match=message):
        module(folder, *lines).setup("fit")


@pytest.mark.parametrize(("header", "box"), [("x,y,width,height", "{},{},20,20"), ("bbox", "{} {} 20 20")])
def test_pixel_centers_are_not_taken_for_corners(folder, header, box):
    points = [(x, y) for x in range(10, 191, 9) for y in range(10, 91, 8)]
    centers = [f"image,{header}", *(f"a,{box.format(x, y)}" for x, y in points)]
    corners = [f"image,{header}", *(f"a,{box.format(x - 10, y - 10)}" for x, y in points)]
    with pytest.raises(DataError, match=r"(?s)look like the boxes' centers.*line \d+.*box_format='cxcywh'"):
        module(folder, *centers).setup()
    assert contents(module(folder, *centers, box_format="cxcywh")) == contents(module(folder, *corners))


def test_corners_that_would_fit_as_centers_are_pointed_out(folder, summary):
    assert contents(module(folder, "image,x,y,w,h", "a,50,50,10,10")) == {"a.jpg": [("object", 50, 50, 60, 60)]}
    assert "would fit as centers" in summary()


def test_boxes_on_a_turned_photo(folder):
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    PIL.Image.new("RGB", (200, 100)).save(folder / "a.jpg", exif=exif)
    assert next(iter(module(folder, HEADER, "a.jpg,cat,0,0,100,200").loader("train"))).images.shape[2:] == (200, 100)
    lines = f"{HEADER},width,height", "a.jpg,cat,0,0,50,50,200,100"
    with pytest.raises(DataError, match="apply_exif=False"):
        module(folder, *lines).setup()
    assert next(iter(module(folder, *lines, apply_exif=False).loader("train"))).images.shape[2:] == (100, 200)


def test_classes(folder):
    lines = [HEADER, *rows("{i}.jpg,{c},{x1},{y1},{x2},{y2}")]
    (folder / "val.csv").write_text(f"{HEADER}\nc.jpg,ant,1,2,3,4\n")
    assert module(folder, *lines, val=folder / "val.csv").classes == ["__background__", "ant", "cat", "dog"]
    fixed = module(folder, *lines, classes=["dog", "cat", "emu"], background=False)
    assert (fixed.classes, fixed.num_classes, contents(fixed)) == (["dog", "cat", "emu"], 3, CLEAN)
    assert module(folder, *lines, classes=module(folder, *lines).classes).num_classes == 3
    assert module(folder, HEADER, "a,10,1,2,3,4", "a,9,1,2,3,4").classes == ["__background__", "9", "10"]
    with pytest.raises(DataError, match=r"'dog', which classes= lacks\. Did you mean 'dogs'"):
        module(folder, *lines, classes=["cat", "dogs"]).setup()


def test_unlisted_images_train_as_background_unless_they_are_held_out(folder):
    (folder / "val.csv").write_text(f"{HEADER}\nb.jpg,cat,1,2,3,4\n")
    data = module(folder, HEADER, "a.jpg,cat,1,2,3,4", val=folder / "val.csv", unlisted="background")
    assert contents(data) == {"a.jpg": [("cat", 1, 2, 3, 4)], "c.jpg": []}
    assert list(contents(data, "val")) == ["b.jpg"]


def test_an_image_on_both_sides_is_refused_unless_it_is_another_file(folder):
    (folder / "valid").mkdir()
    (folder / "valid/val.csv").write_text(f"{HEADER}\na.jpg,cat,1,2,3,9\n")
    os.symlink(folder, folder / ".link")
    lines, val = (HEADER, "a.jpg,cat,1,2,3,4", "b.jpg,cat,1,2,3,4"), folder / "valid/val.csv"
    with pytest.raises(DataError, match=r"(?s)also trained on.*a\.jpg"):
        module(folder, *lines, val=val, val_images=folder / ".link").setup()
    shutil.copy(folder / "c.jpg", folder / "valid/a.jpg")
    assert contents(module(folder, *lines, val=val), "val") == {"a.jpg": [("cat", 1, 2, 3, 9)]}


def test_splits_go_by_photo_and_not_by_row_order(folder):
    names = [f"p{photo}_jpg.rf.{photo}f{copy}.jpg" for photo in range(10) for copy in range(3)]
    for name in names:
        os.link(folder / "a.jpg", folder / name)
    lines = [f"{name},{label},1,2,3,4" for name in names for label in ("cat", "dog")]
    val = contents(module(folder, HEADER, *lines, val=0.2), "val")
    assert (len(val), len({name[:2] for name in val})) == (6, 2)
    assert contents(module(folder, HEADER, *reversed(lines), val=0.2), "val").keys() == val.keys()


def test_splits_by_the_tables_columns(folder):
    lines = [f"{HEADER},set", "a,cat,1,2,3,4,train", "a,dog,1,2,3,4,train", "b,cat,1,2,3,4,valid"]
    assert list(contents(module(folder, *lines, split_column="set", val=0.2), "val")) == ["b.jpg"]
    with pytest.raises(DataError, match=r"several values for 'b\.jpg'"):
        module(folder, *lines, "b,dog,1,2,3,4,train", split_column="set", val=0.2).setup()


@pytest.mark.parametrize("predict", ["", "*.jpg", ["c.jpg", "a.jpg", "b.jpg"], "names.csv"])
def test_prediction_needs_no_labels(folder, predict):
    (folder / "names.csv").write_text("image_id,comment\nb,x\nc,y\na,z\n")
    predict = [folder / name for name in predict] if isinstance(predict, list) else folder / predict
    data = module(folder, HEADER, "a.jpg,cat,1,2,3,4", predict=predict)
    assert contents(data, "predict") == {"a.jpg": [], "b.jpg": [], "c.jpg": []}


@pytest.mark.parametrize(
    ("column", "values", "classes"),
    [
        ("cls", "0 1 0", ["0", "1"]),
        ("cat_id", "3 3 4", ["3", "4"]),
        ("class", "1.0 1 2.0", ["1", "2"]),
        ("label", "caf\u00e9 cafe\u0301 tea", ["caf\u00e9", "tea"]),
        ("cellType", "a a b", ["a", "b"]),
        ("target", "cat dog cat", ["cat", "dog"]),
        ("annotator", "ann bob ann", ["object"]),
        ("video", "v1 v1 v2", ["object"]),
        ("blur", "0.1 0.25 1", ["object"]),
        ("stage", "early early late", None),
        ("code", "1 2 1", None),
    ],
)
def test_which_column_is_the_class(folder, column, values, classes):
    lines = [f"{line},{value}" for line, value in zip(rows("{i},{x1},{y1},{x2},{y2}"), values.split(), strict=True)]
    data = module(folder, f"image,x1,y1,x2,y2,{column}", *lines)
    if classes:
        assert data.classes[1:] == classes
    else:
        with pytest.raises(DataError, match=f"{column}' could be the class"):
            data.setup()
