"""A DataModule that is not the Trainer's own is saved and restored like one that is."""

import os

import lightning.pytorch as pl
import pytest
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.tuner import Tuner
from lightning.pytorch.utilities import CombinedLoader

from lightning_data_kit import ResumeError, StreamDataModule
from lightning_data_kit.testing import run_ranks
from lightning_data_kit.vision.any_kind import AnyKind
from tests.helpers import Model, Numbers, Rows, flat, ids_of, quiet_trainer


class Wrapper(pl.LightningDataModule):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def train_dataloader(self):
        return self.inner.train_dataloader()

    def val_dataloader(self):
        return self.inner.val_dataloader()

    def test_dataloader(self):
        return self.inner.test_dataloader()


class Forwarding(Wrapper):
    def state_dict(self):
        return self.inner.state_dict()

    def load_state_dict(self, state):
        self.inner.load_state_dict(state)


class Combining(Numbers):
    def train_dataloader(self):
        return {"a": super().train_dataloader(), "b": Numbers(13, batch_size=3).train_dataloader()}


class Summing(Model):
    def training_step(self, batch, batch_idx):
        parts = [batch] if "id" in batch else [part for part in batch.values() if part is not None]
        self.trained.append((self.current_epoch, [part["id"].tolist() for part in parts]))
        return sum((part["x"] @ self.weight - 1).square().mean() for part in parts)


def numbers(**arguments):
    return Numbers(29, **{"batch_size": 4, **arguments})


def combined(mode, batch_size=4):
    long, short = numbers(batch_size=batch_size), Numbers(20, batch_size=4, predict="10")
    loaders = {"short": short.train_dataloader(), "long": long.train_dataloader(), "more": short.predict_dataloader()}
    return [CombinedLoader(loaders, mode), long.val_dataloader()]


def stream():
    return StreamDataModule(lambda: map(Rows(22).__getitem__, range(22)), batch_size=4, val=None, num_workers=0)


DATA = {
    "wrapped": lambda: [Wrapper(numbers())],
    "forwarding": lambda: [Forwarding(numbers())],
    "handed": lambda: [(module := numbers()).train_dataloader(), module.val_dataloader()],
    "handed stream": lambda: [stream().train_dataloader()],
    "own and another": lambda: [Combining(29, batch_size=4)],
    **{mode: lambda mode=mode: combined(mode) for mode in ("min_size", "max_size", "max_size_cycle")},
}
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def fit(data, path=None, **arguments):
    model = Summing()
    quiet_trainer(max_epochs=3, num_sanity_val_steps=1, **arguments).fit(model, *data, ckpt_path=path)
    return model


@pytest.mark.parametrize("kind", DATA)
def test_resumes_after_max_steps_and_from_any_step(tmp_path, kind):
    saver = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    unbroken = fit(DATA[kind](), callbacks=[saver], enable_checkpointing=True)
    for step in range(1, 9) if os.environ.get("LDK_TEST_EVERY_RESUME") else (4, 5, 6):
        resumed = fit(DATA[kind](), tmp_path / f"step={step}.ckpt")
        assert resumed.trained == unbroken.trained[step:], step
        assert torch.equal(resumed.weight, unbroken.weight)
    trained, path = [], None
    for steps in (2, 5, 6, 8, -1):
        model = fit(DATA[kind](), path, max_steps=steps)
        model.trainer.save_checkpoint(path := tmp_path / "a.ckpt")
        trained += model.trained
    assert trained == unbroken.trained
    assert torch.equal(model.weight, unbroken.weight)


@pytest.mark.parametrize("kind", DATA)
def test_a_second_fit_with_max_steps_raised(kind):
    unbroken, data = fit(DATA[kind]()), DATA[kind]()
    model = fit(data, max_steps=2)
    for steps in (2, 5, 6, -1):
        model.trainer.fit_loop.epoch_loop.max_steps = steps
        model.trainer.fit(model, *data)
    assert model.trained == unbroken.trained
    assert torch.equal(model.weight, unbroken.weight)


@pytest.mark.parametrize("kind", ["wrapped", "handed"])
def test_a_fit_after_lr_find_is_whole_and_resumes(tmp_path, kind):
    model, data = Summing(), DATA[kind]()
    trainer = quiet_trainer(max_epochs=3, max_steps=4, default_root_dir=tmp_path)
    Tuner(trainer).lr_find(model, *data, num_training=15, update_attr=False)
    model.trained.clear()
    trainer.fit(model, *data)
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert model.trained + fit(DATA[kind](), tmp_path / "a.ckpt").trained == fit(DATA[kind]()).trained


def test_a_second_fit_on_other_data_and_settings_starts_afresh():
    model = fit([numbers()], max_steps=2)
    model.lr, model.trained, model.trainer.fit_loop.epoch_loop.max_steps = 0.5, [], 5
    model.trainer.fit(model, Numbers(15, batch_size=4))
    assert sorted(flat(ids for _, (ids,) in model.trained)) == Numbers(15).indices().tolist()
    assert model.trainer.optimizers[0].param_groups[0]["lr"] == 0.5


def test_combined_loaders_of_another_length_are_refused(tmp_path):
    fit(combined("max_size"), max_steps=2).trainer.save_checkpoint(tmp_path / "a.ckpt")
    with pytest.raises(ResumeError, match="combined training loaders had another number of batches"):
        fit(combined("max_size", batch_size=2), tmp_path / "a.ckpt")


@pytest.mark.parametrize("weights_only", [False, True])
def test_evaluation_restores_the_state_before_the_first_batch(tmp_path, weights_only):
    class Shifts(AnyKind):
        def fit(self):
            return {"shift": self.module.seed or 0}

    class Learning(Numbers):
        def __init__(self, **arguments):
            super().__init__(**arguments)
            self._compose(Shifts, self._inspector)

        def collate(self, samples):
            return super().collate([{**sample, "id": self._run.fitted()["shift"]} for sample in samples])

    path = tmp_path / "a.ckpt"
    fit([Wrapper(Learning(test=0.2, seed=7))], max_steps=1).trainer.save_checkpoint(path, weights_only)
    handed = Learning(test=0.2).test_dataloader()
    assert set(flat(ids_of(handed))) == {0}
    for data in (
        {"datamodule": Wrapper(Learning(test=0.2))},
        {"datamodule": Learning(test=0.2)},
        {"dataloaders": handed},
    ):
        quiet_trainer().test(model := Model(), **data, ckpt_path=path, verbose=False)
        assert set(model.evaluated) == {7}


def test_ranks_of_a_wrapped_datamodule_share_a_seed_and_resume(tmp_path):
    def train():
        pl.seed_everything(5 + int(os.environ["RANK"]))
        first = fit([Wrapper(numbers(batch_size=2))], max_steps=4, devices=2, strategy="ddp")
        first.trainer.save_checkpoint(tmp_path / "a.ckpt")
        return (
            first.trained
            + fit([Wrapper(numbers(batch_size=2))], tmp_path / "a.ckpt", devices=2, strategy="ddp").trained
        )

    unbroken = fit([numbers(seed=5)]).trained
    for rank, trained in enumerate(run_ranks(train, 2)):
        assert trained == [(epoch, [ids[rank::2]]) for epoch, (ids,) in unbroken]
