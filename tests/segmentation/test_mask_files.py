"""Masks as TIFF writers and PNG optimizers save them."""

import ast
import io
import re

import numpy as np
import PIL.Image
import pytest
import tifffile

from lightning_data_kit import DataError, SegmentationDataModule
from lightning_data_kit.order.orders import permutation
from lightning_data_kit.segmentation.mask_files import stored_mask
from tests.tars import encoded, pair

IMAGE, MASK = pair(1)


def tiff(array, **options):
    tifffile.imwrite(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize("photometric", ["miniswhite", "minisblack"])
@pytest.mark.parametrize("dtype", ["bool", "uint8", "uint16"])
@pytest.mark.parametrize("compression", [None, "zlib"])
def test_a_tiff_gives_its_stored_values(dtype, photometric, compression):
    values = MASK.astype(dtype)
    assert np.array_equal(stored_mask(tiff(values, photometric=photometric, compression=compression)).values, values)


@pytest.mark.parametrize("dtype", ["int16", "uint32", "float32", "float64"])
def test_a_tiff_of_any_number_type(dtype):
    assert np.array_equal(stored_mask(tiff(MASK.astype(dtype))).values, MASK)


def test_a_band_or_a_page_for_each_class_is_refused():
    with pytest.raises(DataError, match=r"2 bands.*argmax"):
        stored_mask(tiff(np.dstack([MASK, MASK]), photometric="minisblack", planarconfig="contig"))
    pages = [PIL.Image.fromarray(MASK[::4, ::4]), PIL.Image.fromarray(MASK)]
    assert np.array_equal(stored_mask(encoded(MASK, "TIFF", save_all=True, append_images=pages[:1])).values, MASK)
    with pytest.raises(DataError, match="several pages"):
        stored_mask(encoded(MASK, "TIFF", save_all=True, append_images=pages))


def test_a_subclass_that_gives_no_mask_is_told_so():
    class Own(SegmentationDataModule):
        def read(self, data):
            return [{"image": IMAGE, "label": MASK}] * 3

    with pytest.raises(DataError, match="dicts of 'image' and 'mask'"):
        Own("anything", val=None).num_classes  # noqa: B018


def module_of(folder, masks, **options):
    for name, files in (("i", [IMAGE] * len(masks)), ("m", masks)):
        (folder / name).mkdir(exist_ok=True)
        for number, file in enumerate(files):
            (folder / name / f"{number:03d}.png").write_bytes(file if isinstance(file, bytes) else encoded(file))
    defaults = {"val": None, "num_workers": 0, "shuffle": False}
    return SegmentationDataModule(images=folder / "i", masks=folder / "m", **defaults | options)


def masks_of(module):
    return np.concatenate([masks for _, masks in module.train_dataloader()])


def indexed(mask, *colors, **options):
    image = PIL.Image.fromarray(mask).convert("P")
    image.putpalette(np.uint8(colors).tobytes())
    return encoded(image, **options)


BLACK, BLUE, RED, WHITE = (0, 0, 0), (0, 0, 200), (200, 0, 0), (255, 255, 255)
BINARY = (MASK == 1).astype(np.uint8)
RENUMBERED = {
    "swapped": ([indexed(BINARY, BLACK, WHITE), indexed(1 - BINARY, WHITE, BLACK, bits=8)], [BINARY, BINARY]),
    "only those in use": ([indexed(BINARY, BLACK, BLUE), indexed(BINARY, BLACK, RED)], [BINARY, BINARY * 2]),
    "gray, partly optimized": ([MASK, indexed(BINARY, BLACK, (2, 2, 2))], [MASK, BINARY * 2]),
}


@pytest.mark.parametrize("kind", RENUMBERED)
def test_palettes_that_differ_get_a_palette_that_works(tmp_path, kind):
    files, expected = RENUMBERED[kind]
    with pytest.raises(DataError, match="palettes differ") as caught:
        module_of(tmp_path, files, on_error="skip").setup()
    palette = ast.literal_eval(re.search(r"palette=(\[.*\])", str(caught.value))[1])
    assert np.array_equal(masks_of(module_of(tmp_path, files, palette=palette)), expected)


def test_a_palette_that_set_up_did_not_see_is_checked_when_read(tmp_path):
    files = [indexed(BINARY, BLACK, RED)] * 80
    files[int(permutation(80, 0).take(np.array([79]))[0])] = indexed(1 - BINARY, RED, BLACK)
    module = module_of(tmp_path, files, num_classes=2)
    module.setup()
    with pytest.raises(DataError, match="palettes differ"):
        masks_of(module)


def test_class_numbers_may_be_shown_in_other_colors(tmp_path):
    files = [indexed(MASK, BLACK, RED, BLUE, WHITE), indexed(MASK, BLACK, (192, 0, 0), BLUE, WHITE), MASK]
    files.append(indexed(MASK * 0, BLACK))
    assert np.array_equal(masks_of(module_of(tmp_path, files)), [MASK, MASK, MASK, MASK * 0])


@pytest.mark.parametrize("stored", [MASK[::4, ::4], MASK.repeat(3, 0).repeat(3, 1)], ids=["smaller", "larger"])
@pytest.mark.parametrize("dtype", ["uint8", "int32"])
def test_a_mask_at_another_resolution_is_scaled(tmp_path, stored, dtype):
    factor = 1 if dtype == "uint8" else 1000
    file = encoded(stored.astype(dtype) * factor, "npy")
    assert np.array_equal(masks_of(module_of(tmp_path, [file]))[0], MASK.astype(int) * factor)


@pytest.mark.parametrize("stored", [MASK[1:, 1:], MASK[::2], MASK[::2, ::2].T, MASK[:1, :1]])
def test_a_cropped_or_turned_mask_is_refused(tmp_path, stored):
    with pytest.raises(DataError, match="its image is 32x24 but its mask"):
        masks_of(module_of(tmp_path, [stored]))


def test_masks_without_an_image_are_named(tmp_path, summary):
    module = module_of(tmp_path, [MASK] * 3)
    (tmp_path / "i/001.png").unlink()
    module.setup()
    assert re.search(r"2 images with masks; left out 1 masks that pair with no image:\s+001\.png", summary())
