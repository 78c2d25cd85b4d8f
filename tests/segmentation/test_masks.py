import albumentations
import cv2
import numpy as np
import PIL.Image
import pytest
import torch
from torchvision.transforms import v2

from lightning_data_kit import Augment, DataError, SegmentationDataModule
from tests.tars import encoded, pair, pair_members, write_tar

IMAGE, MASK = pair(1)
COLORS = np.array([(128, 0, 0), (0, 0, 128), (7, 200, 9)], np.uint8)
BINARY = (MASK == 1).astype(np.uint8)
SOFT = cv2.GaussianBlur(BINARY * 255, (3, 3), 0)


def indexed(mask, colors=COLORS):
    image = PIL.Image.fromarray(mask).convert("P")
    image.putpalette(np.asarray(colors, np.uint8).tobytes())
    return image


@pytest.fixture
def module(tmp_path):
    def make(*masks, **arguments):
        files = [mask if isinstance(mask, bytes) else encoded(mask) for mask in masks]
        members = [m for n, data in enumerate(files) for m in ((f"k{n}.png", encoded(IMAGE)), (f"k{n}.mask.png", data))]
        defaults = {"val": None, "num_workers": 0, "shuffle": False}
        return SegmentationDataModule(write_tar(tmp_path / "s.tar", members), **defaults | arguments)

    return make


def masks_of(module):
    masks = next(iter(module.train_dataloader())).masks
    assert masks.dtype == torch.int64
    return masks.numpy()


FORMS = {
    "index": (MASK, {}, MASK),
    "palette file of 2 bits": (indexed(MASK), {}, MASK),
    "palette file of 8 bits": (encoded(indexed(MASK), bits=8), {}, MASK),
    "1 bit": (BINARY.astype(bool), {}, BINARY),
    "16 bits": (MASK.astype(np.uint16) * 300, {}, MASK.astype(int) * 300),
    "16 bits as RGB": (cv2.imencode(".png", np.dstack([MASK.astype(np.uint16)] * 3))[1].tobytes(), {}, MASK),
    "TIFF": (encoded(MASK.astype(np.int32), "TIFF"), {}, MASK),
    "TIFF of 16 bits as RGB": (cv2.imencode(".tif", np.dstack([MASK.astype(np.uint16)] * 3))[1].tobytes(), {}, MASK),
    "gray GIF": (encoded(MASK * 7, "GIF"), {}, MASK * 7),
    "lossless WebP": (encoded(MASK, "WEBP", lossless=True), {}, MASK),
    "npy": (encoded(MASK.astype(np.int64), "npy"), {}, MASK),
    "npy of floats": (encoded(MASK[None].astype(np.float32), "npy"), {}, MASK),
    "npy with -1": (encoded(MASK.astype(int) - 1, "npy"), {"ignore_index": -1}, MASK.astype(int) - 1),
    "gray as RGB": (np.dstack([MASK] * 3), {}, MASK),
    "gray as RGBA": (np.dstack([*[MASK] * 3, np.full_like(MASK, 255)]), {}, MASK),
    "in the red channel": (np.dstack([MASK, MASK * 0, MASK * 0]), {}, MASK),
    "colors": (COLORS[MASK], {"palette": COLORS.tolist()}, MASK),
    "colors in a palette file": (indexed(2 - MASK, COLORS[::-1]), {"palette": COLORS}, MASK),
    "a void color": (COLORS[MASK], {"palette": COLORS, "mask_map": {2: 255}}, np.array([0, 1, 255])[MASK]),
    "renumbered": (MASK, {"mask_map": {0: 1, 1: 0}}, np.array([1, 0, 2])[MASK]),
    "renumbered to -100": (MASK, {"mask_map": {0: -100}, "ignore_index": -100}, np.array([-100, 1, 2])[MASK]),
    "renumbered from 16 bits": (MASK.astype(np.uint16) * 900, {"mask_map": {900: 1, 1800: 2}}, MASK),
    "renumbered from far apart": (encoded(MASK * np.int32(10**6), "npy"), {"mask_map": {10**6: 1, 2 * 10**6: 2}}, MASK),
    "binary": (BINARY * 255, {"num_classes": 2}, BINARY),
    "binary as JPEG": (encoded(BINARY * 255, "JPEG", quality=60), {"classes": ["no", "yes"]}, BINARY),
    "binary with soft edges": (SOFT, {"num_classes": 2}, (SOFT > 127).astype(int)),
    "255 to ignore": (BINARY * 255, {"mask_map": {255: 255}}, BINARY * 255),
    "two classes and 255": (np.uint8([0, 1, 255])[MASK], {"num_classes": 2}, np.array([0, 1, 255])[MASK]),
}


@pytest.mark.parametrize("form", FORMS)
def test_forms(module, form):
    stored, arguments, expected = FORMS[form]
    made = module(stored, **arguments)
    assert np.array_equal(masks_of(made)[0], expected)
    assert made.num_classes == expected[expected != 255].max() + 1


FAULTS = {
    "out of range": (MASK * 4, {"num_classes": 3}, "holds 4, 8, but classes go from 0 to 2"),
    "negative": (encoded(-MASK.astype(int), "npy"), {}, "holds -2, -1"),
    "fraction": (encoded(MASK / 2, "npy"), {}, "0.5, which is not a class"),
    "no palette": (COLORS[MASK], {}, "Pass palette="),
    "bright red": (np.dstack([MASK * 64, MASK * 0, MASK * 0]), {}, r"up to 128 in its red channel.*\(n, 0, 0\)"),
    "unknown color": (COLORS[MASK], {"palette": [(0, 0, 0), *COLORS[:2]]}, r"\(7, 200, 9\) at x="),
    "JPEG": (encoded(MASK, "JPEG"), {"num_classes": 3}, "is a JPEG"),
    "JPEG with a third class": (encoded(MASK * 0 + 128, "JPEG"), {"num_classes": 2}, "is a JPEG"),
    "lossy WebP": (encoded(MASK, "WEBP"), {}, "lossy WebP"),
    "a page to a class": (encoded(MASK, "TIFF", save_all=True, append_images=[indexed(MASK)]), {}, "several pages"),
    "one-hot": (encoded(np.dstack([1 - BINARY, BINARY]), "npy"), {}, "argmax"),
    "larger than its file": (encoded(MASK, "npy").replace(b"24, 32), }       ", b"9999999999,9999)}"), {}, "whole npy"),
    "alpha": (np.dstack([MASK * 0, MASK]), {}, "alpha channel"),
    "size": (MASK[:16], {}, "image is 32x24 but its mask in .* is 32x16"),
    "cut short": (encoded(MASK)[:-30], {}, "cut short"),
    "255 twice": (np.uint16([0, 255, 299])[MASK], {"num_classes": 300}, "ignore_index=-100"),
    "pickle": (encoded(np.array([[{}]]), "npy"), {}, "allow_pickle"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_faults_name_shard_and_key(module, fault):
    stored, arguments, message = FAULTS[fault]
    with pytest.raises(DataError, match=message) as caught:
        masks_of(module(MASK * 0, stored, **arguments))
    assert "'k1'" in str(caught.value) and "s.tar" in str(caught.value)


@pytest.mark.parametrize(("mask", "arguments"), [(BINARY * 255, {}), (BINARY * 255, {"num_classes": 3}), (SOFT, {})])
def test_a_rare_white_foreground_gets_a_question(module, mask, arguments):
    with pytest.raises(DataError, match=r"only 0 and 255. Is 255 the foreground"):
        module(*[MASK * 0] * 200, mask, **arguments).setup()


def marked(value, pixels):
    mask = MASK.copy()
    mask.flat[:pixels] = value
    return mask


@pytest.mark.parametrize("odd", [[marked(77, 200)], [marked(77, 1)] * 5], ids=["in one mask", "specks"])
def test_a_stray_value_is_no_class(module, odd):
    masks = [MASK] * 9 + odd
    with pytest.raises(DataError, match=r"end at 2, but 'k\d+' .* holds 77.*num_classes=78.*mask_map=\{77: 255\}"):
        module(*masks).num_classes  # noqa: B018
    assert module(*masks, mask_map={77: 255}).num_classes == 3
    assert module(*masks, num_classes=78).class_frequencies()[77] > 0


def test_rare_or_sparse_classes_are_not_stray(module):
    assert module(*[MASK] * 9, marked(3, 1), marked(4, 1)).num_classes == 5
    assert module(*[MASK] * 9, *[marked(77, 30)] * 2, marked(40, 1)).num_classes == 78


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"palette": [(0, 0)]}, "palette must be"),
        ({"palette": [(0, 0, 0)] * 2}, "of its own"),
        ({"palette": COLORS, "num_classes": 2}, "give class 2"),
        ({"classes": ["a"], "num_classes": 2}, "contradicts"),
        ({"images": "photos"}, "either shards"),
    ],
)
def test_bad_arguments(module, arguments, message):
    with pytest.raises(DataError, match=message):
        module(MASK, **arguments)


@pytest.mark.parametrize("ignore_index", [255, -100])
@pytest.mark.parametrize(
    "arguments",
    [
        {"image_size": 48},
        {"train_transforms": Augment(rotate=(30, 60), scale=0.3, hflip=0.5)},
        {"train_transforms": albumentations.Rotate((30, 60), p=1)},
        {"train_transforms": v2.RandomRotation((30, 60))},
        {"batch_transforms": v2.RandomRotation((30, 60))},
        {"batch_transforms": v2.RandomRotation((30, 60), fill=(1, 0, 0))},
    ],
)
def test_what_is_padded_or_turned_in_is_ignored(module, arguments, ignore_index):
    images, masks = next(iter(module(MASK * 7, ignore_index=ignore_index, **arguments).train_dataloader()))
    assert set(masks.unique().tolist()) == {0, 7, 14, ignore_index}
    assert (masks[images[:, 1] == 0] == ignore_index).all()
    inside = images[:, 1] > 199 / 255
    assert ((images[:, 0] * 2.55).round() * 7 == masks)[inside].float().mean() > 0.93


def test_sizes_are_padded_and_predictions_find_their_way_back(tmp_path):
    pairs = [pair(1, (24, 64)), pair(2, (40, 16))]
    members = [
        (f"{n}.{f}", encoded(a)) for n, p in enumerate(pairs) for f, a in zip(("png", "seg.png"), p, strict=True)
    ]
    for image_size in (None, 128, (80, 200)):
        module = SegmentationDataModule(
            test=write_tar(tmp_path / "s.tar", members), image_size=image_size, num_workers=0
        )
        batch = next(iter(module.test_dataloader()))
        assert (batch.masks == 255).flatten(1).any(1).all()
        scores = torch.stack([batch.masks == number for number in range(3)], 1).half()
        for (_, mask), own, score in zip(pairs, batch.to_original(batch.masks), batch.to_original(scores), strict=True):
            assert np.array_equal(own, mask) and (score.argmax(0).numpy() == mask).mean() > 0.98


def test_class_frequencies_count_training_pixels_only(tmp_path):
    path = write_tar(tmp_path / "s.tar", pair_members(range(10)))
    module = SegmentationDataModule(path, num_classes=4, mask_map={0: 255})
    counts = sum(np.bincount(pair(number)[1].ravel(), minlength=4) for number in module.indices("train")) * [0, 1, 1, 1]
    assert module.class_frequencies().tolist() == pytest.approx(counts / counts.sum())


def test_real_masks(real_data, tmp_path):
    voc = real_data / "voc"
    for arguments in ({}, {"palette": np.reshape(PIL.Image.open(voc / "test_mask.png").getpalette(), (-1, 3))[:21]}):
        masks = masks_of(SegmentationDataModule(images=voc, masks=voc, val=None, num_workers=0, **arguments))
        assert np.array_equal(masks[0], PIL.Image.open(voc / "test_mask.png"))
    coco = SegmentationDataModule(images=real_data / "coco128/images", masks=real_data / "coco128/masks")
    assert coco.num_classes == 201
