import copy
import os
import pickle

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch

import lightning_data_kit as ldk
from lightning_data_kit.testing import run_ranks
from tests import kinds
from tests.helpers import quiet_trainer


def numbers(count, **arguments):
    return ldk.DatasetDataModule(list(range(count)), **{"val": None, "num_workers": 0, **arguments})


def pair(size="global_batch_size", **arguments):
    return ldk.CombinedDataModule({"few": numbers(10, **{size: 4}), "many": numbers(48, **{size: 6})}, **arguments)


def listed(step):
    return {name: batch.tolist() for name, batch in step.items()}


def samples(steps, name):
    return [sample for step in steps for sample in step.get(name, ())]


def is_whole_passes(found, count):
    """Tell whether no sample comes again before all have come."""
    return all(len(set(own := found[at : at + count])) == len(own) for at in range(0, len(found), count))


class Notes(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.steps, self.scored = torch.nn.Parameter(torch.ones(())), [], {}

    def training_step(self, batch):
        self.steps.append(listed(batch) if isinstance(batch, dict) else batch)
        return self.weight.square()

    def test_step(self, batch, batch_idx, dataloader_idx=0):
        loaders = self.trainer.test_dataloaders if self.trainer.testing else self.trainer.val_dataloaders
        self.scored.setdefault(list(loaders)[dataloader_idx], []).append(batch)

    validation_step = test_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def fit(module, path=None, save=None, **arguments):
    model, trainer = Notes(), quiet_trainer(num_sanity_val_steps=0, **arguments)
    trainer.fit(model, module, ckpt_path=path)
    if save:
        trainer.save_checkpoint(save)
    return model


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return kinds.write_data(tmp_path_factory.mktemp("data"))


def test_an_epoch_is_the_longest_members_and_a_shorter_one_goes_round_in_new_orders():
    loader = pair().train_dataloader()
    epochs = [list(map(listed, loader)) for _ in range(3)]
    assert len(loader) == 8 and all(sorted(samples(steps, "many")) == list(range(48)) for steps in epochs)
    few = samples([step for steps in epochs for step in steps], "few")
    assert is_whole_passes(few, 10) and len({tuple(few[at : at + 10]) for at in range(0, 80, 10)}) == 8
    assert listed(pair().batch_at(2, 5)) == epochs[2][5]


def test_members_of_one_size_do_not_pair_up():
    (step,) = ldk.CombinedDataModule({"a": numbers(30), "b": numbers(30)}).train_dataloader()
    assert step["a"].tolist() != step["b"].tolist()


def test_weights_are_shares_of_the_steps():
    loader = pair(weights={"many": 1, "few": 3}, steps_per_epoch=20).train_dataloader()
    epochs = [list(map(listed, loader)) for _ in range(4)]
    turns = [[name for step in steps for name in step] for steps in epochs]
    assert all(len(own) == 20 and own.count("few") == 15 for own in turns) and turns[0] != turns[1]
    steps = [step for steps in epochs for step in steps]
    assert is_whole_passes(samples(steps, "few"), 10) and is_whole_passes(samples(steps, "many"), 48)


@pytest.mark.parametrize("arguments", [{}, {"steps_per_epoch": 5}, {"weights": {"few": 1, "many": 1}}])
@pytest.mark.parametrize("stop", [3, 8, 13])
def test_a_resume_goes_on_with_the_next_step(tmp_path, arguments, stop):
    whole = fit(pair(**arguments), max_steps=20).steps
    first = fit(pair(**arguments), save=tmp_path / "a.ckpt", max_steps=stop).steps
    assert first + fit(pair(**arguments), tmp_path / "a.ckpt", max_steps=20).steps == whole


@pytest.mark.timeout(120)
@pytest.mark.parametrize("arguments", [{}, {"weights": {"few": 1, "many": 2}}])
def test_a_resume_on_two_ranks_with_larger_steps_loses_and_repeats_nothing(tmp_path, arguments):
    first = fit(pair("batch_size", **arguments), save=tmp_path / "a.ckpt", max_steps=3).steps

    def rest():
        return fit(pair("batch_size", **arguments), tmp_path / "a.ckpt", max_epochs=3, devices=2, strategy="ddp").steps

    later = [{name: own[name] + other[name] for name in own} for own, other in zip(*run_ranks(rest, 2), strict=True)]
    assert is_whole_passes(samples(first + later, "few"), 10) and is_whole_passes(samples(first + later, "many"), 48)
    assert arguments or len(samples(first + later, "many")) == 3 * 48


@pytest.mark.timeout(120)
def test_ranks_share_a_members_samples_though_each_gave_it_another_seed():
    def epoch():
        member = numbers(48, batch_size=6, seed=int(os.environ["LOCAL_RANK"]))
        return fit(ldk.CombinedDataModule({"many": member}), max_epochs=1, devices=2, strategy="ddp").steps

    first, second = run_ranks(epoch, 2)
    assert sorted(samples(first + second, "many")) == list(range(48))


def test_a_members_new_split_is_refused_for_the_trained_model_and_is_a_new_experiment_for_another(tmp_path):
    fit(ldk.CombinedDataModule({"many": numbers(48, val=0.25, batch_size=6)}), save=tmp_path / "a.ckpt", max_steps=2)
    module = ldk.CombinedDataModule({"many": (member := numbers(48, val=0.25, batch_size=6))})
    fit(module, tmp_path / "a.ckpt", max_epochs=1)
    member.val = 0.5
    model = fit(module, max_epochs=1)
    assert sorted(samples(model.steps, "many")) == sorted(member.indices("train")) and len(model.steps) == 4
    member.val = 0.75
    with pytest.raises(ldk.ResumeError, match=r"val: saved 0\.5, now 0\.75"):
        quiet_trainer().validate(model, module)


def test_scoring_a_members_separate_data_does_not_read_its_training_data():
    class Counts(ldk.DataModule):
        def read(self, data):
            return range({"test.txt": 4}[data])

    module = ldk.CombinedDataModule({"counts": Counts("gone.txt", test="test.txt", num_workers=0)})
    quiet_trainer().test(model := Notes(), module, verbose=False)
    assert [batch.tolist() for batch in model.scored["counts"]] == [[0, 1, 2, 3]]


@pytest.mark.parametrize("weights", [None, {"few": 1, "many": 2}])
def test_overfitting_repeats_the_first_steps_also_after_a_resume(weights, tmp_path):
    def steps(epochs, path=None):
        trainer = quiet_trainer(overfit_batches=4, max_epochs=epochs, limit_val_batches=0)
        trainer.fit(model := Notes(), pair(weights=weights, seed=1), ckpt_path=path)
        trainer.save_checkpoint(tmp_path / "last.ckpt")
        return model.steps

    first = steps(1)
    assert len(first) == 4
    assert steps(3, tmp_path / "last.ckpt") == first * 2
    assert steps(3) == first * 3


def test_a_members_new_batch_size_takes_effect_and_loses_nothing():
    module = pair()
    loader = module.train_dataloader()
    steps = list(map(listed, loader))
    module.members["few"].global_batch_size = 2
    steps += map(listed, loader)
    assert len(steps[-1]["few"]) == 2 and is_whole_passes(samples(steps, "few"), 10)
    for other in (copy.copy(module), pickle.loads(pickle.dumps(module))):
        assert other.members["few"] is not module.members["few"] and len(other.train_dataloader()) == 8


def test_members_of_other_kinds_are_scored_apart_with_what_was_fitted(folder, tmp_path):
    def make():
        members = {kind: kinds.make(kind, folder, test=0.2) for kind in ("detection", "tabular")}
        return ldk.CombinedDataModule({**members, "plain": numbers(9)})

    class Model(Notes):
        def training_step(self, batch):
            self.steps.append(batch)
            return self.weight.square()

    model, trainer, module = Model(), quiet_trainer(max_epochs=1, num_sanity_val_steps=0), make()
    trainer.fit(model, module)
    assert isinstance(model.steps[0]["detection"], ldk.DetectionBatch) and list(model.scored) == [
        "detection",
        "tabular",
    ]
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    model, other = Model(), make()
    quiet_trainer().test(model, other, ckpt_path=tmp_path / "a.ckpt")
    ids = torch.cat([batch.ids for batch in model.scored["tabular"]])
    assert ids.tolist() == module.members["tabular"].indices("test").tolist()
    assert {"detection/val", "plain/train"} <= module.check().samples.keys()
    other.members["tabular"].split_seed = 1
    with pytest.raises(ldk.ResumeError, match="split_seed"):
        quiet_trainer().test(model, other, ckpt_path=tmp_path / "a.ckpt")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: pair(weights={"few": 1}), "a number for each"),
        (lambda: pair(weights={"few": 1, "many": 1e-6}), "'many' gets none"),
        (lambda: ldk.CombinedDataModule([numbers(3)]), "a dict of"),
        (lambda: ldk.CombinedDataModule({"a": ldk.StreamDataModule(kinds.rows)}), "steps_per_epoch"),
        (
            lambda: ldk.TimeSeriesDataModule("a.csv", "t", "y", history=2, horizon=1, val_sets={"b": "b.csv"}),
            "val_sets",
        ),
        (lambda: setattr(pair(), "batch_size", 3), "cannot be changed"),
    ],
)
def test_what_cannot_work_is_refused(make, message):
    with pytest.raises(ldk.DataError, match=message):
        make().train_dataloader()


def test_named_sets_have_a_loader_each_and_the_training_splits_encoder(tmp_path):
    for name, start, count in (("train", 0, 40), ("day", 100, 5), ("night", 200, 7)):
        rows = pd.DataFrame(
            {"size": [start + n / 2 for n in range(count)], "kind": ["ba"[n % 2] for n in range(count)]}
        )
        rows.to_csv(tmp_path / f"{name}.csv", index=False)
    sets = {name: str(tmp_path / f"{name}.csv") for name in ("day", "night")}
    module = ldk.TabularDataModule(tmp_path / "train.csv", "kind", val_sets=sets, test=0.25, test_sets=sets)
    scored = fit(module, save=tmp_path / "a.ckpt", max_epochs=1).scored
    assert list(scored) == ["day", "night"] and len(module.indices("train")) == 30
    assert torch.equal(scored["night"][0].numeric, module.encoder.encode(pd.read_csv(sets["night"])).numeric)
    assert "val/night: 7 samples" in str(module) and module.check().samples["test/day"] == 5
    model = Notes()
    quiet_trainer().test(model, ldk.DataModule.load_from_checkpoint(tmp_path / "a.ckpt"))
    assert {name: len(batches[0].ids) for name, batches in model.scored.items()} == {"test": 10, "day": 5, "night": 7}


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_named_set_of_any_kind_is_what_val_would_be(folder, kind):
    data = kinds.make(kind, folder).data
    named = kinds.make(kind, folder, val_sets={"same": data}, num_workers=0).val_dataloader()
    plain = kinds.make(kind, folder, val=data, num_workers=0).val_dataloader()
    assert list(map(kinds.digest, named["same"])) == list(map(kinds.digest, plain))


def test_a_named_set_of_training_images_is_refused(folder):
    pd.read_csv(folder / "boxes.csv").head(3).to_csv(folder / "some.csv", index=False)
    with pytest.raises(ldk.DataError, match="also trained on"):
        kinds.make("detection", folder, val_sets={"some": folder / "some.csv"}).val_dataloader()
