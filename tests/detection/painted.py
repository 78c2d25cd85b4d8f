"""COCO data in which each class has one gray level, so that targets can be compared with pixels."""

import json

import numpy as np
import PIL.Image
import torch
from pycocotools import mask as coco_mask
from torchvision.ops import box_convert

from lightning_data_kit import DetectionDataModule

ALL = ["masks", "keypoints", "rotated_boxes"]
NAMES = ["nose", "left_eye", "right_eye", "tail"]
LEVEL = 60
NOTCHED = np.array([[-24, -13], [24, -13], [24, 13], [6, 13], [0, 2], [-6, 13], [-24, 13]])
FACE = np.array([[0, -7], [-16, 4], [16, 4]])


def write(folder, count=6):
    """Write notched rectangles at any angle: polygons, two polygons, run lengths, and a crowd. One image is empty."""
    rng, images, annotations = np.random.default_rng(0), [], []
    for number in range(count):
        height, width = [(121, 150), (160, 123)][number % 2]
        image = np.zeros((height, width), np.uint8)
        for label in rng.permutation(4).tolist() if number != 2 else ():
            angle = rng.uniform(0, 2 * np.pi)
            turn = np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])
            center = np.array([width, height]) * (0.25 + 0.5 * np.array(divmod(label, 2)))
            points = (NOTCHED @ turn + center).round(2)
            parts = [points[:5], points[[0, 1, 4, 5, 6]]] if label == 1 else [points]
            polygons = [part.ravel().tolist() for part in parts]
            runs = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
            image[coco_mask.decode(runs) > 0] = LEVEL * (label + 1)
            face = np.column_stack([(FACE @ turn + center).round(), [2, 2, 2]])
            annotation = {"id": len(annotations) + 1, "image_id": 10 + number, "category_id": label + 1}
            annotation["bbox"] = [*points.min(axis=0), *np.ptp(points, axis=0)]
            annotation["segmentation"] = polygons if label < 2 else runs | {"counts": runs["counts"].decode()}
            annotation |= {"keypoints": [*face.ravel(), 0, 0, 0], "num_keypoints": 3}
            annotations.append(annotation | {"iscrowd": int(label == 3), "area": int(coco_mask.area(runs))})
        PIL.Image.fromarray(image).convert("RGB").save(folder / f"{number}.png")
        images.append({"id": 10 + number, "file_name": f"{number}.png", "height": height, "width": width})
    categories = [{"id": number, "name": f"class {number}", "keypoints": NAMES} for number in range(1, 5)]
    contents = {"info": {}, "images": images, "annotations": annotations, "categories": categories}
    (folder / "coco.json").write_text(json.dumps(contents))
    return folder / "coco.json"


def module(path, kind=DetectionDataModule, **arguments):
    defaults = {"targets": ALL, "val": path, "batch_size": 6, "shuffle": False, "num_workers": 0, "seed": 0}
    return kind(path, **defaults | arguments)


def corners_of(rotated_boxes):
    return box_convert(torch.as_tensor(rotated_boxes), "cxcywhr", "xyxyxyxy").reshape(-1, 4, 2).numpy()


def rewritten(path, name, change):
    """Write a changed copy of some annotations beside them."""
    change(contents := json.loads(path.read_text()))
    path.with_name(name).write_text(json.dumps(contents))
    return path.with_name(name)
