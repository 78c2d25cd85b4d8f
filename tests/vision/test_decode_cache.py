import errno
import functools
import os
import signal
from pathlib import Path

import albumentations as A
import numpy as np
import PIL.Image
import pytest
import torch

from lightning_data_kit import Augment, DetectionDataModule, toy
from lightning_data_kit.annotations.source import BoxSource
from lightning_data_kit.storage.records import RecordFile
from lightning_data_kit.testing import run_ranks


@pytest.fixture
def make(tmp_path):
    table = toy.shapes(tmp_path / "data", 12, 200)
    augment = Augment(scale=(0.5, 1.2), rotate=10)
    return functools.partial(
        DetectionDataModule, table, val=None, image_size=48, train_transforms=augment, num_workers=0
    )


@pytest.fixture
def decoded(monkeypatch):
    """The ids that this process decodes."""
    ids, pixels = [], BoxSource.pixels
    monkeypatch.setattr(BoxSource, "pixels", lambda self, index, *rest: ids.append(index) or pixels(self, index, *rest))
    return ids


def images(module, epochs=2):
    loader = module.train_dataloader()
    return torch.cat([batch.images for _ in range(epochs) for batch in loader])


@pytest.mark.parametrize(
    "arguments", [{}, {"train_transforms": A.RandomCrop(90, 90)}, {"image_size": None, "max_side": 70}]
)
def test_nothing_is_decoded_twice_and_the_values_are_the_same(make, decoded, arguments):
    cached = images(make(**arguments))
    assert sorted(decoded) == list(range(12))
    assert torch.equal(cached, images(make(cache=False, **arguments)))


def test_a_transform_that_writes_in_place_does_not_spoil_the_cache(make):
    def darken(sample):
        sample["image"] //= 2
        return sample

    assert torch.equal(images(make(train_transforms=darken)), images(make(train_transforms=darken, cache=False)))


def test_ranks_and_workers_share_one_copy_that_leaves_no_file(make, tmp_path):
    def load():
        torch.distributed.init_process_group("gloo")
        loader = make(batch_size=2, num_workers=1).train_dataloader()
        list(loader)
        torch.distributed.barrier()
        assert loader.assembler.is_cached(np.arange(12)).all()
        (tmp_path / f"inode-{os.fstat(loader.assembler.cache.records.descriptor).st_ino}").touch()
        loader.close()
        torch.distributed.barrier()
        os.kill(os.getpid(), signal.SIGKILL)

    folder = Path(os.environ["LDK_CACHE_DIR"], "decoded")
    of_other_tests = set(folder.glob("*"))
    with pytest.raises(AssertionError, match="died"):
        run_ranks(load, 2)
    assert len(list(tmp_path.glob("inode-*"))) == 1
    assert set(folder.glob("*")) == of_other_tests
    assert not list(Path("/dev/shm").glob("*ldk*"))


def test_a_folder_lasts_and_is_never_stale(make, decoded, tmp_path):
    first = images(make(cache=tmp_path / "cache"))
    assert torch.equal(images(make(cache=str(tmp_path / "cache"))), first)
    assert len(decoded) == 12
    assert torch.equal(images(make(cache=tmp_path / "cache", image_size=99)), images(make(cache=False, image_size=99)))
    path = tmp_path / "data/images/00003.jpg"
    PIL.Image.new("RGB", PIL.Image.open(path).size, "red").save(path)
    assert torch.equal(images(make(cache=tmp_path / "cache")), images(make(cache=False)))


@pytest.mark.parametrize("seed", range(6))
def test_a_damaged_folder_costs_only_speed(make, tmp_path, seed):
    expected = images(make(cache=tmp_path / "cache"), 1)
    (path,) = (tmp_path / "cache").iterdir()
    rng, content = np.random.default_rng(seed), bytearray(path.read_bytes())
    at = [0, 96, int(rng.integers(len(content)))][seed % 3]
    content[at : at + 4096] = rng.bytes(4096) if seed > 2 else bytes(4096)
    path.write_bytes(content[:-100])
    assert torch.equal(images(make(cache=tmp_path / "cache"), 1), expected)


def test_a_full_disk_costs_only_speed(make, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("lightning_data_kit.storage.records.pwritev", full)
    assert torch.equal(images(make(cache=tmp_path / "cache")), images(make(cache=False)))
    monkeypatch.setattr(RecordFile, "on_disk", full)
    with pytest.warns(UserWarning, match="not cached"):
        assert torch.equal(images(make(cache=tmp_path / "cache")), images(make(cache=False)))


def test_two_jobs_fill_one_file_at_once(tmp_path):
    def fill():
        file = RecordFile.on_disk(tmp_path / "shared", 400)
        for number in range(int(os.environ["RANK"]), 400, 2):
            file.put(number, [np.full((number + 1, 9), number)])

    run_ranks(fill, 2)
    file = RecordFile.on_disk(tmp_path / "shared", 400)
    assert all(np.array_equal(file.get(number)[0], np.full((number + 1, 9), number)) for number in range(400))
