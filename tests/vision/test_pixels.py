"""Any bands and depths reach the model with every level, and missing pixels reach neither it nor the loss."""

import io

import albumentations as A
import cv2
import lightning.pytorch as pl
import numpy as np
import PIL.Image
import pytest
import tifffile
import torch
from torchvision.transforms import v2

import lightning_data_kit as ldk
from lightning_data_kit import Augment, DataError, ResumeError
from lightning_data_kit.cli import main
from lightning_data_kit.testing import check_datamodule
from tests.tars import encoded, write_tar

SIZE = 40, 48
VALUES = np.random.default_rng(0).integers(0, 10000, (*SIZE, 6))
DEEP = VALUES.astype(np.uint16)
MASK = (VALUES[..., 0] % 3).astype(np.uint8)
WAYS = ["detection", "folders", "shards"]
BANDS = {"channels": "all", "value_range": (0, 10000)}


def tiff(array, nodata=None, tags=(), **options):
    file = io.BytesIO()
    tags = [*tags] if nodata is None else [(42113, "s", 0, str(nodata), True)]
    layout = {"photometric": "minisblack", "planarconfig": "contig" if array.ndim == 3 else None}
    tifffile.imwrite(file, array, extratags=tags, **{**layout, **options})
    return file.getvalue()


def module_of(way, folder, files, suffix="tif", mask=MASK, **options):
    options = {"val": None, "num_workers": 0, "shuffle": False, **options}
    if not (folder / "images").exists():
        for name in ("images", "masks"):
            (folder / name).mkdir()
        members = []
        for n, data in enumerate(files):
            (folder / "images" / f"{n:02}.{suffix}").write_bytes(data)
            (folder / "masks" / f"{n:02}.png").write_bytes(encoded(mask))
            members += [(f"{n:02}.image.{suffix}", data), (f"{n:02}.mask.png", encoded(mask))]
        write_tar(folder / "s.tar", members)
        rows = "".join(f"{n:02}.{suffix},cat,1,1,19,19\n" for n in range(len(files)))
        (folder / "boxes.csv").write_text(f"image,label,xmin,ymin,xmax,ymax\n{rows}")
    if way == "shards":
        return ldk.SegmentationDataModule(folder / "s.tar", num_classes=3, **options)
    if way == "folders":
        return ldk.SegmentationDataModule(images=folder / "images", masks=folder / "masks", num_classes=3, **options)
    return ldk.DetectionDataModule(folder / "boxes.csv", folder / "images", **options)


def images_of(module):
    return next(iter(module.train_dataloader())).images.permute(0, 2, 3, 1).numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, atol=3e-7, rtol=0)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    ("suffix", "data"),
    [
        ("tif", tiff(DEEP, compression="lzw", tile=(16, 16))),
        ("tif", tiff(VALUES.astype(np.float32).transpose(2, 0, 1), planarconfig=None)),
        ("npy", encoded(VALUES.astype(">i2").transpose(2, 0, 1), "npy")),
    ],
    ids=["uint16", "float pages", "int16 npy"],
)
def test_every_level_of_the_chosen_bands_arrives_with_and_without_the_cache(tmp_path, way, suffix, data):
    ranges = [(-100, 10000), (2000, 3000), (0, 9999), (5, 6000)]
    module = module_of(way, tmp_path, [data] * 2, suffix, channels=[5, 0, 2, 2], value_range=ranges)
    low, high = np.transpose(ranges)
    for _ in range(2):
        assert_close(images_of(module)[1], ((VALUES[..., [5, 0, 2, 2]] - low) / (high - low)).clip(0, 1))


@pytest.mark.parametrize("dtype", ["u1", "i1", "u2", "i2", "i4", "u4", "i8", "f2", "f4", "f8"])
@pytest.mark.parametrize("value_range", [(0, 100), (-40000, 20000), (-0.5, 70.25), (20, 1e6), (300, 400), (-900, -800)])
def test_any_type_with_any_range(tmp_path, dtype, value_range):
    values = (VALUES % 250 - 125 * (dtype[0] != "u")).astype(dtype)
    np.save(tmp_path / "a.npy", values)
    image = ldk.read_image(tmp_path / "a.npy", channels="all", value_range=value_range)
    assert image.dtype == np.float32
    assert_close(image, np.interp(values.astype(float), value_range, (0, 1)))


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "WEBP", "BMP", "JPEG"])
@pytest.mark.parametrize("mode", ["L", "RGB", "RGBA"])
def test_channels_of_ordinary_files(tmp_path, kind, mode):
    picture = PIL.Image.fromarray(cv2.blur(DEEP[..., :4].astype(np.uint8), (9, 9)))
    picture = picture.convert("RGB" if (mode, kind) in (("RGBA", "JPEG"), ("RGBA", "BMP"), ("L", "WEBP")) else mode)
    if picture.mode == "RGBA":
        picture.putalpha(200)
    picture.save(path := tmp_path / "a", kind)
    stored = PIL.Image.open(path)
    bands = np.atleast_3d(stored).astype(int)
    assert np.abs(ldk.read_image(path, channels="all") - bands).max() <= 2
    assert np.abs(ldk.read_image(path, channels=[bands.shape[2] - 1]) - bands[..., -1:]).max() <= 2
    assert np.abs(ldk.read_image(path, channels=1) - np.atleast_3d(stored.convert("L")).astype(int)).max() <= 2


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("channels", [[1], "all"])
def test_bands_are_turned_upright(tmp_path, orientation, channels):
    (tmp_path / "a").write_bytes(tiff(VALUES.astype("u1"), tags=[(274, "H", 1, orientation, True)]))
    (tmp_path / "b").write_bytes(tiff(VALUES[..., :3].astype("u1"), tags=[(274, "H", 1, orientation, True)]))
    image = ldk.read_image(tmp_path / "a", channels=channels)
    assert np.array_equal(image[..., 1 if channels == "all" else 0], ldk.read_image(tmp_path / "b")[..., 1])


def test_eight_and_sixteen_bits_share_a_batch_and_a_mosaic(tmp_path):
    deep, shallow = DEEP[..., 0] * np.uint16(6), VALUES[..., 0].astype(np.uint8)
    files = [encoded(shallow), encoded(deep), encoded(shallow)]
    assert_close(
        images_of(module_of("folders", tmp_path, files, "png"))[..., 0], [shallow / 255, deep / 65535, shallow / 255]
    )
    mixed = images_of(module_of("folders", tmp_path, files, image_size=32, train_transforms=Augment(mosaic=1)))
    assert 0.6 < mixed.max() <= 1


@pytest.mark.parametrize("way", WAYS)
def test_set_up_asks_and_shows_what_it_found(tmp_path, way):
    files = [tiff(DEEP)] * 3
    with pytest.raises(DataError, match=r"(?s)6 bands of uint16 from 0 to 999.*channels='all'.*value_range=\(0, 16383"):
        module_of(way, tmp_path, files).setup("fit")
    with pytest.raises(DataError, match=r"(?s)6 bands.*names one that it lacks"):
        module_of(way, tmp_path, files, channels=[6], value_range=(0, 1)).setup("fit")
    with pytest.raises(DataError, match="2 pairs"):
        module_of(way, tmp_path, files, channels="all", value_range=[(0, 1), (0, 2)]).setup("fit")
    with pytest.warns(UserWarning, match="all black"):
        module_of(way, tmp_path, files, channels="all", value_range=(0, 1e9)).setup("fit")


@pytest.mark.parametrize(
    "wrong",
    [{"channels": it} for it in (3, 0, "rgb", [], [-1], [0.5], True)]
    + [{"value_range": it} for it in (5, (1, 1), (2, 1), (0, np.inf), "auto", [], [(0, 1), (0, 2)], (0, 1, 2))],
)
def test_wrong_arguments(wrong):
    with pytest.raises(DataError, match=next(iter(wrong))):
        ldk.ImageDataModule([], **wrong)


@pytest.mark.parametrize(("dtype", "hole", "nodata"), [("f4", np.nan, None), ("i2", -9999, -9999), ("u2", 0, 0)])
@pytest.mark.parametrize("image_size", [None, 17, 100])
@pytest.mark.parametrize("transforms", [None, Augment(hflip=0.5, scale=(1, 1.5)), A.Resize(31, 29), v2.Resize(90)])
def test_missing_pixels_are_ignored_and_leave_their_neighbors_alone(
    tmp_path, dtype, hole, nodata, image_size, transforms
):
    values = np.full((*SIZE, 5), 4000, dtype)
    values[5:30, 11:35] = values[35, 40] = hole
    files = [tiff(values, nodata)] * 2
    module = module_of("folders", tmp_path, files, **BANDS, image_size=image_size, train_transforms=transforms)
    for _ in range(2):
        batch = next(iter(module.train_dataloader()))
        pixels, ignored = batch.images.permute(0, 2, 3, 1), batch.masks == 255
        assert (pixels[~ignored] - 0.4).abs().max() < 1e-6
        if transforms is None or isinstance(transforms, Augment):
            assert torch.equal(batch.pixel_mask, ~ignored)
            assert 0.2 < ignored.float().mean() < 0.8
        else:
            assert 0.25 < ignored[batch.pixel_mask].float().mean() < 0.75
        assert ((pixels >= 0) & (pixels < 0.4001)).all()
        assert (transforms and not isinstance(transforms, Augment)) or not pixels[ignored].any()


def test_no_data_in_eight_bits_needs_all_bands(tmp_path):
    values = np.full((*SIZE, 3), 255, np.uint8)
    values[0, :, 1] = 7
    images, masks = next(iter(module_of("shards", tmp_path, [tiff(values, 255, photometric="rgb")]).train_dataloader()))
    assert np.array_equal(masks[0, 0], MASK[0]) and (masks[0, 1:] == 255).all() and not images[0, :, 1:].any()


@pytest.mark.parametrize("bands", [2, 4, 13, 150])
@pytest.mark.parametrize("dtype", ["u2", "f4"])
def test_augment_treats_each_band_as_it_would_alone(tmp_path, bands, dtype):
    values = np.resize(cv2.blur(DEEP, (5, 5)), (bands, *SIZE)).transpose(1, 2, 0).astype(dtype)
    options = {"value_range": (0, 7000), "image_size": 24, "seed": 1}
    options["train_transforms"] = Augment(hflip=0.5, brightness=(1.3, 1.5), contrast=0.3)
    every = images_of(module_of("folders", tmp_path, [tiff(values)], channels="all", **options))
    alone = images_of(module_of("folders", tmp_path, [], channels=[bands - 1], **options))
    assert every.shape[3] == bands and 0.999 < every.max() < 1.000001
    assert np.abs(every[..., -1:] - alone).max() < 0.01


def test_color_operations_that_would_be_wrong_are_refused(tmp_path):
    with pytest.raises(DataError, match="saturation and hue are for RGB"):
        images_of(module_of("folders", tmp_path, [tiff(DEEP)], **BANDS, train_transforms=Augment(hue=0.1)))
    with pytest.raises(DataError, match="max_pixel_value=1"):
        images_of(module_of("folders", tmp_path, [], **BANDS, train_transforms=A.Normalize(0.5, 0.5)))
    for own in A.Normalize(0.5, 0.5, max_pixel_value=1.0), v2.Normalize([0.5], [0.5]):
        assert_close(images_of(module_of("folders", tmp_path, [], **BANDS, train_transforms=own))[0], DEEP / 5000 - 1)


def test_arrays_of_your_own_are_scaled_once(tmp_path):
    holed = np.where(MASK[..., None] == 0, np.nan, VALUES / 10000)
    options = {"val": None, "num_workers": 0}
    assert_close(images_of(ldk.ImageDataModule([{"image": DEEP}], **BANDS, **options))[0], VALUES / 10000)
    assert_close(images_of(ldk.ImageDataModule([{"image": holed}], **options))[0], np.nan_to_num(holed))

    class Wrapping(ldk.SegmentationDataModule):
        def read(self, data):
            return [super().read(data)[0]]

    module_of("shards", tmp_path, [tiff(DEEP)])
    assert_close(images_of(Wrapping(tmp_path / "s.tar", **BANDS, **options))[0], VALUES / 10000)


def varied_files(count=10):
    arrays = [(DEEP // (n + 1)).astype(np.int16) for n in range(count)]
    for array in arrays:
        array[:9] = -1
    return [tiff(array, -1) for array in arrays], np.stack(arrays)[:, 9:] / 10000


@pytest.mark.parametrize("way", WAYS)
def test_statistics_are_those_of_the_training_pixels_that_have_data(tmp_path, way):
    files, present = varied_files()
    module = module_of(way, tmp_path, files, **BANDS, normalize="fit", val=0.3)
    trained = present[module.indices("train")]
    assert len(trained) < len(files)
    assert_close(module.normalization.mean, trained.mean(axis=(0, 1, 2)))
    assert_close(module.normalization.std, trained.std(axis=(0, 1, 2)))
    assert np.abs(images_of(module)[:, 9:].std(axis=(0, 1, 2)) - 1).max() < 1e-3


class Model(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Conv2d(6, 1, 1)

    def training_step(self, batch):
        return self.layer(batch.images).mean()

    def predict_step(self, batch):
        return batch.images

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


@pytest.mark.parametrize("way", ["detection", "folders"])
def test_a_checkpoint_keeps_the_statistics_and_refuses_another_format(tmp_path, way):
    files, path = varied_files(4)[0], tmp_path / "a.ckpt"
    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    module, trainer = module_of(way, tmp_path, files, **BANDS, normalize="fit"), pl.Trainer(max_epochs=1, **options)
    trainer.fit(Model(), module)
    trainer.save_checkpoint(path)
    expected = images_of(module)[3]
    (tmp_path / "images/00.tif").write_bytes(files[3])
    again = type(module).load_from_checkpoint(path, predict=tmp_path / "images")
    assert np.array_equal(next(iter(again.predict_dataloader())).images[0].permute(1, 2, 0), expected)
    for changed in {"value_range": (0, 5000)}, {"channels": [5, 4, 3, 2, 1, 0]}, {"normalize": None}:
        other = module_of(way, tmp_path, files, **{**BANDS, "normalize": "fit", **changed}, predict=tmp_path / "images")
        with pytest.raises(DataError if "normalize" in changed else ResumeError, match=r"trained with|normalizes"):
            pl.Trainer(**options).predict(Model(), other, ckpt_path=path)


def test_check_and_preview_print_no_decoder_warnings(tmp_path, capfd):
    module = module_of("folders", tmp_path, varied_files()[0], **BANDS, normalize="fit", image_size=32)
    assert module.check().ok
    assert np.ptp(np.asarray(module.preview())) > 200
    assert "WARN" not in capfd.readouterr().err


def test_shrinking_into_shards_keeps_sixteen_bits_and_refuses_to_lose_bands(tmp_path, capsys):
    for name, data in ("deep", encoded(np.repeat(np.repeat(DEEP[::2, ::2, 0] * 6, 2, 0), 2, 1))), ("bands", tiff(DEEP)):
        (folder := tmp_path / name).mkdir()
        module_of("folders", folder, [data])
        main(["shard", *(str(folder / it) for it in ("images", "masks", "out")), "--max-side", "24"])
    assert "6 bands of uint16" in capsys.readouterr().err
    module = ldk.SegmentationDataModule(tmp_path / "deep/out", val=None, num_workers=0)
    assert_close(images_of(module)[0, ..., 0], DEEP[::2, ::2, 0] * 6 / 65535)


@pytest.mark.slow
def test_the_contract_holds(tmp_path):
    module_of("folders", tmp_path, varied_files(30)[0])
    folders = {"images": tmp_path / "images", "masks": tmp_path / "masks", "num_classes": 3}
    options = {
        "normalize": "fit",
        "image_size": 32,
        "train_transforms": Augment(rotate=9, contrast=0.2),
    }
    check_datamodule(lambda **more: ldk.SegmentationDataModule(**folders, **BANDS, **options, **more), world_sizes=(2,))
