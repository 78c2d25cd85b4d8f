"""Windows of a TIFF equal slices of its array in every layout, and cost only their own blocks."""

import io

import numpy as np
import pytest
import tifffile

from lightning_data_kit import DataError
from lightning_data_kit.vision.tiff_reader import TiffReader

VALUES = np.random.default_rng(0).integers(0, 250, (70, 90, 5))
LAYOUTS = {
    "interleaved": (VALUES, {"planarconfig": "contig"}),
    "planar": (VALUES.transpose(2, 0, 1), {"planarconfig": "separate"}),
    "pages": (VALUES.transpose(2, 0, 1), {}),
    "a page for each row": (VALUES, {}),
}
BLOCKS = {"one strip": {}, "strips": {"rowsperstrip": 16}, "tiles": {"tile": (32, 48), "bigtiff": True}}


def written(array, **options):
    file = io.BytesIO()
    tifffile.imwrite(file, array, **{"photometric": "minisblack", **options})
    return file.getvalue()


def ranges_of(data, calls):
    def read_ranges(ranges):
        calls.append(ranges)
        return [data[start:stop] for start, stop in ranges]

    return read_ranges


@pytest.mark.parametrize("compression", [None, "lzw", "zlib", "zstd"])
@pytest.mark.parametrize(
    ("layout", "blocks"), [(a, b) for a in LAYOUTS for b in BLOCKS if (a, b) != ("a page for each row", "tiles")]
)
def test_any_window_of_any_layout(layout, blocks, compression):
    rng, (array, options) = np.random.default_rng(1), LAYOUTS[layout]
    options = {**options, **BLOCKS[blocks], "compression": compression, "predictor": bool(compression)}
    for dtype, order in ("u1", "<"), ("u2", ">"), ("i2", "<"), ("f4", "<"), ("f4", ">"):
        data = written(array.astype(dtype), byteorder=order, **options)
        reader = TiffReader(io.BytesIO(data))
        assert (reader.size, reader.bands, reader.dtype) == ((70, 90), 5, dtype)
        assert np.array_equal(reader.read_all(data), VALUES)
        top, left = rng.integers(-10, 65, 2).tolist()
        expected = np.pad(VALUES, ((10, 50), (10, 50), (0, 0)))[top + 10 : top + 50, left + 10 : left + 50, [4, 0, 4]]
        assert np.array_equal(reader.read(ranges_of(data, []), (top, left, 40, 40), [4, 0, 4]), expected)


def test_only_the_blocks_of_a_window_are_fetched_and_neighbors_together():
    data, calls = written(np.zeros((3, 1024, 1024), "u2"), tile=(64, 64), planarconfig="separate"), []
    TiffReader(io.BytesIO(data)).read(ranges_of(data, calls), (100, 100, 64, 64), [1])
    assert [[stop - start for start, stop in ranges] for ranges in calls] == [[64 * 64 * 2] * 2] * 2


def test_one_uncompressed_strip_is_read_in_parts():
    data, calls = written(np.zeros((4096, 2048), "u1")), []
    TiffReader(io.BytesIO(data)).read(ranges_of(data, calls), (2048, 0, 8, 8))
    assert sum(stop - start for ranges in calls for start, stop in ranges) <= len(data) / 8


def test_georeferencing_and_no_data_are_kept_without_a_warning(caplog):
    tags = [(33550, 12, 3, (10.0, 10.0, 0.0), True), (34737, 2, None, "WGS 84|", True)]
    data = written(np.zeros((8, 8), "f4"), extratags=[*tags, (42113, 2, None, "-3.4028234663852886e+38", True)])
    reader = TiffReader(io.BytesIO(data))
    assert reader.nodata == np.finfo("f4").min and not caplog.records
    again = TiffReader(io.BytesIO(written(np.zeros((8, 8), "u1"), extratags=reader.geotags)))
    assert [tag[3] for tag in again.geotags] == [tag[3] for tag in tags]


@pytest.mark.parametrize("compression", [None, "lzw", "zlib"])
def test_a_cut_file_is_refused(compression):
    data = written(VALUES.astype("u2"), planarconfig="contig", compression=compression)[:-50]
    with pytest.raises(DataError, match="cut short"):
        TiffReader(io.BytesIO(data)).read_all(data)
