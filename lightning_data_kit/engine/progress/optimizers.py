"""What optimizers hold beyond Lightning's checkpoint, chiefly under manual optimization."""

import copy
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.strategies import DDPStrategy, DeepSpeedStrategy, SingleDeviceStrategy
from torch.optim import Optimizer

from lightning_data_kit.engine.progress.packages import twins
from lightning_data_kit.engine.progress.state import State


class ManualGradients:
    """Knows which gradients no optimizer has applied yet, when the model calls ``backward`` and ``step`` itself.

    Running their batches again rebuilds them, unless they come from an earlier epoch or another optimizer has stepped
    meanwhile. Then they are saved.

    Attributes:
        first_batch: The batch of this epoch from which they can be rebuilt, if there is one.
    """

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self.first_batch: int | None = None
        self._waiting: list[Optimizer] = []  # those that have not stepped since the last backward pass
        self._hooks: dict[Optimizer, Any] = {}
        self._has_stepped = self._in_backward = self._unsynced = False

    def before_batch(self, batch: int) -> None:
        """Take note that a batch of this number begins."""
        for optimizer in self._trainer.optimizers:
            if isinstance(optimizer, Optimizer) and optimizer not in self._hooks:
                self._hooks[optimizer] = optimizer.register_step_post_hook(self._after_step)
        self._in_backward = False
        if not self._any_pending():
            self.first_batch = batch

    def before_backward(self) -> None:
        """Take note that gradients are being added."""
        self._waiting, self._in_backward = list(self._hooks), True
        self._unsynced = not getattr(self._trainer.strategy.model, "require_backward_grad_sync", True)

    def save(self, mid_batch: bool) -> tuple[int | None, State | None]:
        """Return the batch to go back to, if any, and the gradients to save: ``None`` if they would be wrong."""
        if not self._any_pending():
            return None, {}
        partial = mid_batch and self._in_backward
        strategy = self._trainer.strategy
        is_sharded = isinstance(strategy, twins(DeepSpeedStrategy))
        whole = isinstance(strategy, twins(SingleDeviceStrategy, DDPStrategy)) and not is_sharded
        unusable = partial or self._unsynced or not whole
        if self.first_batch is not None and (self._has_stepped or unusable):  # else the model may update itself
            return self.first_batch, {}
        # With several optimizers these are mostly leftovers that the model clears, so they are no reason to refuse.
        if unusable and len(self._hooks) == 1:
            return None, None
        pending = {id(p) for optimizer in self._waiting for p in _parameters(optimizer) if whole and p.grad is not None}
        return None, {name: p.grad for name, p in self._trainer.lightning_module.named_parameters() if id(p) in pending}

    def restore(self, gradients: State) -> None:
        """Put saved gradients back."""
        for name, parameter in self._trainer.lightning_module.named_parameters():
            if name in gradients:
                parameter.grad = gradients[name].to(parameter.device, parameter.dtype)
        self._waiting = list(self._trainer.optimizers) if gradients else []

    def close(self) -> None:
        """Stop watching the optimizers."""
        while self._hooks:
            self._hooks.popitem()[1].remove()
        self._waiting = []

    def _after_step(self, optimizer: Optimizer, *_: Any) -> None:
        self._waiting = [other for other in self._waiting if other is not optimizer]
        self.first_batch, self._has_stepped = None, True

    def _any_pending(self) -> bool:
        return any(p.grad is not None for optimizer in self._waiting for p in _parameters(optimizer))


def save_schedules(trainer: pl.Trainer) -> State:
    """Return a copy of all that a step of a learning rate scheduler changes."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    settings = [{name: value for name, value in group.items() if name != "params"} for group in groups]
    schedulers = [config.scheduler.state_dict() for config in trainer.lr_scheduler_configs]
    return copy.deepcopy({"groups": settings, "schedulers": schedulers})


def restore_schedules(trainer: pl.Trainer, saved: State) -> None:
    """Put back what `save_schedules` returned."""
    groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
    for group, settings in zip(groups, saved["groups"], strict=False):
        group.update(settings)
    for config, state in zip(trainer.lr_scheduler_configs, saved["schedulers"], strict=False):
        config.scheduler.load_state_dict(state)


def optimizer_settings(trainer: pl.Trainer) -> str:
    """Describe the optimizers and schedulers that ``configure_optimizers`` has just returned."""
    groups = [
        (type(optimizer), [{**group, "params": list(map(id, group["params"]))} for group in optimizer.param_groups])
        for optimizer in trainer.optimizers
    ]
    return repr([groups, [(type(it.scheduler), it.scheduler.state_dict()) for it in trainer.lr_scheduler_configs]])


def stateful_parts(trainer: pl.Trainer) -> list[Any]:
    """Return the optimizers and then the schedulers, or nothing if an optimizer's state is spread over the ranks."""
    if any(not isinstance(each, Optimizer) or hasattr(each, "consolidate_state_dict") for each in trainer.optimizers):
        return []
    return [*trainer.optimizers, *(config.scheduler for config in trainer.lr_scheduler_configs)]


def _parameters(optimizer: Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
