"""What workers do ahead of the loop: how much, and past the end of an epoch."""

import time
import weakref

import pytest
import torch
from torch.utils.data import WeightedRandomSampler

from lightning_data_kit import Augment, DataModule, DatasetDataModule, DetectionDataModule, toy
from lightning_data_kit.engine.loading import workers
from lightning_data_kit.images.assembler import ImageAssembler
from tests.helpers import Model, quiet_trainer

MIB = 1 << 20


class Large:
    """Samples of a MiB, which note that they have been read."""

    def __init__(self, folder):
        self.folder = folder

    def __len__(self):
        return 24

    def __getitem__(self, index):
        (self.folder / str(index)).touch()
        return torch.full((MIB,), index, dtype=torch.uint8)


@pytest.mark.parametrize(("room", "most"), [(100, 6), (3.5, 3), (0.1, 2)])
def test_batches_in_flight_fit_an_eighth_of_the_free_memory(tmp_path, monkeypatch, room, most):
    monkeypatch.setattr(workers, "free_memory", lambda: 8 * room * MIB)
    segments, opened = weakref.WeakSet(), workers.Parcel.open
    monkeypatch.setattr(workers.Parcel, "open", lambda *given: segments.add(given[1]) or opened(*given))
    module = DataModule(Large(tmp_path), val=None, shuffle=False, batch_size=1, num_workers=3)
    ahead = []
    for step, batch in enumerate(loader := module.train_dataloader()):
        assert batch.min() == batch.max() == step
        deadline = time.monotonic() + 10
        while len(list(tmp_path.iterdir())) < min(step + most, 24) and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.01)
        ahead.append(len(list(tmp_path.iterdir())) - step)
    assert max(ahead) == most
    assert len(segments) == 6 if most == 6 else len(segments) <= 1
    loader.close()


@pytest.fixture
def planned(monkeypatch):
    """The epoch of each job that is handed to a worker."""
    epochs = []
    monkeypatch.setattr(ImageAssembler, "for_worker", lambda _, job: epochs.append(job.epoch) or job)
    return epochs


@pytest.fixture(scope="module")
def boxes(tmp_path_factory):
    table = toy.shapes(tmp_path_factory.mktemp("boxes"), count=12, size=32)
    usual = {"image_size": 16, "val": None, "batch_size": 4, "num_workers": 2, "train_transforms": Augment(hflip=0.5)}
    return lambda **arguments: DetectionDataModule(table, **usual | arguments)


def assert_is_epoch(batches, module, epoch):
    assert len(batches) == 3
    assert all(torch.equal(batch.images, module.batch_at(epoch, step).images) for step, batch in enumerate(batches))


def test_the_next_epoch_starts_early_and_is_dropped_if_another_comes(boxes, planned):
    loader, plain = boxes().train_dataloader(), boxes()
    assert_is_epoch(list(loader), plain, 0)
    assert planned == [0] * 3
    for epoch in (1, 2, 3):
        assert_is_epoch(list(loader), plain, epoch)
        assert planned.count(epoch) == planned.count(epoch + 1) == 3
    loader.set_epoch(1)
    assert_is_epoch(list(loader), plain, 1)
    assert_is_epoch(list(loader), plain, 2)
    next(iter(loader))
    assert_is_epoch(list(loader), plain, 3)
    loader.close()


def test_a_change_between_epochs_reaches_the_first_batch(boxes, monkeypatch):
    loader = (module := boxes()).train_dataloader()
    list(loader), list(loader)
    monkeypatch.setenv("PL_GLOBAL_SEED", "5")
    assert_is_epoch(list(loader), boxes(seed=5), 2)
    list(loader)
    module.train_transforms = Augment(vflip=1)
    assert_is_epoch(list(loader), boxes(seed=5, train_transforms=Augment(vflip=1)), 4)
    loader.close()


@pytest.mark.parametrize("own", [{"train_transforms": lambda it: it}, {"sampler": WeightedRandomSampler([1] * 12, 12)}])
def test_the_users_code_never_runs_early(boxes, planned, own):
    loader = boxes(**own).train_dataloader()
    for _ in range(3):
        list(loader)
    assert planned == [0] * 3 + [1] * 3 + [2] * 3
    loader.close()


def test_a_trainer_takes_up_the_early_jobs(boxes, planned):
    class Keeping(Model):
        def training_step(self, batch, _):
            seen.append(batch)

    seen = []
    quiet_trainer(max_epochs=4).fit(Keeping(), datamodule=boxes())
    assert planned == sorted([0, 1, 2, 3, 4] * 3)
    assert_is_epoch(seen[-3:], boxes(), 3)


@pytest.mark.timeout(120)
def test_a_job_that_an_interrupt_kept_from_its_worker_is_not_part_of_the_next_pass(monkeypatch):
    take = workers._Tasks.__next__

    def interrupted(tasks):
        if tasks.ready and tasks.ready[0].job.share.ids[0] == 4:
            raise KeyboardInterrupt
        return take(tasks)

    loader = DatasetDataModule(list(range(8)), val=None, shuffle=False, batch_size=2, num_workers=1).loader("train")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(workers._Tasks, "__next__", interrupted)
        list(loader)
    loader.set_epoch(1)
    assert torch.cat(list(loader)).tolist() == list(range(8))
