"""The ranks of a plain loop read one order, whatever each was seeded with, and none waits for ever."""

import lightning.pytorch as pl
import pytest
import torch.distributed as dist

from lightning_data_kit import DataError, SubsetSampler
from lightning_data_kit.engine import shared_seed
from lightning_data_kit.testing import run_ranks
from tests.helpers import Numbers, ids_of


def in_group(function):
    def run():
        dist.init_process_group("gloo")
        result = function(dist.get_rank())
        dist.barrier()
        return result

    return run_ranks(run, 2, timeout=60)


def share(seed, rank):
    return ids_of(Numbers(batch_size=3, seed=seed).loader("train", rank=rank, world_size=2))


def test_every_trial_uses_rank_0s_seed():
    def read(rank):
        found = []
        for seed in (42, 43):
            pl.seed_everything(seed + rank)
            sampler, module = SubsetSampler(range(20)), Numbers(batch_size=3)
            found.append((list(sampler), ids_of(module.train_dataloader()), module.state_dict()["seed"]))
        return found

    for rank, found in enumerate(in_group(read)):
        assert found == [(list(SubsetSampler(range(20), seed, rank, 2)), share(seed, rank), seed) for seed in (42, 43)]


@pytest.mark.parametrize("peeker", [0, 1])
def test_a_peek_on_one_rank_neither_hangs_nor_decides_the_seed(peeker):
    def read(rank):
        pl.seed_everything(42 + rank)
        module = Numbers(batch_size=3)
        if rank == peeker:
            shared_seed.SECONDS_TO_WAIT = 0.1
            next(iter(module.train_dataloader()))
            shared_seed.SECONDS_TO_WAIT = 30
        dist.barrier()
        return ids_of(module.train_dataloader())

    assert in_group(read) == [share(42, 0), share(42, 1)]


def test_a_rank_0_that_comes_too_late_takes_the_others_seed():
    def read(rank):
        pl.seed_everything(42 + rank)
        shared_seed.SECONDS_TO_WAIT = 0.1
        batches = iter(Numbers(batch_size=3).train_dataloader())
        first = [next(batches)] if rank else []
        dist.barrier()
        return ids_of([*first, *batches])

    assert in_group(read) == [share(43, 0), share(43, 1)]


def test_different_seed_arguments_are_refused():
    def read(rank):
        for make in (
            lambda: Numbers(batch_size=3, seed=rank).train_dataloader(),
            lambda: SubsetSampler(range(9), rank),
        ):
            if not rank:
                list(make())
            dist.barrier()
            if rank:
                with pytest.raises(DataError, match="Rank 1 shuffles with seed 1 and another rank with 0"):
                    list(make())

    in_group(read)
