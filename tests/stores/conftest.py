import json

import numpy as np
import pytest

from tests.tars import encoded


@pytest.fixture
def coco(tmp_path):
    """A COCO file of 14 images, one of them without objects, with polygons, run lengths, crowds and keypoints."""
    rng, images, objects = np.random.default_rng(0), [], []
    (tmp_path / "set").mkdir()
    for number in range(14):
        height, width = (60, 80) if number % 2 else (80, 48)
        name, pixels = f"v1.{number:02d}.png", rng.integers(0, 99, (height, width, 3), np.uint8)
        images.append({"id": 100 + 3 * number, "file_name": name, "height": height, "width": width})
        for own in range((number % 3 + 1) * (number != 5)):
            x, y, w, h = 2 + 14 * own, 4 + 2 * number, 12, 20
            pixels[y : y + h, x : x + w] = 255
            counts = [x * height + y, *[h, height - h] * (w - 1), h]
            runs = {"size": [height, width], "counts": [*counts, height * width - sum(counts)]}
            objects.append(
                {
                    "id": len(objects),
                    "image_id": images[-1]["id"],
                    "category_id": (7, 3)[(number + own) % 2],
                    "bbox": [x, y, w, h],
                    "iscrowd": int(own == 2),
                    "segmentation": runs if own == 2 else [[x, y, x + w, y, x + w, y + h, x + 0.3, y + h]],
                    "keypoints": [x + 1, y + 2.5, 2, 0, 0, 0],
                }
            )
        (tmp_path / "set" / name).write_bytes(encoded(pixels))
    points = ["left_eye", "right_eye"]
    classes = [{"id": key, "name": name, "keypoints": points} for key, name in ((3, "dog"), (7, "cat"), (9, "owl"))]
    path = tmp_path / "set" / "coco.json"
    path.write_text(json.dumps({"images": images, "annotations": objects, "categories": classes}))
    return path


@pytest.fixture
def rows(coco):
    """The same data with a row for each image, in the columns of CPPE-5."""
    file = json.loads(coco.read_text())

    def row(image):
        own = [it for it in file["annotations"] if it["image_id"] == image["id"]]
        objects = {
            "id": [it["id"] for it in own],
            "bbox": [list(map(float, it["bbox"])) for it in own],
            "category": [(3, 7).index(it["category_id"]) for it in own],
        }
        cell = {"bytes": (coco.parent / image["file_name"]).read_bytes(), "path": image["file_name"]}
        sizes = {"width": image["width"], "height": image["height"]}
        return {"image_id": image["id"], "image": cell, **sizes, "objects": objects}

    return list(map(row, file["images"]))
