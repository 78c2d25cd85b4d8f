"""How many times a batch's bytes are copied, by which thread, and into what."""

import threading
import time
from collections import UserDict
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from lightning.pytorch.accelerators import CUDAAccelerator
from lightning.pytorch.strategies import FSDPStrategy
from torch.distributed.fsdp import MixedPrecision
from torchvision.transforms import v2

import lightning_data_kit as ldk
from lightning_data_kit.engine.loading import buffers, pinning, staging
from lightning_data_kit.engine.loading.devices import pinned, to_device
from lightning_data_kit.engine.loading.pinning import PinnedPool
from lightning_data_kit.engine.progress.internals import placement_in
from tests.device.data import COUNT, MODULES, Numbered, instances, own_collate
from tests.helpers import quiet_trainer

SIZE = 1 << 16


@pytest.fixture
def copies(monkeypatch):
    """Note the thread and the bytes of each large copy. Each starts late, so that an early reader gets nonsense."""
    noted = []

    def late(target, source):
        time.sleep(0.02)
        noted.append((threading.current_thread(), source.nbytes))
        np.copyto(target, source)

    monkeypatch.setattr(staging, "np", SimpleNamespace(copyto=late, uint8=np.uint8))
    monkeypatch.setattr(staging, "_LEAST_PIECE", 1 << 18)
    return noted


@pytest.mark.parametrize("workers", [0, 1, 2])
def test_a_datasets_batch_is_copied_at_most_once_and_by_other_threads(gpu, copies, workers):
    module = ldk.DatasetDataModule(Numbered(30, SIZE), val=None, batch_size=3, num_workers=workers)
    batches = list(module.loader("train", device=gpu.device))
    assert all(x.is_pinned() and (x == ids[:, None]).all() for x, ids in batches)
    assert gpu.simulator.pinned_by_copy == 30 * 8  # the ids
    assert sum(size for _, size in copies) == (30 * SIZE * 4 if workers else 0)
    assert threading.current_thread() not in dict(copies)


def test_pixels_and_masks_are_pinned_without_a_further_copy(gpu, copies, folder):
    batches = list(instances(folder, image_size=128, val=None).loader("train", device=gpu.device))
    assert sum(size for _, size in copies) == sum(batch.images.numel() for batch in batches)
    assert gpu.simulator.pinned_by_copy < 128 * 128


def test_the_users_arrays_are_not_pinned(gpu):
    """torch could not follow a copy from a slice of one."""
    module = ldk.DatasetDataModule(Numbered(), collate_fn=own_collate, num_workers=1)
    batch = next(iter(module.loader("train", device=gpu.device)))
    assert batch["x"].is_pinned() and not torch.from_numpy(batch["as_array"]).is_pinned()


@pytest.mark.parametrize("name", ["transformed table", "transformed text"])
def test_transformed_rows_arrive_on_the_device(gpu, folder, name):
    assert next(iter(MODULES[name](folder, num_workers=0).loader("train", device=gpu.device))).ids.is_cuda


@pytest.mark.parametrize(("name", "most"), [("detection", 5), ("instances", 16)])
def test_v2_makes_few_transfers_for_many_images(gpu, folder, name, most):
    module = MODULES[name](folder, global_batch_size=COUNT, val=None, num_workers=0)
    (batch,) = module.loader("train", device=gpu.device)
    before = gpu.simulator.transfers
    cropped = batch.transformed(v2.Compose([v2.RandomHorizontalFlip(1), v2.CenterCrop(6)]))
    assert gpu.simulator.transfers - before <= most
    assert sum(len(own["boxes"]) for own in cropped.targets) < sum(len(own["boxes"]) for own in batch.targets)


def test_any_view_of_a_pinned_array_crosses_from_its_block(gpu):
    array = PinnedPool().empty((4, 6), np.int32)
    array[:] = np.arange(24).reshape(4, 6)
    unaligned = array.view(np.uint8).ravel()[1:9].view(np.int32)
    for view in (array, array[1:], array[:, 2::2].T, np.frombuffer(memoryview(array[2]), np.int32), unaligned):
        assert to_device(view, gpu.device).tolist() == view.tolist()
    assert gpu.simulator.pinned_by_copy == unaligned.nbytes


def test_pinning_leaves_what_it_would_break(gpu):
    class Encoded(UserDict):
        def to(self, device):
            return self

    batch = {"plain": torch.rand(2, 3), "expanded": torch.arange(3).expand(2, 3), "own": Encoded(ids=torch.ones(2))}
    result = pinned(batch)
    assert result["plain"].is_pinned() and torch.equal(result["plain"], batch["plain"])
    assert result["expanded"] is batch["expanded"] and result["own"] is batch["own"]


def test_an_error_waits_for_the_results_before_it(gpu):
    def arrivals():
        yield staging.Parcel(b"I1\n.", []), None
        raise OSError

    results = staging.opened(arrivals(), PinnedPool())
    assert next(results) == 1
    with pytest.raises(OSError):
        next(results)


def test_a_pass_that_is_left_ends_its_threads(gpu):
    module = ldk.DatasetDataModule(Numbered(30, SIZE), val=None, batch_size=3, num_workers=1)
    next(batches := iter(module.loader("train", device=gpu.device)))
    threads = [thread for thread in threading.enumerate() if thread.name.startswith("ldk-pinning")]
    batches.close()
    for thread in threads:
        thread.join(20)
    assert threads and not any(thread.is_alive() for thread in threads)


def test_spares_that_do_not_fit_are_dropped(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_UNFITTING", 4 << 20)
    pool = buffers.BufferPool()
    for mebibytes in (3, 4, 5, 6):
        pool.empty((mebibytes << 20,), np.uint8)
    assert list(map(len, pool._spares)) == [6 << 20]


@pytest.mark.parametrize(
    ("settings", "precision", "dtype"),
    [
        (None, "32-true", torch.float32),
        (None, "bf16-mixed", torch.bfloat16),
        (MixedPrecision(torch.float16), "32-true", torch.float16),
        (MixedPrecision(torch.float16, cast_root_forward_inputs=False), "32-true", torch.float32),
        (MixedPrecision(reduce_dtype=torch.float16), "32-true", torch.float32),
    ],
)
def test_model_inputs_get_the_type_that_fsdp_casts_to(monkeypatch, settings, precision, dtype):
    monkeypatch.setattr(CUDAAccelerator, "is_available", staticmethod(lambda: True))
    monkeypatch.setattr(CUDAAccelerator, "parse_devices", staticmethod(lambda devices: [0]))
    strategy = FSDPStrategy(mixed_precision=settings)
    trainer = quiet_trainer(accelerator="cuda", devices=1, strategy=strategy, precision=precision)
    assert placement_in(trainer).dtype == dtype


@pytest.mark.parametrize("workers", [0, 1])
def test_an_array_past_its_share_of_the_memory_is_not_pinned(gpu, monkeypatch, workers):
    monkeypatch.setattr(pinning, "_most_pinned", lambda: 2 * SIZE * 4)
    module = ldk.DatasetDataModule(Numbered(8, SIZE), val=None, batch_size=3, drop_last=False, num_workers=workers)
    batches = list(module.loader("train", device=gpu.device))
    assert [x.is_pinned() for x, _ in batches] == [False, False, True]
    assert all((to_device(x, gpu.device).cpu() == ids[:, None]).all() for x, ids in batches)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("kind", [ldk.DatasetDataModule, ldk.StreamDataModule])
def test_a_transform_that_uses_cuda_in_a_worker_is_told_what_to_pass(gpu, kind):
    def batches(workers):
        rows = list(torch.ones(8, 2))
        data = rows if kind is ldk.DatasetDataModule else lambda: iter(rows)
        module = kind(data, val=None, batch_size=4, train_transforms=lambda x: x.to(gpu.device), num_workers=workers)
        return list(module.loader("train"))

    with pytest.raises(ldk.DataError, match=r"forked worker.*num_workers=0"):
        batches(1)
    assert [batch.is_cuda for batch in batches(0)] == [True, True]
