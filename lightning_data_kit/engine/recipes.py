"""Turns a DataModule's transforms, hooks and sampler into the `Recipe` that its workers follow."""

import copy
from typing import Any

from lightning_data_kit.engine.kind import overrides
from lightning_data_kit.engine.loading.assembler import Recipe
from lightning_data_kit.engine.loading.transforms import Call
from lightning_data_kit.engine.selection import sampling


def recipe_of(run: Any, split: str, rank: int, world_size: int) -> Recipe:
    """Return a split's recipe. Its hooks are those of a copy of the DataModule."""
    module, subset = copy.copy(run.module), run.splits[split]
    argument = "train_transforms" if split == "train" else "eval_transforms"
    transforms, sampled = run.kind.transforms(getattr(module, argument), argument), None
    if split == "train" and overrides(run.module, "augment"):
        transforms.append(Call(module.augment, with_rng=True))
    if split == "train" and module.batch_sampler is not None:
        sampled = sampling.batch_sampled(module.batch_sampler, subset, 0, 0, 1).order
    elif split == "train" and not isinstance(module.sampler, str | None):
        sampled = sampling.sampled(module.sampler, subset, 0, 0)
    elif split == "train" and (mixture := run.splits.mixture) is not None and mixture.is_weighted:
        sampled = mixture
    skip_errors, own_collate = module.on_error == "skip", overrides(run.module, "collate")
    return Recipe(split, subset, transforms, module.collate, skip_errors, rank, world_size, sampled, own_collate)
