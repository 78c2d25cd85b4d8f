"""`CombinedDataModule`."""

import copy
from collections.abc import Mapping
from typing import Any, Literal, NoReturn

from lightning_data_kit.combined.kind import CombinedKind
from lightning_data_kit.combined.loader import MembersLoader
from lightning_data_kit.datamodule import DataModule
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.named_sets import set_names
from lightning_data_kit.engine.run import run_of
from lightning_data_kit.errors import DataError
from lightning_data_kit.inspection import Inspector, Report


class CombinedDataModule(DataModule):
    """Trains on several DataModules of any kinds, for semi-supervised and multi-task work.

    A training step is a dict with a batch from each member, or with ``weights`` from one member. A member that
    runs out starts its next epoch, in a new order. Validation, test and prediction have a loader for each member.

    Args:
        members: The DataModules by name. Each has its own batch size, splits and transforms.
        weights: Each member's share of the steps, by name.
        steps_per_epoch: By default the longest member's number of batches, or with ``weights`` the sum over members.
        seed: Seeds the choice of member for each step, and the shuffle of members without a seed of their own.
        on_resume_conflict: ``"next_epoch"`` skips the rest of a checkpoint's epoch if ``weights`` have changed.

    Example:
        >>> labeled = DatasetDataModule([(float(n), n % 2) for n in range(20)], batch_size=4, num_workers=0)
        >>> unlabeled = DatasetDataModule([float(n) for n in range(200)], val=None, batch_size=16, num_workers=0)
        >>> dm = CombinedDataModule({"labeled": labeled, "unlabeled": unlabeled})
        >>> list(next(iter(dm.train_dataloader())))
        ['labeled', 'unlabeled']
    """

    def __init__(
        self,
        members: dict[str, DataModule],
        weights: dict[str, float] | None = None,
        steps_per_epoch: int | None = None,
        *,
        seed: int | None = None,
        on_resume_conflict: Literal["raise", "next_epoch"] = "raise",
    ) -> None:
        super().__init__(seed=seed, on_resume_conflict=on_resume_conflict)
        modules = list(members.values()) if isinstance(members, Mapping) else []
        if not modules or not all(
            isinstance(it, DataModule) and not isinstance(it, CombinedDataModule) for it in modules
        ):
            raise DataError("members must be a dict of lightning_data_kit DataModules by name, none of them combined.")
        if len(set(map(id, modules))) < len(modules):
            raise DataError("A DataModule can be only one member. Give copy.copy(dm) as the other.")
        if any(set_names(run_of(member)) for member in modules):
            raise DataError("A member cannot have val_sets or test_sets. Give it val and test.")
        self.weights, self.steps_per_epoch = weights, steps_per_epoch
        self._run.adopt({name: run_of(member) for name, member in members.items()})
        self._compose(CombinedKind, Inspector)

    @property
    def members(self) -> dict[str, DataModule]:
        """The DataModules by name."""
        return {name: run.module for name, run in self._run.members.items()}

    def loader(self, split: str, **placement: Any) -> Any:
        """Return the training loader, or for another split a dict with a loader for each member that has it."""
        if split == "train":
            return MembersLoader(self._run, split, placement)
        self._run.splits.require(split)
        members = (name for name, member in self._run.members.items() if split in member.splits)
        loaders = {name: Loader(self._run, split, placement, name) for name in members}
        return next(iter(loaders.values())) if split == "predict" and len(loaders) == 1 else loaders

    def check(self) -> Report:
        """Check each member. Splits are named as in ``"labeled/train"``."""
        report = Report(type(self).__name__, grouping="Each member has its own: dm.members[name].check().groups().")
        for name, member in self.members.items():
            own = member.check()
            report.include(own, {split: f"{name}/{split}" for split in ("train", "val", "test", "predict")}, name)
        return report

    def preview(self, *_: Any, **__: Any) -> NoReturn:
        """Raise a `DataError`. Call ``members[name].preview()`` instead."""
        raise DataError("Preview a member, as in dm.members[name].preview().")

    def __copy__(self) -> "CombinedDataModule":
        module = super().__copy__()
        run_of(module).adopt({name: run_of(copy.copy(member)) for name, member in self.members.items()})
        return module

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._run.adopt(self._run.members)

    def __str__(self) -> str:
        return "\n".join(f"{name}: {member}" for name, member in self.members.items())
