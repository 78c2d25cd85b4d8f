"""A new value for any argument takes effect or is refused, and a DataModule prints its summary."""

import inspect
import re

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch

import lightning_data_kit as ldk
from tests import kinds
from tests.helpers import Model, Numbers, Rows, ids_of, quiet_trainer


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kinds.write_data(tmp_path_factory.mktemp("kinds"))


class Shapes(kinds.Watcher):
    def training_step(self, batch):
        self.seen.append((self.current_epoch, tuple(next(iter(batch)).shape[1:])))
        return self.weight.square()

    validation_step = None


class Sets(pl.Callback):
    def __init__(self, **values):
        self.values = values

    def on_train_epoch_end(self, trainer, model):
        for name, value in self.values.items():
            setattr(trainer.datamodule, name, value)


@pytest.mark.parametrize(
    ("kind", "values", "shapes", "reload"),
    [
        ("text", {"max_length": 2}, [(4,), (2,)], 0),
        ("language", {"sequence_length": 7}, [(4,), (7,)], 1),
        ("detection", {"image_size": 24}, [(3, 16, 16), (3, 24, 24)], 0),
    ],
)
def test_between_epochs(folder, tmp_path, kind, values, shapes, reload):
    model, module = Shapes(), kinds.make(kind, folder)
    trainer = quiet_trainer(max_epochs=2, callbacks=[Sets(**values)], reload_dataloaders_every_n_epochs=reload)
    trainer.fit(model, module)
    assert sorted(set(model.seen)) == list(enumerate(shapes))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    loaded = ldk.DataModule.load_from_checkpoint(tmp_path / "a.ckpt")
    assert kinds.digest(loaded.batch_at(1, 0)) == kinds.digest(module.batch_at(1, 0))


def test_a_shorter_window_scores_no_token_that_was_trained_on(folder):
    module = kinds.make("language", folder, num_workers=0)
    list(module.train_dataloader())
    trained, vocab = (module.indices("train").max() + 1) * 4, module.vocab
    module.sequence_length = 11
    assert module.indices("val").min() * 11 >= trained
    assert module.vocab is vocab


@pytest.mark.parametrize(
    ("kind", "values", "message"),
    [
        ("language", {"sequence_length": 7}, "sequence_length changed.*reload_dataloaders_every_n_epochs=1"),
        ("text", {"eos_token": "<e>"}, "eos_token .* cannot be changed in the middle of a fit"),
        ("tabular", {"scale": "robust"}, "scale cannot be changed once a TabularDataModule is built"),
        ("detection", {"image_size": -1}, "image_size=-1 must be"),
        ("detection", {"split_seed": 1}, "split_seed: saved 0, now 1"),
    ],
)
def test_what_cannot_take_effect_is_refused(folder, kind, values, message):
    with pytest.raises(ldk.DataError, match=message):
        quiet_trainer(max_epochs=2, callbacks=[Sets(**values)]).fit(Shapes(), kinds.make(kind, folder, num_workers=0))


def test_batch_sizes_replace_each_other_in_a_loader_that_exists():
    module = Numbers(40, val=None, global_batch_size=20)
    loader = module.train_dataloader()
    assert list(map(len, ids_of(loader))) == [20] * 2
    module.batch_size = 10
    assert list(map(len, ids_of(loader))) == [10] * 4


class Shifted(ldk.DataModule):
    def __init__(self, length: int, shift: float = 0.0, **kwargs):
        super().__init__("rows", val=None, shuffle=False, **kwargs)
        self.length, self.shift = length, shift

    def read(self, data):
        return Rows(self.length)

    def augment(self, sample, rng):
        return {**sample, "x": sample["x"] + self.shift}


def test_a_subclass_has_its_own_arguments_reach_workers_and_read():
    module = Shifted(3, num_workers=1)
    loader = module.train_dataloader()
    first = next(iter(loader))["x"]
    module.shift, module.length = 5.0, 4
    second = next(iter(loader))["x"]
    assert len(second) == 4
    assert torch.equal(second[:3], first + 5)
    assert module.hparams["shift"] == 5.0
    module.teardown()


def test_a_subclass_may_keep_attributes_under_the_names_of_fixed_arguments(folder):
    class Own(ldk.TabularDataModule):
        def __init__(self, path, target, drop=0.1):
            super().__init__(path, target)
            self.target, self.drop = target, drop

    assert Own(folder / "rows.csv", "odd").drop == 0.1


def test_new_data_in_a_fit_keeps_the_held_out_samples():
    module, model = ldk.DataModule(Rows(20, names=list("abcdefghijklmnopqrst")), num_workers=0), Model()
    held_out = {module.data.names[index] for index in module.indices("val")}
    grown = Rows(26, names=list("zyxwvutsrqponmlkjihgfedcba"))
    quiet_trainer(max_epochs=2, callbacks=[Sets(data=grown)]).fit(model, module)
    assert {grown.names[index] for index in model.trained[1][1]} == set(grown.names) - held_out


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_no_argument_is_set_in_vain(folder, kind):
    """Each is an attribute that the DataModule goes by, or else cannot be set."""
    module = kinds.make(kind, folder)
    bases = [base for base in type(module).__mro__ if issubclass(base, ldk.DataModule)]
    names = {name for base in bases for name in inspect.signature(base).parameters} - {"kwargs"}
    for name in names - vars(module).keys():
        with pytest.raises(ldk.DataError, match=f"{name} cannot be changed"):
            setattr(module, name, None)


@pytest.mark.parametrize(
    ("kind", "words"),
    [
        ("detection", "30 images, .* boxes of circle"),
        ("segmentation", "30 samples"),
        ("tabular", "30 rows, 24 for training"),
        ("text", "24 training texts"),
        ("language", "training windows of 4"),
        ("dataset", "train: 24 samples, val: 6 samples"),
        ("stream", "train: 80% of the stream, val: 20% of the stream"),
    ],
)
def test_print_shows_the_summary(folder, kind, words):
    assert re.search(words, str(kinds.make(kind, folder)))


def test_print_says_why_the_data_cannot_be_read(tmp_path):
    assert "cannot be read yet" in str(ldk.TabularDataModule(tmp_path / "later.csv", "y"))


def test_a_fitted_model_is_not_scored_on_splits_that_were_cut_afterwards(folder):
    rows = pd.read_csv(folder / "rows.csv")
    model, module = kinds.Watcher(), ldk.TabularDataModule(rows, "odd", val=0.2, drop=["words"])
    trainer = quiet_trainer(max_epochs=1)
    trainer.fit(model, module)
    held_out, encoder = set(rows["size"][module.indices("val")]), module.encoder.state()
    module.data = edited = rows.drop(module.indices("train")[:3]).iloc[::-1].reset_index(drop=True)
    trainer.validate(model, module, verbose=False)
    assert set(edited["size"][module.indices("val")]) == held_out
    assert module.encoder.state() == encoder
    trainer.fit(model, module)
    module.val = 0.5
    with pytest.raises(ldk.ResumeError, match=r"val: saved 0\.2, now 0\.5"):
        trainer.validate(model, module, verbose=False)
