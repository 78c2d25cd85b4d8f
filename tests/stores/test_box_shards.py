import functools
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import PIL.Image
import pytest
import torch
import webdataset as wds

from lightning_data_kit import (
    Augment,
    DataError,
    DetectionDataModule,
    SegmentationDataModule,
    Tiles,
    write_shards,
)
from lightning_data_kit.annotations.contents import Request
from lightning_data_kit.annotations.finding import read_annotations
from lightning_data_kit.annotations.reading import Reader
from lightning_data_kit.annotations.stored import read_store
from lightning_data_kit.cli import main
from lightning_data_kit.storage.cache import Cache
from lightning_data_kit.testing import check_datamodule
from lightning_data_kit.vision.rasterizing import rasterize
from lightning_data_kit.vision.stores import StoreRequest, open_store
from tests.servers import http_server
from tests.stores.comparing import detection, objects_of
from tests.tars import encoded, write_tar

TARGETS = ["masks", "keypoints", "rotated_boxes"]


def sharded(annotations, *options):
    out = annotations.parent.parent / "shards"
    assert main(["shard", str(annotations), str(out), "--samples-per-shard", "5", *options]) == 0
    return out


def with_shapes(data, targets=TARGETS):
    reader = Reader({}, None, "ignore", True, "raise", (), targets)
    if store := open_store(StoreRequest(data, "train", {"image": None}, needs_catalog=True)):
        return read_store(store, reader, True, Cache())
    return reader.labeled(read_annotations(data, Request(targets=targets)), None, True, None)


@pytest.mark.parametrize(
    "arguments",
    [
        {"train_transforms": Augment(hflip=0.5, mosaic=0.5)},
        {"stratify": True, "sampler": "repeat_factor"},
        {"aspect_grouping": True, "image_size": None, "label_map": {"dog": "pet", "cat": None}},
    ],
)
def test_batches_equal_those_of_the_folder(coco, arguments):
    modules = [detection(it, val=0.3, batch_size=4, **arguments) for it in (coco, sharded(coco, "--no-shuffle"))]
    assert len({(*module.classes, *module.category_ids) for module in modules}) == 1
    for split in ("train", "val"):
        for folder, shards in zip(*(module.loader(split) for module in modules), strict=True):
            torch.testing.assert_close(tuple(shards), tuple(folder), rtol=0, atol=0)
            assert (list(shards.names), shards.image_ids) == (list(folder.names), folder.image_ids)


@pytest.mark.parametrize("arguments", [{}, {"task": "multilabel"}, {"tiles": Tiles(32), "image_size": None}])
def test_segmentation_draws_the_masks_of_the_folder(coco, arguments):
    arguments = {
        "val": 0.3,
        "batch_size": 4,
        "image_size": 64,
        "num_workers": 0,
        "seed": 0,
        "shuffle": False,
        **arguments,
    }
    folder = SegmentationDataModule(images=coco.parent, masks=coco, **arguments)
    shards = SegmentationDataModule(sharded(coco, "--no-shuffle"), **arguments)
    assert shards.classes == folder.classes
    for split in ("train", "val"):
        for ours, theirs in zip(shards.loader(split), folder.loader(split), strict=True):
            torch.testing.assert_close(tuple(ours), tuple(theirs), rtol=0, atol=0)
            assert list(ours.names) == list(theirs.names)
    assert any(batch.masks.any() for batch in shards.loader("train"))


def test_shapes_are_kept_exactly_and_webdataset_reads_the_shards(coco):
    out = sharded(coco, "--no-shuffle")
    ours, theirs = with_shapes(out).shapes, with_shapes(coco).shapes
    assert (ours.keypoint_names, ours.keypoint_flip) == (("left_eye", "right_eye"), (1, 0))
    assert len(ours.masks.runs.values)
    for own, other in zip(ours.values(), theirs.values(), strict=True):
        np.testing.assert_array_equal(own, other)
    samples = list(wds.WebDataset(list(map(str, sorted(out.glob("*.tar")))), shardshuffle=False).decode())
    assert [sample["json"]["image_id"] for sample in samples] == list(range(100, 142, 3))


def test_angles_and_columns_of_a_table_are_kept(coco):
    names = sorted(path.name for path in coco.parent.glob("*.png"))
    table = {"filename": names, "cx": 24, "cy": 30, "w": 20, "h": 8, "angle_deg": 30, "site": ["a", "b"] * 7}
    pd.DataFrame(table | {"label": "ship"}).to_csv(path := coco.with_name("boxes.csv"), index=False)
    out = sharded(path, "--columns", '{"degrees_cw": "angle_deg"}')
    np.testing.assert_array_equal(with_shapes(out, ["rotated_boxes"]).shapes.rotated_boxes, [[24, 30, 20, 8, -30]] * 14)
    batch = next(iter(detection(out, val=0.5, group_by="site").val_dataloader()))
    assert len({names.index(name) % 2 for name in batch.names}) == 1


def test_max_side_scales_everything_and_predictions_map_to_the_original(coco):
    out = sharded(coco, "--no-shuffle", "--max-side", "40")
    source, full = with_shapes(out), with_shapes(coco)
    assert source.sizes.max() == 40
    for index in range(len(source)):
        image = source[index]["image"]
        drawn = rasterize(source.shapes_of(index).masks, image.shape[:2]).any(axis=0)
        np.testing.assert_array_equal(drawn, image.min(axis=2) > 200)
    np.testing.assert_allclose(source.shapes.keypoints[:, 0, :2], (full.shapes.keypoints[:, 0, :2] + 0.5) / 2 - 0.5)
    np.testing.assert_allclose(source.shapes.rotated_boxes[:, :4], full.shapes.rotated_boxes[:, :4] / 2)
    assert objects_of(detection(out, val=out), "val") == objects_of(detection(coco))


@pytest.mark.parametrize("options", [(), ("--max-side", "40"), ("--no-exif",), ("--no-exif", "--max-side", "40")])
def test_boxes_stay_on_their_objects_in_turned_photos(tmp_path, options):
    pixels, exif = np.zeros((48, 80, 3), np.uint8), PIL.Image.Exif()
    pixels[8:24, 16:48], exif[0x0112] = 255, 6
    (tmp_path / "set").mkdir()
    (tmp_path / "set/a.jpg").write_bytes(encoded(pixels, "JPEG", exif=exif))
    box = "16,8,48,24" if "--no-exif" in options else "24,16,40,48"
    (tmp_path / "set/boxes.csv").write_text(f"filename,xmin,ymin,xmax,ymax\na.jpg,{box}\n")
    images, targets = detection(sharded(tmp_path / "set/boxes.csv", *options), image_size=None).batch_at(0, 0)
    rows, columns = torch.nonzero(images[0, 0] > 0.5).T
    assert targets[0]["boxes"].tolist() == [[columns.min(), rows.min(), columns.max() + 1, rows.max() + 1]]


def test_max_side_keeps_the_classes_of_masks(tmp_path):
    mask = PIL.Image.fromarray(np.kron([[0, 1], [2, 7]], np.ones((20, 30))).astype(np.uint8))
    mask.putpalette(bytes(range(24)))
    for folder, picture in (("images", mask.convert("RGB")), ("masks", mask)):
        (tmp_path / folder).mkdir()
        picture.save(tmp_path / folder / "a.png")
    assert main(["shard", *(str(tmp_path / name) for name in ("images", "masks", "out")), "--max-side", "30"]) == 0
    sample = next(iter(SegmentationDataModule(tmp_path / "out", val=None).datapipe()))
    np.testing.assert_array_equal(sample["mask"], np.kron([[0, 1], [2, 7]], np.ones((10, 15))))


def test_a_start_reads_only_summaries_and_an_epoch_is_a_read_for_each_shard(coco):
    out = sharded(coco)
    expected = objects_of(detection(out))
    with http_server(out) as server:
        module = detection(f"{server.url}/shard-{{000000..000002}}.tar", cache=False)
        assert module.classes == ["__background__", "dog", "cat", "owl"]
        assert sum(size for name, size in server.served if name.endswith(".tar")) < 8192
        server.served.clear()
        assert objects_of(module) == expected
        assert len(server.served) == 1 + 3  # one image shows what kind of pixels they have


def test_an_edited_shard_never_gives_the_boxes_of_its_old_summary(coco):
    out = sharded(coco, "--no-shuffle")
    before, path = objects_of(detection(out)), out / "shard-000000.tar"
    with tarfile.open(path) as tar:
        members = [(member, tar.extractfile(member).read()) for member in tar]
    with tarfile.open(path, "w") as tar:
        for member, data in members:
            if member.name == "v1_00.json":
                data, member.mtime = data.replace(b'"cat"', b'"owl"'), 5
            tar.addfile(member, io.BytesIO(data))
    assert objects_of(detection(out)) == [(before[0][0], ["owl"]), *before[1:]]


@pytest.mark.parametrize(
    "record",
    [
        {"boxes": [[4, 2, 40, 22]], "labels": ["cat"], "shape": [24, 44, 3]},
        {"annotations": [{"bbox": [4, 2, 36, 20], "category": "cat", "area": 720}], "width": 44, "height": 24},
        [{"xmin": 4, "ymin": 2, "xmax": 40, "ymax": 22, "name": "cat"}],
        {"objects": [{"box": {"left": 4, "top": 2, "width": 36, "height": 20}, "class": "cat"}]},
        {"bbox": [4, 2, 40, 22], "label": "cat"},
    ],
)
def test_other_peoples_json(tmp_path, record):
    members = [("a.png", encoded(np.zeros((24, 44, 3), np.uint8))), ("a.json", json.dumps(record).encode())]
    write_tar(tmp_path / "a.tar", members)
    text = json.dumps(record)
    arguments = {"box_format": "xyxy"} if "[4, 2, 40, 22]" in text else {"box_format": "xywh"} if "area" in text else {}
    assert objects_of(detection(tmp_path / "a.tar", **arguments)) == [([[4, 2, 40, 22]], ["cat"])]


@pytest.mark.parametrize(
    ("records", "message"),
    [
        ([{"caption": "a cat"}] * 2, "have no boxes.*'caption'"),
        ([None, None], "has no json.*unlisted"),
        ([{"boxes": [[9, 9, 12, 12]], "labels": [1]}] * 2, "cannot tell which is meant"),
        ([{"boxes": [[1, 1, 4, 4]], "labels": [1, 2]}] * 2, "different lengths"),
        ([b"{", b"{"], "JSON of '0.*cannot be read"),
        ([{"bbox": [1, 1, 4, 4]}] * 2, None),
    ],
)
def test_what_is_missing_or_open_is_named(tmp_path, records, message):
    samples = [{"image": np.zeros((24, 44, 3), np.uint8), "json": record} for record in records]
    write_shards(samples, tmp_path, shuffle=False)
    with pytest.raises(DataError, match=message or "the same image"):
        detection(tmp_path).setup("fit")


def test_format_1_opens_from_its_summary(tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "copy")
    with http_server(folder) as server:
        source = with_shapes(f"{server.url}/shard-000000.tar")
        assert sum(size for name, size in server.served if name.endswith(".tar")) < 8192
    assert (source.names.tolist(), source.image_ids.tolist(), source.categories) == (["a.png"], [5], {"cat": 7})
    assert (source.boxes.tolist(), source.original_size(0)) == ([[1, 2, 5, 8]], (16, 24))
    assert rasterize(source.shapes.masks, (8, 12)).sum() == 24
    assert source.shapes.keypoints.tolist() == [[[1, 2, 2]]]


def test_held_out_images_stay_held_out_in_shards_that_are_written_anew(coco):
    first = detection(out := sharded(coco), val=0.3)
    names = {name for batch in first.val_dataloader() for name in batch.names}
    state = first.state_dict()
    shutil.rmtree(out)
    for path in coco.parent.glob("*.png"):
        path.rename(path.with_name(path.name.replace("v1", "v2")))
    coco.write_text(coco.read_text().replace("v1", "v2"))
    second = detection(sharded(coco, "--seed", "1"), val=0.3)
    second.load_state_dict(state)
    assert {name.replace("v2", "v1") for batch in second.val_dataloader() for name in batch.names} == names


def test_a_tar_of_a_dataset_is_still_an_archive(coco):
    archive = shutil.make_archive(coco.parent.parent / "packed", "tar", coco.parent)
    assert objects_of(detection(archive)) == objects_of(detection(coco))


def test_overlap_check_and_prediction(coco):
    out = sharded(coco)
    with pytest.raises(DataError, match="also trained on"):
        detection(out, val=out / "shard-000001.tar").setup("fit")
    module = detection(out, predict=out, val=0.3)
    assert module.check().ok
    batch = next(iter(module.predict_dataloader()))
    results = batch.to_coco([{**target, "scores": torch.ones(len(target["boxes"]))} for target in batch.targets])
    found, written = (
        sorted((it["image_id"], it["category_id"], np.round(it["bbox"], 2).tolist()) for it in objects)
        for objects in (results, json.loads(coco.read_text())["annotations"])
    )
    assert found == written


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_contract(coco):
    out, flip = sharded(coco), Augment(hflip=0.5)
    make = functools.partial(DetectionDataModule, out, predict=out, image_size=32, train_transforms=flip)
    check_datamodule(make, global_batch_size=4, world_sizes=(2,))
