import copy
import warnings

import lightning.pytorch as pl
import pandas as pd
import PIL.Image
import pytest
import pytorch_lightning
import torch

import lightning_data_kit as ldk
from tests import kinds
from tests.golden.cases import case, write_data
from tests.golden.test_golden import STATES, stored
from tests.helpers import quiet_trainer

ROWS = pd.DataFrame({"size": [n * n / 7 for n in range(60)], "town": list("bcd") * 20, "sold": ["yes", "no"] * 30})
TEXTS = pd.DataFrame({"text": [f"word{n % 20} and word{n}" for n in range(60)], "label": ["yes", "no"] * 30})
SERIES = pd.DataFrame({"step": range(60), "units": [n * n / 7 for n in range(60)]})
FOLDED = {
    "table": lambda: ldk.TabularDataModule(ROWS, "sold", folds=3, predict=ROWS[:5]),
    "text": lambda: ldk.TextDataModule(TEXTS, "text", "label", folds=3, predict=TEXTS[:5]),
    "series": lambda: ldk.TimeSeriesDataModule(SERIES, "step", "units", history=4, horizon=2, folds=3, predict=True),
}


class Echo(pl.LightningModule):
    def __init__(self, size=1):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(size))
        self.unused = torch.nn.LazyLinear(1, bias=False) if size == 1 else None

    def training_step(self, batch):
        return self.weight.sum()

    def predict_step(self, batch):
        return next(iter(batch)).clone()

    validation_step = test_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD([self.weight], 0.1)


def trainer(steps=1):
    return quiet_trainer(max_steps=steps)


@pytest.mark.parametrize("kind", FOLDED)
def test_a_model_is_refused_the_encoding_of_another_fold(kind):
    first, second, _ = FOLDED[kind]().each_fold()
    trainer().fit(model := Echo(), first)
    (expected,) = trainer().predict(model, first)
    assert trainer().predict(model, FOLDED[kind]())[0].equal(expected)
    for stage in (trainer().predict, trainer().validate):
        with pytest.raises(ldk.ResumeError, match="than the model was trained with"):
            stage(model, second)

    assert not trainer().predict(copy.copy(model), second)[0].equal(expected)
    second.load_state_dict(first.state_dict())
    assert trainer().predict(model, second)[0].equal(expected)


def test_a_model_with_other_weights_or_a_later_fit_goes_with_another_datamodule():
    first, second, third = FOLDED["table"]().each_fold()
    trainer().fit(model := Echo(), first)
    trainer().fit(model, second)
    assert trainer().predict(model, second)
    with pytest.raises(ldk.ResumeError):
        trainer().predict(model, first)
    model.load_state_dict({"weight": torch.ones(1)}, strict=False)
    assert trainer().predict(model, third)


def test_a_model_that_a_trainer_has_restored_goes_with_that_checkpoint(tmp_path):
    first, second, _ = FOLDED["table"]().each_fold()
    (fitter := trainer()).fit(Echo(2), first)
    fitter.save_checkpoint(path := tmp_path / "best.ckpt")
    trainer().fit(model := Echo(2), second)
    trainer().validate(model, FOLDED["table"](), ckpt_path=path)
    assert trainer().predict(model, first)
    with pytest.raises(ldk.ResumeError, match="other scales or category codes"):
        trainer().predict(model, second)


def test_a_folder_with_other_classes_is_not_scored_with_shifted_numbers(tmp_path):
    def folder(classes):
        for name in classes:
            (place := tmp_path / classes / name).mkdir(parents=True)
            for number in range(5):
                PIL.Image.new("RGB", (8, 8), (ord(name), number * 40, 0)).save(place / f"{number}.png")
        return ldk.ImageClassificationDataModule(tmp_path / classes, image_size=8, num_workers=0)

    trainer().fit(model := Echo(), folder("abc"))
    for classes in ("bc", "abx", "0abc", "cx"):
        with pytest.raises(ldk.ResumeError, match="other class numbers"):
            trainer().validate(model, folder(classes))
    assert trainer().validate(model, folder("ab"))
    with pytest.warns(match="trained on the classes a, b, c, but its outputs will be taken for x, y"):
        assert trainer().validate(model, folder("xy"))


def test_a_model_sized_by_grown_data_is_told_how_to_resume(tmp_path):
    before = ldk.TabularDataModule(ROWS, "sold")
    (first := trainer()).fit(Echo(before.cardinalities), before)
    first.save_checkpoint(path := tmp_path / "last.ckpt")
    grown = pd.concat([ROWS, ROWS[:20].assign(town="a")])
    fresh = ldk.TabularDataModule(grown, "sold")
    with pytest.raises(RuntimeError, match=r"(?s)size mismatch.*TabularDataModule\.load_from_checkpoint"):
        trainer(2).fit(Echo(fresh.cardinalities), fresh, ckpt_path=path)

    loaded = ldk.TabularDataModule.load_from_checkpoint(path, data=grown, on_resume_conflict="next_epoch")
    (second := trainer(2)).fit(Echo(loaded.cardinalities), loaded, ckpt_path=path)
    assert second.global_step == 2


def loaded(module, path):
    """Return a model that was fitted with a DataModule, as another process would load it."""
    (fitter := trainer()).fit(Echo(2), module)
    fitter.save_checkpoint(path)
    return Echo.load_from_checkpoint(path, size=2)


def test_a_loaded_model_is_refused_a_refit_on_grown_data(tmp_path):
    def module(rows):
        return ldk.TabularDataModule(rows, "sold", test=0.2, predict=ROWS[:5])

    model, grown = (
        loaded(module(ROWS), path := tmp_path / "last.ckpt").double(),
        pd.concat([ROWS, ROWS[:20].assign(size=-1.0)]),
    )
    (expected,) = trainer().predict(model, module(ROWS))
    for stage in (trainer().predict, trainer().validate, trainer().test):
        with pytest.raises(ldk.ResumeError, match="other scales or category codes"):
            stage(model, module(grown))
    with pytest.raises(ldk.ResumeError, match="other scales or category codes"):
        trainer().test(model, module(grown).test_dataloader())
    rebuilt = ldk.TabularDataModule.load_from_checkpoint(path, data=grown, predict=ROWS[:5])
    assert trainer().predict(model, rebuilt)[0].equal(expected) and trainer().test(model, rebuilt)
    assert trainer().predict(model, module(grown), ckpt_path=path)[0].equal(expected)
    trainer().fit(model, tuned := module(grown))
    assert trainer().test(model, tuned)


@pytest.mark.parametrize("kind", kinds.KINDS)
def test_a_loaded_model_is_not_scored_on_samples_that_it_trained_on(kind, tmp_path):
    def module(**arguments):
        return kinds.make(kind, tmp_path, num_workers=0, **arguments)

    kinds.write_data(tmp_path)
    model = loaded(module(), tmp_path / "last.ckpt")
    assert trainer().validate(model, module())
    with pytest.raises(ldk.ResumeError, match="than the model was trained with"):
        trainer().validate(model, module(val=0.4))


def test_images_that_are_split_anew_are_refused_in_any_wrapping(tmp_path):
    def module(rows, **arguments):
        return ldk.ImageClassificationDataModule(rows, tmp_path / "images", image_size=8, num_workers=0, **arguments)

    rows = pd.read_csv(kinds.write_data(tmp_path) / "classes.csv")
    model = loaded(first := module(rows), tmp_path / "last.ckpt")
    fewer = rows.drop(first.indices("val")[1:])
    for stage, data in (
        (trainer().validate, module(fewer)),
        (trainer().validate, module(fewer, split_seed=3)),
        (trainer().predict, module(fewer, predict="val")),
        (trainer().validate, ldk.CombinedDataModule({"images": module(fewer)})),
    ):
        with pytest.raises(ldk.ResumeError, match="another val split"):
            stage(model, data)
    assert trainer().validate(model, module(rows[::-1]))
    assert trainer().validate(model, module(fewer, val=rows.iloc[first.indices("val")[1:]]))


def test_a_loaded_model_is_warned_of_other_preprocessing(tmp_path):
    def module(**arguments):
        return ldk.ImageClassificationDataModule(
            tmp_path / "classes.csv", tmp_path / "images", image_size=8, num_workers=0, **arguments
        )

    kinds.write_data(tmp_path)
    model = loaded(module(normalize="imagenet"), tmp_path / "last.ckpt")
    with pytest.warns(match="trained with normalize=.*evaluates with normalize=None"):
        trainer().validate(model, module())
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*trained with")
        assert trainer().validate(model, module(normalize="imagenet"))


def test_a_loaded_model_is_scored_on_another_dataset(tmp_path):
    def pictures(name, shades):
        for shade in shades:
            (folder := tmp_path / name / "ab"[shade % 2]).mkdir(parents=True, exist_ok=True)
            PIL.Image.new("RGB", (8, 8), shade).save(folder / f"{shade - shades[0]}.png")
        return ldk.ImageClassificationDataModule(tmp_path / name, image_size=8, num_workers=0)

    model = loaded(pictures("here", range(20)), tmp_path / "last.ckpt")
    with pytest.warns(match="not found in this data"):
        assert trainer().validate(model, pictures("there", range(100, 130)))
    model = loaded(ldk.DatasetDataModule(range(50), num_workers=0), tmp_path / "last.ckpt")
    assert trainer().validate(model, ldk.DatasetDataModule(range(100, 160), val=0.5, num_workers=0))
    model = loaded(ldk.DatasetDataModule([ldk.Part(range(50), name="a")], num_workers=0), tmp_path / "last.ckpt")
    assert trainer().validate(model, ldk.DatasetDataModule([ldk.Part(range(100, 160), name="b")], num_workers=0))


def test_a_model_of_pytorch_lightning_is_known_too(tmp_path):
    class Twin(pytorch_lightning.LightningModule):
        def validation_step(self, batch):
            pass

    torch.save(
        {"state_dict": {}, "pytorch-lightning_version": pl.__version__, "data": ldk.DataModule(range(50)).state_dict()},
        tmp_path / "last.ckpt",
    )
    runner = pytorch_lightning.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False)
    with pytest.warns(match="no parameters"):
        model = Twin.load_from_checkpoint(tmp_path / "last.ckpt")
    with pytest.raises(ldk.ResumeError, match="another val split"):
        runner.validate(model, ldk.DataModule(range(50), val=0.4, num_workers=0))


@pytest.fixture(scope="module")
def golden_data(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("golden"))


@pytest.mark.parametrize("name", STATES)
def test_a_model_of_an_earlier_release_is_scored_on_its_unchanged_data(name, golden_data, tmp_path):
    checkpoint = {"state_dict": Echo(2).state_dict(), "pytorch-lightning_version": pl.__version__}
    torch.save(checkpoint | {"data": stored(name)["state"]}, tmp_path / "last.ckpt")
    with case(name.partition(".")[0], golden_data) as make:
        assert trainer().validate(Echo.load_from_checkpoint(tmp_path / "last.ckpt", size=2), make())


def test_the_same_token_ids_need_not_come_with_the_same_counts(tmp_path):
    model = loaded(first := ldk.TextDataModule(TEXTS, "text", "label"), tmp_path / "last.ckpt")
    vocab = ldk.Vocab.from_tokens(first.vocab.itos, pad="<pad>", unk="<unk>")
    assert trainer().validate(model, ldk.TextDataModule(TEXTS, "text", "label", vocab=vocab))


def test_a_centered_column_may_be_summed_in_another_order(tmp_path):
    def module(rows):
        return ldk.TabularDataModule(rows, "sold", val=ROWS[:6])

    rows = ROWS.assign(size=ROWS["size"] - ROWS["size"].mean())
    model = loaded(module(rows), tmp_path / "last.ckpt")
    assert trainer().validate(model, module(rows[::-1]))
