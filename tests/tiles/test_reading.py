"""How little of a scene is read, decoded and held."""

import shutil
import tracemalloc

import numpy as np
import PIL.Image
import pytest
import tifffile
import torch

from lightning_data_kit import DataError, DetectionDataModule, SegmentationDataModule, Tiles, read_image, write_shards
from lightning_data_kit.vision import decoding, headers
from lightning_data_kit.vision.tiff_reader import TiffReader
from tests.servers import http_server
from tests.tiles.scenes import (
    BANDS,
    SIZES,
    classes,
    coordinates,
    detection,
    segmentation,
    write_scenes,
    write_sparse,
    write_tiff,
)

RGB = {"channels": None, "value_range": None}


def counting(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


def assert_windows_of(batch, image, mask, white):
    for row, (top, left, height, width) in enumerate(batch.windows.tolist()):
        own = np.s_[top : top + height, left : left + width]
        assert np.array_equal((batch.images[row].movedim(0, 2) * white).round(), image[own])
        assert np.array_equal(batch.masks[row], mask[own])


@pytest.mark.parametrize("cache", ["auto", False, "folder"])
@pytest.mark.parametrize(
    "layout",
    [
        {},
        {"tile": (48, 304)},
        {"tile": None, "rowsperstrip": 3},
        {"tile": None, "compression": None},
        {"planarconfig": "separate"},
    ],
)
def test_any_layout_gives_the_same_windows_with_any_cache(tmp_path, layout, cache):
    image, mask = coordinates((300, 2100)), classes((300, 2100))
    write_tiff(tmp_path / "images/0.tif", image.transpose(2, 0, 1) if "planarconfig" in layout else image, **layout)
    write_tiff(tmp_path / "masks/0.tif", mask, **{} if "planarconfig" in layout else layout)
    loader = segmentation(tmp_path, Tiles(100, per_image=6), val=None, cache=cache, channels=[3, 0]).train_dataloader()
    for batch in (*loader, *loader):
        assert_windows_of(batch, image[..., [3, 0]], mask, 4096)


def test_each_block_is_decoded_once_and_only_when_it_is_needed(tmp_path, monkeypatch):
    write_tiff(tmp_path / "images/0.tif", coordinates((1024, 1024)), tile=(256, 256))
    (tmp_path / "boxes.csv").write_text("filename,label,xmin,ymin,xmax,ymax\n0.tif,a,1,1,9,9\n")
    calls = counting(monkeypatch, TiffReader, "decode")
    loader = detection(tmp_path, Tiles(64, per_image=1), val=None).train_dataloader()
    list(loader)
    assert len(calls) <= 8
    for _ in range(60):
        list(loader)
    assert 12 < len(calls) == len({block for _, block, _ in calls})


def test_a_format_without_blocks_is_decoded_once_for_all_workers(tmp_path, monkeypatch):
    image, mask = np.random.default_rng(0).integers(0, 255, (300, 520, 3), np.uint8), classes((300, 520))
    for name, values in (("images", image), ("masks", mask)):
        (tmp_path / name).mkdir()
        for scene in "ab":
            PIL.Image.fromarray(values).save(tmp_path / f"{name}/{scene}.png")
    original = decoding.decode_png

    def noted(*arguments):
        with (tmp_path / "decodes").open("a") as file:
            file.write("x")
        return original(*arguments)

    monkeypatch.setattr(decoding, "decode_png", noted)
    module = segmentation(tmp_path, Tiles(128), val=None, batch_size=4, num_workers=2, normalize=None, **RGB)
    for batch in module.train_dataloader():
        assert_windows_of(batch, image, mask, 255)
    module.teardown()
    assert (tmp_path / "decodes").read_text() == "xx"


@pytest.mark.parametrize("store", ["folders", "shards", "box shards"])
def test_a_server_is_asked_only_for_the_blocks_of_a_window(tmp_path, store):
    size = 2304, 2304
    image, mask = np.random.default_rng(0).integers(0, 4096, (*size, 2), np.uint16), classes(size)
    write_tiff(tmp_path / "images/0.tif", image, tile=(256, 256), compression=None)
    write_tiff(tmp_path / "masks/0.tif", mask, tile=(256, 256))
    members = {"mask.tif": (tmp_path / "masks/0.tif").read_bytes()}
    if store == "box shards":
        members = {"json": {"boxes": [[1, 1, 9, 9]], "labels": ["a"]}}
    (shard,) = write_shards(
        [{"__key__": "0", "image.tif": (tmp_path / "images/0.tif").read_bytes(), **members}], tmp_path / "shards"
    )
    with http_server(tmp_path) as server:
        arguments = {"tiles": Tiles(200, per_image=2), "cache": False, **BANDS}
        url = f"{server.url}/shards/{str(shard).rpartition('/')[2]}"
        if store == "folders":
            module = segmentation(server.url, **arguments)
        elif store == "shards":
            module = SegmentationDataModule(url, **arguments)
        else:
            module = DetectionDataModule(url, box_format="xyxy", **arguments)
            module.setup()  # which looks into the tar to tell shards from a packed folder
            server.served.clear()
        batch = module.batch_at(0, 0)
        module.state_dict()
        if store != "box shards":
            assert module.num_classes == 3
            assert_windows_of(batch, image, mask, 4096)
    assert sum(length for _, length in server.served) < image.nbytes / 4


@pytest.mark.parametrize("packing", ["tar", "gztar", "zip", "shard"])
def test_archives_and_compressed_shards_give_the_same_windows(tmp_path, packing):
    write_tiff(tmp_path / "images/0.img.tif", image := coordinates((200, 200)))
    write_tiff(tmp_path / "images/0.mask.tif", mask := classes((200, 200)))
    packed = shutil.make_archive(tmp_path / "all", "gztar" if packing == "shard" else packing, tmp_path / "images")
    folders = {"images": packed, "masks": packed, "image_suffix": ".img", "mask_suffix": ".mask"}
    data = {"shards": packed} if packing == "shard" else folders
    module = SegmentationDataModule(**data, tiles=Tiles(64), val=None, **BANDS)
    assert_windows_of(module.batch_at(0, 0), image, mask, 4096)


def test_a_server_without_ranges_gives_the_same_windows(tmp_path):
    write_tiff(tmp_path / "images/0.tif", image := coordinates((200, 200)))
    write_tiff(tmp_path / "masks/0.tif", mask := classes((200, 200)))
    with http_server(tmp_path, ranges=False) as server:
        assert_windows_of(segmentation(server.url, val=None).batch_at(0, 0), image, mask, 4096)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "claims", "message"),
    [
        ({}, {"ImageWidth": 10**6, "ImageLength": 10**6}, "damaged"),
        ({}, {"ImageWidth": 4 * 10**9}, "damaged"),
        ({}, {"TileWidth": 1 << 20, "TileLength": 1 << 20}, "each of its tiles"),
        ({"tile": None}, dict.fromkeys(["ImageWidth", "ImageLength", "RowsPerStrip"], 10**9), "a scene may have"),
    ],
)
def test_a_header_that_claims_a_huge_size_is_refused_in_little_memory(tmp_path, layout, claims, message):
    write_tiff(tmp_path / "images/0.tif", coordinates((100, 100)), **layout)
    write_tiff(tmp_path / "masks/0.tif", classes((100, 100)))
    with tifffile.TiffFile(tmp_path / "images/0.tif", mode="r+b") as tiff:
        for name, value in claims.items():
            tiff.pages[0].tags[name].overwrite(value, dtype=4)
    with pytest.raises(DataError, match=rf"0\.tif.*{message}"):
        list(segmentation(tmp_path, val=None).train_dataloader())


@pytest.mark.parametrize("task", [{"task": "regression"}, {"task": "multilabel", "num_classes": 2}])
@pytest.mark.slow
def test_float_masks_have_the_limit_of_images(tmp_path, task):
    write_tiff(tmp_path / "images/0.tif", coordinates((100, 100)))
    write_sparse(tmp_path / "masks/0.tif", 70_000, {})
    with pytest.raises(DataError, match="70,000 x 70,000"):
        list(segmentation(tmp_path, val=None, **task).train_dataloader())


@pytest.mark.slow
def test_a_scene_of_50_000_pixels_sets_up_and_trains_in_little_memory(tmp_path):
    write_sparse(tmp_path / "images/0.tif", 50_000, {(3, 4): 90, (90, 95): 200}, bands=3)
    write_sparse(tmp_path / "masks/0.tif", 50_000, {(3, 4): 1, (90, 95): 2})
    tracemalloc.start()
    module = segmentation(tmp_path, Tiles(512, per_image=8, object_share=1), batch_size=4, **RGB)
    assert module.num_classes == 3
    batches = [*module.train_dataloader(), next(iter(module.val_dataloader()))]
    module.state_dict()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 300 << 20
    assert batches[0].masks.flatten(1).any(dim=1).all()
    assert torch.equal(batches[0].masks > 0, batches[0].images[:, 0] > 0)
    with pytest.raises(DataError, match="within_windows"):
        batches[0].to_original(batches[0].masks)


def test_a_scene_too_large_without_tiles_names_the_argument(tmp_path):
    write_sparse(tmp_path / "images/0.tif", 15_360, {(0, 0): 1}, bands=3)
    write_sparse(tmp_path / "masks/0.tif", 15_360, {(0, 0): 1})
    (tmp_path / "boxes.csv").write_text("filename,label,xmin,ymin,xmax,ymax\n0.tif,a,1,1,9,9\n")
    with pytest.raises(DataError, match=r"15,360 x 15,360.*tiles=Tiles\(512\)"):
        DetectionDataModule(tmp_path / "boxes.csv", tmp_path / "images", val=None).setup()
    with pytest.raises(DataError, match=r"15,360 x 15,360.*tiles=Tiles\(512\)"):
        SegmentationDataModule(images=tmp_path / "images", masks=tmp_path / "masks", val=None).setup()


def test_a_png_over_the_limit_for_images_is_read_as_a_scene(tmp_path, monkeypatch):
    monkeypatch.setattr(headers, "MOST_PIXELS", 1000)
    monkeypatch.setattr(PIL.Image, "MAX_IMAGE_PIXELS", 500)
    image, mask = np.random.default_rng(0).integers(0, 255, (90, 90, 3), np.uint8), classes((90, 90)) == 1
    for name, values in (("images", image), ("masks", mask)):
        (tmp_path / name).mkdir()
        PIL.Image.fromarray(values).save(tmp_path / f"{name}/0.png")
    module = segmentation(tmp_path, val=None, **RGB)
    assert_windows_of(module.batch_at(0, 0), image, mask, 255)
    assert module.num_classes == 2


def test_questions_about_pixels_go_by_the_scene_and_not_by_a_dark_window(tmp_path):
    image = np.random.default_rng(0).integers(0, 65535, (128, 640, 3), np.uint16)
    image[:, :256] //= 64
    write_tiff(tmp_path / "images/0.tif", image, photometric="rgb")
    write_tiff(tmp_path / "masks/0.tif", mask := classes((128, 640)))
    assert_windows_of(segmentation(tmp_path, val=None, **RGB).batch_at(0, 0), image, mask, 65535)
    write_tiff(tmp_path / "images/0.tif", image // 16, photometric="rgb")
    with pytest.raises(DataError, match=r"value_range=\(0, 4095\)"):
        segmentation(tmp_path, val=None, **RGB).setup()


def test_no_data_is_ignored_and_normalize_is_fitted_to_the_trained_blocks(tmp_path):
    image = np.full((256, 256, 2), 1024, np.uint16)
    image[:20] = 9999
    write_tiff(tmp_path / "images/0.tif", image, extratags=[(42113, "s", 0, "9999", True)])
    write_tiff(tmp_path / "masks/0.tif", np.ones((256, 256), np.uint8))
    for batch in segmentation(tmp_path, Tiles(32)).val_dataloader():
        for top, left, height, width in batch.windows.tolist():
            image[max(top, 20) : top + height, left : left + width] = 4000
    write_tiff(tmp_path / "images/0.tif", image, extratags=[(42113, "s", 0, "9999", True)])
    module = segmentation(tmp_path, Tiles(32), normalize="fit", batch_size=128)
    assert module.normalization.mean == (0.25, 0.25)
    batch = module.batch_at(0, 0)
    assert torch.equal((batch.masks == 255).sum(dim=(1, 2)), (20 - batch.windows[:, 0]).clamp(0) * 32)


def test_normalize_counts_each_training_pixel_once_however_windows_are_drawn(tmp_path):
    write_scenes(tmp_path)
    pixels = np.concatenate([coordinates(SIZES[scene], scene).reshape(-1, 4) for scene in (0, 2, 3, 4)]) / 4096
    fitted = segmentation(tmp_path, Tiles(64, per_image=1), val=[1], normalize="fit").normalization
    assert np.allclose([fitted.mean, fitted.std], [pixels.mean(axis=0), pixels.std(axis=0)], atol=1e-6)


def test_a_window_without_data_is_drawn_again(tmp_path):
    image = coordinates((300, 300))
    image[:120] = 9999
    write_tiff(tmp_path / "images/0.tif", image, extratags=[(42113, "s", 0, "9999", True)])
    write_tiff(tmp_path / "masks/0.tif", classes((300, 300)))
    (batch,) = segmentation(tmp_path, Tiles(32, per_image=64), val=None, batch_size=64).train_dataloader()
    assert batch.pixel_mask.flatten(1).any(dim=1).all()
    assert torch.equal(batch.pixel_mask[:, :, 0].sum(dim=1), (batch.windows[:, 0] - 88).clamp(max=32))


def test_named_sets_are_tiled_and_never_change_what_is_fitted(tmp_path):
    write_scenes(tmp_path, [(300, 300)])
    write_scenes(tmp_path / "b", [(100, 140)], first=1)
    sets = {"b": {name: str(tmp_path / "b" / name) for name in ("images", "masks")}}
    module = segmentation(tmp_path, val_sets=sets, test=0.3, normalize="fit")
    batches = list(module.val_dataloader()["b"])
    assert sum(batch.owned_mask.sum() for batch in batches) == 100 * 140
    assert batches[0].normalization == segmentation(tmp_path, val=None, test=0.3, normalize="fit").normalization
    module.setup("test")


def test_palette_color_and_black_and_white_masks_are_read_by_windows(tmp_path):
    write_tiff(tmp_path / "images/0.tif", image := coordinates((100, 100)))
    mask, palette = classes((100, 100)) % 255, np.array([(0, 0, 0), (200, 0, 0), (0, 90, 9)], np.uint8)
    colors = np.pad(palette.T.astype(np.uint16) * 257, [(0, 0), (0, 253)])
    for values, layout, arguments, expected in (
        (mask, {"photometric": "palette", "colormap": colors}, {}, mask),
        (palette[mask], {"photometric": "rgb"}, {"palette": palette.tolist()}, mask),
        ((mask == 1) * np.uint8(255), {}, {"num_classes": 2}, mask == 1),
    ):
        write_tiff(tmp_path / "masks/0.tif", values, **layout)
        assert_windows_of(segmentation(tmp_path, val=None, **arguments).batch_at(0, 0), image, expected, 4096)


@pytest.mark.parametrize(
    "layout",
    [{"compression": "jpeg"}, {"extratags": [(274, "H", 1, 6, True)]}, {"extrasamples": [2]}, {"extrasamples": [1]}],
)
def test_a_jpeg_rotated_or_transparent_tiff_gives_the_pixels_of_its_whole_image(tmp_path, layout):
    image = np.random.default_rng(0).integers(0, 255, (128, 128, 3), np.uint8)
    if "extrasamples" in layout:
        image = np.dstack([image, np.full((128, 128), 255, np.uint8)])
        image[:100, :100] = 0
        image[100:110] //= 2
    write_tiff(tmp_path / "images/0.tif", image, photometric="rgb", **layout)
    write_tiff(tmp_path / "masks/0.tif", mask := classes((128, 128)))
    batch = segmentation(tmp_path, Tiles(48), val=None, **RGB).batch_at(0, 0)
    assert_windows_of(batch, read_image(tmp_path / "images/0.tif"), mask, 255)


def test_a_damaged_or_replaced_scene_is_named(tmp_path):
    write_tiff(tmp_path / "images/0.tif", coordinates((200, 200)))
    write_tiff(tmp_path / "masks/0.tif", classes((200, 200)))
    loader = segmentation(tmp_path, val=None, cache=False).train_dataloader()
    list(loader)
    write_tiff(tmp_path / "images/0.tif", coordinates((200, 200), 1))
    with pytest.raises(DataError, match=r"0\.tif.*replaced"):
        list(loader)
    (tmp_path / "images/0.tif").write_bytes(b"II*\0" + bytes(20))
    with pytest.raises(DataError, match=r"0\.tif.*damaged"):
        segmentation(tmp_path).setup()
