"""The kind whose data is other DataModules. Each of them reads, splits and fits for itself."""

import numbers
from collections.abc import Mapping
from typing import Any, cast

from lightning_data_kit.combined.epochs import CombinedEpochs
from lightning_data_kit.engine.arguments import check_count
from lightning_data_kit.engine.epochs import Batching, Position
from lightning_data_kit.engine.kind import Kind
from lightning_data_kit.engine.progress.clocks import Pass
from lightning_data_kit.engine.progress.state import State, position_of
from lightning_data_kit.engine.run import Run
from lightning_data_kit.engine.selection.sources import Split
from lightning_data_kit.engine.selection.splitting import SPLIT_SETTINGS
from lightning_data_kit.errors import DataError, ResumeError

_OWN_ARGUMENTS = frozenset({"weights", "steps_per_epoch", "seed", "on_resume_conflict"})


class MemberSplits:
    """Stands where `Splits` would. The members check their own splits against a checkpoint."""

    has_changed = False

    def __init__(self, members: Mapping[str, Run]) -> None:
        self._members = members

    def __contains__(self, split: str) -> bool:
        return any(split in member.splits for member in self._members.values())

    def require(self, split: str) -> None:
        if split not in self:
            raise DataError(f"There is no {split} split. Pass {split}= to a member of the CombinedDataModule.")

    def find(self, split: str) -> Split:
        raise DataError("The members of a CombinedDataModule have the samples. Ask one, as in dm.members[name].")

    __getitem__ = find

    def check(self, split: str) -> None:
        pass

    @property
    def identity(self) -> State:
        found = {name: member.splits.identity for name, member in self._members.items()}
        return {key: {name: own[key] for name, own in found.items()} for key in ("data", "splits", "split_settings")}

    state = identity


class CombinedKind(Kind):
    """Keeps the members' states in its own."""

    loading_arguments = _OWN_ARGUMENTS
    fixed_arguments = frozenset(
        (Kind.loading_arguments | Kind.sample_arguments | {"members", "data", "predict", *SPLIT_SETTINGS})
        - _OWN_ARGUMENTS
    )
    has_random_access = False

    run: Run

    @property
    def batch_size_arguments(self) -> frozenset[str]:  # type: ignore[override]
        return frozenset().union(*(member.kind.batch_size_arguments for member in self.run.members.values()))

    def check_arguments(self) -> None:
        super().check_arguments()
        check_count("steps_per_epoch", self.module.steps_per_epoch)
        if (weights := self.module.weights) is None:
            return
        if not isinstance(weights, Mapping) or weights.keys() != self.run.members.keys():
            raise DataError(f"weights must be a dict with a number for each of {list(self.run.members)}.")
        if not all(isinstance(it, numbers.Real) and float(it) >= 0 for it in weights.values()) or not any(
            weights.values()
        ):
            raise DataError(f"weights={dict(weights)} must be numbers from 0 up, and not all 0.")

    def splits(self, earlier: State | None) -> Any:
        return MemberSplits(self.run.members)

    def prepare(self, stage: str) -> None:
        for member in self.run.members.values():
            member.module.prepare_data()

    def setup(self, stage: str) -> None:
        for member in self.run.members.values():
            member.module.setup(stage)

    def restore(self, fitted: State) -> State:
        saved = (self.run.saved or {}).get("members", {})
        if saved.keys() != self.run.members.keys():
            raise ResumeError(f"The checkpoint has the members {list(saved)}, not {list(self.run.members)}.")
        for name, member in self.run.members.items():
            member.restore(saved[name])
        return fitted

    def epochs(self, batching: Batching) -> Any:
        return CombinedEpochs(self.run, batching)

    def order_settings(self) -> State:
        weights, steps = self.module.weights, self.module.steps_per_epoch
        return {"members": list(self.run.members), "weights": weights and dict(weights), "steps_per_epoch": steps}

    def extra_state(self, position: State | None) -> State:
        if position and (epochs := cast(CombinedEpochs | None, self.run.training_epochs)):
            positions: dict[str, Position] = epochs.positions(position_of(position))
            for name, member in self.run.members.items():
                member.clock.latest = Pass(epochs.members[name], positions[name])
        return {"members": {name: member.state() for name, member in self.run.members.items()}}
