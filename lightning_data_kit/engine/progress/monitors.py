"""Saves what schedulers, EarlyStopping and ModelCheckpoint go by and Lightning's checkpoints lack."""

import copy
import math
from typing import Any

import lightning.pytorch as pl
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint

from lightning_data_kit.engine.progress.packages import twins
from lightning_data_kit.engine.progress.state import State
from lightning_data_kit.messages import inform


def callbacks_of(trainer: pl.Trainer, *kinds: type) -> list[Any]:
    """Return the Trainer's callbacks of these classes."""
    return [each for each in trainer.callbacks if isinstance(each, twins(*kinds))]  # type: ignore[attr-defined]


def has_plateau_scheduler(trainer: pl.Trainer) -> bool:
    """Tell whether a learning rate scheduler monitors a metric."""
    return any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)


def monitored_names(trainer: pl.Trainer) -> set[str]:
    """Return the logged names that a scheduler, EarlyStopping or ModelCheckpoint goes by."""
    callbacks = callbacks_of(trainer, EarlyStopping, ModelCheckpoint)
    return {each.monitor for each in (*trainer.lr_scheduler_configs, *callbacks) if each.monitor}


def save_monitors(trainer: pl.Trainer, saver: Any) -> State:
    """Return the latest metrics and what the monitoring callbacks have decided. ``saver`` is saving a checkpoint."""
    metrics = trainer._logger_connector._callback_metrics
    stoppers = callbacks_of(trainer, EarlyStopping)
    return {
        "metrics": {name: value.cpu() for name, value in metrics.items() if isinstance(value, torch.Tensor)},
        "stoppers": {each.state_key: each.state_dict() for each in stoppers},
        "stopped_by": [each.state_key for each in stoppers if trainer.should_stop and _has_stopped(each, metrics)],
        "savers": {
            each.state_key: [
                trainer.global_step if each is saver else each._last_global_step_saved,
                getattr(each, "_defer_save_until_validation", False) and each is not saver,
            ]
            for each in callbacks_of(trainer, ModelCheckpoint)
        },
    }


def _has_stopped(stopper: Any, metrics: State) -> bool:
    """Tell whether EarlyStopping has asked to stop. Before Lightning 2.6 it keeps no record of that in epoch 0."""
    if stopper.stopped_epoch or stopper.wait_count >= max(stopper.patience, 1):
        return True
    patient = copy.copy(stopper)
    patient.patience = math.inf  # which leaves its thresholds
    return stopper.monitor in metrics and patient._evaluate_stopping_criteria(metrics[stopper.monitor].squeeze())[0]


def restore_monitors(trainer: pl.Trainer, saved: State) -> None:
    """Put back what `save_monitors` returned."""
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics.update({name: it.to(device) for name, it in saved["metrics"].items()})
    for stopper in callbacks_of(trainer, EarlyStopping):
        if state := saved["stoppers"].get(stopper.state_key):
            stopper.load_state_dict(state)
        if stopper.state_key in saved["stopped_by"]:
            inform("EarlyStopping had stopped this run. To train on, resume without that callback.")
            trainer.should_stop = True
    for saver in callbacks_of(trainer, ModelCheckpoint):
        if state := saved["savers"].get(saver.state_key):
            saver._last_global_step_saved, saver._defer_save_until_validation = state
