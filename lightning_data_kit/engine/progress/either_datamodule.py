"""The base class that makes a DataModule one of both Lightning packages."""

import contextvars
import dataclasses
import inspect
from types import FrameType
from typing import TYPE_CHECKING, Any

import lightning.pytorch as pl
from lightning.pytorch.core.mixins.hparams_mixin import _given_hyperparameters
from lightning.pytorch.utilities.parsing import _get_init_args

from lightning_data_kit.engine.progress.packages import pytorch_lightning, twin_for, twins


class _DefaultHook:
    """A hook as the Trainer's own package defines it. Any other counts as overridden, and would hide the model's."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, module: Any, owner: type) -> Any:
        later = owner.__mro__[owner.__mro__.index(EitherDataModule) + 1 :]
        mixins = (base for base in later if self._name in vars(base) and base not in twins(pl.core.hooks.DataHooks))
        home = next(mixins, twin_for(getattr(module, "trainer", None), pl.core.hooks.DataHooks))
        return vars(home)[self._name].__get__(module, owner)


class EitherDataModule(pl.LightningDataModule, pytorch_lightning.LightningDataModule):  # type: ignore[misc]
    """A LightningDataModule for the Trainer and the LightningCLI of either package."""

    if not TYPE_CHECKING:
        transfer_batch_to_device = _DefaultHook()
        on_before_batch_transfer = _DefaultHook()
        on_after_batch_transfer = _DefaultHook()

    def save_hyperparameters(self, *args: Any, frame: FrameType | None = None, **options: Any) -> None:
        """Save arguments to ``hparams`` as Lightning does. Under a LightningCLI they are those of its config."""
        here: Any = inspect.currentframe()
        caller = frame or here.f_back
        if pytorch_lightning.core.mixins.hparams_mixin._given_hyperparameters.get() is not None:
            pytorch_lightning.LightningDataModule.save_hyperparameters(self, *args, frame=caller, **options)
            return
        context = contextvars.copy_context()
        if frame and _given_hyperparameters.get() is None and not dataclasses.is_dataclass(self):
            # Lightning would go on to the frames outside it, and 2.5 fails on any method there that calls super().
            context.run(_given_hyperparameters.set, _get_init_args(frame)[1])
        context.run(super().save_hyperparameters, *args, frame=caller, **options)
