"""Reads and sets what Lightning keeps to itself: its call stack, its loop counters and its checkpoint files."""

import contextlib
import inspect
import math
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any, NamedTuple

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.cloud_io import _load
from lightning.fabric.utilities.data import sized_len
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.loops.loop import _Loop
from lightning.pytorch.trainer.connectors.data_connector import _parse_num_batches
from lightning.pytorch.tuner.lr_finder import _LRCallback

from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.progress.packages import twin_for, twins
from lightning_data_kit.engine.progress.state import FORMAT, State
from lightning_data_kit.errors import ResumeError

TESTED_LIGHTNING = ">=2.5.2,<2.7"

_COUNTERS = ("ready", "started", "processed", "completed")


class FitPosition(NamedTuple):
    """How far a fit has come, in Lightning's epochs and batches."""

    epoch: int
    batch: int  # batches done in that epoch
    total: int  # batches done in all epochs
    is_last: bool = False  # the epoch has no more of them


@contextlib.contextmanager
def internals() -> Iterator[None]:
    """Explain a failure to find something where the tested releases of Lightning keep it."""
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise ResumeError(
            f"Lightning {pl.__version__}, or the checkpoint, does not keep its loop counters as expected ({error!r}), "
            f"so the data position would be wrong. Install lightning{TESTED_LIGHTNING}."
        ) from error


def call_stack() -> Iterator[FrameType]:
    """Yield the frames of the current call, from the inside out."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        yield frame


def calling_trainer() -> pl.Trainer | None:
    """Return the Trainer that this call is made under. One that is handed a loader tells it nothing."""
    trainer: pl.Trainer | None = _locals_of("_run", pl.Trainer).get("self")
    return trainer


def loop_setting_up() -> Any:
    """Return the Trainer's loop, if this call is made while it asks for its loaders and counts their batches."""
    return _locals_of("setup_data", _Loop).get("self")


def _locals_of(method: str, owner: type) -> dict[str, Any]:
    for frame in call_stack():
        if frame.f_code.co_name == method and isinstance(frame.f_locals.get("self"), twins(owner)):
            return frame.f_locals
    return {}


def placement_in(trainer: pl.Trainer) -> Placement:
    """Return the data-parallel rank, which tensor-parallel peers share, and the Trainer's device and precision."""
    shard = trainer.distributed_sampler_kwargs or {}
    dtype = trainer.precision_plugin.convert_input(torch.zeros(1)).dtype
    fsdp = getattr(trainer.strategy, "mixed_precision_config", None)  # its cast of the inputs passes a `Batch` by
    if fsdp and fsdp.cast_root_forward_inputs:
        dtype = fsdp.param_dtype or dtype
    device = trainer.strategy.root_device
    return Placement(shard.get("rank", 0), shard.get("num_replicas", 1), device, dtype, trainer.num_devices)


def training_loaders(trainer: pl.Trainer) -> list[Any]:
    """Return the loaders that each training batch is drawn from."""
    combined = trainer.fit_loop._combined_loader
    return [] if combined is None else combined.flattened


def evaluation_loaders(trainer: pl.Trainer) -> list[Any]:
    """Return the loaders of the running ``validate``, ``test`` or ``predict``."""
    loop: Any = trainer._active_loop
    return list(loop._combined_loader.flattened)


def epoch_length(trainer: pl.Trainer) -> float | None:
    """Return the batches in an epoch under ``limit_train_batches``, or ``None`` before the loaders are set up."""
    combined = trainer.fit_loop._combined_loader
    if combined is None or combined._iterator is None:
        return None
    length = sized_len(combined)
    return math.inf if length is None else length


def counted_batches(trainer: pl.Trainer, length: int | None) -> float:
    """Return the number of a loader's batches that the running loop takes."""
    stage = trainer.state.stage
    assert stage is not None
    limit = getattr(trainer, f"limit_{stage.dataloader_prefix}_batches")
    return twin_for(trainer, _parse_num_batches)(stage, math.inf if length is None else length, limit)


def is_cycling(trainer: pl.Trainer, loader: Any) -> bool:
    """Tell whether a CombinedLoader has run through this loader in this epoch, and so starts it again."""
    consumed = getattr(getattr(trainer.fit_loop._combined_loader, "_iterator", None), "_consumed", ())
    return any(done and each is loader for each, done in zip(training_loaders(trainer), consumed, strict=False))


def counters_at(place: FitPosition) -> dict[str, State]:
    """Return the fit loop's counters between two batches, as a checkpoint holds them."""
    begun = place.epoch + bool(place.batch)
    epochs = dict(zip(_COUNTERS, (begun, begun, place.epoch, place.epoch), strict=True))
    batches, total, none = (dict.fromkeys(_COUNTERS, count) for count in (place.batch, place.total, 0))
    return {
        "epoch_progress": {"current": epochs, "total": epochs},
        "epoch_loop.batch_progress": {"current": batches, "total": total, "is_last_batch": place.is_last},
        "epoch_loop.val_loop.batch_progress": {"current": none, "total": none, "is_last_batch": False},
    }


def epoch_number(trainer: pl.Trainer) -> int:
    """Return the number of epochs whose batches have all run. ``current_epoch`` lags behind it after a restore."""
    counters: Any = trainer.fit_loop.epoch_progress.current
    with internals():
        return int(counters.processed)


def put_first(trainer: Any, callbacks: list[pl.Callback]) -> None:
    """Put callbacks ahead of the others, but behind that of ``lr_find``, which reads its results from the first."""
    others = [each for each in trainer.callbacks if each not in callbacks]
    tuners = [each for each in others if isinstance(each, twins(_LRCallback))]
    trainer.callbacks = [*tuners, *callbacks, *(each for each in others if each not in tuners)]


def check_counters(loop_state: State) -> None:
    """Refuse a fit loop's state whose counters are not those that `set_counters` sets."""
    with internals():
        for name, counters in counters_at(FitPosition(0, 0, 0)).items():
            if loop_state[name].keys() != counters.keys() or loop_state[name]["current"].keys() != set(_COUNTERS):
                raise KeyError(name)


def set_counters(trainer: pl.Trainer, place: FitPosition) -> None:
    """Put the fit loop at a place. Its own counters disagree after a last batch, an exception or ``max_steps``."""
    loop = trainer.fit_loop
    with internals():
        trackers = (loop.epoch_progress, loop.epoch_loop.batch_progress, loop.epoch_loop.val_loop.batch_progress)
        for tracker, counters in zip(trackers, counters_at(place).values(), strict=True):
            tracker.load_state_dict(counters)


def read_checkpoint(path: Any, weights_only: bool | None) -> dict[str, Any]:
    """Load a checkpoint file to the CPU."""
    checkpoint: dict[str, Any] = _load(path, map_location="cpu", weights_only=weights_only)
    return checkpoint


def starting_checkpoint(trainer: pl.Trainer) -> dict[str, Any]:
    """Return the checkpoint that the running stage was given, if any, reading it again if Lightning has freed it."""
    arguments = _locals_of("_run", pl.Trainer)
    if not (path := arguments.get("ckpt_path")):
        return {}
    if loaded := trainer._checkpoint_connector._loaded_checkpoint:
        return loaded
    if Path(path).is_dir():  # a sharded one: FSDP's, else DeepSpeed's
        path = next((file for name in ("meta.pt", "*/*model_states.pt") for file in Path(path).glob(name)), path)
    options = {name: arguments[name] for name in arguments.keys() & {"weights_only"}}  # Lightning 2.5 has none
    return trainer.strategy.checkpoint_io.load_checkpoint(path, **options)


def instantiate(cls: type, checkpoint: dict[str, Any], state: State, arguments: dict[str, Any]) -> Any:
    """Build a DataModule from a checkpoint's hyperparameters, as LightningCLI did if it made them."""
    saved = dict(checkpoint.get(pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    if saved.get("_class_path", "").rpartition(".")[2] == cls.__name__:
        del saved["_class_path"]
    own_state = {} if checkpoint.get(FORMAT) is state else {cls.__qualname__: state}
    rebuilt = {**own_state, **checkpoint, pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY: saved}
    return _load_state(cls, rebuilt, **arguments)
