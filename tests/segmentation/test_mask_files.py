"""Masks as TIFF writers and PNG optimisers save them."""

import io

import numpy as np
import PIL.Image
import pytest
import tifffile

from lightning_data_kit import DataError, SegmentationDataModule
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
