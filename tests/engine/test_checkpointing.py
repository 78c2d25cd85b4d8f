"""What a checkpoint holds of a DataModule, and rebuilding one from it."""

import json
import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from lightning.pytorch.cli import LightningCLI
from lightning.pytorch.loggers import CSVLogger

from lightning_data_kit import DataModule, ResumeError
from tests.helpers import Model, Numbers, Rows, ids_of, quiet_trainer


def save(folder, module, **arguments):
    trainer = quiet_trainer(max_steps=2, **arguments)
    trainer.fit(Model(), module)
    trainer.save_checkpoint(folder / "a.ckpt")
    return folder / "a.ckpt"


def resumed(module, path):
    model = Model()
    quiet_trainer(max_epochs=1).fit(model, module, ckpt_path=path)
    return [ids for _, ids in model.trained]


REST = ids_of(Numbers(batch_size=4).train_dataloader())[2:]


class Anything(DataModule):
    def __init__(self, table, where=None, **kwargs):
        super().__init__(table, num_workers=0, **kwargs)
        self.save_hyperparameters()

    def read(self, data):
        return Rows(len(data))


@pytest.mark.slow
def test_state_is_small_and_safe_whatever_the_arguments(tmp_path):
    table = pd.DataFrame({"a": np.arange(100_000)})
    arguments = {"where": Path("data"), "batch_size": np.int64(4), "train_transforms": lambda sample: sample}
    path = save(tmp_path, Anything(table, **arguments))
    checkpoint = torch.load(path, weights_only=True)
    assert checkpoint["datamodule_hyper_parameters"] == {"where": "data", "batch_size": 4}
    assert len(pickle.dumps(checkpoint["Anything"])) < 1500
    with pytest.raises(ResumeError, match="could not hold table, train_transforms"):
        Anything.load_from_checkpoint(path)
    assert Anything.load_from_checkpoint(path, table=table, train_transforms=None).batch_size == 4


def test_prediction_needs_none_of_the_training_arguments(tmp_path):
    path = save(tmp_path, Anything(pd.DataFrame({"a": range(99)}), train_transforms=lambda sample: sample))
    module = Anything.load_from_checkpoint(path, predict="abc")
    assert quiet_trainer().predict(Model(), datamodule=module, ckpt_path=path)[0].tolist() == [0, 1, 2]
    with pytest.raises(ResumeError, match="could not hold"):
        module.train_dataloader()


def everything_written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("url", ["s3://me:SECRET@bucket/a", "https://host/a?Signature=SECRET"])
def test_no_credentials_are_saved_or_logged(tmp_path, url):
    module = Anything(url * 9, where=[url], storage_options={"client_kwargs": {"token": "SECRET"}}, val=url)
    save(tmp_path, module, logger=CSVLogger(tmp_path), log_every_n_steps=1)
    assert list(tmp_path.rglob("hparams.yaml"))
    assert b"SECRET" not in everything_written(tmp_path)


def cli(folder, *arguments, **options):
    trainer = {"max_steps": 2, "accelerator": "cpu", "default_root_dir": str(folder), "enable_progress_bar": False}
    return LightningCLI(Model, args=["fit", f"--trainer={json.dumps(trainer)}", *arguments], **options)


def double(sample):
    return {**sample, "x": 2 * sample["x"]}


@pytest.mark.parametrize("subclass_mode", [False, True])
def test_the_cli_round_trip(tmp_path, subclass_mode):
    data = {"length": 40, "batch_size": 4, "num_workers": 0, "val": [1, 2], "storage_options": {"key": "SECRET"}}
    data |= {"sampler": "torch.utils.data.SequentialSampler", "train_transforms": [f"{__name__}.double"]}
    if subclass_mode:
        data = {"class_path": "tests.helpers.Numbers", "init_args": data}
    run = cli(tmp_path, f"--data={json.dumps(data)}", datamodule_class=None if subclass_mode else Numbers)
    assert run.model.trained == [(0, [0, 3, 4, 5]), (0, [6, 7, 8, 9])]
    assert "storage_options" in next(tmp_path.rglob("config.yaml")).read_text()
    assert b"SECRET" not in everything_written(tmp_path)
    module = DataModule.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")), storage_options=None)
    assert torch.equal(module.batch_at(1, 1)["x"], run.datamodule.batch_at(1, 1)["x"])


@pytest.mark.parametrize(
    ("text", "first"),
    [
        ("{class_path: torch.utils.data.RandomSampler, init_args: {num_samples: 3}}", 3),
        ("[1, 0, 0, 0, 0, 0]", 6),
        ("torch.utils.data.RandomSampler", 6),
        ("{class_path: torch.utils.data.SubsetRandomSampler, init_args: {indices: [1, 2]}}", 2),
        (
            "{class_path: torch.utils.data.WeightedRandomSampler, init_args: {weights: [1,1,1,1,1,1], num_samples: 4}}",
            4,
        ),
    ],
)
def test_samplers_in_yaml(tmp_path, text, first):
    run = cli(tmp_path, "--data.length=6", "--data.val=null", f"--data.sampler={text}", datamodule_class=Numbers)
    assert len(run.model.trained[0][1]) == first
    loaded = Numbers.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")))
    assert loaded.batch_at(0, 0)["id"].tolist() == run.model.trained[0][1]


class Described(Numbers):
    def read(self, data):
        return Rows(data, labels=np.arange(data) % 2, columns={"id": np.arange(data) // 3, "type": np.arange(data) % 2})


def third(index):
    return index // 3


@pytest.mark.parametrize("group_by", ["id", f"{__name__}.third"])
def test_columns_and_functions_in_yaml(tmp_path, group_by):
    arguments = f"--data.group_by={group_by}", "--data.stratify=type", "--data.sampler=balanced"
    cli(tmp_path, *arguments, datamodule_class=Described)
    loaded = Described.load_from_checkpoint(next(tmp_path.rglob("*.ckpt")))
    assert (loaded.group_by, loaded.stratify, loaded.sampler) == (group_by, "type", "balanced")
    assert np.array_equal(loaded.indices("val"), Described(group_by=third, stratify="type").indices("val"))


def test_help_shows_the_shared_arguments(tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli(tmp_path, "--help", datamodule_class=Numbers)
    shown = " ".join(capsys.readouterr().out.split())
    assert "--data.length" in shown
    assert "--data.split_seed SPLIT_SEED The seed of the splits" in shown


class Renamed(Numbers):
    pass


class Forgetful(Numbers):
    """Overrides Lightning's hooks without calling the library's."""

    def setup(self, stage):
        pass

    def state_dict(self):
        return {"own": 1}

    def load_state_dict(self, state):
        self.own = state["own"]


def test_a_renamed_subclass_finds_the_state(tmp_path):
    path = save(tmp_path, Numbers(batch_size=4))
    assert resumed(Renamed(batch_size=4), path) == REST
    assert type(DataModule.load_from_checkpoint(path)) is Numbers
    assert ids_of(Renamed.load_from_checkpoint(path).train_dataloader()) == REST


def test_a_renamed_subclass_finds_it_in_a_checkpoint_of_weights(tmp_path):
    trainer = quiet_trainer(max_steps=1)
    trainer.fit(Model(), Numbers())
    trainer.save_checkpoint(tmp_path / "a.ckpt", weights_only=True)
    with pytest.raises(ResumeError, match=r"val: saved 0.2, now 0.5"):
        quiet_trainer().validate(Model(), datamodule=Renamed(val=0.5), ckpt_path=tmp_path / "a.ckpt")


def test_a_subclass_with_state_of_its_own_still_resumes(tmp_path):
    module = Forgetful(batch_size=4)
    assert resumed(module, save(tmp_path, Forgetful(batch_size=4))) == REST
    assert module.own == 1


def test_format_1_opens():
    module = Numbers(batch_size=4)
    module.load_state_dict(json.loads(Path(__file__).with_name("state-v1.json").read_text()))
    assert ids_of(module.train_dataloader()) == REST


def test_a_later_format_is_refused():
    with pytest.raises(ResumeError, match="Upgrade"):
        Numbers().load_state_dict(Numbers().state_dict() | {"version": 3})
