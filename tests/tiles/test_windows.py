"""Where windows lie, what they hold, and which split they belong to."""

import functools
import itertools
import json

import numpy as np
import PIL.Image
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.demos import BoringModel

from lightning_data_kit import (
    Augment,
    DataError,
    DetectionDataModule,
    ResumeError,
    SegmentationDataModule,
    Tiles,
    write_shards,
)
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.tiles.windows import Grid, Window
from tests.helpers import quiet_trainer
from tests.tiles.scenes import (
    BANDS,
    SIZES,
    as_keys,
    classes,
    coordinates,
    detection,
    pixels_seen,
    segmentation,
    write_boxes,
    write_scenes,
    write_tiff,
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_scenes(folder := tmp_path_factory.mktemp("scenes"))
    write_boxes(folder)
    return folder


@given(st.tuples(st.integers(1, 70), st.integers(1, 70)), st.integers(4, 30), st.floats(0, 0.8))
def test_a_grid_owns_each_pixel_once_and_knows_its_overlaps(size, side, overlap):
    region, tiles = Window(3, 5, *size), Tiles(side, overlap)
    grid, owners, covers = Grid(region, tiles.shape, tiles.stride), np.zeros(size), np.zeros(size)
    for number in range(len(grid)):
        assert grid.owned(number) & grid.window(number) & region == grid.owned(number)
        owners[grid.owned(number).within(region)] += 1
        covers[grid.window(number).within(region)] += 1
    assert (owners == 1).all()
    parts = list(grid.overlaps(len(grid) // 2))
    assert sum(part.area for part, _ in parts) == grid.window(0).area
    assert all((covers[part.within(region)] == count).all() for part, count in parts)


@pytest.mark.parametrize("split", ["train", "val"])
def test_a_tile_is_its_window_of_image_and_mask_and_a_small_scene_is_padded(folder, split):
    module = segmentation(folder, val=[2, 3] if split == "val" else None)
    for batch in module.loader(split):
        for row, (scene, place) in enumerate(zip(batch.scene_ids.tolist(), batch.windows.tolist(), strict=True)):
            own, size = Window(*place).within(Window(0, 0, 0, 0)), SIZES[scene]
            real = np.s_[: place[2], : place[3]]
            assert (batch.names[row], tuple(batch.original_sizes[row].tolist())) == (f"{scene}.tif", size)
            assert np.array_equal(batch.images[row].movedim(0, 2)[real] * 4096, coordinates(size, scene)[own])
            assert np.array_equal(batch.masks[row][real], classes(size, scene)[own])
            assert batch.pixel_mask[row].sum() == place[2] * place[3]
            assert (batch.masks[row][~batch.pixel_mask[row]] == 255).all()
            assert not batch.images[row][:, ~batch.pixel_mask[row]].any()


def test_evaluation_owns_each_pixel_once_and_maps_back_to_the_scene(folder):
    module = segmentation(folder, val=[0, 2])
    owned = as_keys(pixels_seen(module.val_dataloader(), "owned_mask"))
    assert len(owned) == len(np.unique(owned)) == 150 * 210 + 40 * 90
    batch = next(iter(module.val_dataloader()))
    (top, left, height, width), mask = batch.windows[6].tolist(), batch.to_original(batch.masks)[6]
    expected = np.full(SIZES[0], 255)
    expected[top : top + height, left : left + width] = classes(SIZES[0])[top : top + height, left : left + width]
    assert top and left and np.array_equal(mask, expected)
    assert torch.equal(batch.within_windows().to_original(batch.masks)[6], batch.masks[6])


def test_per_image_draws_new_windows_each_epoch_and_splits_go_by_scene(folder):
    module = segmentation(folder, Tiles(32, per_image=6))
    loader = module.train_dataloader()
    first, second = ([(n, *w) for b in loader for n, w in zip(b.names, b.windows.tolist(), strict=True)] for _ in "12")
    assert len(first) == 4 * 6 and len(set(first) & set(second)) < 4
    held_out = {name for batch in module.val_dataloader() for name in batch.names}
    assert len(held_out) == 1 and held_out.isdisjoint(name for name, *_ in first)
    untiled = SegmentationDataModule(images=folder / "images", masks=folder / "masks", **BANDS)
    assert held_out == set(next(iter(untiled.val_dataloader())).names)
    assert "train: 24 tiles of 4 scenes" in str(module)


def test_a_single_scene_is_cut_into_blocks_that_stay_held_out(tmp_path):
    write_scenes(tmp_path, [(300, 400)], first=5)
    module = segmentation(tmp_path, Tiles(32, object_share=0.5), test=0.1, normalize=None)
    val, test = (as_keys(pixels_seen(module.loader(split), "owned_mask")) for split in ("val", "test"))
    trained = as_keys(pixels_seen(module.train_dataloader()))
    assert len(val) == pytest.approx(0.2 * 120_000, rel=0.15) and len(np.unique(trained)) > 0.4 * 120_000
    assert not any(np.isin(a, b).any() for a, b in itertools.combinations((val, test, trained), 2))
    counts = np.bincount(
        np.delete(classes((300, 400), 5), [(k >> 20) % 2**20 * 400 + k % 2**20 for k in (*val, *test)])
    )
    assert np.allclose(module.class_frequencies(), counts[:3] / counts[:3].sum())

    state = module.state_dict()
    write_scenes(tmp_path, [(100, 100)])
    later = segmentation(tmp_path, Tiles(100), test=0.1)
    later.load_state_dict(state)
    assert np.array_equal(np.sort(as_keys(pixels_seen(later.val_dataloader(), "owned_mask"))), np.sort(val))
    assert not np.isin(as_keys(pixels_seen(later.train_dataloader())), [*val, *test]).any()
    whole = SegmentationDataModule(images=tmp_path / "images", masks=tmp_path / "masks", val=0.2, test=0.1, **BANDS)
    whole.load_state_dict(state)
    with pytest.raises((ResumeError, DataError)):
        whole.indices("val")


def test_a_scene_too_small_for_blocks_says_what_to_do(tmp_path):
    write_scenes(tmp_path, [(100, 100)])
    with pytest.raises(DataError, match=r"only scene.*val=None"):
        segmentation(tmp_path).setup()
    assert len(segmentation(tmp_path, val=None).indices()) == 4


def test_object_share_finds_what_random_windows_miss(tmp_path):
    mask = np.zeros((600, 700), np.uint8)
    mask[500:506, 130:136] = 1
    write_tiff(tmp_path / "images/0.tif", coordinates(mask.shape))
    write_tiff(tmp_path / "masks/0.tif", mask)
    (tmp_path / "boxes.csv").write_text("filename,label,xmin,ymin,xmax,ymax\n0.tif,a,130,500,136,506\n")
    for share, least, most in ((0, 0, 5), (0.5, 20, 44), (1, 64, 64)):
        arguments = {"tiles": Tiles(48, per_image=64, object_share=share), "val": None, "batch_size": 64}
        masks, boxes = (
            segmentation(tmp_path, **arguments).batch_at(0, 0),
            detection(tmp_path, **arguments).batch_at(0, 0),
        )
        assert least <= masks.masks.flatten(1).any(dim=1).sum() <= most
        assert least <= sum(len(target["boxes"]) for target in boxes.targets) <= most
        assert len(boxes.windows.unique(dim=0)) > 50


def test_training_drops_slivers_and_evaluation_keeps_every_piece(folder):
    table = write_boxes(folder)
    for split, least in (("train", 0.4), ("val", 0)):
        module, owned = detection(folder, Tiles(64, min_visibility=0.4), val=[0]), 0
        for batch in module.loader(split):
            for name, place, target in zip(batch.names, batch.windows, batch.to_original(batch.targets), strict=True):
                boxes, window = table[table.filename == name].iloc[:, 2:].to_numpy(), Window(*place.tolist())
                pieces = boxes.clip(window.box[:2] * 2, window.box[2:] * 2)
                sides, most = pieces[:, 2:] - pieces[:, :2], np.minimum(boxes[:, 2:] - boxes[:, :2], window.size[::-1])
                kept = (sides.min(axis=1) > bool(least)) & (sides.prod(axis=1) >= least * most.prod(axis=1))
                assert np.array_equal(target["boxes"], pieces[kept])
                owned += int(target["owned"].sum()) if split == "val" else 0
    assert owned == 25


def test_instance_masks_keypoints_and_drawn_masks_follow_the_window(tmp_path):
    write_tiff(tmp_path / "images/0.tif", coordinates((150, 210)))
    polygons = [[20, 30, 170, 42.5, 90, 140], [100, 5, 130, 5, 130, 60, 100, 60]]
    objects = [
        {"id": n, "image_id": 7, "category_id": 1, "segmentation": [own], "keypoints": [own[0], own[1], 2]}
        | {"bbox": [min(own[::2]), min(own[1::2]), np.ptp(own[::2]).item(), np.ptp(own[1::2]).item()]}
        for n, own in enumerate(polygons)
    ]
    images, categories = [{"id": 7, "file_name": "0.tif"}], [{"id": 1, "name": "a", "keypoints": ["tip"]}]
    (path := tmp_path / "coco.json").write_text(
        json.dumps({"images": images, "annotations": objects, "categories": categories})
    )
    drawn = functools.partial(SegmentationDataModule, images=tmp_path / "images", masks=path, val=None, **BANDS)
    whole = drawn().batch_at(0, 0).masks[0]
    batch = drawn(tiles=Tiles(64)).batch_at(0, 0)
    for mask, (top, left, _, _) in zip(batch.masks, batch.windows.tolist(), strict=True):
        assert torch.equal(mask, whole[top : top + 64, left : left + 64])
    arguments = {"targets": ["masks", "keypoints"], "tiles": Tiles(64, min_visibility=0), "val": None, **BANDS}
    batch, visible = DetectionDataModule(path, tmp_path / "images", **arguments).batch_at(0, 0), set()
    for target, (top, left, _, _) in zip(batch.targets, batch.windows.tolist(), strict=True):
        assert (target["masks"].any(dim=0) != whole[top : top + 64, left : left + 64]).sum() <= 40
        visible |= {(x + left, y + top) for x, y, shown in target["keypoints"][:, 0].tolist() if shown}
    assert visible and visible <= {(20, 30), (100, 5)}


def test_declared_fields_in_shards_follow_the_window(tmp_path):
    image, depth = coordinates((90, 140)), np.random.default_rng(0).random((90, 140), np.float32)
    sharp = image.repeat(2, axis=0).repeat(2, axis=1)
    members = {"image.tif": image, "mask.tif": classes((90, 140)), "depth.tif": depth, "after.tif": image + 1}
    for name, values in (members | {"sharp.tif": sharp}).items():
        write_tiff(tmp_path / name, values)
    sample = {name: (tmp_path / name).read_bytes() for name in (*members, "sharp.tif")}
    write_shards([{"__key__": "a", "height.npy": depth, **sample}], tmp_path / "shards")
    fields = {"depth": "dense", "height": "dense", "after": "image", "sharp": "image"}
    batch = SegmentationDataModule(
        tmp_path / "shards", tiles=Tiles((96, 48)), fields=fields, val=None, **BANDS
    ).batch_at(0, 0)
    for row, (_, left, _, _) in enumerate(batch.windows.tolist()):
        for name in ("depth", "height"):
            assert np.array_equal(batch.extras[name][row, 0, :90], depth[:, left : left + 48])
            assert not batch.extras[f"{name}_valid"][row, 0, 90:].any()
        assert torch.allclose(batch.extras["after"][row, :, :90], batch.images[row, :, :90] + 1 / 4096)
        assert torch.allclose(batch.extras["sharp"][row, :, :180:2, ::2], batch.images[row, :, :90])


def test_a_subclass_may_return_scenes_as_arrays():
    class Own(SegmentationDataModule):
        def read(self, data):
            return [{"image": coordinates(size, n), "mask": classes(size, n)} for n, size in enumerate(SIZES)]

    module = Own("memory", tiles=Tiles(64, object_share=0.5), val=[2], **BANDS)
    assert len(np.unique(as_keys(pixels_seen(module.val_dataloader(), "owned_mask")))) == 40 * 90
    batch = module.batch_at(0, 0)
    scene, (top, left, _, _) = int(batch.scene_ids[0]), batch.windows[0].tolist()
    assert np.array_equal(batch.masks[0], classes(SIZES[scene], scene)[top : top + 64, left : left + 64])


@pytest.mark.parametrize("ranks", [(), pytest.param((2, 3), marks=pytest.mark.slow)])
def test_the_contract_holds(folder, tmp_path, ranks):
    write_scenes(tmp_path, [(130, 200)])
    tiles = Tiles(64, per_image=14, object_share=0.5)
    single = functools.partial(segmentation, tmp_path, tiles, train_transforms=Augment(hflip=0.5, rotate=10))
    check_datamodule(functools.partial(single, val=0.5, predict=folder / "images/4.tif"), world_sizes=ranks)
    mixed = {"train_transforms": Augment(mosaic=0.5), "image_size": 64}
    check_datamodule(functools.partial(detection, folder, Tiles(64, per_image=4), val=[4], **mixed), world_sizes=())


def test_samplers_weigh_windows_by_their_scenes(folder):
    for arguments in ({"sampler": "balanced"}, {"sampler": "repeat_factor"}, {"aspect_grouping": True}):
        assert len(detection(folder, Tiles(64, per_image=3), **arguments).batch_at(0, 0).ids) >= 12


class Idle(BoringModel):
    def training_step(self, batch):
        return self.layer.weight.sum()

    def validation_step(self, batch):
        return None


@pytest.mark.parametrize(
    "written",
    ["{size: 64, per_image: 3}", "{class_path: lightning_data_kit.Tiles, init_args: {size: 64, per_image: 3}}"],
)
def test_tiles_come_from_yaml_and_travel_in_checkpoints(folder, tmp_path, monkeypatch, written):
    monkeypatch.setattr("sys.argv", ["train"])
    data = f"images: {folder}/images, masks: {folder}/masks, channels: all, value_range: [0, 4096], batch_size: 4"
    (tmp_path / "run.yaml").write_text(f"data: {{{data}, num_workers: 0, tiles: {written}}}")
    cli = LightningCLI(Idle, SegmentationDataModule, run=False, args=["--config", str(tmp_path / "run.yaml")])
    for module in (cli.datamodule, segmentation(folder, Tiles(64, per_image=3), batch_size=4)):
        trainer = quiet_trainer(max_steps=1)
        trainer.fit(Idle(), datamodule=module)
        trainer.save_checkpoint(path := tmp_path / "last.ckpt")
        again = SegmentationDataModule.load_from_checkpoint(path, weights_only=True)
        assert torch.equal(next(iter(again.train_dataloader())).windows, module.batch_at(0, 1).windows)
    other = SegmentationDataModule.load_from_checkpoint(path, tiles=Tiles(32, per_image=3))
    with pytest.raises(ResumeError, match="tiles"):
        next(iter(other.train_dataloader()))


@pytest.mark.parametrize(
    "make", [lambda: Tiles(0), lambda: Tiles(512, 64), lambda: Tiles(512, 1), lambda: Tiles(512, per_image=0)]
)
def test_wrong_settings_are_refused(make):
    with pytest.raises(DataError):
        make()
    with pytest.raises(DataError, match=r"Tiles\(512\)"):
        SegmentationDataModule("shards", tiles=512)


def test_check_counts_each_pixel_and_box_once_and_preview_draws(folder):
    masks, boxes = segmentation(folder, Tiles(64, per_image=1)), detection(folder, Tiles(64, per_image=1))
    expected = sum(np.bincount(classes(size, scene).ravel())[:3] for scene, size in enumerate(SIZES))
    assert np.array_equal(np.sum(list(masks.check().classes.counts.values()), axis=0), expected)
    assert np.sum(list(boxes.check().classes.counts.values())) == 5 * 25
    assert masks.preview().width > 64 and boxes.preview("val").width > 64


def test_check_finds_a_copied_scene_and_a_bad_block_but_no_leak_in_plain_tiles(tmp_path):
    for name, seed in zip("abc", (0, 1, 0), strict=True):
        image = np.zeros((128, 192, 3), np.uint8)
        image[:64, :64] = np.random.default_rng(seed).integers(0, 255, (8, 8, 3)).repeat(8, axis=0).repeat(8, axis=1)
        (tmp_path / "images").mkdir(exist_ok=True)
        PIL.Image.fromarray(image).save(tmp_path / f"images/{name}.png")
        mask = np.zeros((128, 192), np.uint8)
        mask[127, 191] = 9 * (name == "b")
        write_tiff(tmp_path / f"masks/{name}.tif", mask)
    report = segmentation(tmp_path, Tiles(64, 0), val=[1, 2], num_classes=2, channels=None, value_range=None).check()
    found = {finding.kind: finding for finding in report.findings}
    assert found["leak"].count == found["unreadable"].count == 1
    assert "b.png [64:128, 128:192]" in found["unreadable"].places[0].text
