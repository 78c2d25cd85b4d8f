"""What containers and clusters impose, for real: a small /dev/shm, read-only folders and a full disk.

Each test mounts these in a mount namespace of its own, which only its ranks enter.
"""

import ctypes
import os
import shutil
import subprocess

import pytest
import torch
from torch.utils.data import DataLoader

from lightning_data_kit import DataError, DatasetDataModule, StreamDataModule
from lightning_data_kit.testing import run_ranks
from tests.kinds import KINDS, fitted, make, planned, write_data

UNSHARE = ["unshare", "--user", "--map-root-user", "--mount", "--propagation", "private", "sh", "-ec"]
SMALL_SHM = "mount -t tmpfs -o size=64m none /dev/shm"
FULL_DISKS = {
    "no bytes": "mount -t tmpfs -o size=4k none disk; head -c 4096 /dev/zero > disk/filler",
    "no inodes": "mount -t tmpfs -o nr_inodes=2 none disk; mkdir disk/cache",
}

both = pytest.mark.parametrize("devices", [1, 2])


@pytest.fixture
def in_container(tmp_path):
    """Return a function like `run_ranks`, whose ranks see what a shell script, run in ``tmp_path``, has mounted."""
    trial = [*UNSHARE, "mount -t tmpfs none ."]
    if not shutil.which("unshare") or subprocess.run(trial, cwd=tmp_path, capture_output=True).returncode:
        pytest.skip("this system gives a user no mount namespace")

    def run(script, function, world_size):
        command = [*UNSHARE, f"{script}; echo mounted; cat"]
        with subprocess.Popen(command, cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
            assert holder.stdout.readline() == b"mounted\n"
            pid = holder.pid
            return run_ranks(lambda: enter(pid) or function(), world_size)

    return run


def enter(pid):
    for kind in ("user", "mnt"):
        with open(f"/proc/{pid}/ns/{kind}") as namespace:
            if ctypes.CDLL(None, use_errno=True).setns(namespace.fileno(), 0):
                raise OSError(ctypes.get_errno(), f"could not enter the {kind} namespace")


@pytest.fixture
def data(tmp_path):
    return write_data(tmp_path / "data")


def expected(kind, data, devices):
    return [planned(make(kind, data, num_workers=0), rank, devices) for rank in range(devices)]


@both
def test_read_only_data_and_home(in_container, data, tmp_path, devices):
    script = "mkdir home tmp; for d in data home; do mount --bind $d $d; mount -o remount,bind,ro $d; done"

    def fit():
        os.environ.update(HOME=str(tmp_path / "home"), TMPDIR=str(tmp_path / "tmp"), XDG_CACHE_HOME="")
        del os.environ["LDK_CACHE_DIR"]
        assert not os.access(data, os.W_OK) and not os.access(tmp_path / "home", os.W_OK)
        return {kind: fitted(make(kind, data, cache="folder"), devices=devices, strategy="ddp") for kind in KINDS}

    ranks = in_container(script, fit, devices)
    for kind in KINDS:
        assert [seen[kind] for seen in ranks] == expected(kind, data, devices), kind


@both
@pytest.mark.parametrize("disk", FULL_DISKS)
def test_a_full_disk_costs_only_speed_or_is_named(in_container, data, tmp_path, disk, devices):
    def outcome(kind):
        os.environ["LDK_CACHE_DIR"] = str(tmp_path / "disk/cache")
        try:
            return planned(make(kind, data, cache="folder"), int(os.environ["RANK"]), devices)
        except (DataError, OSError) as error:
            return str(error)

    ranks = in_container(f"mkdir disk; {FULL_DISKS[disk]}", lambda: {kind: outcome(kind) for kind in KINDS}, devices)
    for kind in KINDS:
        for outcomes, batches in zip(ranks, expected(kind, data, devices), strict=True):
            got = outcomes[kind]
            assert got == batches or ("No space left" in got and str(tmp_path / "disk") in got), (kind, got)


class Volumes:
    """Samples of 12 MiB, each filled with its number."""

    def __len__(self):
        return 12

    def __getitem__(self, index):
        return torch.full((3, 2048, 2048), index, dtype=torch.uint8)


def test_a_dataloader_does_not_fit_into_the_small_dev_shm(in_container):
    with pytest.raises(AssertionError, match=r"(?i)shared memory|bus error|No space left"):
        in_container(SMALL_SHM, lambda: next(iter(DataLoader(Volumes(), 6, num_workers=1, timeout=20))), 1)


@both
@pytest.mark.parametrize("kind", ["detection", "segmentation", "dataset", "stream"])
def test_batches_that_are_larger_than_dev_shm(in_container, data, kind, devices):
    def sums(num_workers):
        arguments = {"val": None, "shuffle": False, "global_batch_size": 6, "num_workers": num_workers}
        if kind == "dataset":
            module = DatasetDataModule(Volumes(), **arguments)
        elif kind == "stream":
            module = StreamDataModule(lambda: range(12), train_transforms=Volumes().__getitem__, **arguments)
        else:
            module = make(kind, data, image_size=2048, val=0.6, num_workers=num_workers)
        loader = module.loader("train", rank=int(os.environ["RANK"]), world_size=devices)
        return [getattr(batch, "images", batch)[..., ::64, ::64].sum((1, 2, 3)).tolist() for batch in loader]

    def load():
        alone = sums(0)
        assert sums(1) == alone
        return sum(map(len, alone))

    assert in_container(SMALL_SHM, load, devices) == [12 // devices] * devices
