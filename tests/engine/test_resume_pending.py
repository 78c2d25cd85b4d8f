"""Validation, hooks and scheduler steps that were still to come at a checkpoint happen exactly once."""

import functools
import itertools
import os
import random
import shutil

import lightning.pytorch as pl
import pytest
import torch
import torchmetrics
from lightning.pytorch.callbacks import (
    EarlyStopping,
    GradientAccumulationScheduler,
    ModelCheckpoint,
    StochasticWeightAveraging,
)

from lightning_data_kit import ResumeError
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, flat, quiet_trainer

EPOCHS, BATCHES = 3, 6


class Stop(Exception):
    pass


class Plateaus(Model):
    """Has a scheduler of each kind. Their metrics never improve enough, so each step of theirs shows."""

    def __init__(self, monitor="loss", interval="epoch"):
        super().__init__()
        self.monitor, self.interval, self.rates, self.ends = monitor, interval, [], []

    def training_step(self, batch, batch_idx):
        self.rates.append(self.optimizers().param_groups[0]["lr"])
        loss = super().training_step(batch, batch_idx)
        self.log("train_loss", loss, on_epoch=True, sync_dist=True)
        return loss

    def validation_step(self, batch):
        self.log("loss", (batch["x"] @ self.weight - 1).square().mean(), sync_dist=True)

    def on_validation_end(self):
        self.ends += [] if self.trainer.sanity_checking else [("validation", self.current_epoch, self.global_step)]

    def on_train_epoch_end(self):
        self.ends.append(("epoch", self.current_epoch, self.global_step))

    def on_save_checkpoint(self, checkpoint):
        checkpoint["ends"] = list(self.ends)

    def on_load_checkpoint(self, checkpoint):
        self.ends = checkpoint["ends"]

    def configure_optimizers(self):
        optimizer, schedulers = super().configure_optimizers(), torch.optim.lr_scheduler
        plateau = schedulers.ReduceLROnPlateau(optimizer, factor=0.8, patience=0, threshold=1e6, threshold_mode="abs")
        return [optimizer], [
            {"scheduler": plateau, "monitor": self.monitor, "interval": self.interval, "strict": False},
            {"scheduler": schedulers.ExponentialLR(optimizer, 0.99), "interval": "step"},
            schedulers.ExponentialLR(optimizer, 0.9),
        ]


class Measuring(Plateaus):
    """Monitors a torchmetrics object, and notes each epoch's values."""

    def __init__(self):
        super().__init__("mean")
        self.mean = torchmetrics.MeanMetric()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        self.mean.update(batch["id"] * (self.current_epoch + 1))
        self.log("mean", self.mean, on_step=False, on_epoch=True)
        self.log("total", batch["id"].sum().float(), on_step=False, on_epoch=True, reduce_fx="sum", sync_dist=True)
        return loss

    def on_train_epoch_end(self):
        self.ends.append([self.trainer.callback_metrics[name].item() for name in ("mean", "total")])


class Manual(Plateaus):
    """Steps after every fourth batch, so the gradients of an epoch's last two reach into the next."""

    automatic_optimization = False

    def training_step(self, batch, batch_idx):
        self.manual_backward(super().training_step(batch, batch_idx))
        if (batch_idx + 1) % 4 == 0:
            self.optimizers().step()
            self.optimizers().zero_grad()

    def on_train_epoch_end(self):
        super().on_train_epoch_end()
        self.lr_schedulers().step()

    def configure_optimizers(self):
        optimizer = Model.configure_optimizers(self)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


class TwoOptimizers(Plateaus):
    """One steps after every batch, and the other after every third."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        self.bias = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, batch_idx):
        self.manual_backward(Model.training_step(self, batch, batch_idx) * (self.bias + 1))
        for optimizer in self.optimizers()[: 1 + (batch_idx % 3 == 2)]:
            optimizer.step()
            optimizer.zero_grad()

    def configure_optimizers(self):
        return [torch.optim.SGD([parameter], lr=0.01, momentum=0.9) for parameter in (self.weight, self.bias)]


SETUPS = {
    "each epoch": (Plateaus, {}),
    "every other epoch": (Plateaus, {"check_val_every_n_epoch": 2, "num_sanity_val_steps": 2}),
    "within epochs": (functools.partial(Plateaus, interval="step"), {"val_check_interval": 4}),
    "across epochs": (Plateaus, {"val_check_interval": 4, "check_val_every_n_epoch": None, "max_steps": 18}),
    "training loss": (functools.partial(Plateaus, "train_loss"), {}),
    "accumulating": (
        functools.partial(Plateaus, "train_loss"),
        {"accumulate_grad_batches": 4, "val_check_interval": 1},
    ),
    "metric object": (Measuring, {"accumulate_grad_batches": 2}),
    "scheduled accumulation": (Plateaus, {"schedule": {0: 2, 1: 4, 2: 3}}),
    "stops early": (Plateaus, {"val_check_interval": 3, "patience": 3}),
    "manual": (Manual, {}),
    "manual, no validation": (Manual, {"limit_val_batches": 0}),
    "two optimizers": (TwoOptimizers, {}),
}
HOOKS = [
    *("on_train_epoch_start", "on_train_batch_start", "on_train_batch_end"),
    *("on_validation_batch_end", "on_validation_end", "on_train_epoch_end"),
]


class Saver(pl.Callback):
    """Saves a checkpoint in every hook, and beside it ModelCheckpoint's folder as it is then."""

    def __init__(self, folder):
        self.folder, self.saved = folder, []
        for hook in HOOKS:
            setattr(self, hook, functools.partial(self.save, hook))

    def save(self, hook, trainer, *_, **__):
        if self.folder and not trainer.sanity_checking:
            self.saved.append(self.folder / f"{len(self.saved)}-{hook}.ckpt")
            trainer.save_checkpoint(self.saved[-1])


class LateSaver(Saver, pl.callbacks.Checkpoint):
    """Runs where a ModelCheckpoint does: after the model's hook and EarlyStopping, but before the next one."""


class Raiser(pl.Callback):
    """Raises at one call of a hook, and saves a checkpoint then."""

    def __init__(self, path=None, hook="unused", calls=0):
        self.path, self.calls = path, calls
        setattr(self, hook, self.count)

    def count(self, trainer, *_, **__):
        self.calls -= not trainer.sanity_checking
        if self.calls < 0:
            raise Stop

    def on_exception(self, trainer, *_):
        trainer.save_checkpoint(self.path)


def fit(setup, folder, callbacks=(), path=None, **changes):
    model_type, arguments = SETUPS[setup]
    arguments = {"max_epochs": EPOCHS, **arguments, **changes}
    monitor = "loss" if arguments.get("limit_val_batches", 1) else "train_loss"
    stopper = EarlyStopping(monitor, min_delta=1e6, patience=arguments.pop("patience", 100), strict=False)
    callbacks = [*callbacks, stopper, ModelCheckpoint(folder / "best", monitor=monitor, save_top_k=-1)]
    if "schedule" in arguments:
        callbacks.append(GradientAccumulationScheduler(arguments.pop("schedule")))
    model, trainer = model_type(), quiet_trainer(callbacks=callbacks, enable_checkpointing=True, **arguments)
    shutil.rmtree(folder / "best", ignore_errors=True) if trainer.world_size == 1 else None
    trainer.fit(model, Numbers(29, batch_size=4 // trainer.world_size), ckpt_path=path)
    return model


def outcome(model):
    trainer = model.trainer
    return {
        "weights": [parameter.tolist() for parameter in model.parameters()],
        "rate": trainer.optimizers[0].param_groups[0]["lr"],
        "best": [getattr(config.scheduler, "best", None) for config in trainer.lr_scheduler_configs],
        "steps": (trainer.global_step, trainer.fit_loop.epoch_loop._batches_that_stepped),
        "waited": trainer.early_stopping_callback.wait_count,
        "scores": {name: float(score) for name, score in trainer.checkpoint_callbacks[-1].best_k_models.items()},
        "ends": model.ends,
    }


def assert_same(resumed, unbroken, note, but=()):
    for name in ("trained", "rates"):
        rest, whole = getattr(resumed, name), getattr(unbroken, name)
        assert rest == whole[len(whole) - len(rest) :], note
    ours, theirs = ({k: v for k, v in outcome(model).items() if k not in but} for model in (resumed, unbroken))
    assert ours == theirs, note


pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]
EVERY = bool(os.environ.get("LDK_TEST_EVERY_RESUME"))  # else a sample of the places, which is ten times as quick


def some(items, count, seed):
    return items if EVERY else random.Random(seed).sample(items, min(count, len(items)))


@pytest.mark.parametrize("setup", SETUPS)
def test_from_a_checkpoint_saved_in_any_hook(tmp_path, setup):
    savers = [Saver(tmp_path / "early"), LateSaver(tmp_path / "late")]
    unbroken = fit(setup, tmp_path, savers)
    for saver, hook in itertools.product(savers, HOOKS):
        for path in some([path for path in saver.saved if hook in path.name], 1, setup + hook):
            assert_same(fit(setup, tmp_path, path=path), unbroken, path)


@pytest.mark.parametrize("setup", SETUPS)
def test_through_one_exception_after_another(tmp_path, setup):
    unbroken, rng = fit(setup, tmp_path), random.Random(setup)
    for _ in range(15 if EVERY else 1):
        path, stops = None, []
        while True:
            hook = rng.choice([*HOOKS, "on_before_backward"])
            stops.append((hook, rng.randrange(2 if "epoch" in hook or "validation" in hook else 7)))
            try:
                resumed = fit(setup, tmp_path, [Raiser(tmp_path / "a.ckpt", *stops[-1])], path)
                break
            except Stop:
                path = tmp_path / "a.ckpt"
            except ResumeError:
                assert setup.startswith("manual") and stops[-2][0] == "on_before_backward"
                resumed = None
                break
        if resumed:
            assert_same(resumed, unbroken, stops)


@pytest.mark.parametrize("setup", ["each epoch", "within epochs", "training loss", "scheduled accumulation", "manual"])
def test_after_max_steps(tmp_path, setup):
    unbroken = fit(setup, tmp_path)
    for steps in some(list(range(1, unbroken.global_step)), 2, setup):
        stopped = fit(setup, tmp_path, max_steps=steps)
        stopped.trainer.save_checkpoint(tmp_path / "a.ckpt")
        but = ["ends", "scores"]  # Lightning has ended the stopped epoch, with its hooks and its checkpoint
        assert_same(fit(setup, tmp_path, path=tmp_path / "a.ckpt"), unbroken, steps, but)
        stopped.trainer.fit_loop.epoch_loop.max_steps = -1
        stopped.trainer.fit(stopped, Numbers(29, batch_size=4))
        assert stopped.trained == unbroken.trained
        assert_same(stopped, unbroken, steps, but)


def test_the_epochs_values_survive_two_stops_in_one_accumulation_window(tmp_path):
    path = tmp_path / "a.ckpt"
    for start, batches in ((None, 3), (path, 1)):
        with pytest.raises(Stop):
            fit("metric object", tmp_path, [Raiser(path, "on_train_batch_start", batches)], start)
    assert fit("metric object", tmp_path, path=path).ends == fit("metric object", tmp_path).ends


def test_an_ordinary_checkpoint_keeps_the_plateau_step(tmp_path):
    class Flat(Model):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
            scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "monitor": "mean_id"}}

    path = None
    for epochs in (2, 4):
        trainer = quiet_trainer(
            max_epochs=epochs, default_root_dir=tmp_path, enable_checkpointing=True, enable_progress_bar=True
        )
        trainer.fit(Flat(), Numbers(), ckpt_path=path)
        path = trainer.checkpoint_callback.best_model_path
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.0125


def test_weight_averaging_goes_on_in_the_middle_of_an_epoch(tmp_path):
    def train(path=None):
        saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=3, save_top_k=-1)
        callbacks = [StochasticWeightAveraging(0.03, swa_epoch_start=2, annealing_epochs=3), saver]
        trainer = quiet_trainer(max_epochs=4, callbacks=callbacks, enable_checkpointing=True)
        trainer.fit(model := Model(), Numbers(29, batch_size=4), ckpt_path=path)
        return model.weight.tolist()

    unbroken = train()
    assert [train(tmp_path / f"step={step}.ckpt") for step in (9, 12, 21)] == [unbroken] * 3


def test_an_epoch_end_hook_that_needs_the_epochs_outputs_is_skipped(tmp_path):
    class Collecting(Model):
        def on_train_epoch_end(self):
            self.log("mean", torch.stack([torch.tensor(ids).float().mean() for _, ids in self.trained]).mean())

    saver = ModelCheckpoint(tmp_path, every_n_train_steps=BATCHES)
    quiet_trainer(max_epochs=1, callbacks=[saver], enable_checkpointing=True).fit(
        Collecting(), Numbers(29, batch_size=4)
    )
    model, trainer = Collecting(), quiet_trainer(max_epochs=2, enable_progress_bar=True)
    with pytest.warns(UserWarning, match="Collecting.on_train_epoch_end had not run yet"):
        trainer.fit(model, Numbers(29, batch_size=4), ckpt_path=saver.best_model_path)
    assert (len(model.trained), len(model.evaluated)) == (BATCHES, 12)


def test_half_added_gradients_that_cannot_be_rebuilt_are_refused(tmp_path):
    with pytest.raises(Stop):
        fit("manual, no validation", tmp_path, [Raiser(tmp_path / "a.ckpt", "on_after_backward", BATCHES + 1)])
    with pytest.raises(ResumeError, match=r"(?s)gradients.*on_resume_conflict='next_epoch'"):
        fit("manual, no validation", tmp_path, path=tmp_path / "a.ckpt")
    model, module = Manual(), Numbers(29, batch_size=4, on_resume_conflict="next_epoch")
    quiet_trainer(max_epochs=EPOCHS).fit(model, module, ckpt_path=tmp_path / "a.ckpt")
    assert [epoch for epoch, _ in model.trained] == [2] * BATCHES


def test_on_two_ranks(tmp_path):
    def check():
        ddp = {"devices": 2, "strategy": "ddp"}
        for setup in ("training loss", "metric object", "manual, no validation"):
            saver = LateSaver(tmp_path / setup)
            unbroken = fit(setup, tmp_path / setup, [saver], **ddp)
            ends = [path for path in saver.saved if "train_batch_end" in path.name]
            for path in (ends[2], ends[5], ends[7]):
                assert_same(fit(setup, tmp_path / setup, path=path, **ddp), unbroken, path, but=["scores"])

    run_ranks(check, 2)


def test_a_limited_epoch_that_more_ranks_have_nothing_left_of_is_ended(tmp_path):
    def train(devices, steps=-1, path=None):
        model = Plateaus()
        trainer = quiet_trainer(devices=devices, strategy="ddp", max_epochs=2, max_steps=steps, limit_train_batches=0.6)
        trainer.fit(model, Numbers(45, batch_size=4), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / f"{devices}-{steps}")
        return model.trained, model.ends, trainer.lr_scheduler_configs[2].scheduler.last_epoch

    before = run_ranks(lambda: [train(1, steps)[0] for steps in (1, 4)], 1)[0]
    ranks = run_ranks(lambda: [train(3, path=tmp_path / f"1-{steps}") for steps in (1, 4)], 3)
    for first, *rest in zip(before, *ranks, strict=True):
        steps = first + flat(trained for trained, _, _ in rest)
        for epoch in range(2):
            ids = flat(ids for at, ids in steps if at == epoch)
            assert len(set(ids)) == len(ids) >= 12
        _, ends, scheduler_steps = rest[0]
        assert [end[1] for end in ends if end[0] == "validation"] == [0, 1]
        assert scheduler_steps == 2
