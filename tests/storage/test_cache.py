"""The one cache: its argument, building under a lock, and names that follow the data and nothing else."""

import copy
import gc
import io
import os
import signal
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from lightning_data_kit import (
    DataError,
    DetectionDataModule,
    LanguageModelDataModule,
    SegmentationDataModule,
    TabularDataModule,
)
from lightning_data_kit.storage.cache import Cache, build_once, cached_value
from lightning_data_kit.storage.housekeeping import KINDS, entries
from lightning_data_kit.tabular import store
from lightning_data_kit.testing import run_ranks
from tests.servers import http_server
from tests.tars import write_tar


@pytest.mark.parametrize("argument", ["RAM", "none", "s3://me:secret@bucket/cache", 32, ["a"]])
def test_what_is_no_folder_is_refused(argument):
    with pytest.raises(DataError, match="a local folder's path") as caught:
        Cache(argument)
    assert "secret" not in str(caught.value)


def test_a_temporary_folder_ends_with_its_cache_unless_that_was_copied():
    alone, original = Cache(False), Cache(False)
    folders = [alone.folder("text"), original.folder("text")]
    copied = copy.deepcopy(original)
    del alone, original
    gc.collect()
    assert [folder.exists() for folder in folders] == [False, True] and copied.folder("text") == folders[1]


def test_a_killed_build_is_never_seen_and_leaves_nothing(tmp_path):
    def build(write):
        return build_once(tmp_path / "entry", write, lambda folder: (folder / "a").read_text(), is_folder=True)

    def die(folder):
        (folder / "a").write_text("half")
        os.kill(os.getpid(), signal.SIGKILL)

    with pytest.raises(AssertionError, match="died"):
        run_ranks(lambda: build(die), 1, timeout=60)
    assert build(lambda folder: (folder / "a").write_text("whole")) == build(None) == "whole"
    assert [path.name for path in tmp_path.iterdir() if path.is_dir()] == ["entry"]


def test_a_value_that_cannot_be_saved_is_built_once_and_returned(tmp_path):
    def full(value, path):
        raise OSError("No space left on device")

    values = [1, 2]
    assert cached_value(tmp_path / "entry", values.pop, full, os.path.getsize) == 2
    assert not (tmp_path / "entry").exists()


def picture(value, shape):
    Image.fromarray(np.full(shape, value, np.uint8)).save(file := io.BytesIO(), "PNG", compress_level=0)
    return file.getvalue()


def write_zip(folder, number):
    """Write data of every kind. Only the content depends on the number: no name, size or date does."""
    pairs = [(name, picture(9 * number + at, (8, 12, 3)), picture(number, (8, 12))) for at, name in enumerate("abcd")]
    shard = [pair for name, image, mask in pairs for pair in ((f"{name}.png", image), (f"{name}.mask.png", mask))]
    members = {
        "table.csv": "x,y\n" + "".join(f"{row * number % 7},{row % 2}\n" for row in range(9)),
        "text.txt": f"a b {'ab'[number % 2]} c d e\n" * 4,
        "boxes.csv": "image,xmin,ymin,xmax,ymax,label\n" + "".join(f"{name}.png,1,1,4,4,cat\n" for name in "abcd"),
        "0.tar": write_tar(folder / "0.tar", shard).read_bytes(),
    }
    for name, image, mask in pairs:
        members |= {f"images/{name}.png": image, f"masks/{name}.png": mask}
    with zipfile.ZipFile(folder / "data.zip", "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    os.utime(folder / "data.zip", (0, 0))
    return {name: len(content) for name, content in members.items()}


def first_batches(archive):
    def inside(name):
        return f"zip://{name}::{archive}"

    common = {"cache": "folder", "num_workers": 0, "val": 0.25, "seed": 0}
    pairs = SegmentationDataModule(images=inside("images"), masks=inside("masks"), **common)
    shards = SegmentationDataModule(inside("0.tar"), **common)
    return [
        DetectionDataModule(inside("boxes.csv"), images=inside("images"), **common).batch_at(0, 0).images,
        *(module.batch_at(0, 0).masks for module in (pairs, shards)),
        *(torch.tensor(module.num_classes) for module in (pairs, shards)),
        TabularDataModule(inside("table.csv"), "y", **common).batch_at(0, 0).numeric,
        LanguageModelDataModule(inside("text.txt"), 4, **common).batch_at(0, 0).inputs,
    ]


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("LDK_CACHE_DIR", str(root := tmp_path / "cache"))
    monkeypatch.setattr(store, "PARTS_IN_MEMORY", 0)
    return lambda: {
        (kind, path.name) for kind in KINDS for path in entries(root / kind, kind) if path.suffix != ".lock"
    }


def test_every_name_changes_when_a_zip_is_rewritten_with_the_same_sizes(tmp_path, kept):
    sizes = write_zip(tmp_path, 2)
    before, names = first_batches(tmp_path / "data.zip"), kept()
    assert {kind for kind, _ in names} >= {"decoded", "image-sizes", "masks", "shard-tables", "tables", "text"}
    assert write_zip(tmp_path, 3) == sizes
    after = first_batches(tmp_path / "data.zip")
    assert not any(map(torch.equal, before, after))
    renamed = [kind for kind, _ in names if kind != "datasets"]  # parsed annotations are replaced in their place
    assert sorted(kind for kind, _ in kept() - names) == sorted(renamed)


@pytest.mark.parametrize("ranges", [True, False])
def test_no_name_changes_with_a_signature(tmp_path, kept, ranges):
    write_zip(tmp_path, 2)
    with http_server(tmp_path, ranges) as server:
        first_batches(f"{server.url}/data.zip?X-Amz-Date=1&X-Amz-Signature=first")
        names = kept()
        first_batches(f"{server.url}/data.zip?X-Amz-Date=2&X-Amz-Signature=second")
    assert names == kept() and len({kind for kind, _ in names}) >= 8
    assert not any(b"Signature" in path.read_bytes() for path in (tmp_path / "cache").rglob("*") if path.is_file())
