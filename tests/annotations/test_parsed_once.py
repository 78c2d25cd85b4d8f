"""Set-up is done once a machine, and again whenever anything that it rests on has changed."""

import functools
import gc
import json
import logging.handlers
import multiprocessing
import os
import pickle
import shutil
import signal
import sys
import time
import zipfile
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch

from lightning_data_kit import DataError, DetectionDataModule, ImageClassificationDataModule, SegmentationDataModule
from lightning_data_kit.storage import parsed, snapshots, watching
from lightning_data_kit.storage.cache import Cache

FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("LDK_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache" / "datasets"


def picture(path, height=32, width=48, value=1):
    path.parent.mkdir(parents=True, exist_ok=True)
    cv2.imwrite(str(path), np.full((height, width, 3), value, np.uint8))


@pytest.fixture
def data(tmp_path):
    root = tmp_path / "data"
    (root / "labels").mkdir(parents=True)
    names = [f"{number}.bmp" for number in range(6)]
    for number, name in enumerate(names):
        picture(root / "images" / name, value=number * 9)
        picture(root / "classes" / "ab"[number % 2] / name, value=number * 9)
        picture(root / "masks" / f"{number}.png", value=number % 2)
        (root / f"labels/{number}.txt").write_text(f"{number % 2} 0.5 0.5 0.25 0.5\n")
    (root / "data.yaml").write_text("train: images\nnames: [cat, dog]\n")
    rows = "".join(f"{name},{'ab'[at % 2]},2,2,20,20,v{at // 2}\n" for at, name in enumerate(names[:5]))
    (root / "boxes.csv").write_text(f"filename,label,xmin,ymin,xmax,ymax,video\n{rows}0.bmp,a,3,3,3,3,v0\n")
    (root / "names.csv").write_text("image,label\n" + "".join(f"{it},{'ab'[at % 2]}\n" for at, it in enumerate(names)))
    shape = {"bbox": [2, 2, 20, 20], "segmentation": [[2, 2, 22, 2, 22, 22]], "keypoints": [5, 5, 2]}
    coco = {
        "images": [{"id": f"i{at}", "file_name": name} for at, name in enumerate(names)],
        "annotations": [{"image_id": f"i{at}", "category_id": 7, **shape} for at in range(6)],
        "categories": [{"id": 7, "name": "cat", "keypoints": ["nose"]}],
    }
    (root / "coco.json").write_text(json.dumps(coco))
    with zipfile.ZipFile(root / "images.zip", "w") as archive:
        for name in names:
            archive.write(root / "images" / name, name)
    return root


TARGETS = ["masks", "keypoints", "rotated_boxes"]
MODULES = {
    "yolo": lambda at, **more: DetectionDataModule(at / "data.yaml", **more),
    "labels": lambda at, **more: DetectionDataModule(at / "labels", **more),
    "table": lambda at, **more: DetectionDataModule(at / "boxes.csv", at / "images", group_by="video", **more),
    "coco": lambda at, **more: DetectionDataModule(at / "coco.json", at / "images", targets=TARGETS, **more),
    "zip": lambda at, **more: DetectionDataModule(at / "coco.json", at / "images.zip", **more),
    "drawn": lambda at, **more: SegmentationDataModule(images=at / "images", masks=at / "coco.json", **more),
    "pairs": lambda at, **more: SegmentationDataModule(images=at / "images", masks=at / "masks", **more),
    "classes": lambda at, **more: ImageClassificationDataModule(at / "classes", **more),
    "names": lambda at, **more: ImageClassificationDataModule(at / "names.csv", at / "images", **more),
}


def plain(value):
    if isinstance(value, dict):
        return {name: plain(item) for name, item in value.items()}
    if isinstance(value, list | tuple):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def outcome(kind, data, **more):
    """Return the batches, the state and the summary, or the error."""
    log = logging.getLogger("lightning_data_kit")
    log.addHandler(summary := logging.handlers.BufferingHandler(100))
    try:
        module = MODULES[kind](data, **{"num_workers": 0, "batch_size": 8, "val": 0.34, "seed": 0, **more})
        module.setup("fit")
        batches = [plain(list(batch)) for batch in (*module.train_dataloader(), *module.val_dataloader())]
        return batches, module.state_dict(), [line.getMessage() for line in summary.buffer if line.module != "progress"]
    except DataError as error:
        return str(error)
    finally:
        log.removeHandler(summary)


def files_in(entries):
    return {path.name: path.stat().st_ino for path in entries.glob("*.arrays")}


@pytest.mark.parametrize("kind", MODULES)
def test_a_warm_start_reads_no_annotations_and_gives_the_same(kind, data, entries, monkeypatch):
    uncached = outcome(kind, data, cache=False)
    assert not isinstance(uncached, str)
    assert uncached[2]
    assert not files_in(entries)
    assert outcome(kind, data) == uncached
    assert files_in(entries)
    monkeypatch.setattr(watching, "Watch", None)  # which any parsing would need
    assert outcome(kind, data) == uncached


def in_place(path, edit):
    before = path.stat()
    edit(path)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


CHANGES = {
    "label edited": lambda at: in_place(at / "labels/0.txt", lambda it: it.write_text("1 0.5 0.5 0.75 0.5\n")),
    "label broken": lambda at: in_place(at / "labels/0.txt", lambda it: it.write_text("9 0.5 0.5 0.75 0.5\n")),
    "label removed": lambda at: (at / "labels/1.txt").unlink(),
    "label beside": lambda at: (at / "images/9.txt").write_text("0 0.5 0.5 0.1 0.1\n"),
    "names edited": lambda at: in_place(at / "data.yaml", lambda it: it.write_text(it.read_text().replace("c", "r"))),
    "image turned": lambda at: in_place(at / "images/0.bmp", lambda it: picture(it, 48, 32)),
    "image added": lambda at: picture(at / "images/deeper/7.bmp"),
    "image renamed": lambda at: (at / "images/2.bmp").rename(at / "images/8.bmp"),
    "older copy": lambda at: shutil.copy2(at / "labels/0.txt", at / "labels/5.txt"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(change, data, tmp_path, monkeypatch):
    before = outcome("yolo", data)
    CHANGES[change](data)
    after = outcome("yolo", data)
    monkeypatch.setenv("LDK_CACHE_DIR", str(tmp_path / "empty"))
    assert before != after == outcome("yolo", data)


@pytest.mark.parametrize("more", [{"unlisted": "background"}, {"box_format": "xywh"}, {"columns": {"label": "video"}}])
def test_another_argument_is_noticed(more, data):
    assert outcome("table", data) != outcome("table", data, **more) == outcome("table", data, cache=False, **more)


def test_an_unlisted_image_leaves_training_once_validation_names_it(data, tmp_path):
    def trained(name):
        (val := tmp_path / "val.csv").write_text(f"filename,label,xmin,ymin,xmax,ymax\n{name},a,2,2,20,20\n")
        module = DetectionDataModule(data / "boxes.csv", data / "images", val=val, unlisted="background")
        return len(module.indices("train"))

    picture(data / "images/6.bmp")
    picture(data / "images/7.bmp")
    assert trained("5.bmp") == 7
    assert trained("6.bmp") == 7  # with 6.bmp still trained on, it would be refused


def test_a_warm_check_names_the_same_lines(data):
    cold, warm = (str(MODULES["table"](data, num_workers=0).check()) for _ in range(2))
    assert "boxes.csv line 7" in cold
    assert "boxes.csv line 7" in warm


def test_what_a_check_has_gone_past_is_not_kept(data):
    (data / "images/1.bmp").unlink()
    MODULES["table"](data, num_workers=0).check()
    assert "missing" in outcome("table", data)


def counted(folder, log, arguments=None, then=lambda: None):
    """Parse a folder's one file, and count how often that is done."""

    def parse():
        with log.open("a") as file:
            file.write(".")
        content = parsed.Location.of(folder).read("file")
        then()
        return np.frombuffer(content, np.uint8)

    return parsed.parsed_once(Cache(), folder, arguments, parse)


@pytest.fixture
def one(tmp_path):
    (tmp_path / "one").mkdir()
    (tmp_path / "one/file").write_bytes(b"a" * 100_000)
    return tmp_path / "one", tmp_path / "log"


def test_edits_in_quick_succession_are_noticed(one):
    for value in range(10):
        (one[0] / "file").write_bytes(bytes([value]))
        assert counted(*one).tolist() == [value]


def test_an_edit_during_the_parse_is_noticed(one):
    counted(*one, then=lambda: (one[0] / "file").write_bytes(b"b" * 100_000))
    assert counted(*one)[0] == ord("b")


def test_other_code_parses_again(one, entries, monkeypatch):
    counted(*one)
    monkeypatch.setattr(parsed, "_code", lambda: "later")
    counted(*one)
    assert one[1].read_text() == ".."
    assert len(files_in(entries)) == 1


@pytest.mark.timeout(60)
def test_ranks_that_start_together_parse_once(one):
    ranks = [FORK.Process(target=counted, args=(*one, None, lambda: time.sleep(0.3))) for _ in range(4)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert one[1].read_text() == "."


@pytest.mark.timeout(60)
def test_a_killed_writer_leaves_nothing_behind(one, entries):
    def killed():
        os.replace = lambda *_: os.kill(os.getpid(), signal.SIGKILL)
        counted(*one)

    (writer := FORK.Process(target=killed)).start()
    writer.join()
    assert list(entries.glob(".*.arrays.*"))
    assert len(counted(*one)) == 100_000
    assert not list(entries.glob(".*.arrays.*"))


@pytest.mark.parametrize("damage", [lambda it: b"", lambda it: it[:-1], lambda it: it[:99] + b"?" + it[100:]])
def test_a_damaged_entry_is_made_again(one, entries, damage):
    counted(*one)
    (path,) = entries.glob("*.arrays")
    path.write_bytes(damage(path.read_bytes()))
    assert bytes(counted(*one)) == bytes(counted(*one)) == b"a" * 100_000
    assert one[1].read_text() == ".."


def test_old_entries_give_way_and_no_room_is_harmless(one, entries, monkeypatch):
    monkeypatch.setattr(parsed, "MOST_BYTES", 250_000)
    first = counted(*one)
    for number in range(4):
        counted(*one, number)
    assert len(files_in(entries)) == 2
    monkeypatch.setattr(parsed, "MOST_BYTES", 10)
    assert bytes(first) == bytes(counted(*one)) == b"a" * 100_000
    assert not files_in(entries)


def test_an_entry_makes_only_the_listed_classes(tmp_path):
    snapshots.write(tmp_path / "file", {"value": Cache()}, [Cache])
    with pytest.raises(ValueError, match="cannot hold"):
        snapshots.Snapshot.open(tmp_path / "file").value("value")


def test_a_worker_maps_what_is_unchanged_even_after_the_cache_is_cleared(one, entries):
    kept, edited = counted(*one), counted(*one)
    edited[5] = 0
    shutil.rmtree(entries)
    assert len(pickled := snapshots.dumps_for_worker(kept[10:])) < 1000
    assert bytes(pickle.loads(pickled)) == b"a" * 99_990
    assert pickle.loads(snapshots.dumps_for_worker(edited))[4:7].tolist() == [97, 0, 97]


def count_mapped(sample):
    """Put into the image how many entries this process has mapped."""
    sample["image"] = np.full_like(sample["image"], Path("/proc/self/maps").read_text().count("/datasets/"))
    return sample


@pytest.mark.timeout(200)
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_spawned_worker_maps_the_entry(data, request):
    for path in (data / "labels").iterdir():
        path.write_text("".join(f"0 0.5 0.5 0.{100 + at} 0.5\n" for at in range(300)))
    request.addfinalizer(functools.partial(multiprocessing.set_start_method, multiprocessing.get_start_method(), True))
    multiprocessing.set_start_method("spawn", force=True)
    module = MODULES["yolo"](data, val=None, num_workers=1, batch_size=6, train_transforms=count_mapped)
    ((images, targets),) = module.train_dataloader()
    module.teardown()
    assert [len(target["boxes"]) for target in targets] == [300] * 6
    assert round(float(images[0].max()) * 255) == 1


def test_a_parser_may_be_installed_under_another_name(data, monkeypatch):
    """As Pillow-SIMD is."""
    monkeypatch.setattr(parsed, "_PARSERS", ("numpy", "no-such-distribution"))
    monkeypatch.setattr(parsed, "_code", parsed._code.__wrapped__)
    assert outcome("yolo", data) == outcome("yolo", data) == outcome("yolo", data, cache=False)


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_rests_during_a_parse_and_is_left_as_it_was(one, was_enabled):
    def fail():
        assert not gc.isenabled()
        raise DataError("bad")

    try:
        gc.enable() if was_enabled else gc.disable()
        with pytest.raises(DataError):
            counted(*one, then=fail)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()
