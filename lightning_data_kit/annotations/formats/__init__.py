"""One file for each format of annotations. A new one defines a `Format` or a `Dialect`, and is listed here."""

from lightning_data_kit.annotations.formats import coco, label_studio, via, voc, yolo

FORMATS = [yolo.FORMAT, voc.FORMAT, label_studio.FORMAT, via.FORMAT, coco.FORMAT]
"""Of those with one suffix, the first that recognises a file reads it."""

DIALECTS = [via.DIALECT, label_studio.DIALECT]
