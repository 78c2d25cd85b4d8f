"""`check_datamodule`, and the part of the contract that needs no Trainer."""

import functools
import io
import operator
import pickle
from collections.abc import Iterable
from itertools import islice
from typing import Any

import cloudpickle
import lightning.pytorch as pl
import numpy as np
import torch

from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.engine.randomness import own_random_state, random_state, seed_globals
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.engine.selection.splits import SPLITS
from lightning_data_kit.testing.in_trainers import check_in_trainers
from lightning_data_kit.testing.seen import Make, Step, Steps, Unbatch, joined, pooled, require, see, split_rows

_READ_TWICE = 8  # samples of each held-out split


def check_datamodule(
    make: Make,
    *,
    unbatch: Unbatch = split_rows,
    global_batch_size: int = 6,
    world_sizes: tuple[int, ...] = (2, 3),
    trainer_class: type = pl.Trainer,
) -> None:
    """Check that a DataModule is exact, level, repeatable, resumable and free of leaks.

    It is run in plain loops, with and without workers, and by real Trainers in several processes through fit,
    validate, test, predict and a resume on another number of ranks. In a script, call this under
    ``if __name__ == "__main__":``.

    Args:
        make: Builds the DataModule and passes on the keyword arguments that it gets: ``global_batch_size``, ``seed``
            and ``num_workers``. A few dozen samples are enough. Give it your per-sample augmentation, but no batch
            transforms, weighted sampler, ``drop_last`` or ``sharded``. Whichever splits it has are checked.
        unbatch: Takes a batch apart into samples. Pass your own to cut off padding that depends on the batch.
        global_batch_size: At least twice the largest number of ranks, and at most half of the training split.
        world_sizes: The numbers of real processes to run Trainers in. ``()`` runs none.
        trainer_class: The ``Trainer`` of ``lightning.pytorch`` or of ``pytorch_lightning``.

    Raises:
        AssertionError: Naming the first guarantee that is broken.
    """
    make = functools.partial(make, global_batch_size=global_batch_size, seed=1, num_workers=0)
    module = make()
    require(not getattr(module, "sharded", False), "A sharded stream differs with the ranks. Check it unsharded.")
    before = content_digest(random_state())
    expected = {split: _epochs(module, split, unbatch) for split in SPLITS if module.has_split(split)}
    require(content_digest(random_state()) == before, "Repeatable: loading changed the global random state.")
    _check_exact(module, expected)
    _check_repeatable(make, unbatch, expected)
    _check_no_leaks(make, unbatch, expected)
    _check_resumable(make, unbatch, expected["train"])
    check_in_trainers(make, unbatch, expected, world_sizes, trainer_class)


def _epochs(module: DataModule, split: str, unbatch: Unbatch, world_size: int = 1) -> list[Step]:
    """Return the global batches of two training epochs, or of one pass over another split."""
    ranks = []
    for rank in range(world_size):
        loader, steps = module.loader(split, rank=rank, world_size=world_size), []
        for epoch in range(2 if split == "train" else 1):
            loader.set_epoch(epoch)
            steps += _one_pass(loader, unbatch)
        loader.close()
        ranks.append(steps)
    return joined(ranks)


def _one_pass(loader: Iterable[Any], unbatch: Unbatch) -> list[Step]:
    kept = [(batch, see(batch, unbatch)) for batch in loader]
    require(all(see(batch, unbatch) == step for batch, step in kept), "Repeatable: a kept batch was overwritten.")
    length = operator.length_hint(loader, len(kept))  # a stream may have none
    require(length == len(kept), f"Level: len(loader) is {length}, but it gave {len(kept)} batches.")
    return [step for _, step in kept]


def _check_exact(module: DataModule, expected: Steps) -> None:
    for split, steps in expected.items():
        if split == "train" and getattr(module, "steps_per_epoch", None):
            continue  # such an epoch is not one pass over the samples
        wanted = sorted(module.indices(split).tolist() * (2 if split == "train" else 1))
        got = [sample.id for sample in pooled(steps)]
        require(len(got) == len(wanted), f"Exact: {split} gave {len(got)} samples, not {len(wanted)}.")
        has_ids = got[0] >= 0
        require(not has_ids or got == wanted, f"Exact: {split} did not give each of its ids once.")


def _check_repeatable(make: Make, unbatch: Unbatch, expected: Steps) -> None:
    train = expected["train"]
    half = len(train) // 2
    require(half > 1, "The training split must make at least two batches.")
    if make().shuffle:
        require(train[:half] != train[half:], "Repeatable: two epochs have the same order and draws.")
    for how, module, world_size in (
        ("when it is built again", make(), 1),
        ("with workers", make(num_workers=2), 1),
        ("after pickling", pickle.loads(cloudpickle.dumps(make())), 1),
        ("on 2 ranks", make(), 2),
        ("on 3 ranks", make(), 3),
    ):
        require(_epochs(module, "train", unbatch, world_size) == train, f"Repeatable: training differs {how}.")
        for split in expected.keys() - {"train"}:
            got = pooled(_epochs(module, split, unbatch, world_size))
            require(got == pooled(expected[split]), f"Exact: the {split} samples differ {how}.")
    require(sorted(see(make().batch_at(1, 1), unbatch)) == train[half + 1], "Repeatable: batch_at differs.")


def _check_no_leaks(make: Make, unbatch: Unbatch, expected: Steps) -> None:
    module = make(seed=2)
    for split in expected.keys() - {"train"}:
        same = pooled(_epochs(module, split, unbatch)) == pooled(expected[split])
        require(same, f"No leaks: the {split} samples change with the training seed.")
        if not run_of(module).splits.is_separate(split):
            shared = np.intersect1d(module.indices("train"), module.indices(split))
            require(not len(shared), f"No leaks: ids {shared[:5]} are in both train and {split}.")
            same = _as_read(module, split, 1) == _as_read(module, split, 2)
            require(same, f"No leaks: reading a {split} sample is random. Augment in augment or train_transforms.")


def _as_read(module: DataModule, split: str, key: int) -> str:
    with own_random_state():
        seed_globals(key)
        return content_digest(list(islice(module.datapipe(split), _READ_TWICE)))


def _check_resumable(make: Make, unbatch: Unbatch, train: list[Step]) -> None:
    for taken in (1, len(train) // 2):
        module, file = make(), io.BytesIO()
        for _ in islice(module.train_dataloader(), taken):
            pass
        torch.save(module.state_dict(), file)
        ranks = []
        for rank in range(2):
            resumed = make()
            resumed.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
            loader = resumed.loader("train", rank=rank, world_size=2)
            ranks.append([see(batch, unbatch) for _ in range(loader.epoch, 2) for batch in loader])
        require(joined(ranks) == train[taken:], f"Resumable: the steps after step {taken} differ.")
