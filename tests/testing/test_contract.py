"""Each subclass breaks one guarantee, in a way that people do, and the contract test must name it."""

import functools
import itertools
import os
import random
import time

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Subset, get_worker_info

from lightning_data_kit import Loader, StreamDataModule
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import Numbers, Rows


class DropsSamples(Numbers):
    def collate(self, samples):
        return super().collate(samples[1:])


class PadsWithRepeats(Numbers):
    def collate(self, samples):
        return super().collate((samples * 6)[:6])


class MisstatesItsLength(Numbers):
    class Longer(Loader):
        def __len__(self):
            return super().__len__() + 1

    def loader(self, split, **given):
        return self.Longer(run_of(self), split, given)


class StopsARankEarly(Numbers):
    class Shorter(Loader):
        __len__ = None

        def __iter__(self):
            return itertools.islice(super().__iter__(), 2 if self.placement.rank else None)

    def loader(self, split, **given):
        return self.Shorter(run_of(self), split, given)


class HasItsOwnGenerator(Numbers):
    def augment(self, sample, rng):
        return {**sample, "x": sample["x"] + np.random.default_rng().random()}


class DependsOnItsWorker(Numbers):
    def augment(self, sample, rng):
        return {**sample, "x": sample["x"] + (get_worker_info() is None)}


class SeedsGlobally(Numbers):
    def read(self, data):
        random.seed(time.time_ns())
        return super().read(data)


class ReusesItsBatch(Numbers):
    def collate(self, samples):
        batch = super().collate(samples)
        memory = vars(self).setdefault("memory", torch.empty(6, 2))
        return {**batch, "x": memory[: len(samples)].copy_(batch["x"])}


class NeverReshuffles(Numbers):
    def loader(self, split, **given):
        run_of(self).epoch_key = lambda epoch: 0
        return super().loader(split, **given)


class ForgetsItsState(Numbers):
    def load_state_dict(self, state_dict):
        pass


class SplitsByTheTrainingSeed(Numbers):
    def __init__(self, length, seed, **kwargs):
        super().__init__(length, seed=seed, split_seed=seed, **kwargs)


class AugmentsWhileReading(Numbers):
    class NoisyRows(Rows):
        def __getitem__(self, index):
            return {"id": index, "x": torch.rand(2)}

    def read(self, data):
        return self.NoisyRows(data)


class ValidatesWithADataLoader(Numbers):
    def val_dataloader(self):
        return DataLoader(Subset(Rows(self.data), self.indices("val").tolist()), batch_size=3)


class DependsOnItsRank(Numbers):
    def augment(self, sample, rng):
        return {**sample, "x": sample["x"] + int(os.environ.get("RANK", "0"))}


@pytest.mark.parametrize(
    ("broken", "message"),
    [
        (DropsSamples, "Exact: train gave"),
        (PadsWithRepeats, "Exact: train gave"),
        (MisstatesItsLength, r"Level: len\(loader\)"),
        (StopsARankEarly, "Level: ranks took"),
        (HasItsOwnGenerator, "Repeatable: training differs when it is built again"),
        (DependsOnItsWorker, "Repeatable: training differs with workers"),
        (SeedsGlobally, "Repeatable: loading changed the global random state"),
        (ReusesItsBatch, "Repeatable: a kept batch was overwritten"),
        (NeverReshuffles, "Repeatable: two epochs have the same order"),
        (ForgetsItsState, "Resumable"),
        (SplitsByTheTrainingSeed, "No leaks: the val samples change with the training seed"),
        (AugmentsWhileReading, "No leaks: reading a val sample is random"),
        (ValidatesWithADataLoader, "Exact: val differs in fit in a Trainer with 2 ranks"),
        (DependsOnItsRank, "Repeatable: the training steps differ in a Trainer with 2 ranks"),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_a_broken_guarantee_is_named(broken, message):
    with pytest.raises(AssertionError, match=message):
        check_datamodule(functools.partial(broken, 33), world_sizes=(2,))


def test_a_stream_with_a_shuffle_of_its_own_is_caught():
    def stream():
        return iter(np.random.default_rng().permutation(30))

    with pytest.raises(AssertionError, match="Repeatable: training differs"):
        check_datamodule(functools.partial(StreamDataModule, stream, val=None), world_sizes=())


def test_run_ranks_returns_each_result_and_names_the_rank_that_fails_or_hangs():
    assert run_ranks(lambda: os.environ["RANK"], 2) == ["0", "1"]
    with pytest.raises(AssertionError, match=r"(?s)Rank 0 failed.*ZeroDivisionError"):
        run_ranks(lambda: 1 / int(os.environ["RANK"]), 2)
    with pytest.raises(AssertionError, match=r"Ranks \[0\] hang"):
        run_ranks(lambda: time.sleep(60), 1, timeout=0.3)
