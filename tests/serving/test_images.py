"""A Preprocessor gives the pixels that evaluation gives, and maps outputs back."""

import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from torchvision.transforms import v2

import lightning_data_kit as ldk
from tests.kinds import make, write_data
from tests.serving.serving_tools import assert_same, evaluated, served

TASKS = ("classification", "detection", "segmentation")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    folder, rng = tmp_path_factory.mktemp("photos"), np.random.default_rng(0)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    for name, shape in {"a.jpg": (210, 333, 3), "b.jpg": (90, 150, 3), "c.png": (41, 29, 3), "d.png": (30, 70)}.items():
        image = PIL.Image.fromarray(rng.integers(0, 256, shape, np.uint8))
        image.save(folder / name, **({"exif": exif} if name == "b.jpg" else {}))
    return sorted(folder.iterdir())


def module_of(task, data, photos, /, **arguments):
    return make(
        task, data, **{"predict": list(map(str, photos)), "num_workers": 0, "eval_batch_size": 500, **arguments}
    )


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "arguments",
    [
        {"image_size": 32, "normalize": "fit"},
        {"image_size": None, "pad_to": 32, "max_side": 100},
        {"image_size": 32, "eval_image_size": (24, 40), "resize": "stretch", "channels": 1},
        {"image_size": 24, "resize": "shortest_side", "max_side": 40, "normalize": "imagenet"},
        {"image_size": 16, "resize": "crop"},
        {"image_size": 32, "eval_transforms": v2.Grayscale(3)},
    ],
)
def test_paths_bytes_and_opened_images_equal_evaluation(task, arguments, data, photos, tmp_path):
    module = module_of(task, data, photos, **arguments)
    again = {name: value for name, value in arguments.items() if name == "eval_transforms"}
    preprocessor, expected = served(module, tmp_path, **again), evaluated(module)
    contents = [path.read_bytes() for path in photos]
    for inputs in (photos, contents, [PIL.Image.open(io.BytesIO(own)) for own in contents]):
        assert_same(preprocessor(inputs), expected)


@pytest.mark.parametrize(
    ("task", "arguments"),
    [
        ("classification", {"crop_pct": 0.875, "eval_interpolation": "bicubic"}),
        ("detection", {"apply_exif": False, "target_format": "cxcywh"}),
        ("segmentation", {"task": "binary"}),
    ],
)
def test_the_arguments_of_one_task(task, arguments, data, photos, tmp_path):
    module = module_of(task, data, photos, **arguments)
    assert_same(served(module, tmp_path)(photos), evaluated(module))


def test_pixels_equal_their_lossless_file(data, photos, tmp_path):
    module = module_of("detection", data, photos[2:])
    preprocessor, expected = served(module, tmp_path), evaluated(module)
    decoded = [PIL.Image.open(io.BytesIO(path.read_bytes())).copy() for path in photos[2:]]
    arrays = [np.array(image) for image in decoded]
    for inputs in (decoded, arrays, [torch.from_numpy(np.atleast_3d(it)).permute(2, 0, 1) for it in arrays]):
        assert_same(preprocessor(inputs), expected)
    with PIL.Image.open(photos[1]) as turned:
        assert preprocessor([turned.convert("RGB")]).original_sizes.tolist() == [[150, 90]]
    with PIL.Image.open(photos[2]) as painted:
        painted.paste(0, (0, 0, 29, 41))
        assert not preprocessor([painted]).images.any()


def classes_of(folder, suffix, write):
    for number in range(8):
        (folder / f"train/{number % 2}").mkdir(parents=True, exist_ok=True)
        write(str(folder / f"train/{number % 2}/{number}{suffix}"), np.random.default_rng(number))
    return folder / "train"


def test_many_bands_of_16_bits(tmp_path):
    def write(path, rng):
        values = rng.integers(0, 4000, (40, 50, 6), np.uint16)
        tifffile.imwrite(path, values, photometric="minisblack", planarconfig="contig")

    files = sorted((folder := classes_of(tmp_path, ".tif", write)).glob("0/*"))
    arguments = {"channels": [5, 0, 2, 3], "value_range": (0, 4000), "normalize": "fit", "num_workers": 0}
    module = ldk.ImageClassificationDataModule(folder, image_size=16, predict=list(map(str, files)), **arguments)
    for inputs in (files, np.stack([tifffile.imread(file) for file in files])):
        assert_same(served(module, tmp_path)(inputs), evaluated(module))


def test_a_dark_16_bit_frame_is_served_only_if_training_had_the_full_range(data, photos, tmp_path):
    folder = classes_of(
        tmp_path, ".png", lambda path, rng: cv2.imwrite(path, rng.integers(0, 65536, (20, 20), np.uint16))
    )
    dark = np.random.default_rng(0).integers(0, 900, (20, 20), np.uint16)
    module = ldk.ImageClassificationDataModule(folder, image_size=20, num_workers=0)
    module.setup()
    assert np.allclose(served(module, tmp_path)([dark]).images[0, 0], dark / 65535)
    with pytest.raises(ldk.DataError, match="value_range"):
        served(module_of("classification", data, photos), tmp_path)([dark])


def test_a_model_of_the_users_own_arrays(tmp_path):
    samples = [{"image": np.random.default_rng(n).random((30, 40 + n, 2), np.float32)} for n in range(6)]
    module = ldk.ImageDataModule(samples, predict=samples, image_size=16, num_workers=0)
    assert_same(served(module, tmp_path)([sample["image"] for sample in samples]), evaluated(module))


def test_outputs_come_back_as_labels_and_in_the_files_pixels(data, photos, tmp_path):
    preprocessor = served(module_of("classification", data, photos), tmp_path)
    assert preprocessor.decode(torch.tensor([[0.0, 1], [3, 2]])).tolist() == preprocessor.classes[::-1] == ["1", "0"]

    preprocessor = served(module := module_of("detection", data, photos, resize="stretch"), tmp_path)
    output = [{"boxes": torch.tensor([[0.0, 0, 8, 16]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}]
    (found,) = preprocessor.decode(output, preprocessor(photos[1:2]))
    assert (found["boxes"].tolist(), found["label_names"]) == ([[0, 0, 45, 150]], module.classes[1:2])
    with pytest.raises(ldk.DataError, match="Pass the batch too"):
        preprocessor.decode(output)

    preprocessor = served(module_of("segmentation", data, photos, image_size=16, classes=list("abcdefgh")), tmp_path)
    masks = preprocessor.decode(torch.ones(2, 16, 16, dtype=torch.int64), preprocessor(photos[:2]))
    assert [mask.shape for mask in masks] == [(210, 333), (150, 90)]
    assert preprocessor.classes == list("abcdefgh")


def test_tiles_are_cut_and_stitched(data, photos, tmp_path):
    module = module_of("segmentation", data, photos[1:3], tiles=ldk.Tiles(32))
    preprocessor = served(module, tmp_path)
    assert_same(batch := preprocessor(photos[1:3]), evaluated(module))
    masks = preprocessor.decode((batch.images[:, 0] > 0.5).long(), batch)
    for mask, path in zip(masks, photos[1:3], strict=True):
        assert np.array_equal(mask, ldk.read_image(path)[..., 0] > 127)

    module = module_of("detection", data, photos[1:3], tiles=ldk.Tiles(32), image_size=None)
    preprocessor = served(module, tmp_path)
    assert_same(batch := preprocessor(photos[1:3]), evaluated(module))
    one = {"boxes": torch.tensor([[2.0, 3, 6, 7]]), "labels": torch.tensor([1]), "scores": torch.ones(1)}
    output = [{name: it[: int(index == 1)] for name, it in one.items()} for index in range(len(batch.ids))]
    first, second = preprocessor.decode(output, batch)
    top, left = batch.windows[1, :2].tolist()
    assert (first["boxes"].tolist(), second["label_names"]) == ([[left + 2, top + 3, left + 6, top + 7]], [])


@pytest.mark.parametrize("transforms", [None, v2.Grayscale(3)])
def test_threads_share_a_pickled_one_and_keep_their_batches(transforms, data, photos):
    module = module_of("detection", data, photos, image_size=320, eval_transforms=transforms)
    preprocessor = pickle.loads(pickle.dumps(ldk.Preprocessor.from_datamodule(module)))
    state = torch.get_rng_state()
    with ThreadPoolExecutor(4) as pool:
        batches = list(pool.map(lambda path: preprocessor([path]), photos * 5))
    assert torch.equal(state, torch.get_rng_state())
    assert torch.equal(torch.cat([batch.images for batch in batches]), evaluated(module).images.repeat(5, 1, 1, 1))


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ("a.jpg", "Pass a list of images"),
        (np.zeros((8, 8, 3), np.uint8), "Pass a list of images"),
        ([], "is empty"),
        (["absent.jpg"], "Could not read .*absent.jpg"),
        ([b"<html>"], "input 0"),
        ([None], "not a NoneType"),
        ([np.zeros((8, 8, 3), np.float32)], "Pass uint8"),
    ],
)
def test_a_wrong_input_is_named(inputs, message, data, photos):
    with pytest.raises(ldk.DataError, match=message) as caught:
        ldk.Preprocessor.from_datamodule(module_of("detection", data, photos))(inputs)
    assert "on_error" not in str(caught.value)


def test_a_normalization_that_only_training_had_is_not_dropped(data, photos, tmp_path):
    normalize = [v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5] * 3, [0.2] * 3)]
    module = module_of("classification", data, photos, batch_transforms=normalize[1], eval_transforms=normalize)
    assert_same(served(module, tmp_path, eval_transforms=normalize)(photos), evaluated(module))
    with pytest.raises((ldk.DataError, ldk.ResumeError), match=r"(?i)normali"):
        served(module, tmp_path, eval_transforms=None)(photos)


def test_a_second_image(tmp_path):
    rng = np.random.default_rng(0)
    pairs = [{name: rng.integers(0, 256, (40, 60, 3), np.uint8) for name in ("image", "after")} for _ in range(5)]
    ldk.write_shards(
        [{f"{name}.png": it for name, it in pair.items()} for pair in pairs], shards := tmp_path / "shards"
    )
    module = ldk.ShardDataModule(shards, predict=shards, image_size=16, fields={"after": "image"}, num_workers=0)
    expected = evaluated(module)
    batch = served(module, tmp_path)([pairs[int(name)] for name in expected.names])  # writing has shuffled them
    assert_same(batch, expected)
    assert torch.equal(batch.targets["after"], expected.targets["after"])
