"""The methods of a DataModule that Lightning and Python call, each of which hands on to its `Run`."""

import copy
from collections.abc import Callable, Mapping
from typing import Any, Self

import lightning.pytorch as pl

from lightning_data_kit.engine.changes import follow_assignment
from lightning_data_kit.engine.description import described
from lightning_data_kit.engine.hyperparameters import is_for_loggers, logged_settings, saved_arguments
from lightning_data_kit.engine.loading.loader import Loader
from lightning_data_kit.engine.progress.callback import DataKitCallback
from lightning_data_kit.engine.progress.either_datamodule import EitherDataModule
from lightning_data_kit.engine.progress.internals import call_stack
from lightning_data_kit.engine.run import Run
from lightning_data_kit.messages import working


class EntryPoints(EitherDataModule):
    """The base of `DataModule`, which makes the run and the loaders."""

    _run: Run
    loader: Callable[..., Any]
    has_split: Callable[..., bool]

    # Lightning's entry points.

    @property  # type: ignore[override]
    def trainer(self) -> pl.Trainer | None:
        """The Trainer that last ran this DataModule."""
        return self._run.driver.trainer if self._run.driver else None

    @trainer.setter
    def trainer(self, trainer: pl.Trainer | None) -> None:
        self._run.driver = None if trainer is None else DataKitCallback.attach(self._run, trainer)

    def prepare_data(self) -> None:
        """Scan the running stage's data once on each machine, where the other ranks wait without a time limit."""
        run = self._run
        driver = run.running or (run.owner[0].running if run.owner else None)
        with working("Preparing the data"):
            run.kind.prepare(driver.stage if driver else "fit")

    def setup(self, stage: str | None = None) -> None:
        """Read and split the data that a stage needs. Loaders and properties also do that when they are used."""
        with working("Setting up the data"):
            self._run.kind.setup(getattr(stage, "value", stage) or "fit")

    def teardown(self, stage: str | None = None) -> None:
        """Stop all workers."""
        self._run.close()

    def train_dataloader(self) -> Loader:
        """Return the training loader."""
        loader: Loader = self.loader("train")
        if driver := self._run.running:
            driver.epochs = loader.epochs
        return loader

    def val_dataloader(self) -> Any:
        """Return the validation loader, or an empty list of loaders when there is no validation split to fit with."""
        is_optional = (driver := self._run.running) is None or driver.stage == "fit"
        return [] if is_optional and not self.has_split("val") else self.loader("val")

    def test_dataloader(self) -> Any:
        """Return the test loader."""
        return self.loader("test")

    def predict_dataloader(self) -> Any:
        """Return the prediction loader."""
        return self.loader("predict")

    @property
    def hparams_initial(self) -> Any:
        """The hyperparameters as they were first saved. Lightning's loggers get the data settings in their place."""
        return logged_settings(self._run, self.trainer) if is_for_loggers(call_stack()) else super().hparams_initial

    def _set_hparams(self, hp: Any) -> None:
        """Filter every call of Lightning's ``save_hyperparameters``, a subclass's too."""
        if isinstance(hp, Mapping):
            hp, left_out = saved_arguments(self, hp)
            if "_run" in vars(self):
                self._run.unsaved |= left_out
        super()._set_hparams(hp)

    # Python's entry points.

    def __setattr__(self, name: str, value: Any) -> None:
        if "_run" in vars(self):
            value = follow_assignment(self._run, name, value)
        super().__setattr__(name, value)

    def __copy__(self) -> Self:
        """Share what has been read, and leave out the Trainer, the loaders and their position."""
        module = object.__new__(type(self))
        getattr(module, "__setstate__", vars(module).update)(self.__getstate__())
        vars(module).update(_run=self._run.copy_for(module), _hparams=copy.copy(self.hparams))
        return module

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self))

    def __str__(self) -> str:
        """Read the data, and say what it holds and how it is split."""
        return described(self._run)
