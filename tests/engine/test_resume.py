"""Guarantee 4: wherever a run stops, going on from its checkpoint equals the unbroken run."""

import functools
import os
import random
import signal

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

from lightning_data_kit import DataModule, ResumeError
from lightning_data_kit.testing import run_ranks
from tests.helpers import Model, Numbers, Rows, flat, ids_of, quiet_trainer

pytestmark = pytest.mark.slow

EPOCHS, BATCHES = 3, 6


class Stop(Exception):
    pass


class Scheduled(Model):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        steps = self.trainer.estimated_stepping_batches
        by_step = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.02, total_steps=max(steps, EPOCHS * BATCHES))
        by_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
        return [optimizer], [{"scheduler": by_step, "interval": "step"}, by_epoch]


class StopAt(pl.Callback):
    """Ends a run in one hook, at one epoch and batch, by saving, by raising, or by SIGTERM."""

    def __init__(self, path, hook, epoch, batch, how):
        self.path, self.at, self.how = path, (epoch, batch), how
        setattr(self, hook, self.stop)

    def stop(self, trainer, *_, **__):
        if trainer.current_epoch == self.at[0] and self.at[1] in (None, trainer.fit_loop.batch_idx):
            if self.how == "sigterm":
                os.kill(os.getpid(), signal.SIGTERM)
                return
            if self.how == "save":
                trainer.save_checkpoint(self.path)
            raise Stop

    def on_exception(self, trainer, *_):
        if self.how != "save":
            trainer.save_checkpoint(self.path)


STOPS = {
    "mid-epoch": ("on_train_batch_end", 1, 2, "save"),
    "last batch": ("on_train_batch_end", 1, 5, "save"),
    "epoch end": ("on_train_epoch_end", 1, None, "save"),
    "epoch start": ("on_train_epoch_start", 1, None, "save"),
    "after validation": ("on_validation_end", 1, 3, "save"),
    "after last validation": ("on_validation_end", 1, 5, "save"),
    "exception in first step": ("on_before_backward", 1, 0, "raise"),
    "exception in a step": ("on_before_backward", 1, 3, "raise"),
    "exception in last step": ("on_before_backward", 1, 5, "raise"),
    "exception in validation": ("on_validation_batch_end", 1, 1, "raise"),
    "sigterm": ("on_train_batch_start", 1, 2, "sigterm"),
    "sigterm in last batch": ("on_train_batch_start", 1, 5, "sigterm"),
    "max_steps mid-epoch": 1.5,
    "max_steps at epoch end": 1,
}
SETUPS = {
    "plain": (Model, {}),
    "by steps": (Model, {"max_epochs": -1, "max_steps": EPOCHS * BATCHES}),
    "accumulating": (Model, {"accumulate_grad_batches": 4}),
    "scheduler": (Scheduled, {}),
}


def run(setup, path=None, stop=None):
    """Train, from the checkpoint if there is one, until the stop or the end. Return the model."""
    model_type, arguments = SETUPS[setup]
    arguments = {"max_epochs": EPOCHS, "val_check_interval": 2, **arguments}
    if isinstance(stop, tuple):
        arguments["callbacks"] = [StopAt(path, *stop)]
    elif stop:
        arguments["max_steps"] = int(stop * -(-BATCHES // arguments.get("accumulate_grad_batches", 1)))
    model, trainer, handler = model_type(), quiet_trainer(**arguments), signal.getsignal(signal.SIGTERM)
    try:
        trainer.fit(model, Numbers(29, batch_size=4), ckpt_path=path if path and path.exists() else None)
    except (Stop, SystemExit):
        signal.signal(signal.SIGTERM, handler)
        return model
    if stop:
        assert not isinstance(stop, tuple), "the run was never stopped"
        trainer.save_checkpoint(path)
    return model


@functools.cache
def unbroken(setup):
    return run(setup)


def assert_goes_on_exactly(setup, resumed):
    reference = unbroken(setup)
    assert resumed.trained == reference.trained[-len(resumed.trained) :]
    assert resumed.trainer.global_step == reference.trainer.global_step
    assert torch.equal(resumed.weight, reference.weight)


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("stop", STOPS.values(), ids=STOPS)
def test_one_resume(tmp_path, setup, stop):
    run(setup, tmp_path / "a.ckpt", stop)
    resumed = run(setup, tmp_path / "a.ckpt")
    assert 0 < len(resumed.trained) <= 2 * BATCHES
    assert len(resumed.evaluated) % 6 == 0, "a validation was cut short"
    assert_goes_on_exactly(setup, resumed)


@pytest.mark.parametrize("seed", range(12))
def test_several_resumes_in_a_row(tmp_path, seed):
    rng, setup = random.Random(seed), list(SETUPS)[seed % len(SETUPS)]
    for at in sorted(rng.sample(range(EPOCHS * BATCHES - 1), 4)):
        hook, how = rng.choice([("on_train_batch_end", "save"), ("on_before_backward", "raise")])
        run(setup, tmp_path / "a.ckpt", (hook, *divmod(at, BATCHES), how))
    assert_goes_on_exactly(setup, run(setup, tmp_path / "a.ckpt"))


def test_an_exception_after_the_optimizer_stepped_does_not_repeat_the_batch(tmp_path):
    class Failing(Model):
        automatic_optimization = False

        def training_step(self, batch, batch_idx):
            self.manual_backward(super().training_step(batch, batch_idx))
            self.optimizers().step()
            if len(self.trained) == 3:
                raise Stop

    trainer = quiet_trainer(max_epochs=1)
    with pytest.raises(Stop):
        trainer.fit(Failing(), Numbers(29, batch_size=4))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert run("plain", tmp_path / "a.ckpt").trained == unbroken("plain").trained[3:]


def test_kill_9(tmp_path):
    class Killed(Model):
        def on_train_batch_start(self, *_):
            if self.global_step == 9:
                os.kill(os.getpid(), signal.SIGKILL)

    def fit():
        saver = ModelCheckpoint(tmp_path, "a", every_n_train_steps=4, enable_version_counter=False)
        trainer = quiet_trainer(max_epochs=EPOCHS, callbacks=[saver], enable_checkpointing=True)
        trainer.fit(Killed(), Numbers(29, batch_size=4, num_workers=1))

    with pytest.raises(AssertionError, match="died"):
        run_ranks(fit, 1, timeout=60)
    resumed = run("plain", tmp_path / "a.ckpt")
    assert len(resumed.trained) == 10
    assert_goes_on_exactly("plain", resumed)


def test_sigterm_to_the_workers_too_still_gives_a_clean_checkpoint(tmp_path):
    class Preempted(Model):
        def on_train_batch_start(self, *_):
            if self.global_step == 8:
                os.killpg(0, signal.SIGTERM)

    def fit():
        os.setpgrp()
        trainer = quiet_trainer(max_epochs=EPOCHS, callbacks=[StopAt(tmp_path / "a.ckpt", "unused", -1, -1, "raise")])
        with pytest.raises(SystemExit):
            trainer.fit(Preempted(), Numbers(29, batch_size=4, num_workers=2))

    run_ranks(fit, 1, timeout=60)
    assert_goes_on_exactly("plain", run("plain", tmp_path / "a.ckpt"))


def fit_ranks(world_size, path, *, save_at=None, **arguments):
    """Return the global batches of a run, each with its epoch."""

    def fit():
        model = Model()
        trainer = quiet_trainer(devices=world_size, strategy="ddp", max_epochs=2, max_steps=save_at or -1)
        trainer.fit(model, Numbers(50, **arguments), ckpt_path=None if save_at else path)
        if save_at:
            trainer.save_checkpoint(path)
        return model.trained

    return [
        (step[0][0], sorted(flat(ids for _, ids in step))) for step in zip(*run_ranks(fit, world_size), strict=True)
    ]


def test_another_number_of_ranks_workers_and_batch_size(tmp_path):
    path = tmp_path / "a.ckpt"
    before = fit_ranks(2, path, save_at=3, batch_size=3)
    loader = Numbers(50, batch_size=6).train_dataloader()
    reference = [(epoch, sorted(ids)) for epoch in range(2) for ids in ids_of(loader)]
    assert before + fit_ranks(3, path, batch_size=2, num_workers=1) == reference
    for world_size, size in ((1, 5), (3, 3)):
        steps = before + fit_ranks(world_size, path, batch_size=size)
        for epoch in range(2):
            assert sorted(flat(ids for at, ids in steps if at == epoch)) == Numbers(50).indices().tolist()


class Counting(Rows):
    def __getitem__(self, index):
        self.read.append(index)
        return super().__getitem__(index)


def test_resuming_late_in_a_billion_samples_reads_only_what_is_left():
    def make():
        return DataModule(Counting(10**9, read=[]), global_batch_size=4096, num_workers=0)

    stopped = make()
    loader = stopped.loader("train", rank=5, world_size=1024)
    next(iter(loader))
    stopped._run.clock.latest.taken = len(loader) - 2
    resumed = make()
    resumed.load_state_dict(stopped.state_dict())
    rest = ids_of(resumed.loader("train", rank=5, world_size=1024))
    assert resumed.data.read == flat(rest)
    assert rest == [loader.batch_at(0, len(loader) - back)["id"].tolist() for back in (2, 1)]


@pytest.fixture
def checkpoints(tmp_path):
    """One from the middle of an epoch, and one from its end."""
    for name, steps in (("middle", 5), ("end", 6)):
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(Model(), Numbers(29, batch_size=4, test=0.05, seed=7))
        trainer.save_checkpoint(tmp_path / name)
    return tmp_path


def resume(path, length=29, **arguments):
    model = Model()
    module = Numbers(length, **({"batch_size": 4, "test": 0.05} | arguments))
    quiet_trainer(max_epochs=2).fit(model, module, ckpt_path=path)
    return model.trained


def test_the_checkpoints_seed_is_taken_over(checkpoints):
    pl.seed_everything(99)
    assert resume(checkpoints / "middle") == resume(checkpoints / "middle", seed=7)
    with pytest.raises(ResumeError, match="seed: saved 7, now 8"):
        resume(checkpoints / "middle", seed=8)


def test_changed_data_is_an_error_in_the_middle_of_an_epoch_only(tmp_path):
    whole = {"val": None, "test": None}
    for name, steps in (("middle", 5), ("end", 8)):
        trainer = quiet_trainer(max_steps=steps)
        trainer.fit(Model(), Numbers(29, batch_size=4, **whole))
        trainer.save_checkpoint(tmp_path / name)
    with pytest.raises(ResumeError, match=r"(?s)samples: saved 29, now 31.*on_resume_conflict='next_epoch'"):
        resume(tmp_path / "middle", 31, **whole)
    at_end = resume(tmp_path / "end", 31, **whole)
    assert resume(tmp_path / "middle", 31, on_resume_conflict="next_epoch", **whole) == at_end
    assert sorted(flat(ids for _, ids in at_end)) == list(range(31))


def test_too_few_samples_left_for_the_ranks(checkpoints):
    module = Numbers(29, test=0.05)
    module.load_state_dict(torch.load(checkpoints / "middle")["Numbers"])
    with pytest.raises(ResumeError, match="fewer samples are left in it than the 3 ranks"):
        list(module.loader("train", rank=0, world_size=3))


@pytest.mark.parametrize("stage", ["fit", "validate", "test"])
def test_other_split_settings_over_the_same_data_are_an_error(checkpoints, stage):
    with pytest.raises(ResumeError, match="split_seed: saved 0, now 1"):
        getattr(quiet_trainer(max_epochs=2), stage)(
            Model(), datamodule=Numbers(29, test=0.05, split_seed=1), ckpt_path=checkpoints / "end"
        )


def test_new_data_for_evaluation_just_works(checkpoints):
    model = Model()
    quiet_trainer().validate(model, datamodule=Numbers(29, val="9"), ckpt_path=checkpoints / "middle", verbose=False)
    assert model.evaluated == list(range(9))


def test_a_reused_datamodule_starts_afresh(checkpoints):
    module, model = Numbers(29, batch_size=4, test=0.05, seed=7), Model()
    quiet_trainer(max_epochs=1).fit(Model(), module, ckpt_path=checkpoints / "middle")
    quiet_trainer(max_epochs=1).fit(model, module)
    assert len(flat(ids for _, ids in model.trained)) == 22


@pytest.mark.parametrize("change", ["renamed", "extended"])
def test_unknown_lightning_counters_fail_clearly(checkpoints, change):
    checkpoint = torch.load(checkpoints / "middle")
    loop = checkpoint["loops"]["fit_loop"]
    if change == "renamed":
        loop["batches"] = loop.pop("epoch_loop.batch_progress")
    else:
        loop["epoch_progress"]["current"]["skipped"] = 0
    torch.save(checkpoint, checkpoints / "other")
    with pytest.raises(ResumeError, match="does not keep its loop counters as expected"):
        resume(checkpoints / "other")


def test_a_lightning_that_resumes_elsewhere_fails_clearly(checkpoints, monkeypatch):
    loop = pl.loops._TrainingEpochLoop
    monkeypatch.setattr(loop, "reset", lambda self: self.batch_progress.reset_on_run())
    with pytest.raises(ResumeError, match="resumed at epoch 0, batch 0"):
        resume(checkpoints / "middle")
