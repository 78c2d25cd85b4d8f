"""Carries over a resume what training has logged with ``on_epoch=True``, so that the epoch's values are whole."""

from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
import torch.distributed as dist
from lightning_utilities import apply_to_collection
from torchmetrics import Metric

from lightning_data_kit.engine.progress.monitors import monitored_names
from lightning_data_kit.engine.progress.state import State

_REDUCE: dict[str, Any] = {"sum": torch.sum, "max": torch.max, "min": torch.min}


class RunningSums(NamedTuple):
    """The sums at one moment."""

    logged: dict[str, tuple[Any, Any, torch.Tensor | None]]  # Lightning's settings, the total, the number of samples
    restored: list[State]  # each rank's saved sums that have not been logged again yet


class EpochSums:
    """Keeps the sums of logged tensors, and the states of the torchmetrics objects that something monitors."""

    def __init__(self, trainer: pl.Trainer) -> None:
        self._trainer = trainer
        self._restored: list[State] = []

    def now(self) -> RunningSums:
        """Return this rank's sums. Lightning replaces its tensors and never changes them, so those are not copied."""
        logged = {}
        for key, result in self._results().items():
            if result.is_tensor and not result.meta.is_custom_reduction:
                logged[key] = result.meta, result.value, getattr(result, "cumulated_batch_size", None)
            elif not result.is_tensor and monitored_names(self._trainer).intersection(_names(result.meta)):
                logged[key] = result.meta, _metric_states(result.value), None
        return RunningSums(logged, self._restored)

    def save(self, sums: RunningSums, together: bool) -> list[State]:
        """Return each rank's sums. Unless all ranks call this ``together``, this rank's stand for the others'."""
        trainer = self._trainer
        own = {key: _saved(*entry) for key, entry in sums.logged.items()}
        ranks = [own] * trainer.world_size
        if together and monitored_names(trainer) and trainer.world_size > 1 and dist.is_initialized():
            dist.all_gather_object(ranks, own)
        return [{**now, **earlier} for now, earlier in zip(ranks, sums.restored or ranks, strict=True)]

    def restore(self, ranks: list[State]) -> None:
        """Take over saved sums. On another number of ranks, each gets an equal share of their total."""
        trainer = self._trainer
        if ranks and len(ranks) != trainer.world_size:
            ranks = [
                {key: _share(ranks, key, rank, trainer.world_size) for key in ranks[0]}
                for rank in range(trainer.world_size)
            ]
        self._restored = ranks if any(ranks) else []
        for saved in self._own_restored().values():
            if (metric := self._metric_of(saved)) is not None:
                _load_metric_states(metric, saved["states"])

    def add_restored(self) -> None:
        """Add the restored sums to those that have been logged again since."""
        if not self._restored:
            return
        own, results = self._own_restored(), self._results()
        for key in own.keys() & results.keys():
            result, saved = results[key], own[key]
            if result.is_tensor and "value" in saved:
                result.value = _REDUCE[saved["reduce"]](torch.stack([saved["value"].to(result.value), result.value]))
                if saved["count"] is not None:
                    result.cumulated_batch_size = result.cumulated_batch_size + saved["count"]
        left = [{key: saved for key, saved in sums.items() if key not in results} for sums in self._restored]
        self._restored = left if any(left) else []

    def end_epoch(self) -> None:
        """Report the restored sums that no batch has logged since."""
        trainer = self._trainer
        for key, saved in self._own_restored().items():
            if (metric := self._metric_of(saved)) is not None:
                value = metric.compute()
                metric.reset()
            elif "value" in saved:
                total = _pooled(self._restored, key, 1) if saved["synced"] else saved
                value = (total["value"] / (total["count"] or 1)).to(trainer.strategy.root_device)
            else:
                continue
            trainer._logger_connector._callback_metrics.update(dict.fromkeys(saved["names"], value))
        self._restored = []

    def _results(self) -> dict[str, Any]:
        results = self._trainer.fit_loop.epoch_loop._results
        return {key: result for key, result in results.items() if result.meta.on_epoch and not result.has_reset}

    def _own_restored(self) -> State:
        return self._restored[self._trainer.global_rank] if self._restored else {}

    def _metric_of(self, saved: State) -> Any:
        """Return the torchmetrics object that a saved entry is for, if it is for one that the model still has."""
        if "attribute" not in saved:
            return None
        found = dict(self._trainer.lightning_module.named_modules()).get(saved["attribute"])
        return found if isinstance(found, Metric) else None


def _names(meta: Any) -> list[str]:
    return [meta.name, meta.forked_name(on_step=False)]


def _saved(meta: Any, value: Any, count: torch.Tensor | None) -> State:
    on_cpu = apply_to_collection(value, torch.Tensor, lambda tensor: tensor.detach().cpu())
    if not isinstance(value, torch.Tensor):
        return {"names": _names(meta), "attribute": meta.metric_attribute, "states": on_cpu}
    return {
        "names": _names(meta),
        "reduce": "max" if meta.is_max_reduction else "min" if meta.is_min_reduction else "sum",
        "synced": meta.sync.should,
        "value": on_cpu,
        "count": None if count is None else count.item(),
    }


def _share(ranks: list[State], key: str, rank: int, world_size: int) -> State:
    """Return a rank's part of an entry that another number of ranks has saved. A metric's states cannot be divided."""
    first = ranks[0][key]
    if "value" in first:
        return _pooled(ranks, key, world_size)
    own = ranks[rank] if rank < len(ranks) else {}
    return {**first, "states": own[key]["states"] if key in own else {}}


def _pooled(ranks: list[State], key: str, shares: int) -> State:
    found = [sums[key] for sums in ranks if key in sums]
    first = found[0]
    value = _REDUCE[first["reduce"]](torch.stack([each["value"] for each in found]))
    count = first["count"] and sum(each["count"] for each in found) / shares
    return {**first, "value": value / shares if first["reduce"] == "sum" else value, "count": count}


def _metric_states(metric: Metric) -> State:
    """Return a copy of the states of a metric and of those that it wraps, by submodule."""
    return {
        name: {"_update_count": part.update_count}
        | {key: list(state) if isinstance(state, list) else state.clone() for key, state in part.metric_state.items()}
        for name, part in metric.named_modules()
        if isinstance(part, Metric)
    }


def _load_metric_states(metric: Metric, saved: State) -> None:
    metric.reset()
    copied = apply_to_collection(saved, torch.Tensor, lambda tensor: tensor.to(metric.device, copy=True))
    for name, part in metric.named_modules():
        for key, state in copied.get(name, {}).items():
            setattr(part, key, state)
