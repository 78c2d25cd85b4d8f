import collections
import random

import numpy as np
import pytest
import torch
from torch.utils.data import (
    BatchSampler,
    DataLoader,
    DistributedSampler,
    RandomSampler,
    Sampler,
    SequentialSampler,
    SubsetRandomSampler,
    WeightedRandomSampler,
)

from lightning_data_kit import DataError, DataModule, SubsetSampler
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Rows, flat, ids_of, quiet_trainer

LABELS = np.repeat([0, 1, 2], [40, 15, 5])


def module(**arguments):
    return DataModule(Rows(60, labels=LABELS), **({"global_batch_size": 6, "num_workers": 0} | arguments))


TRAIN = module().indices("train").tolist()
HELD_OUT = module().indices("val").tolist()


class Scrambled(Sampler):
    """Draws from a generator of its own and from the global ones, and listens to set_epoch."""

    def __init__(self, data_source):
        self.ids = list(data_source) if isinstance(data_source, list) else list(range(len(data_source)))
        self.generator, self.epoch = torch.Generator(), None

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        ids = [self.ids[i] for i in torch.randperm(len(self.ids), generator=self.generator)]
        return iter(random.sample(ids, len(ids))[self.epoch :] + ids[: self.epoch])


class Stateful(Sampler):
    """Shuffles its own list in place, and counts its own epochs."""

    def __init__(self, ids):
        self.buckets, self.passes = {"all": list(ids)}, 0

    def __iter__(self):
        self.passes += 1
        random.Random(self.passes).shuffle(self.buckets["all"])
        return iter(self.buckets["all"])


SAMPLERS = {
    "stateful": lambda: {"sampler": Stateful(TRAIN)},
    "balanced": lambda: {"sampler": "balanced"},
    "weights": lambda: {"sampler": np.arange(60)},
    "random": lambda: {"sampler": RandomSampler(range(60))},
    "with replacement": lambda: {"sampler": RandomSampler(range(60), replacement=True, num_samples=31)},
    "subset": lambda: {"sampler": SubsetRandomSampler(TRAIN[:25])},
    "weighted": lambda: {"sampler": WeightedRandomSampler(range(60), 37)},
    "weighted once": lambda: {"sampler": WeightedRandomSampler(range(60), 20, replacement=False)},
    "own": lambda: {"sampler": Scrambled(TRAIN)},
    "own class": lambda: {"sampler": Scrambled},
    "torch class": lambda: {"sampler": RandomSampler},
    "batches": lambda: {"batch_sampler": BatchSampler(RandomSampler(range(60)), 9, False)},
    "batches of own": lambda: {"batch_sampler": BatchSampler(Scrambled(TRAIN), 7, True)},
}


@pytest.mark.parametrize("make", SAMPLERS.values(), ids=SAMPLERS)
def test_samplers_are_level_repeatable_resumable_and_do_not_leak(make):
    state = random.getstate()
    loader = module(**make()).train_dataloader()
    first, second = ids_of(loader), ids_of(loader)
    assert random.getstate() == state
    assert first != second
    assert len(first) == len(second) == len(loader)
    assert not set(flat(first + second)) & set(HELD_OUT)

    stopped = module(**make())
    next(iter(stopped.train_dataloader()))
    for rank in range(3):
        resumed = module(**make())
        resumed.load_state_dict(stopped.state_dict())
        loader = resumed.loader("train", rank=rank, world_size=3)
        assert ids_of(loader) + ids_of(loader) == [batch[rank::3] for batch in first[1:] + second]


class Window(Sampler):
    """Each pass goes on where the last one stopped."""

    def __init__(self, data_source):
        self.length, self.start, self.passes = len(data_source), 0, 0.0

    def __iter__(self):
        self.passes += 0.5
        self.start += 6 + int(self.passes)
        return iter(np.arange(self.start, self.start + 6) % self.length)


class Wrapper(Sampler):
    def __init__(self, data_source):
        self.inner = Window(data_source)

    def __iter__(self):
        return iter(self.inner)


@pytest.mark.parametrize("kind", [Window, Wrapper])
def test_a_sampler_without_set_epoch_advances_as_in_a_dataloader(kind):
    plain = DataLoader(range(60), batch_size=6, sampler=kind(range(60)))
    wanted = [next(iter(plain)).tolist() for _ in range(5)]
    for sampler in (kind, kind(range(60))):
        data = module(sampler=sampler, val=None)
        assert [data.batch_at(epoch, 0)["id"].tolist() for epoch in (3, 0, 4, 1)] == [wanted[n] for n in (3, 0, 4, 1)]


def test_balanced_draws_classes_equally_and_wastes_no_draw():
    drawn = flat(ids_of(module(sampler="balanced", val=None).train_dataloader()))
    assert np.abs(np.bincount(LABELS[drawn]) - 20).max() <= 5
    counts = collections.Counter(drawn)
    assert {counts[index] for index in range(55, 60)} == {4}
    assert max(counts[index] for index in range(40)) == 1


def test_balancing_measurements_takes_no_notice_of_the_held_out_ones():
    def drawn(held_out):
        values = np.arange(60.0) ** 2
        values[HELD_OUT] = held_out
        data = DataModule(Rows(60, labels=values), batch_size=6, num_workers=0, sampler="balanced")
        return ids_of(data.train_dataloader())

    assert drawn(-1e6) == drawn(1e6 + np.arange(len(HELD_OUT)))


def test_weights_go_by_source_id_and_those_held_out_are_ignored():
    weights = np.zeros(60)
    weights[[TRAIN[3], TRAIN[-1], HELD_OUT[0]]] = 1, 3, 1000
    for sampler in (weights.tolist(), torch.tensor(weights), WeightedRandomSampler(weights, 48)):
        drawn = collections.Counter(flat(ids_of(module(sampler=sampler).train_dataloader())))
        assert drawn == {TRAIN[3]: 12, TRAIN[-1]: 36}


@pytest.mark.parametrize("arguments", [{"sampler": SequentialSampler(range(60))}, {"shuffle": False}])
def test_sequential(arguments):
    assert flat(ids_of(module(**arguments).train_dataloader())) == TRAIN


def test_listed_batches_are_the_global_batches():
    batches = [[0, 1, 4, 8], [2, 3, 6, 7], [5, 9]]
    listed = DataModule(Rows(10), val=None, batch_sampler=batches, num_workers=0)
    assert ids_of(listed.train_dataloader()) == batches
    assert ids_of(listed.loader("train", rank=1, world_size=2)) == [[1, 8], [3, 7], [9]]
    with pytest.raises(DataError, match="Batch 2 of batch_sampler has 2 samples, fewer than the 3 ranks"):
        len(listed.loader("train", rank=0, world_size=3))


class Growing(Scrambled):
    def __iter__(self):
        return iter(self.ids[: 6 * (self.epoch + 1)])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"sampler": SubsetRandomSampler(HELD_OUT)}, f"sample {HELD_OUT[0]}, which is held out"),
        ({"batch_sampler": [HELD_OUT]}, "held out"),
        ({"batch_sampler": [[60]]}, "ids go from 0 to 59"),
        ({"sampler": [1.0] * 48}, "48 weights, but the data has 60"),
        ({"sampler": [0.0] * 60}, "above zero"),
        ({"sampler": RandomSampler(range(7))}, "over 7 samples"),
        ({"sampler": DistributedSampler(range(60), 2, 0)}, "not distributed"),
        ({"sampler": "balance"}, "unknown"),
        ({"sampler": Growing(TRAIN)}, "2 batches in epoch 1 but 1"),
        ({"sampler": "balanced", "batch_sampler": [[0]]}, "not both"),
        ({"batch_size": 2}, "not both"),
        ({"global_batch_size": 50, "drop_last": True}, "no batch with drop_last"),
    ],
)
def test_what_cannot_be_done_is_refused(arguments, message):
    with pytest.raises(DataError, match=message):
        loader = module(**arguments).train_dataloader()
        list(loader), list(loader)


def test_subset_sampler():
    indices = list(range(100, 110))
    ranks = [SubsetSampler(indices, 1, rank, 3, pad=False) for rank in range(3)]
    assert sorted(flat(ranks)) == indices
    before = list(ranks[0])
    ranks[0].set_epoch(1)
    assert list(ranks[0]) != before
    padded = [SubsetSampler(indices, 1, rank, 3) for rank in range(3)]
    assert [(len(sampler), len(list(sampler))) for sampler in padded] == [(4, 4)] * 3
    assert set(flat(padded)) == set(indices)


def test_lightning_neither_shards_the_subset_sampler_again_nor_forgets_its_epoch():
    def fit():
        model = Model()
        loader = DataLoader(Rows(30), batch_size=5, sampler=SubsetSampler(range(10, 30)))
        quiet_trainer(devices=2, strategy="ddp", max_epochs=2).fit(model, loader)
        return model.trained

    trained = flat(run_ranks(fit, 2))
    epochs = [flat(ids for at, ids in trained if at == epoch) for epoch in range(2)]
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(10, 30))
    assert epochs[0] != epochs[1]


WHOLE = [[0, 1, 2], [3], [4, 5], [6, 7, 8, 9], [10], [11, 12], [13, 14]]


def dealt(made, ranks):
    loaders = [made.loader("train", rank=rank, world_size=ranks) for rank in range(ranks)]
    return [loader.set_epoch(0) or ids_of(loader) for loader in loaders]


def test_a_batch_samplers_batches_are_dealt_whole():
    whole = {"batch_sampler": WHOLE, "split_batches": False, "val": None}
    assert dealt(module(**whole), 1) == [WHOLE]
    assert dealt(module(**whole), 2) == [[WHOLE[0], WHOLE[2], WHOLE[4] + WHOLE[6]], WHOLE[1::2]]
    assert dealt(module(**whole, drop_last=True), 3) == [WHOLE[rank:6:3] for rank in range(3)]
    with pytest.raises(DataError, match="7 whole groups or batches cannot be shared among 8 ranks"):
        dealt(module(**whole), 8)


def test_whole_batches_resume_on_other_ranks():
    stopped, resumed = (module(batch_sampler=WHOLE, split_batches=False, val=None) for _ in range(2))
    batches = iter(stopped.train_dataloader())
    assert ids_of(next(batches) for _ in range(4)) == WHOLE[:4]
    for rank in range(3):
        resumed.load_state_dict(stopped.state_dict())
        assert ids_of(resumed.loader("train", rank=rank, world_size=3)) == [WHOLE[4 + rank]]
