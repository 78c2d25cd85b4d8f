"""Everything that depends on Lightning's internals.

Lightning restores its batch counter but no data position, and its counters are inconsistent in a checkpoint from
the last batch, an exception or ``max_steps``. So the position is derived from the batches that the optimiser has
seen, and on loading the counters are rewritten to one clean form that agrees with it.
"""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities.cloud_io import _load
from lightning.pytorch.core.saving import _load_state
from lightning.pytorch.trainer.states import TrainerFn, TrainerStatus
from lightning.pytorch.utilities.model_helpers import is_overridden

from lightning_data_kit.engine.arguments import without_secrets
from lightning_data_kit.engine.loading.placement import Placement
from lightning_data_kit.engine.progress.schedule import Pass, Position, Schedule
from lightning_data_kit.engine.progress.state import FORMAT, State, find_state, saved_position
from lightning_data_kit.engine.ranks.callback import UnevenRanks
from lightning_data_kit.engine.selection.splitting import is_absent
from lightning_data_kit.errors import DataError, ResumeError

if TYPE_CHECKING:
    from lightning_data_kit.engine.datamodule import DataModule

TESTED_LIGHTNING = ">=2.6.0,<2.7"

_COUNTERS = ("ready", "started", "processed", "completed")


class TrainerLink(pl.Callback):
    """Joins a DataModule to the Trainer that runs it. The DataModule adds it, so users never do.

    Attributes:
        schedule: That of the training loader, once there is one.
        batch_size: The number of samples in the batch that a loader has just yielded.
    """

    def __init__(self, module: "DataModule", trainer: pl.Trainer) -> None:
        self.module, self.trainer = module, trainer
        self.schedule: Schedule | None = None
        self.batch_size: int | None = None
        self._resumed: tuple[Position, int] = (Position(-1), 0)  # where a resumed run began, and at which batch
        self._unconfirmed = False
        self._global_step_before = 0

    @classmethod
    def attach(cls, module: "DataModule", trainer: pl.Trainer) -> "TrainerLink":
        """Return the link between the two, made the Trainer's first callback in place of any other link."""
        callbacks = getattr(trainer, "callbacks", [])
        link = next((c for c in callbacks if isinstance(c, cls) and c.module is module), None) or cls(module, trainer)
        others = [c for c in callbacks if not isinstance(c, cls | UnevenRanks)]
        trainer.callbacks = [link, UnevenRanks(), *others]  # type: ignore[attr-defined]
        if trainer.state.fn == TrainerFn.FITTING and not is_overridden("validation_step", trainer.lightning_module):
            link._turn_off_absent_validation()  # now, or Lightning warns of a loader that goes unused
        return link

    @property
    def is_running(self) -> bool:
        """Whether the Trainer is inside fit, validate, test or predict with this DataModule."""
        return self.trainer.state.status == TrainerStatus.RUNNING and self._is_current

    @property
    def _is_current(self) -> bool:
        return self.trainer.datamodule is self.module  # type: ignore[attr-defined]

    @property
    def _loop(self) -> Any:
        return self.trainer.fit_loop

    @property
    def overfits(self) -> bool:
        """Whether every epoch is to repeat the first one's batches."""
        return bool(getattr(self.trainer, "overfit_batches", 0))

    def begin(self, schedule: Schedule) -> Pass:
        """Start a pass at the Trainer's epoch."""
        self.schedule = schedule if self.schedule is None else self.schedule
        with _internals():
            # `estimated_stepping_batches` may start a pass before Lightning has restored its counters.
            epoch = max(self._loop.epoch_progress.current.processed, self._resumed[0].epoch)
        return Pass(schedule, self._start(epoch)[0])

    def position(self) -> State | None:
        """Return the place after the last batch whose gradients the optimiser has applied."""
        if self.schedule is None:
            return None
        trainer = self.trainer
        with _internals():
            epochs, progress = self._loop.epoch_progress.current, self._loop.epoch_loop.batch_progress
            ready, started, done = progress.current.ready, progress.current.started, progress.current.processed
            stepped_then_failed = ready > done and trainer.global_step > self._global_step_before
            limit = trainer.num_training_batches
            ended_early = progress.is_last_batch and ready == done and (started < done or limit == math.inf)
            done, total = done + stepped_then_failed, progress.total.processed + stepped_then_failed
            if done and (done >= limit or ended_early):
                return saved_position(self.schedule, Position(epochs.started), total)
            start, first = self._start(epochs.started - 1 if done else epochs.processed)
        unapplied = min(done % trainer.accumulate_grad_batches, done - first)  # these gradients are in no checkpoint
        return saved_position(self.schedule, self.schedule.after(start, done - first - unapplied), total - unapplied)

    def _start(self, epoch: int) -> tuple[Position, int]:
        """Return where this run began an epoch, and Lightning's batch number there."""
        return self._resumed if self._resumed[0].epoch == epoch else (Position(epoch), 0)

    def setup(self, trainer: pl.Trainer, pl_module: pl.LightningModule, stage: str) -> None:
        if not self._is_current:
            return
        with _internals():
            connector = trainer._checkpoint_connector
            # No hook is called for every checkpoint: weights-only ones skip the callbacks.
            restore = functools.partial(self._restore, type(connector).restore_datamodule)
            connector.restore_datamodule = restore  # type: ignore[method-assign]
        self._hide_secrets_in_saved_config()
        if stage == TrainerFn.FITTING:
            self.schedule, self._resumed, self._unconfirmed = None, (Position(-1), 0), False
            self._turn_off_absent_validation()  # only now, or Lightning warns of a step that goes unused
            self._agree_across_ranks()

    def _turn_off_absent_validation(self) -> None:
        if is_absent(self.module.val) and not self.module._overrides("val_dataloader"):
            self.trainer.fit_loop.epoch_loop.val_loop._data_source.instance = self.trainer.lightning_module

    def _hide_secrets_in_saved_config(self) -> None:
        for callback in self.trainer.callbacks:  # type: ignore[attr-defined]
            if any(base.__name__ == "SaveConfigCallback" for base in type(callback).__mro__):
                callback.config = config = callback.config.clone()
                for key in [key for key in config.keys() if key.startswith("data.")]:  # noqa: SIM118
                    config[key] = without_secrets(config[key], key.rpartition(".")[2])

    def _agree_across_ranks(self) -> None:
        """Give all ranks one seed, also under ``seed_everything(seed + rank)``, and see that they have one dataset."""
        strategy, identity = self.trainer.strategy, self.module._identity()
        self.module._run.seed = None
        self.module._run.seed, first = strategy.broadcast((self.module._seed(), identity))
        same = (first["data"], first["splits"]) == (identity["data"], identity["splits"])
        if not strategy.reduce_boolean_decision(same):
            raise DataError(
                f"The ranks do not see the same training data and splits. Rank 0 has {first['data']}, and rank "
                f"{self.trainer.global_rank} has {identity['data']}. Give every rank all of it, in one order."
            )

    def _restore(self, restore_datamodule: Any) -> None:
        connector = self.trainer._checkpoint_connector
        checkpoint = connector._loaded_checkpoint
        state = find_state(checkpoint) if self._is_current else None
        if state is not None:
            self.module._restore(state)  # also when a subclass's load_state_dict does not call ours
            if checkpoint.get(FORMAT) is not state:
                checkpoint.setdefault(type(self.module).__qualname__, state)
        restore_datamodule(connector)
        if state is not None and self.trainer.state.fn == TrainerFn.FITTING and state["position"] is not None:
            self.schedule = self.module._schedule("train", placement_in(self.trainer).world_size)
            self._rewrite_counters(checkpoint, self.module._resume_point(self.schedule), state["position"]["batches"])

    def _rewrite_counters(self, checkpoint: dict[str, Any], position: Position, total: int | None) -> None:
        assert self.schedule is not None
        batch = self.schedule.batch_number(position)
        opened = position.epoch + bool(position.offset)
        epochs = dict(zip(_COUNTERS, (opened, opened, position.epoch, position.epoch), strict=True))
        batches, total_batches = dict.fromkeys(_COUNTERS, batch), dict.fromkeys(_COUNTERS, total or batch)
        none = dict.fromkeys(_COUNTERS, 0)
        clean: dict[str, dict[str, Any]] = {
            "epoch_progress": {"current": epochs, "total": dict(epochs)},
            "epoch_loop.batch_progress": {"current": batches, "total": total_batches, "is_last_batch": False},
            "epoch_loop.val_loop.batch_progress": {"current": none, "total": dict(none), "is_last_batch": False},
        }
        with _internals():
            loop = checkpoint["loops"]["fit_loop"]
            for name, counters in clean.items():
                for known in (loop[name], self.trainer.fit_loop.state_dict()[name]):
                    if known.keys() != counters.keys() or known["current"].keys() != none.keys():
                        raise KeyError(name)
            loop.update(clean)
        self._resumed, self._unconfirmed = (position, batch), True

    def on_save_checkpoint(
        self, trainer: pl.Trainer, pl_module: pl.LightningModule, checkpoint: dict[str, Any]
    ) -> None:
        if self._is_current and find_state(checkpoint) is None:  # a subclass's state_dict does not call ours
            checkpoint[FORMAT] = self.module._state()

    def on_train_batch_start(self, trainer: pl.Trainer, pl_module: Any, batch: Any, batch_idx: int) -> None:
        self._global_step_before = trainer.global_step
        if self._unconfirmed:
            self._unconfirmed = False
            with _internals():
                if (trainer.current_epoch, batch_idx) != (self._resumed[0].epoch, self._resumed[1]):
                    raise KeyError(f"resumed at epoch {trainer.current_epoch}, batch {batch_idx}")
        self._tell_batch_size()

    def _tell_batch_size(self, *_: Any, **__: Any) -> None:
        """Spare Lightning its guess, which warns or goes wrong when targets differ in length."""
        if self.batch_size is not None and (results := self.trainer._results) is not None:
            results.batch_size, self.batch_size = float(self.batch_size), None  # type: ignore[assignment]

    def _count_in_floats(self, *_: Any, **__: Any) -> None:
        """Keep a synced mean exact. Lightning averages the ranks' sample counts, and truncates integer ones."""
        if self.trainer.world_size > 1:
            for metric in (self.trainer._results or {}).values():
                count = getattr(metric, "cumulated_batch_size", None)
                if count is not None and not count.is_floating_point():
                    metric.cumulated_batch_size = count.float()

    on_validation_batch_start = on_test_batch_start = _tell_batch_size
    on_train_batch_end = on_validation_batch_end = on_test_batch_end = _count_in_floats

    def teardown(self, *_: Any, **__: Any) -> None:
        self.module._run.close()

    on_exception = teardown


def placement_in(trainer: pl.Trainer) -> Placement:
    """Return the data-parallel rank, which tensor-parallel peers share, and the Trainer's device and precision."""
    shard = trainer.distributed_sampler_kwargs or {}
    dtype = trainer.precision_plugin.convert_input(torch.zeros(1)).dtype
    device = trainer.strategy.root_device
    return Placement(shard.get("rank", 0), shard.get("num_replicas", 1), device, dtype, trainer.num_devices)


def calling_trainer() -> pl.Trainer | None:
    """Return the Trainer that this call is made under. One that is handed a loader tells it nothing."""
    frame = inspect.currentframe()
    while frame := frame and frame.f_back:
        if frame.f_code.co_name == "_run" and isinstance(trainer := frame.f_locals.get("self"), pl.Trainer):
            return trainer
    return None


def read_checkpoint(path: Any, weights_only: bool | None) -> dict[str, Any]:
    """Load a checkpoint file to the CPU."""
    options = {} if weights_only is None else {"weights_only": weights_only}
    checkpoint: dict[str, Any] = _load(path, map_location="cpu", **options)
    return checkpoint


def instantiate(cls: type, checkpoint: dict[str, Any], state: State, arguments: dict[str, Any]) -> Any:
    """Build a DataModule from a checkpoint's hyperparameters, as LightningCLI did if it made them."""
    saved = dict(checkpoint.get(pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY, {}))
    if saved.get("_class_path", "").rpartition(".")[2] == cls.__name__:
        del saved["_class_path"]
    own_state = {} if checkpoint.get(FORMAT) is state else {cls.__qualname__: state}
    rebuilt = {**own_state, **checkpoint, pl.LightningDataModule.CHECKPOINT_HYPER_PARAMS_KEY: saved}
    return _load_state(cls, rebuilt, **arguments)


@contextlib.contextmanager
def _internals() -> Iterator[None]:
    try:
        yield
    except (AttributeError, KeyError) as error:
        raise ResumeError(
            f"Lightning {pl.__version__}, or the checkpoint, does not keep its loop counters as expected ({error!r}), "
            f"so the data position would be wrong. Install lightning{TESTED_LIGHTNING}."
        ) from error
