"""Saves what schedulers, EarlyStopping and ModelCheckpoint go by and Lightning's checkpoints lack."""

from typing import Any

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.utilities import rank_zero_info

from lightning_data_kit.engine.progress.state import State

Sums = dict[str, tuple[Any, torch.Tensor, torch.Tensor | None]]  # a metric's settings, total and number of samples


def callbacks_of(trainer: pl.Trainer, kind: type) -> list[Any]:
    """Return the Trainer's callbacks of one class."""
    return [callback for callback in trainer.callbacks if isinstance(callback, kind)]  # type: ignore[attr-defined]


def has_plateau_scheduler(trainer: pl.Trainer) -> bool:
    """Tell whether a learning rate scheduler monitors a metric."""
    return any(config.reduce_on_plateau for config in trainer.lr_scheduler_configs)


def save_monitors(trainer: pl.Trainer, saver: Any) -> State:
    """Return the latest metrics and what the monitoring callbacks have decided. ``saver`` is saving a checkpoint."""
    metrics = trainer._logger_connector._callback_metrics
    stoppers = callbacks_of(trainer, EarlyStopping)
    return {
        "metrics": {name: value.cpu() for name, value in metrics.items() if isinstance(value, torch.Tensor)},
        "stoppers": {each.state_key: each.state_dict() for each in stoppers},
        "stopped_by": [each.state_key for each in stoppers if trainer.should_stop and each.stopping_reason.value],
        "savers": {
            each.state_key: [
                trainer.global_step if each is saver else each._last_global_step_saved,
                each._defer_save_until_validation and each is not saver,
            ]
            for each in callbacks_of(trainer, ModelCheckpoint)
        },
    }


def restore_monitors(trainer: pl.Trainer, saved: State) -> None:
    """Put back what `save_monitors` returned."""
    device = trainer.strategy.root_device
    trainer._logger_connector._callback_metrics.update({name: it.to(device) for name, it in saved["metrics"].items()})
    for stopper in callbacks_of(trainer, EarlyStopping):
        if state := saved["stoppers"].get(stopper.state_key):
            stopper.load_state_dict(state)
        if stopper.state_key in saved["stopped_by"]:
            rank_zero_info("EarlyStopping had stopped this run. To train on, resume without that callback.")
            trainer.should_stop = True
    for saver in callbacks_of(trainer, ModelCheckpoint):
        if state := saved["savers"].get(saver.state_key):
            saver._last_global_step_saved, saver._defer_save_until_validation = state


class EpochSums:
    """Carries over a resume the running sums of what training logs with ``on_epoch=True``."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._restored: list[State] = []  # each rank's sums that no metric has taken up yet

    def now(self) -> Sums:
        """Return this rank's sums. Lightning replaces these tensors and never changes them, so none is copied."""
        return {
            key: (metric.meta, metric.value, getattr(metric, "cumulated_batch_size", None))
            for key, metric in self._trainer.fit_loop.epoch_loop._results.items()
            if metric.is_tensor and metric.meta.on_epoch and not metric.has_reset
        }

    def save(self, sums: Sums, together: bool) -> list[State]:
        """Return each rank's sums. Unless all ranks call this ``together``, this rank's stand for the others'."""
        trainer = self._trainer
        own = {key: _saved_sum(*entry) for key, entry in sums.items() if not entry[0].is_custom_reduction}
        ranks = [own] * trainer.world_size
        monitored = has_plateau_scheduler(trainer) or any(
            callback.monitor
            for callback in callbacks_of(trainer, EarlyStopping) + callbacks_of(trainer, ModelCheckpoint)
        )
        if together and monitored and trainer.world_size > 1 and dist.is_initialized():
            dist.all_gather_object(ranks, own)
        return [{**now, **earlier} for now, earlier in zip(ranks, self._restored or ranks, strict=True)]

    def restore(self, ranks: list[State]) -> None:
        """Take over saved sums. On another number of ranks, each gets an equal share of their total."""
        world_size = self._trainer.world_size
        if ranks and len(ranks) != world_size:
            ranks = [{key: _pooled(ranks, key, world_size) for key in ranks[0]}] * world_size
        self._restored = [dict(sums) for sums in ranks] if any(ranks) else []

    def add_restored(self) -> None:
        """Add the restored sums to the metrics that have been logged again since."""
        if not self._restored:
            return
        own, results = self._restored[self._trainer.global_rank], self._trainer.fit_loop.epoch_loop._results
        for key in own.keys() & self.now().keys():
            metric, saved = results[key], own[key]
            metric.value = _REDUCE[saved["reduce"]](torch.stack([saved["value"].to(metric.value), metric.value]))
            if saved["count"] is not None:
                metric.cumulated_batch_size = metric.cumulated_batch_size + saved["count"]
            for sums in self._restored:
                sums.pop(key, None)

    def end_epoch(self) -> None:
        """Report the restored sums of metrics that no batch has logged since."""
        trainer, ranks, self._restored = self._trainer, self._restored, []
        for key, saved in (ranks[trainer.global_rank] if ranks else {}).items():
            total = _pooled(ranks, key, 1) if saved["synced"] else saved
            value = (total["value"] / (total["count"] or 1)).to(trainer.strategy.root_device)
            trainer._logger_connector._callback_metrics.update(dict.fromkeys(saved["names"], value))


_REDUCE: dict[str, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


def _saved_sum(meta: Any, value: torch.Tensor, count: torch.Tensor | None) -> State:
    return {
        "names": [meta.name, meta.forked_name(on_step=False)],
        "reduce": "max" if meta.is_max_reduction else "min" if meta.is_min_reduction else "sum",
        "synced": meta.sync.should,
        "value": value.detach().cpu(),
        "count": None if count is None else count.item(),
    }


def _pooled(ranks: list[State], key: str, shares: int) -> State:
    found = [sums[key] for sums in ranks if key in sums]
    first = found[0]
    value = _REDUCE[first["reduce"]](torch.stack([each["value"] for each in found]))
    count = first["count"] and sum(each["count"] for each in found) / shares
    return {**first, "value": value / shares if first["reduce"] == "sum" else value, "count": count}
