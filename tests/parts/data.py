"""Small datasets in several formats and stores."""

import json

import cv2
import numpy as np

from lightning_data_kit import write_shards


def picture(seed):
    return np.random.default_rng(seed).integers(0, 256, (24, 32, 3), np.uint8)


def write_images(folder, count, first):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(count):
        cv2.imwrite(str(folder / f"{number}.png"), picture(first + number))
    return folder


def csv_boxes(root, count=20, first=0, classes=("car", "van")):
    images = write_images(root / "images", count, first)
    rows = [f"{number}.png,{classes[number % len(classes)]},2,2,12,14" for number in range(count)]
    (root / "boxes.csv").write_text("\n".join(["filename,class,xmin,ymin,xmax,ymax", *rows]))
    return root / "boxes.csv", images


def coco(root, count=10, first=100, classes=("auto", "person")):
    images = write_images(root / "images", count, first)
    shape = {"bbox": [4, 4, 10, 10], "iscrowd": 0, "area": 100, "segmentation": [[4, 4, 14, 4, 14, 14, 4, 14]]}
    document = {
        "images": [{"id": n + 1, "file_name": f"{n}.png", "width": 32, "height": 24} for n in range(count)],
        "annotations": [{"id": n, "image_id": n + 1, "category_id": n % 2 + 1, **shape} for n in range(count)],
        "categories": [{"id": number + 1, "name": name} for number, name in enumerate(classes)],
    }
    (root / "coco.json").write_text(json.dumps(document))
    return root / "coco.json", images


def yolo(root, first=200):
    for split, count in (("train", 6), ("val", 3)):
        write_images(root / "images" / split, count, first + 50 * (split == "val"))
        (root / "labels" / split).mkdir(parents=True)
        for number in range(count):
            (root / "labels" / split / f"{number}.txt").write_text("0 0.5 0.5 0.4 0.4\n")
    (root / "data.yaml").write_text("train: images/train\nval: images/val\nnames: [bus]\n")
    return root / "data.yaml"


def mask_folders(root, value, count=10, first=300):
    images = write_images(root / "images", count, first)
    (root / "masks").mkdir()
    for number in range(count):
        cv2.imwrite(str(root / "masks" / f"{number}.png"), np.full((24, 32), value, np.uint8))
    return root / "masks", images


def mask_shards(root, value, count=10, first=400):
    mask = np.full((24, 32), value, np.uint8)
    write_shards(({"__key__": str(n), "image.png": picture(first + n), "mask.png": mask} for n in range(count)), root)
    return root


def class_folders(root, classes, count=5, first=500):
    for place, name in enumerate(classes):
        write_images(root / name, count, first + place * count)
    return root
