import functools

import lightning.pytorch as pl
import pandas as pd
import pytest
import torch

from lightning_data_kit import LanguageModelDataModule, TextDataModule
from lightning_data_kit.testing import run_ranks
from tests.helpers import flat, quiet_trainer


class NotesIds(pl.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.steps = {}

    def training_step(self, batch):
        state = self.trainer.state
        self.steps.setdefault((state.fn.value, state.stage.value), []).append(batch.ids.tolist())
        return self.weight * batch[0].sum()

    validation_step = test_step = predict_step = training_step

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


@pytest.mark.parametrize("use_distributed_sampler", [True, False])
def test_two_ranks_share_every_stage_once_in_equal_steps(reviews, counting, use_distributed_sampler):
    texts = functools.partial(TextDataModule, reviews(101, 40), "text", "label", test=0.15, predict=reviews(9, 40))
    windows = functools.partial(LanguageModelDataModule, path := counting(333), 4, test=0.15, predict=path)
    makers = [
        functools.partial(texts, batch_size=4),
        functools.partial(texts, max_tokens=130),
        functools.partial(windows, batch_size=3, shuffle=False),
    ]

    def run(make):
        model, module = NotesIds(), make()
        trainer = quiet_trainer(max_epochs=2, devices=2, use_distributed_sampler=use_distributed_sampler)
        for stage in (trainer.fit, trainer.validate, trainer.test, trainer.predict):
            stage(model, datamodule=module)
        return model.steps

    for make, first, second in zip(makers, *run_ranks(lambda: list(map(run, makers)), 2, timeout=100), strict=True):
        assert len(first) == 5
        for (function, stage), steps in first.items():
            others, ids = second[function, stage], make().indices({"validate": "val"}.get(stage, stage)).tolist()
            assert len(steps) == len(others) and all(steps + others)
            assert sorted(flat(steps + others)) == sorted(ids * (2 if function == "fit" else 1))


@pytest.mark.parametrize("files", ["same", "changed", "gone"])
def test_another_process_numbers_tokens_and_classes_as_the_model_was_trained(reviews, tmp_path, files):
    data, path, new = tmp_path / "train.csv", tmp_path / "model.ckpt", {"text": [" ".join(f"w{n}" for n in range(45))]}
    pd.DataFrame(reviews()).to_csv(data, index=False)
    module, trainer = TextDataModule(data, "text", "label", val=None), quiet_trainer(max_epochs=1)
    trainer.fit(NotesIds(), datamodule=module)
    trainer.save_checkpoint(path)
    if files == "changed":
        pd.DataFrame({**reviews(seed=5), "label": ["a", "b", "c"] * 20}).to_csv(data, index=False)
    elif files == "gone":
        data.unlink()

    def run():  # with a hash seed of its own
        modules = [TextDataModule.load_from_checkpoint(path, predict=new), TextDataModule(data, "text", predict=new)]
        quiet_trainer().predict(NotesIds(), datamodule=modules[1], ckpt_path=path)
        modules += [TextDataModule(data, "text", "label", val=None, predict=new)] * (files == "same")
        return [(next(iter(it.predict_dataloader())).tokens.tolist(), it.classes) for it in modules]

    for found in run_ranks(run, 1, timeout=100)[0]:
        assert found == (module.encode(new["text"]).tokens.tolist(), ["neg", "pos"])
