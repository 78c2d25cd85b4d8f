import io

import numpy as np
import PIL.Image
import PIL.ImageOps
import pytest
import simplejpeg

from lightning_data_kit import DataError, read_image
from lightning_data_kit.vision.decoding import decode
from lightning_data_kit.vision.headers import read_header
from lightning_data_kit.vision.transforms.pipeline import ImagePipeline

RAMP = np.dstack(np.broadcast_arrays(np.arange(64)[None] * 4, np.arange(48)[:, None] * 5, 90)).astype(np.uint8)


def encoded(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def distance(first, second):
    assert np.shape(first) == np.shape(second)
    return np.abs(np.asarray(first, int) - np.asarray(second)).mean()


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *(("JPEG", mode) for mode in ("RGB", "L", "CMYK")),
        *(("PNG", mode) for mode in ("RGB", "L", "P", "RGBA", "LA", "1")),
        *(("TIFF", mode) for mode in ("RGB", "L", "P", "RGBA", "CMYK")),
        *(("WEBP", mode) for mode in ("RGB", "RGBA")),
        *(("BMP", mode) for mode in ("RGB", "L", "P")),
    ],
)
def test_every_type_becomes_rgb_by_content(tmp_path, kind, mode):
    picture = PIL.Image.fromarray(RAMP).convert(mode)
    if mode == "RGBA":
        picture.putalpha(100)
    (tmp_path / "misnamed.png").write_bytes(encoded(picture, kind))
    image = read_image(tmp_path / "misnamed.png")
    assert image.dtype == np.uint8
    assert distance(image, picture.convert("RGB")) < 3


@pytest.mark.parametrize("kind", ["PNG", "TIFF"])
def test_sixteen_bits_are_scaled(tmp_path, kind):
    (tmp_path / "a").write_bytes(encoded(PIL.Image.fromarray(RAMP[..., 0].astype(np.uint16) * 257), kind))
    assert distance(read_image(tmp_path / "a"), RAMP[..., [0, 0, 0]]) == 0


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_exif_orientation_is_applied_at_any_size(kind, orientation):
    exif = PIL.Image.Exif()
    exif[0x0112] = orientation
    data = encoded(PIL.Image.fromarray(RAMP), kind, exif=exif)
    expected = PIL.ImageOps.exif_transpose(PIL.Image.open(io.BytesIO(data)))
    assert read_header(io.BytesIO(data))[:2] == expected.size[::-1]
    assert distance(decode(data)[0], expected) < 2
    small, size, *_ = decode(data, lambda size: (size[0] // 4, size[1] // 4))
    assert size == expected.size[::-1]
    assert distance(small, expected.reduce(4)) < 6


@pytest.mark.parametrize("size", [(9, 17), (3, 5), (1, 1), (100, 1), (67, 131)])
@pytest.mark.parametrize("shrink", [2, 3, 8, 20])
def test_any_jpeg_decodes_to_the_wanted_size(size, shrink):
    target = max(size[0] // shrink, 1), max(size[1] // shrink, 1)
    image, *_ = decode(encoded(PIL.Image.new("RGB", size[::-1], (200, 9, 9)), "JPEG"), lambda _: target)
    assert distance(image, np.full((*target, 3), (200, 9, 9))) < 3


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "BMP"])
def test_a_truncated_file_is_never_half_an_image(tmp_path, kind):
    noise = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    data = encoded(PIL.Image.fromarray(noise), kind)
    for length in (0, 20, len(data) * 2 // 3):
        (tmp_path / "cut").write_bytes(data[:length])
        with pytest.raises(DataError, match=r"cut: it is"):
            read_image(tmp_path / "cut")


def test_a_missing_end_mark_and_padding_in_a_jpeg_are_accepted():
    data = encoded(PIL.Image.fromarray(RAMP), "JPEG")
    assert distance(decode(data[:-2])[0], decode(data)[0]) == 0
    assert distance(decode(data[:20] + b"\0\0" + data[20:])[0], decode(data)[0]) < 1


def test_a_huge_image_is_refused_by_its_header():
    data = bytearray(encoded(PIL.Image.fromarray(RAMP), "JPEG"))
    at = data.index(b"\xff\xc0") + 5
    data[at : at + 4] = b"\xf0\x00\xf0\x00"
    with pytest.raises(DataError, match="more than the 178,956,970 pixels"):
        decode(bytes(data))


def test_real_files_match_pillow(real_data):
    paths = [path for path in (real_data / "images").rglob("*") if path.suffix in (".jpg", ".png")]
    assert len(paths) > 160
    for path in paths:
        picture = PIL.ImageOps.exif_transpose(PIL.Image.open(path))
        if picture.mode.startswith("I"):
            picture = PIL.Image.fromarray((np.asarray(picture) >> 8).astype(np.uint8))
        assert distance(read_image(path), np.asarray(picture.convert("RGBA"))[..., :3]) < 1.5, path


@pytest.mark.parametrize("height", [168, 169, 170, 171])
def test_a_reduced_jpeg_is_not_resampled_whatever_its_sides(height):
    noise = np.random.default_rng(0).integers(0, 256, (height, 256, 3), np.uint8)
    data = encoded(PIL.Image.fromarray(noise), "JPEG")
    image, *_ = decode(data, ImagePipeline([], (64, 64), None).working_size)
    assert np.array_equal(image, simplejpeg.decode_jpeg(data, min_width=64)[: round(height / 4)])
