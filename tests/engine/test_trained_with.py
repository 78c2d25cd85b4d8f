import copy

import lightning.pytorch as pl
import pandas as pd
import PIL.Image
import pytest
import torch

import lightning_data_kit as ldk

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
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    return pl.Trainer(max_steps=steps, accelerator="cpu", **quiet)


@pytest.mark.parametrize("kind", FOLDED)
def test_a_model_is_refused_the_encoding_of_another_fold(kind):
    first, second, _ = FOLDED[kind]().each_fold()
    trainer().fit(model := Echo(), first)
    (expected,) = trainer().predict(model, first)
    assert trainer().predict(model, FOLDED[kind]())[0].equal(expected)
    for stage in (trainer().predict, trainer().validate):
        with pytest.raises(ldk.ResumeError, match="than the one that the model was fitted with"):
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


def test_a_folder_that_lacks_a_class_is_not_scored_with_shifted_numbers(tmp_path):
    def folder(classes):
        for name in classes:
            (place := tmp_path / classes / name).mkdir(parents=True)
            for number in range(5):
                PIL.Image.new("RGB", (8, 8), (ord(name), number * 40, 0)).save(place / f"{number}.png")
        return ldk.ImageClassificationDataModule(tmp_path / classes, image_size=8, num_workers=0)

    trainer().fit(model := Echo(), folder("abc"))
    with pytest.raises(ldk.ResumeError, match="other class numbers"):
        trainer().validate(model, folder("bc"))
    assert trainer().validate(model, folder("ab"))
    assert trainer().validate(model, folder("cx"))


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
