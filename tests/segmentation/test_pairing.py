import os
import shutil

import numpy as np
import pytest

from lightning_data_kit import DataError, SegmentationDataModule, ShardDataModule
from tests.servers import http_server
from tests.tars import encoded, pair, pair_members, pair_shards, write_tar


def check(module, count=3):
    """Check that each image came with its own mask."""
    batch = next(iter(module.train_dataloader()))
    assert len(batch.ids) == count
    assert ((batch.images[:, 0] * 2.55).round() == batch.masks).float().mean() > 0.9
    return batch


def made(*arguments, **options):
    return SegmentationDataModule(*arguments, **{"val": None, "num_workers": 0, "shuffle": False} | options)


def predicted(data, **options):
    batch = next(iter(made(predict=data, **options).predict_dataloader()))
    assert batch.masks is None
    return batch.names


@pytest.mark.parametrize("key", ["{}", "a/b_jpg.rf.{}x"])
@pytest.mark.parametrize(
    "fields",
    [
        "jpg png",
        "png mask.png",
        "img.jpg label.png",
        "JPEG seg.PNG",
        "jpg npy",
        "png npy",
        "image.npy mask.npy",
        "npy seg.png",
    ],
)
def test_usual_names(tmp_path, fields, key):
    path = write_tar(tmp_path / "s.tar", pair_members(range(3), *fields.split(), key=key)[::-1])
    assert check(made(path)).names == predicted(path) == [key.format(number) for number in (2, 1, 0)]


def test_mixed_types_and_other_members(tmp_path):
    members = pair_members([0], "jpg") + pair_members([1, 2], "png")
    members += [(f"{n:04d}.depth.png", b"?") for n in range(3)] + [("info.json", b"{}")]
    members += [
        (f"{n:04d}.{field}", data) for n in range(3) for field, data in (("json", b'{"a": [1]}'), ("cls", b"7\n"))
    ]
    path = write_tar(tmp_path / "s.tar", members)
    extras = check(made(path, extra_keys=["json", "cls"])).extras
    assert (extras["json"], extras["cls"].tolist()) == ([{"a": [1]}] * 3, [7] * 3)
    assert len(predicted(path, extra_keys=["txt"])) == 3


def test_keys_settle_the_rest(tmp_path):
    path = write_tar(tmp_path / "s.tar", pair_members(range(3), "left.png", "fine.png"))
    with pytest.raises(DataError, match=r"s\.tar.*'left.png' \(3\), 'fine.png' \(3\).*mask_key="):
        made(path).setup()
    check(made(path, image_key="left.png", mask_key=".fine.png"))


@pytest.mark.parametrize(
    ("members", "message"),
    [
        (pair_members(range(3))[:-1], "'0002' has no mask"),
        (pair_members(range(3))[1:], "'0000' has a mask but no image"),
        ([*pair_members(range(3)), ("0001.2.png", b"")], "'0001.2' has no mask"),
        ([*pair_members(range(3)), ("0001.label.png", b"")], "'0001' has two members that could be its mask"),
        ([("a.txt", b"")], "there is no image"),
    ],
)
def test_broken_pairs(tmp_path, members, message):
    with pytest.raises(DataError, match=rf"In .*s\.tar, {message}"):
        made(write_tar(tmp_path / "s.tar", members)).setup()


def test_extra_members_are_never_lost_in_silence(tmp_path):
    members = [("a.png", encoded(pair(0)[0])), ("a.cls", b"1"), ("a.id", b"7"), ("b.avif", b"?"), ("b.cls", b"2")]
    path = write_tar(tmp_path / "s.tar", members)
    with pytest.raises(DataError, match="'b' has a cls but no image"):
        ShardDataModule(path, extra_keys=["cls"]).setup()
    with pytest.raises(DataError, match=r"write that member as '\.id'"):
        ShardDataModule(path, extra_keys=["id"])
    module = ShardDataModule(path, val=None, extra_keys=[".id"], num_workers=0)
    assert next(iter(module.train_dataloader())).targets[".id"].tolist() == [7]


def test_a_missing_mask_can_be_skipped(tmp_path):
    module = made(write_tar(tmp_path / "s.tar", pair_members(range(30))[:-1]), on_error="skip")
    assert 29 not in check(module, 30).ids and module.num_classes == 3


def write_folders(root, image, mask, numbers=range(3)):
    for number in numbers:
        for name, array in zip((image.format(number), mask.format(number)), pair(number), strict=True):
            (root / name).parent.mkdir(parents=True, exist_ok=True)
            (root / name).write_bytes(
                encoded(array, {"jpg": "JPEG", "png": "PNG", "npy": "npy", "gif": "GIF"}[name[-3:]])
            )
    return {"images": root / image.partition("/")[0], "masks": root / mask.partition("/")[0]}


@pytest.mark.parametrize(
    ("image", "mask"),
    [
        ("i/{}.jpg", "m/{}.png"),
        ("i/{}/x.png", "m/{}/x.npy"),
        ("i/a{}_img.png", "m/a{}_label.png"),
        ("i/a.{}_0.jpg", "m/a.{}_0_L.png"),
        ("i/{}_19_leftImg8bit.png", "m/{}_19_gtFine_labelIds.png"),
        ("i/img_{}.jpg", "m/mask_{}.png"),
        ("i/{}.jpg", "m/{}_mask.gif"),
        ("./{}_img.png", "./{}_label.png"),
        ("./{}.png", "./{}.mask.png"),
        ("./{}.jpg", "./{}.png"),
        ("./{}.png", "m/{}.png"),
        ("./image_{}.png", "./mask_{}.png"),
        ("./{}.png", "./Label-{}.png"),
        ("./img{}.png", "./gt{}.png"),
        ("i/frame{}.png", "m/ground_truth_{}.png"),
    ],
)
def test_folders(tmp_path, image, mask):
    check(made(**write_folders(tmp_path, image, mask)))


def test_folders_that_need_an_argument_or_are_wrong(tmp_path):
    folders = write_folders(tmp_path, "i/{}_left.png", "m/{}_gt_ids.png")
    for number in range(3):
        (tmp_path / f"m/{number}_gt_color.png").write_bytes(b"?")
    with pytest.raises(DataError, match="mask_suffix="):
        made(**folders).setup()
    check(made(**folders, mask_suffix="_gt_ids"))
    (tmp_path / "m/1_gt_ids.png").unlink()
    with pytest.raises(DataError, match=r"1 of the 3 images .* have no mask.*\n  1_left.png"):
        made(**folders, mask_suffix="_gt_ids.png").setup()


def test_a_stray_file_does_not_change_how_one_folder_is_read(tmp_path):
    folders = write_folders(tmp_path, "./{}.jpg", "./{}.png")
    (tmp_path / "label_colors.png").write_bytes(b"?")
    assert check(made(**folders)).names == ["0.jpg", "1.jpg", "2.jpg"]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("i/1.png", "i/1.avif", r"have a mask are not JPEG.*\n  1.avif"),
        ("m/1.png", "m/1.txt", "Add their masks.*on_error='skip'"),
        ("m/1.png", "m/more/1.png", "same subfolder"),
        ("m/1.png", "m/one.png", "names such as 'one.png'"),
    ],
)
def test_an_unpaired_file_is_named_with_its_cause(tmp_path, old, new, message):
    folders = write_folders(tmp_path, "i/{}.png", "m/{}.png")
    os.renames(tmp_path / old, tmp_path / new)
    with pytest.raises(DataError, match=message):
        made(**folders).setup()
    assert "1.png" not in next(iter(made(**folders, on_error="skip").train_dataloader())).names


def test_masks_in_another_format_are_named(tmp_path):
    folders = write_folders(tmp_path, "i/{}.png", "m/{}.png", [0])
    with pytest.raises(DataError, match=r"end in mask_suffix='_gt'. It has:\n  0.png"):
        made(**folders, mask_suffix="_gt").setup()
    (tmp_path / "m/0.png").rename(tmp_path / "m/0.mat")
    with pytest.raises(DataError, match=r"no masks in .*\n  0.mat\nThey must be PNG"):
        made(**folders).setup()


def test_folders_for_the_other_splits(tmp_path):
    train, val = (write_folders(tmp_path / f"{n}", "i/{}.png", "m/{}.png", range(n)) for n in (3, 2))
    for given in (val, tuple(val.values())):
        assert len(made(**train, val=given).indices("val")) == 2
    for given in (val, val["images"], f"{val['images']}/*.png", list(val["images"].iterdir())):
        assert sorted(predicted(given)) == ["0.png", "1.png"]


@pytest.mark.parametrize("kind", ["zip", "tar"])
def test_folders_inside_an_archive(tmp_path, kind):
    plain = check(made(**write_folders(tmp_path / "set", "i/{}.png", "m/{}.png")))
    shutil.make_archive(tmp_path / "set", kind, tmp_path, "set")
    with http_server(tmp_path) as server:
        for where in (tmp_path, server.url):
            folders = {"images": f"{kind}://set/i::{where}/set.{kind}", "masks": f"{kind}://set/m::{where}/set.{kind}"}
            assert np.array_equal(check(made(**folders, num_workers=1, cache=False)).images, plain.images)


@pytest.mark.parametrize("kind", ["zip", "tar", "gztar"])
@pytest.mark.parametrize("wrapped", [True, False])
def test_archives_of_folders(tmp_path, kind, wrapped):
    folders = write_folders(tmp_path, "i/{}.png", "m/{}.png")
    archives = {
        role: shutil.make_archive(tmp_path / role, kind, *([tmp_path, folder.name] if wrapped else [folder]))
        for role, folder in folders.items()
    }
    for given in (archives, {**archives, "masks": folders["masks"]}):
        assert check(made(**given)).names == ["0.png", "1.png", "2.png"]


def test_held_out_files_are_not_trained_on_by_another_path(tmp_path):
    folders = write_folders(tmp_path, "i/{}/x.png", "m/{}/x.png")
    with pytest.raises(DataError, match=r"also trained on:\n.*2/x\.png"):
        made(**folders, val={role: folder / "2" for role, folder in folders.items()}).setup("fit")
    (tmp_path / "val.tar").symlink_to(pair_shards(tmp_path / "train") / "part-1.tar")
    with pytest.raises(DataError, match=r"also trained on:\n.*part-1\.tar"):
        made(tmp_path / "train", val=tmp_path / "val.tar").setup("fit")
