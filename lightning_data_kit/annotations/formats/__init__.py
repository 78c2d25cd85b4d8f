"""One file for each format of annotations. A new one defines a `Format` or a `Dialect`, and is listed here."""

from lightning_data_kit.annotations.formats import (
    coco,
    createml,
    cvat,
    darknet,
    dota,
    kaggle,
    kitti,
    label_studio,
    labelme,
    via,
    voc,
    yolo,
    yolo_folder,
)

FORMATS = [
    createml.FORMAT,
    label_studio.FORMAT,
    via.FORMAT,
    labelme.FORMAT,
    coco.FORMAT,
    cvat.FORMAT,
    voc.FORMAT,
    yolo.FORMAT,
    darknet.FORMAT,
    kitti.FORMAT,
    dota.FORMAT,
    yolo_folder.FORMAT,
]
"""Of those with one suffix, the first that recognizes a file reads it."""

DIALECTS = [via.DIALECT, label_studio.DIALECT, kaggle.DIALECT]
