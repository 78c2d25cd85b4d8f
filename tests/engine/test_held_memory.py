"""What a loader holds besides the batch in use, and batches that cannot fit."""

import contextlib
import gc
import multiprocessing
import weakref

import numpy as np
import pytest
import torch

from lightning_data_kit import CombinedDataModule, DataError, DataModule, DetectionDataModule, ImageDataModule, toy
from lightning_data_kit.engine.loading import buffers, workers
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.images import kind
from tests.helpers import Model, quiet_trainer

MIB, GIB = 1 << 20, 1 << 30


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    return toy.shapes(tmp_path_factory.mktemp("boxes"), count=16, size=32)


@pytest.fixture(autouse=True)
def own_pools(monkeypatch):
    monkeypatch.setattr(buffers, "_pools", weakref.WeakValueDictionary())


@pytest.mark.parametrize("arguments", [{}, {"num_workers": 1}, {"batch_transforms": lambda batch: batch}])
def test_a_loader_keeps_no_batch_that_it_has_given(table, arguments):
    module = DetectionDataModule(table, val=None, batch_size=4, **{"num_workers": 0} | arguments)
    batches = iter(module.train_dataloader())
    for _ in range(4):
        images = weakref.ref(next(batches).images)
        assert images() is None
    module.teardown()


def test_a_combined_loader_keeps_none_either(table):
    members = {name: DetectionDataModule(table, val=None, batch_size=4, num_workers=0) for name in "ab"}
    batches = iter(CombinedDataModule(members).train_dataloader())
    images = weakref.ref(next(batches)["b"].images)
    assert images() is None


def test_training_and_validation_use_one_batchs_memory_in_turn(table):
    class Noting(Model):
        def training_step(self, batch, _):
            memory.append(batch.images.data_ptr())

        def validation_step(self, batch, _):
            memory.append(batch.images.data_ptr())

    memory = []
    module = DetectionDataModule(table, val=0.25, image_size=128, batch_size=4, num_workers=0)
    quiet_trainer(max_epochs=2, num_sanity_val_steps=0).fit(Noting(), datamodule=module)
    assert len(memory) == 8 and len(set(memory)) == 1


def memory_of_an_array(pool, size):
    pool.empty((size,), np.uint8)
    return weakref.ref(pool._spares[-1])


def test_one_pools_large_spares_go_when_another_needs_memory(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_UNFITTING", 4 * MIB)
    first, second = buffers.BufferPool(), buffers.BufferPool()
    memory = memory_of_an_array(first, 5 * MIB)
    assert memory() is not None
    second.empty((6 * MIB,), np.uint8)
    assert memory() is None


def test_forked_workers_inherit_no_large_spares(monkeypatch):
    monkeypatch.setattr(buffers, "_MOST_UNFITTING", MIB)
    memory = memory_of_an_array(pool := buffers.BufferPool(), 2 * MIB)
    list(DataModule(list(range(4)), val=None, num_workers=1).train_dataloader())
    assert memory() is None and not pool._spares


def test_a_cleared_pool_takes_nothing_back():
    pool = buffers.BufferPool()
    memory = memory_of_an_array(pool, MIB)
    array = pool.empty((MIB,), np.uint8)
    pool.clear()
    assert memory() is not None
    del array
    assert memory() is None


def test_idle_loaders_share_one_allowance_for_their_rings(monkeypatch):
    gc.collect()
    monkeypatch.setattr(workers, "_at_rest", weakref.WeakKeyDictionary())
    monkeypatch.setattr(workers, "_MOST_IDLE_SCRATCH", MIB)
    monkeypatch.setattr(workers, "free_memory", lambda: 16 * 3 * MIB)  # for one idle ring of two slots
    before, data = set(multiprocessing.active_children()), [torch.full((MIB,), n, dtype=torch.uint8) for n in range(3)]
    loaders = [DataModule(data, val=None, shuffle=False, batch_size=1, num_workers=1).loader("train") for _ in range(3)]
    for loader in loaders:
        assert [int(batch.max()) for batch in loader] == [0, 1, 2]
    (kept,) = set(multiprocessing.active_children()) - before
    for loader in loaders:
        assert [int(batch.min()) for batch in loader] == [0, 1, 2]
    assert set(multiprocessing.active_children()) - before == {kept}
    loaders[0].close()


class Phone:
    """Photos of 12 megapixels that take no memory, upright and on their sides."""

    def __init__(self):
        self.read = set()

    def __len__(self):
        return 64

    def __getitem__(self, index):
        self.read.add(index)
        return {"image": np.broadcast_to(np.uint8(7), ((3024, 4032, 3), (4032, 3024, 3))[index % 2])}


@pytest.mark.parametrize(
    ("free", "ranks", "words"),
    [(4, 1, r"3024 by 4032 .* 7\.6 GiB .* 4\.0 GiB .* at most 16"), (18, 2, r"4032 by 4032 .* 10\.2 GiB .* 9\.0 GiB")],
)
def test_photos_that_cannot_fit_are_refused_at_the_first_that_shows_it(monkeypatch, free, ranks, words):
    monkeypatch.setattr(kind, "attainable", lambda: free * GIB)
    monkeypatch.setattr(
        "lightning_data_kit.engine.run.Run.placement", lambda *_, **__: Placement(local_processes=ranks)
    )
    module = ImageDataModule(photos := Phone(), val=None, shuffle=False, batch_size=32, num_workers=0)
    with pytest.raises(DataError, match=words) as raised:
        next(iter(module.train_dataloader()))
    assert all(name in str(raised.value) for name in ("image_size", "max_side", "batch_size"))
    assert len(photos.read) <= 8


def test_a_worker_refuses_an_image_size_that_cannot_fit(table, monkeypatch):
    monkeypatch.setattr(kind, "attainable", lambda: GIB)
    module = DetectionDataModule(table, val=None, image_size=2048, batch_size=16, num_workers=1)
    with pytest.raises(DataError, match=r"smaller image_size .* batch_size of at most 12"):
        next(iter(module.train_dataloader()))


def test_a_small_batch_is_tried_whatever_is_free(table, monkeypatch):
    monkeypatch.setattr(kind, "attainable", lambda: 0)
    assert len(next(iter(DetectionDataModule(table, batch_size=4, num_workers=0).train_dataloader())).images) == 4


@pytest.mark.parametrize("hook", ["training_step", "validation_step"])
def test_a_trainer_that_an_exception_has_stopped_keeps_no_batch(table, hook):
    def fail(self, batch, *_):
        given.append(weakref.ref(batch.images))
        raise ZeroDivisionError

    given, trainer = [], quiet_trainer(max_epochs=1)
    steps = dict.fromkeys(("training_step", "validation_step"), lambda *_: None) | {hook: fail}
    with contextlib.suppress(ZeroDivisionError):
        trainer.fit(type("Failing", (Model,), steps)(), DetectionDataModule(table, num_workers=0))
    assert [images() for images in given] == [None]
