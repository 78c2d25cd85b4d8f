"""A crop that decodes or reads only some rows gives what it gives from the whole image."""

import functools
import io
import multiprocessing
import os

import numpy as np
import PIL.Image
import pytest
import simplejpeg
import torch
from torchvision.transforms import v2

from lightning_data_kit import (
    Augment,
    DataError,
    DetectionDataModule,
    ImageClassificationDataModule,
    SegmentationDataModule,
    fuse,
)
from lightning_data_kit.images.assembler import ImageAssembler
from lightning_data_kit.storage.memory_cache import MemoryCache
from lightning_data_kit.vision.decode_cache import DecodeCache
from lightning_data_kit.vision.decoding import decode
from lightning_data_kit.vision.deferred import DeferredImage, channel_means
from lightning_data_kit.vision.partial_decoding import Deferrable, Verdicts, decode_deferred
from lightning_data_kit.vision.resampling import scaled
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline

COUNT, SIZE = 8, (400, 300)


@pytest.fixture(autouse=True)
def black_where_unread(monkeypatch):
    """An empty array could otherwise get memory that still holds the right pixels."""
    monkeypatch.setattr(np, "empty", np.zeros)


def noise(size=SIZE, seed=0, mode="RGB", orientation=1, kind="JPEG", **options):
    """Noise, in which any row that comes out differently shows."""
    image = PIL.Image.fromarray(np.random.default_rng(seed).integers(0, 256, (*size, 3), np.uint8)).convert(mode)
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    image.save(file := io.BytesIO(), kind, exif=exif, **options)
    return file.getvalue()


def twice(data, zoom=1):
    wanted = Deferrable(lambda size: scaled(size, zoom), Verdicts.open(1), 0)
    return decode(data, wanted).image, decode_deferred(data, wanted, None).image, decode_deferred(data, wanted, None)


def without_last_scans(data):
    return data[: data.rindex(b"\xff\xda", 0, len(data) // 3)] + b"\xff\xd9"


def with_thumbnail(data):
    thumbnail = noise((16, 16))
    return data[:2] + b"\xff\xe5" + (len(thumbnail) + 2).to_bytes(2) + thumbnail + data[2:]


FILES = {
    "4:4:4": lambda size: noise(size, subsampling=0),
    "4:2:2": lambda size: noise(size, subsampling=1),
    "4:2:0": lambda size: noise(size, subsampling=2),
    "gray": lambda size: noise(size, mode="L"),
    "cmyk": lambda size: noise(size, mode="CMYK"),
    "restarts": lambda size: noise(size, restart_marker_blocks=5),
    "progressive": lambda size: noise(size, progressive=True),
    "progressive with restarts": lambda size: noise(size, progressive=True, restart_marker_rows=1),
    "progressive without detail": lambda size: without_last_scans(noise(size, progressive=True)),
    "thumbnail": lambda size: with_thumbnail(noise(size)),
    "png": lambda size: noise(size, kind="PNG"),
    "turned png": lambda size: noise(size, orientation=6, kind="PNG"),
    "no end marker": lambda size: noise(size)[:-2],
    **{f"orientation {code}": functools.partial(noise, orientation=code) for code in range(2, 9)},
}


@pytest.mark.parametrize("kind", FILES)
def test_any_window_has_the_pixels_of_a_whole_decode(kind):
    rng = np.random.default_rng(0)
    for zoom in (1, 0.7, 0.5, 0.3, 0.25, 0.125, 0.03):
        whole, first, later = twice(FILES[kind](tuple(rng.integers(250, 400, 2))), zoom)
        assert np.array_equal(first, whole) and isinstance(later.image, DeferredImage)
        assert tuple(channel_means(later.image)) == tuple(channel_means(whole))
        for _ in range(8):
            window = tuple(slice(*sorted(rng.choice(side + 1, 2, replace=False).tolist())) for side in whole.shape[:2])
            assert np.array_equal(later.image[window], whole[window]), (zoom, window)


def test_only_the_rows_down_to_the_window_are_decoded(monkeypatch):
    image, heights, real = twice(noise())[2].image, [], simplejpeg.decode_jpeg
    monkeypatch.setattr(simplejpeg, "decode_jpeg", lambda *given, **named: heights.append(len(real(*given, **named))))
    image[20:100, :]
    assert heights == [104]


@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
@pytest.mark.parametrize("zoom", [1, 0.7, 0.5, 0.125, 0.03])
def test_a_file_that_lacks_its_last_rows_is_refused_every_time(kind, zoom):
    wanted = Deferrable(lambda size: scaled(size, zoom), Verdicts.open(1), 0)
    for _ in range(2):
        with pytest.raises(DataError, match="cut short"):
            decode_deferred(noise((403, 300), kind=kind)[:-200], wanted, None)


def test_a_file_with_a_harmless_oddity_is_always_decoded_whole():
    whole, first, later = twice(noise().replace(b"\xff\xdb", b"\0\0\xff\xdb", 1))
    assert np.array_equal(first, whole) and np.array_equal(later.image, whole)


@pytest.fixture
def folder(tmp_path):
    for number in range(COUNT):
        for name in (f"classes/{number % 2}", "images", "masks"):
            (tmp_path / name).mkdir(parents=True, exist_ok=True)
        data = noise(seed=number)
        (tmp_path / f"classes/{number % 2}/{number}.jpg").write_bytes(data)
        (tmp_path / f"images/{number}.jpg").write_bytes(data)
        PIL.Image.fromarray(np.eye(*SIZE, dtype=np.uint8)).save(tmp_path / f"masks/{number}.png")
    rows = [f"images/{number}.jpg,10,20,200,300,thing" for number in range(COUNT)]
    (tmp_path / "boxes.csv").write_text("\n".join(["image,xmin,ymin,xmax,ymax,label", *rows]))
    return tmp_path


def classes(folder, transforms=None, **more):
    more = {"image_size": 96, "num_workers": 0, **more}
    return ImageClassificationDataModule(
        folder / "classes", val=None, train_transforms=transforms or Augment.imagenet(), **more
    )


def boxes(folder, transforms, **more):
    return DetectionDataModule(
        folder / "boxes.csv", val=None, image_size=320, train_transforms=transforms, num_workers=0, **more
    )


def masks(folder, transforms, image_size=128, **more):
    data = {"images": folder / "images", "masks": folder / "masks"}
    return SegmentationDataModule(
        data, val=None, image_size=image_size, resize="crop", train_transforms=transforms, num_workers=0, **more
    )


CROP = v2.RandomResizedCrop(96)
MODULES = {
    "imagenet": classes,
    "everything": lambda folder, **more: classes(
        folder, Augment.imagenet(contrast=0.4, rotate=20, rotate90=0.5, trivial_augment=True, cutmix=0.5), **more
    ),
    "fused": lambda folder, **more: classes(folder, fuse([CROP, v2.ColorJitter(0.4, 0.4)]), **more),
    "fused, maybe no crop": lambda folder, **more: classes(folder, fuse([v2.RandomApply([CROP])]), **more),
    "mosaic": lambda folder, **more: boxes(folder, Augment.yolo(mix_until=None, mixup=0.5), **more),
    "cityscapes": lambda folder, **more: masks(folder, Augment.cityscapes(), **more),
    "a window that is the image": lambda folder, **more: masks(folder, None, SIZE, **more),
}


def images(module, epochs=3):
    loader = module.train_dataloader()
    return torch.cat([batch.images for _ in range(epochs) for batch in loader])


def from_whole_images(make, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(ImagePipeline, "takes_deferred", False)
        return images(make(cache=False))


@pytest.fixture
def deferred(monkeypatch):
    """Whether each image that this process fetches is deferred."""
    found, fetch = [], ImageAssembler.fetch

    def watched(*given):
        fetched = fetch(*given)
        found.append(isinstance(fetched.sample["image"], DeferredImage))
        return fetched

    monkeypatch.setattr(ImageAssembler, "fetch", watched)
    return found


@pytest.mark.parametrize("name", MODULES)
def test_epochs_are_the_same_from_whole_images_from_rows_and_from_the_cache(folder, name, deferred, monkeypatch):
    make = functools.partial(MODULES[name], folder)
    expected = from_whole_images(make, monkeypatch)
    assert not any(deferred)
    for cache in (False, True):
        assert torch.equal(images(make(cache=cache)), expected)
        assert all(deferred[-COUNT:])


def test_what_a_full_cache_lacks_is_decoded_in_part(folder, deferred, monkeypatch):
    expected = from_whole_images(functools.partial(classes, folder), monkeypatch)
    monkeypatch.setattr(MemoryCache, "room", lambda cache, _: 800_000 - cache.size)
    monkeypatch.setattr("lightning_data_kit.storage.records._FULL_FOR", 60)
    assert torch.equal(images(classes(folder)), expected)
    assert all(deferred[-COUNT:])


def test_a_cache_that_shrinks_before_the_rows_are_read_costs_only_time(folder, monkeypatch):
    expected, get = from_whole_images(functools.partial(classes, folder), monkeypatch), DecodeCache.get_deferred
    dropped = []

    def and_drop(cache, *given):
        if (pixels := get(cache, *given)) is not None:
            dropped.append(pixels)
            cache.records.shrink(0)
            for number in range(COUNT):  # other records take its place
                cache.records.put(number, [np.ones(1 << 19, np.uint8)])
            monkeypatch.setattr(DecodeCache, "get_deferred", lambda *_: None)
        return pixels

    monkeypatch.setattr(DecodeCache, "get_deferred", and_drop)
    assert torch.equal(images(classes(folder)), expected) and dropped


@pytest.mark.timeout(120)
def test_epochs_are_the_same_with_workers(folder, monkeypatch):
    expected = from_whole_images(functools.partial(classes, folder, batch_size=2), monkeypatch)
    loader = classes(folder, cache=False, num_workers=2, batch_size=2).train_dataloader()
    assert torch.equal(torch.cat([batch.images for _ in range(3) for batch in loader]), expected)


@pytest.mark.timeout(120)
def test_a_spawned_process_shares_the_verdicts():
    verdicts = Verdicts.open(4)
    worker = multiprocessing.get_context("spawn").Process(target=verdicts.put, args=(3, 77, (1, 2, 3)))
    worker.start()
    worker.join()
    assert [verdicts.get(*asked) for asked in ((3, 77), (3, 78), (2, 77))] == [(1, 2, 3), None, None]


@pytest.mark.parametrize("clean_epochs", [0, 2])
def test_damage_below_the_crop_is_noticed(folder, clean_epochs):
    loader = classes(folder, Augment(crop=(0.01, 0.01)), cache=False).train_dataloader()
    for _ in range(clean_epochs):
        list(loader)
    path = folder / "classes/1/3.jpg"
    status, data = path.stat(), path.read_bytes()
    path.write_bytes(data[:-300] + b"\xff\xd9" * 150)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    for _ in range(3):
        with pytest.raises(DataError, match=r"3\.jpg.*damaged"):
            list(loader)
