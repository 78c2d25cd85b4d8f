import json

import cv2
import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch

import lightning_data_kit as ldk


def scene(seed, side=192):
    cells = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return cv2.resize(cells, (side, side), interpolation=cv2.INTER_NEAREST)


def blurred(image):
    return cv2.GaussianBlur(image, (0, 0), len(image) / 60)


def written(folder, images):
    for number, image in enumerate(images):
        (folder / "ab"[number % 2]).mkdir(exist_ok=True)
        cv2.imwrite(str(folder / "ab"[number % 2] / f"{number:02d}.png"), image)
    return folder


def names(findings):
    return {kind: [place.text.split("'")[1] for place in it.places] for kind, it in findings.items()}


@pytest.mark.parametrize("is_stream", [False, True])
def test_galleries_leave_out_blank_dark_and_blurred_images(tmp_path, is_stream):
    images = [scene(seed) for seed in range(16)]
    images[:6:2] = np.full_like(images[0], 128), images[1] // 12, blurred(images[2])
    if is_stream:
        samples = [(image, "ab"[number % 2]) for number, image in enumerate(images)]
        module = ldk.StreamDataModule(lambda: iter(samples), num_workers=0)
    else:
        module = ldk.ImageClassificationDataModule(written(tmp_path, images), val=None, image_size=32)
    gallery = next(it for it in module.check().overview[0].figures if it.title == "a")
    shown = [cv2.imdecode(np.frombuffer(it.thumbnails[0], np.uint8), cv2.IMREAD_GRAYSCALE) for it in gallery.samples]
    assert len(shown) == (4 if is_stream else 5)
    assert all(np.abs(np.diff(own.astype(int))).max() > 80 for own in shown)


@pytest.mark.parametrize(("bits", "image_size"), [(8, 32), (8, 224), (12, 224)])
def test_blank_dark_and_blurred_images(tmp_path, found, bits, image_size):
    images = [scene(seed) for seed in range(12)]
    images[:3] = np.full_like(images[0], (200, 30, 90)), images[1] // 12, blurred(images[2])
    arguments = {"value_range": (0, 4095)} if bits == 12 else {}
    written(tmp_path, [image.astype(np.uint16) * 16 if arguments else image for image in images])
    findings = found(ldk.ImageClassificationDataModule(tmp_path, val=None, image_size=image_size, **arguments))
    assert names(findings) == {"blank_image": ["a/00.png"], "dark_image": ["b/01.png"], "blurred_image": ["a/02.png"]}
    assert {finding.severity for finding in findings.values()} == {"warning"}


def test_30_percent_of_the_brightness_is_dark_and_half_is_not(tmp_path, found):
    written(tmp_path, [scene(0) // 10 * 3, scene(1) // 2, *map(scene, range(2, 12))])
    assert names(found(ldk.ImageClassificationDataModule(tmp_path, val=None))) == {"dark_image": ["a/00.png"]}


def test_a_shaken_camera(tmp_path, found):
    written(tmp_path, [cv2.blur(scene(0), (15, 1)), *map(scene, range(1, 12))])
    assert names(found(ldk.ImageClassificationDataModule(tmp_path, val=None))) == {"blurred_image": ["a/00.png"]}


@pytest.mark.parametrize("change", [blurred, lambda image: image // 12])
@pytest.mark.parametrize("share", [1, 0.5])
def test_a_set_that_is_dark_or_soft_is_healthy(tmp_path, found, change, share):
    written(tmp_path, [change(scene(seed)) if seed < 12 * share else scene(seed) for seed in range(12)])
    assert not found(ldk.ImageClassificationDataModule(tmp_path, val=None))


def test_normalized_tensors(found):
    images = [scene(seed, 48) for seed in range(12)]
    images[:2] = images[0] * 0, images[1] // 12
    samples = [((torch.from_numpy(image).permute(2, 0, 1) / 255 - 0.45) / 0.22, 0) for image in images]
    findings = found(ldk.DatasetDataModule(samples, val=None))
    assert {kind: it.ids for kind, it in findings.items()} == {"blank_image": [0], "dark_image": [1]}


def test_copies_within_a_split_and_their_labels(tmp_path, found):
    images = [scene(seed) for seed in range(10)]
    images[4], images[6], images[5] = images[0], cv2.resize(images[2], (150, 150)), images[8]
    findings = found(ldk.ImageClassificationDataModule(written(tmp_path, images), val=None))
    assert names(findings) == {
        "duplicate": ["a/04.png", "b/05.png"],
        "near_duplicate": ["a/06.png"],
        "conflicting_labels": ["b/05.png"],
    }


def test_repeated_rows_but_not_ordinary_ones(found):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(300, 4)), columns=list("abcd")).assign(y=rng.integers(0, 2, 300))
    again = pd.concat([table, table[:1], table[1:2].assign(y=1 - table.y[1]), table[2:3].assign(a=9.0)])
    findings = found(ldk.TabularDataModule(again, "y", val=None))
    assert {kind: it.ids for kind, it in findings.items()} == {
        "duplicate": [300, 301],
        "near_duplicate": [302],
        "conflicting_labels": [301],
    }
    assert not found(ldk.TabularDataModule((table > 0).astype(int), "y"))


def boxes(folder, objects, classes=("cat", "dog"), **arguments):
    """Return a DataModule of one image with COCO objects."""
    PIL.Image.fromarray(scene(0, 400)).save(folder / "one.png")
    document = {
        "images": [{"id": 1, "file_name": "one.png", "width": 400, "height": 400}],
        "categories": [{"id": number, "name": name} for number, name in enumerate(classes, 1)],
        "annotations": [{"id": n, "image_id": 1, "category_id": 1, "iscrowd": 0, **it} for n, it in enumerate(objects)],
    }
    (folder / "coco.json").write_text(json.dumps(document))
    return ldk.DetectionDataModule(folder / "coco.json", folder, val=None, **arguments)


def test_one_object_marked_twice(tmp_path, found):
    objects = [
        *({"bbox": [10, 10, 80, 80]}, {"bbox": [11, 9, 80, 81]}),
        *({"bbox": [10, 200, 80, 80]}, {"bbox": [10, 200, 80, 80], "category_id": 2}),
        *({"bbox": [200, 10, 80, 80]}, {"bbox": [215, 10, 80, 80]}),
        *({"bbox": [200, 200, 80, 80]}, {"bbox": [200, 201, 80, 80], "iscrowd": 1}),
    ]
    findings = found(boxes(tmp_path, objects))
    assert {kind: it.count for kind, it in findings.items()} == {"near_duplicate_box": 1, "conflicting_box": 1}
    assert "'dog' on 'cat'" in findings["conflicting_box"].places[0].text


def test_classes_that_always_share_a_box_are_meant_to(tmp_path, found):
    assert not found(
        boxes(tmp_path, [{"bbox": [30 * n, 9, 20, 20], "category_id": c} for n in range(12) for c in (1, 2)])
    )


@pytest.mark.parametrize("target", ["masks", "rotated_boxes"])
def test_things_that_cross_are_two(tmp_path, found, target):
    falling, rising = [10, 20, 20, 10, 90, 80, 80, 90], [10, 80, 80, 10, 90, 20, 20, 90]
    for second, expected in ((rising, set()), (falling, {"conflicting_box"})):
        objects = [{"segmentation": [falling]}, {"segmentation": [second], "category_id": 2}]
        assert (
            found(boxes(tmp_path, [{"bbox": [10, 10, 80, 80], **it} for it in objects], targets=[target])).keys()
            == expected
        )


@pytest.mark.parametrize(
    ("classes", "is_found"),
    [(("Cat", "cat"), True), (("red car", "red_car"), True), (("A", "a"), False), (("10", "-10"), False)],
)
def test_class_names_that_look_alike(tmp_path, found, classes, is_found):
    module = boxes(tmp_path, [{"bbox": [9, 9, 20, 20]}, {"bbox": [99, 9, 20, 20], "category_id": 2}], classes)
    assert ("similar_classes" in found(module)) == is_found
