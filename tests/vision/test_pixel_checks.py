"""Images that are no ordinary pictures get a question or a refusal, and their ordinary neighbors are read."""

import io
import struct

import cv2
import numpy as np
import PIL.Image
import pytest
import tifffile

from lightning_data_kit import DataError, DetectionDataModule, SegmentationDataModule, read_image
from lightning_data_kit.vision.decoding import are_full_range, decode
from lightning_data_kit.vision.headers import Header, read_header
from tests.tars import encoded, write_tar

SIZE = 24, 32
RGB = np.random.default_rng(0).integers(0, 256, (*SIZE, 3), np.uint8)
GRAY = RGB[..., 0]
NOISE = np.random.default_rng(1).integers(0, 256, SIZE, np.uint8)
DEEP = np.random.default_rng(2).integers(0, 1 << 16, (*SIZE, 3), np.uint16)
FULL = DEEP[..., 0]
SHAPE = cv2.GaussianBlur(cv2.circle(np.zeros(SIZE, np.uint8), (16, 12), 9, 255, -1), (3, 3), 0)
FADE = np.broadcast_to(np.arange(32, dtype=np.uint8) * 8, SIZE)
IN_ALPHA = np.dstack([RGB * 0, SHAPE])


def tiff(*pages, bigtiff=False, byteorder=None, **options):
    """Write arrays, or (array, NewSubfileType)."""
    file = io.BytesIO()
    with tifffile.TiffWriter(file, bigtiff=bigtiff, byteorder=byteorder) as writer:
        for page in pages:
            array, kind = page if isinstance(page, tuple) else (page, 0)
            writer.write(array, subfiletype=kind, **({"photometric": "mask"} if kind == 4 else options))
    return file.getvalue()


def png(array):
    return cv2.imencode(".png", array)[1].tobytes()


def frames(kind):
    return encoded(RGB, kind, save_all=True, append_images=[PIL.Image.fromarray(255 - RGB)])


def bands(count, dtype=np.uint16):
    return tiff(np.stack([GRAY.astype(dtype)] * count), photometric="minisblack", planarconfig="separate")


BY_HEADER = {
    "pages of two sizes": (tiff(GRAY, NOISE[:20, :28]), "several pages"),
    "color pages": (tiff(RGB, 255 - RGB), "several pages"),
    "complex": (tiff(GRAY.astype(np.complex64)), "complex64"),
    "ThunderScan": (tiff(GRAY).replace(*(struct.pack("<HHIH", 259, 3, 1, n) for n in (1, 32809))), "compression"),
    "APNG": (frames("PNG"), "animation of 2 frames"),
    "animated WebP": (frames("WEBP"), "animation of 2 frames"),
    "GIF": (frames("GIF"), "is a GIF"),
}
BY_PIXELS = {
    "CT": (tiff((FULL >> 4).astype(np.int16) - 1000), r"1 band of int16 from -99\d to 309.*value_range=\(-99"),
    "float": (tiff(GRAY.astype(np.float32) / 255), r"float32.*value_range=\(0, 1\)"),
    "float RGB": (tiff(RGB / 255, photometric="rgb"), "float64"),
    "32 bits": (tiff(FULL.astype(np.uint32)), "uint32"),
    "13 bands": (bands(13), "13 bands of uint16.*channels='all'.*value_range="),
    "2 bands": (bands(2, np.uint8), "2 bands"),
    "stack": (tiff(GRAY, NOISE, GRAY), "several pages"),
    "big-endian BigTIFF stack": (tiff(GRAY, NOISE, bigtiff=True, byteorder=">"), "several pages"),
    "a page after a thumbnail": (tiff(GRAY, (GRAY[::4, ::4], 1), NOISE), "several pages"),
    "4 bands in npy": (encoded(np.dstack([RGB, FADE]), "npy"), "4 bands"),
    "12 bits": (png(FULL >> 4), r"12-bit data.*value_range=\(0, 4095\)"),
    "14 bits": (tiff(DEEP >> 2), "14-bit data"),
    "12 bits in planes": (tiff(DEEP.transpose(2, 0, 1) >> 4, photometric="rgb", planarconfig="separate"), "12-bit"),
    "12 bits with alpha": (tiff(np.dstack([DEEP >> 4, FULL | 65535])), "12-bit"),
    "12 bits with no-data": (png(np.where(SHAPE, FULL >> 4, 65535)), "12-bit"),
    "8 bits in 16": (png(GRAY.astype(np.uint16)), "8-bit data"),
    "thermal": (png((FULL >> 6) + 29000), "span only 29,0"),
    "near-infrared": (tiff(np.dstack([RGB, FADE]), photometric="rgb", extrasamples=[0]), "4 bands.*near-infrared"),
    "near-infrared marked as alpha": (tiff(np.dstack([RGB, NOISE])), "4 bands.*near-infrared"),
    "near-infrared of 16 bits": (tiff(np.dstack([DEEP, FULL]), photometric="rgb", extrasamples=[0]), "4 bands"),
    **{f"alpha in {k}": (encoded(IN_ALPHA, k), "alpha channel alone") for k in ("PNG", "WEBP", "TIFF")},
    "alpha beside white": (encoded(np.dstack([GRAY | 255, SHAPE])), "alpha channel alone"),
}
ORDINARY = {
    "full range": (png(FULL), FULL),
    "full range in a TIFF": (tiff(FULL, byteorder=">"), FULL),
    "dark, from 8 bits": (png(GRAY // 16 * np.uint16(257)), GRAY // 16 * np.uint16(257)),
    "blank 16 bits": (png(FULL * 0), GRAY * 0),
    "one color in 16 bits": (png(FULL * 0 + 40000), FULL * 0 + 40000),
    "pyramid": (tiff(RGB, (RGB[::2, ::2], 1), (RGB[::4, ::4], 1)), RGB),
    "unmarked thumbnail": (tiff(RGB, RGB[:8, :8]), RGB),
    "no-data mask": (tiff(RGB, (SHAPE > 0, 4)), RGB),
    "big-endian BigTIFF": (tiff(RGB, bigtiff=True, byteorder=">"), RGB),
    "3 bands that are not marked as colors": (bands(3, np.uint8), GRAY),
    "white is zero": (tiff(GRAY, photometric="miniswhite"), 255 - GRAY),
    "one bit": (encoded(GRAY > 99, "TIFF"), (GRAY > 99) * 255),
    "premultiplied": (tiff(np.dstack([RGB // 15, GRAY * 0 + 17]), extrasamples=[1]), RGB // 15 * 15),
    "LZMA": (tiff(RGB, compression="lzma"), RGB),
    "cut-out": (tiff(np.dstack([RGB, SHAPE])), RGB),
    "fade": (tiff(np.dstack([RGB, FADE])), RGB),
    "gray with alpha": (encoded(np.dstack([GRAY, SHAPE]), "TIFF"), GRAY),
    "padding band": (tiff(np.dstack([RGB, GRAY | 255]), photometric="rgb", extrasamples=[0]), RGB),
    "any alpha in a PNG": (encoded(np.dstack([RGB, NOISE])), RGB),
    "black and opaque": (encoded(np.dstack([RGB * 0, GRAY | 255])), RGB * 0),
    "MPO": (frames("MPO"), np.array(PIL.Image.open(io.BytesIO(frames("MPO"))))),
}


@pytest.mark.parametrize("kind", BY_HEADER | BY_PIXELS)
def test_the_cause_is_named(tmp_path, kind):
    data, cause = (BY_HEADER | BY_PIXELS)[kind]
    (tmp_path / "a.tif").write_bytes(data)
    with pytest.raises(DataError, match=cause) as caught:
        read_image(tmp_path / "a.tif")
    assert "damaged" not in str(caught.value)
    if kind in BY_HEADER:
        with pytest.raises(DataError, match=cause):
            read_header(io.BytesIO(data))
    else:
        with pytest.raises(DataError, match=cause):
            decode(data, lambda _: (6, 8), Header(*SIZE, 1))


@pytest.mark.parametrize("kind", ORDINARY)
def test_ordinary_files_are_read(kind):
    data, expected = ORDINARY[kind]
    assert np.array_equal(decode(data)[0], np.broadcast_to(np.atleast_3d(expected), (*SIZE, 3)))


@pytest.mark.parametrize("header_size", [56, 108, 124])
def test_a_16_bit_bmp_with_a_long_header(header_size):
    pixels = struct.pack("<4H", 0xF800, 0x07E0, 0x001F, 0)
    header = struct.pack("<IiiHHI20x3I", header_size, 4, 1, 1, 16, 3, 0xF800, 0x07E0, 0x001F).ljust(header_size, b"\0")
    data = b"BM" + struct.pack("<I4xI", 22 + header_size, 14 + header_size) + header + pixels
    assert np.abs(decode(data)[0][0] - 255 * np.eye(4, 3)).max() < 8


def masked_bmp(header_size, masks, pixels):
    header = struct.pack("<IiiHHI20x3I", header_size, SIZE[1], -SIZE[0], 1, 32, 3, *masks)
    return b"BM" + struct.pack("<I4xI", 66 + pixels.size, 66) + header + pixels.tobytes()


@pytest.mark.parametrize("header_size", [40, 52])
@pytest.mark.parametrize("shift", [0, 8])
def test_a_32_bit_bmp_keeps_its_channels_wherever_they_lie(header_size, shift):
    pixels = np.roll(np.dstack([RGB[..., ::-1], GRAY * 0]), shift // 8, axis=2)
    data = masked_bmp(header_size, [0xFF << (place + shift) for place in (16, 8, 0)], pixels)
    assert np.array_equal(decode(data)[0], RGB)


def test_a_rare_bmp_is_named():
    with pytest.raises(DataError, match=r"rare kind of BMP.*bitfields"):
        decode(masked_bmp(40, [0x7FF << 21, 0x7FF << 10, 0x3FF], IN_ALPHA))


def test_a_narrow_range_with_a_transparent_value_is_not_taken_for_a_picture_in_alpha():
    with pytest.raises(DataError, match="values span only"):
        decode(encoded(SHAPE.astype(np.uint16), "PNG", transparency=0))


def test_cut_or_changed_tiffs_give_only_data_errors():
    rng, data = np.random.default_rng(0), tiff(RGB, (RGB[::2, ::2], 1))
    refused = 0
    for _ in range(300):
        changed = bytearray(data[: rng.integers(4, 2 * len(data))])
        changed[rng.integers(min(len(changed), 200))] = rng.integers(256)
        try:
            read_header(io.BytesIO(changed))
        except DataError:
            refused += 1
    assert 0 < refused < 300


def test_a_few_dark_frames_leave_a_set_full_range():
    wide, dark, blank, photo = png(FULL), png(FULL >> 5), png(FULL * 0), png(RGB)
    assert are_full_range([wide, dark]) and are_full_range([wide] * 6 + [dark] * 2 + [b"damaged"])
    assert not are_full_range([wide] * 4 + [dark] * 4)
    assert not are_full_range([dark, *[blank] * 9, *[photo] * 9])


def module_of(way, folder, files, **options):
    options = {"val": None, "num_workers": 0, "shuffle": False, **options}
    mask = encoded(GRAY % 3)
    if way == "shards":
        members = [m for n, data in enumerate(files) for m in ((f"{n}.png", data), (f"{n}.mask.png", mask))]
        return SegmentationDataModule(write_tar(folder / "s.tar", members), **options)
    for name in ("images", "masks"):
        (folder / name).mkdir()
        for n, data in enumerate(files):
            (folder / name / f"{n}.png").write_bytes(data if name == "images" else mask)
    if way == "folders":
        return SegmentationDataModule(images=folder / "images", masks=folder / "masks", **options)
    rows = "".join(f"{n}.png,cat,1,1,9,9\n" for n in range(len(files)))
    (folder / "boxes.csv").write_text(f"image,label,xmin,ymin,xmax,ymax\n{rows}")
    return DetectionDataModule(folder / "boxes.csv", folder / "images", **options)


@pytest.mark.parametrize("way", ["detection", "folders", "shards"])
@pytest.mark.parametrize("on_error", ["raise", "skip"])
@pytest.mark.parametrize("kind", ["12 bits", "CT"])
def test_a_whole_dataset_is_refused_on_every_way_in(tmp_path, way, on_error, kind):
    data, cause = (BY_HEADER | BY_PIXELS)[kind]
    module = module_of(way, tmp_path, [data] * 4, on_error=on_error)
    with pytest.raises(DataError, match=cause.replace(".*", "(?s:.*)")):
        module.setup("fit")
    with pytest.raises(DataError, match="value_range"):
        list(module.train_dataloader())
    report = module.check()
    assert not report.ok and "value_range" in str(report)


@pytest.mark.parametrize("way", ["detection", "folders", "shards"])
def test_a_dark_frame_in_a_full_range_set_is_read(tmp_path, way):
    module = module_of(way, tmp_path, [png(FULL >> 5), *[png(FULL)] * 3])
    images, _ = next(iter(module.train_dataloader()))
    assert np.array_equal((images[:, 0] * 65535).round(), [FULL >> 5, *[FULL] * 3])


def test_a_subclass_keeps_every_level_and_band():
    image = np.dstack([DEEP >> 4, FULL >> 4]).astype(np.float32) / 4095

    class Own(SegmentationDataModule):
        def read(self, data):
            return [{"image": image, "mask": GRAY % 3}]

    images, _ = next(iter(Own("scenes", val=None, num_workers=0).train_dataloader()))
    assert np.array_equal(images[0].permute(1, 2, 0), image)
