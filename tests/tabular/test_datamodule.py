"""The guarantees, checkpoints, transforms and the example."""

import functools
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from sklearn import neural_network

from examples import tabular
from lightning_data_kit import DataError, ResumeError, TabularDataModule
from lightning_data_kit.tabular.orders import SmallShuffle
from lightning_data_kit.testing import check_datamodule
from tests.helpers import quiet_trainer

EXAMPLES = Path(tabular.__file__).parent


def model_for(module):
    return tabular.EmbeddingMLP(module.num_numeric, module.cardinalities, module.num_classes)


def test_the_contract(people, tmp_path):
    people(50).to_csv(path := tmp_path / "people.csv")
    check_datamodule(functools.partial(TabularDataModule, path, "bought", test=0.2, predict=people(11, 1)))


def test_the_contract_with_the_shuffle_of_small_tables(people):
    make = functools.partial(TabularDataModule, people(700)[["age", "country"]], encode="one_hot")
    check_datamodule(make, global_batch_size=6, world_sizes=(2,))


def test_the_shuffle_of_small_tables_is_pinned_and_parts_batch_mates_as_chance_would():
    shuffle = SmallShuffle(np.arange(1000) * 2)
    assert shuffle.shuffled(2**63 + 12345)[:5].tolist() == [1488, 760, 288, 1218, 1744]
    batches = np.stack([np.argsort(shuffle.shuffled(hash((key, 1)) % 2**64)) // 100 for key in range(400)])
    together = (batches[:, :100, None] == batches[:, None, 100:200]).mean(axis=0)
    assert together.mean() == pytest.approx(0.099, abs=0.002)
    assert together.std() == pytest.approx((0.099 * 0.901 / 400) ** 0.5, rel=0.1)


def test_a_checkpoints_encoder_replaces_a_fresh_one_and_needs_no_training_file(people, tmp_path, whole):
    people().to_csv(path := tmp_path / "people.csv")
    module, new = TabularDataModule(path, "bought"), people(30, seed=5)
    trainer, model = quiet_trainer(max_epochs=1), model_for(module)
    trainer.fit(model, module)
    trainer.save_checkpoint(checkpoint := tmp_path / "last.ckpt")
    expected = model.eval()(*module.encoder.encode(new)[:2])
    path.unlink()

    other = TabularDataModule(people(seed=9).assign(country="FR"), "bought", predict=new)
    assert not torch.equal(whole(other, "predict").numeric, module.encoder.encode(new).numeric)
    restored = TabularDataModule.load_from_checkpoint(checkpoint, predict=new.drop(columns="bought"), weights_only=True)
    for module in (other, restored):
        outputs = quiet_trainer().predict(model, module, ckpt_path=checkpoint)
        torch.testing.assert_close(torch.cat(outputs), expected)
        assert module.decode(outputs).tolist() == [["no", "yes"][code] for code in expected.argmax(1)]
    with pytest.raises(ResumeError, match="trained on the target"):
        quiet_trainer().validate(model, TabularDataModule(people(), "member"), ckpt_path=checkpoint)


def test_one_module_serves_several_fits_and_follows_new_data(people, whole):
    module = TabularDataModule(people(), "bought")
    for frame in (module.data, module.data, people(300, seed=1)):
        if frame is not module.data:
            module.data = frame
        quiet_trainer(max_epochs=1).fit(model_for(module), datamodule=module)
        assert torch.equal(whole(module, "val").numeric, whole(TabularDataModule(frame, "bought"), "val").numeric)


def test_each_fold_fits_its_own_rows(people, whole):
    folds = list(TabularDataModule(people(), "bought", folds=3).each_fold())
    assert all(whole(fold).numeric[:, :2].mean(0).abs().max() < 1e-6 for fold in folds)


def test_balanced_sampling_goes_by_the_target(whole):
    module = TabularDataModule(pd.DataFrame({"x": range(1000), "y": [1] * 50 + [0] * 950}), "y", sampler="balanced")
    assert whole(module).target.float().mean() == pytest.approx(0.5, abs=0.06)


def test_noise_and_mixup_repeat_and_leave_the_stored_rows_and_validation_alone(people, whole):
    class Mixed(TabularDataModule):
        def augment_batch(self, batch, generator):
            share = torch.rand((), generator=generator)
            numeric, target = (values.lerp(values.roll(1, 0), share) for values in (batch.numeric, batch.target))
            return batch.replace(numeric=numeric, target=target)

    def noise(batch):
        batch.numeric += torch.randn_like(batch.numeric)
        return batch

    plain, mixed = TabularDataModule(people(), "income"), Mixed(people(), "income", batch_transforms=noise)
    second = list(mixed.train_dataloader())[1]
    assert all(map(torch.equal, second, mixed.batch_at(0, 1)))
    assert [torch.equal(*pair) for pair in zip(second, plain.batch_at(0, 1), strict=True)] == [False, True, False]
    assert all(map(torch.equal, whole(mixed, "val"), whole(plain, "val")))


def test_a_subclass_may_read_a_dataframe_and_augment_single_rows(people, whole):
    class Doubled(TabularDataModule):
        def read(self, data):
            return people(data)

        def augment(self, sample, rng):
            return {**sample, "numeric": sample["numeric"] * 2}

    got, plain = whole(Doubled(40, "bought", num_workers=0)), whole(TabularDataModule(people(40), "bought"))
    assert all(map(torch.equal, [*got, got.ids], [plain.numeric * 2, plain.categorical, plain.target, plain.ids]))


def test_only_numeric_follows_the_precision(people):
    class Checked(tabular.EmbeddingMLP):
        def validation_step(self, batch):
            self.types = [value.dtype for value in (*batch, batch.weight)]

    module = TabularDataModule(people().assign(w=1), "income", weight="w")
    model = Checked(module.num_numeric, module.cardinalities, None)
    quiet_trainer(precision="bf16-true").validate(model, module)
    assert model.types == [torch.bfloat16, torch.int64, torch.float32, torch.float32]


@pytest.fixture
def run_example(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])
    quiet = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false"]
    return lambda name, *more: tabular.main(["fit", f"--config={EXAMPLES / name}.yaml", *quiet, *more])


def test_the_example_learns_from_yaml(run_example, people):
    people(600).dropna().rename(columns={"bought": "Survived"}).to_csv("titanic-train.csv")
    assert run_example("tabular").trainer.callback_metrics["accuracy"] > 0.9


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("name", ["tabular", "tabular_adult", "tabular_bikes"])
def test_the_examples_score_about_as_well_as_scikit_learn(run_example, real_data, whole, name):
    for path in (real_data / "tables").iterdir():
        Path(path.name).symlink_to(path)
    metrics = run_example(name).trainer.callback_metrics
    module = TabularDataModule(**yaml.safe_load((EXAMPLES / f"{name}.yaml").read_text())["data"], encode="one_hot")
    train, val = whole(module), whole(module, "val")
    peer = neural_network.MLPClassifier if module.classes else neural_network.MLPRegressor
    fitted = peer(early_stopping=len(train.ids) > 1000, random_state=0).fit(train.numeric, train.target)
    ours = metrics["accuracy"] if module.classes else 1 - metrics["squared_error"] / val.target.var()
    theirs = fitted.score(val.numeric, val.target)
    print(f"{name}: {ours:.3f}, scikit-learn {theirs:.3f}")
    assert ours > theirs - 0.03


def test_a_target_that_float32_would_flatten_must_be_scaled():
    frame = pd.DataFrame({"x": np.linspace(0, 1, 100), "y": 1.7e9 + np.arange(100)})
    with pytest.raises(DataError, match=r"steps of 128\. Pass scale_target=True"):
        TabularDataModule(frame, "y").train_dataloader().batch_at(0, 0)
    batch = TabularDataModule(frame, "y", scale_target=True).batch_at(0, 0)
    assert len(batch.target.unique()) == len(batch.ids)
