"""Arguments as other people's projects pass them, and as checkpoints, loggers and help() show them."""

import inspect
import pydoc
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
import torch
import yaml
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger
from omegaconf import OmegaConf
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import lightning_data_kit as ldk
from tests.helpers import Model, Numbers, Rows, quiet_trainer
from tests.kinds import SAMPLES, Watcher, digest, make, write_data

SEQUENCES = [tuple, np.array, pd.Index, pd.Series, OmegaConf.create, lambda items: dict.fromkeys(items).keys()]
MODULES = [it for name in ldk.__all__ if name.endswith("DataModule") and (it := getattr(ldk, name))]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_data(tmp_path_factory.mktemp("data"))


def through_checkpoint(module, path):
    trainer = quiet_trainer(max_steps=1, limit_val_batches=0)
    trainer.fit(Watcher(), module)
    trainer.save_checkpoint(path)
    assert module.state_dict()["unsaved"] == []
    return type(module).load_from_checkpoint(path, weights_only=True)


@pytest.mark.parametrize("container", SEQUENCES)
def test_any_sequence_trains_as_a_list_does_and_is_saved(container, folder, tmp_path):
    def built(kind):
        lists = {"val": [3, 1, 8], "classes": [1, 0], "drop": ["words"], "numeric": ["size"]}
        given = {name: kind(items) for name, items in lists.items()}
        files = [str(folder / "rows.csv")]
        return ldk.TabularDataModule(files if kind is pd.Series else kind(files), "odd", **given)

    for module in (given := built(container), through_checkpoint(given, tmp_path / "last.ckpt")):
        assert (module.classes, sorted(module.indices("val"))) == ([1, 0], [1, 3, 8])
        assert digest(module.batch_at(0, 0)) == digest(built(list).batch_at(0, 0))


def test_a_nested_config_with_interpolations_is_resolved_and_saved(folder, tmp_path):
    plain = {"image_size": [16, 32], "normalize": [[0.5] * 3, [0.25] * 3], "num_workers": 0}
    data = {**plain, "image_size": ["${side}", 32], "annotations": [{"data": "${root}/boxes.csv", "name": "all"}]}
    config = OmegaConf.create({"side": 16, "root": str(folder), "scale": [0.5, 1.5], "data": data})
    module = ldk.DetectionDataModule(**config.data, train_transforms=ldk.Augment(scale=config.scale))
    expected = ldk.DetectionDataModule(
        [ldk.Part(folder / "boxes.csv", name="all")], **plain, train_transforms=ldk.Augment(scale=(0.5, 1.5))
    )
    assert digest(through_checkpoint(module, tmp_path / "last.ckpt").batch_at(0, 0)) == digest(expected.batch_at(0, 0))


def test_objects_survive_a_config_that_holds_them_as_hydra_makes_it(folder):
    augment = ldk.Augment(hflip=0.5, scale=(0.5, 1.5), rotate=10, rand_augment=True)
    config = OmegaConf.create(
        {"train_transforms": [augment], "tiles": ldk.Tiles((8, 16))}, flags={"allow_objects": True}
    )
    expected = make("detection", folder, train_transforms=augment, tiles=ldk.Tiles((8, 16)))
    assert digest(make("detection", folder, **config).batch_at(0, 0)) == digest(expected.batch_at(0, 0))


@pytest.mark.parametrize("convert", ["none", "all"])
def test_hydra_builds_what_python_does_and_it_is_saved(convert, folder, tmp_path):
    data = {
        "_target_": "lightning_data_kit.DetectionDataModule",
        "annotations": [{"_target_": "lightning_data_kit.Part", "data": "${root}/boxes.csv", "weight": 2}],
        "image_size": [16, 32],
        "label_map": {"square": "box"},
        "train_transforms": [{"_target_": "lightning_data_kit.Augment", "hflip": 0.5, "scale": [0.8, 1.2]}],
        "num_workers": 0,
    }
    config = OmegaConf.create({"root": str(folder), "data": data})
    module = pytest.importorskip("hydra.utils").instantiate(config.data, _convert_=convert)
    expected = ldk.DetectionDataModule(
        [ldk.Part(folder / "boxes.csv", weight=2)],
        image_size=(16, 32),
        label_map={"square": "box"},
        train_transforms=ldk.Augment(hflip=0.5, scale=(0.8, 1.2)),
    )
    assert digest(through_checkpoint(module, tmp_path / "last.ckpt").batch_at(0, 0)) == digest(expected.batch_at(0, 0))


def test_mappings_ranges_and_weights_are_saved(folder, tmp_path):
    given = {"label_map": MappingProxyType({0: "even"}), "val": range(4), "sampler": np.ones(SAMPLES)}
    again = through_checkpoint(make("text", folder, **given), tmp_path / "last.ckpt")
    assert (again.classes, again.val, set(again.sampler)) == (["1", "even"], [0, 1, 2, 3], {1.0})


def test_parts_tiles_and_assignments_take_any_container(folder):
    assert ldk.Tiles(np.array([8, 16])).to_config()["size"] == [8, 16]
    part = ldk.Part(OmegaConf.create(["a.csv"]), label_map=pd.Series({"van": "car"}))
    assert (type(part.data), part.label_map) == (list, {"van": "car"})
    module = make("detection", folder, num_workers=0)
    module.image_size = OmegaConf.create([16, 32])
    assert module.batch_at(0, 0).images.shape[2:] == (16, 32)
    assert type(module.hparams.image_size) is list


@pytest.mark.parametrize("data", [range(20), np.arange(20), np.ones((20, 3)), torch.ones(20), Rows(20)])
def test_datasets_stay_as_they_are(data):
    module = ldk.DatasetDataModule(data, predict=data)
    assert module.data is data and module.predict is data
    assert module.state_dict()["unsaved"] == ["data", "predict"]


def test_a_subclass_keeps_its_own_config():
    class Configured(ldk.DataModule):
        def __init__(self, cfg, sizes):
            super().__init__(cfg, val=cfg.val)

        def read(self, data):
            return Rows(data.length)

    config = OmegaConf.create({"length": 10, "val": [1, 2]})
    module = Configured(config, config.val)
    assert (module.indices("val").tolist(), dict(module.hparams)) == ([1, 2], {"sizes": [1, 2]})
    assert module.state_dict()["unsaved"] == ["cfg"]


@pytest.mark.parametrize(
    ("name", "advice"),
    [
        ("batchsize", "Did you mean 'batch_size'"),
        ("val_split", "Did you mean 'val'"),
        ("img_size", "Did you mean 'image_size'"),
        ("pin_memory", "Leave it out"),
        ("persistent_workers", "Leave it out"),
        ("transform", "train_transforms="),
        ("data_dir", "first argument, 'annotations'"),
        ("zzz", "help"),
    ],
)
def test_other_libraries_names_get_advice(name, advice):
    for data in ([], ["boxes.csv"]):
        with pytest.raises(TypeError, match=f"DetectionDataModule has no argument '{name}'.*{advice}"):
            ldk.DetectionDataModule(*data, **{name: 1})


@pytest.mark.parametrize("cls", [*MODULES, Numbers])
def test_the_signature_shows_the_shared_arguments(cls):
    parameters = inspect.signature(cls).parameters
    assert ("batch_size" in parameters) == (cls is not ldk.CombinedDataModule)
    assert parameters["on_resume_conflict"].default == "raise"
    assert "data" not in list(parameters)[1:]
    assert "on_resume_conflict" in pydoc.plain(pydoc.render_doc(cls)).partition("Method resolution")[0]


class Tuned(Model):
    def __init__(self, batch_size=7, seed="own"):
        super().__init__()
        self.save_hyperparameters()


class Private(Numbers):
    def __init__(self, url, api_key, rows, **kwargs):
        super().__init__(30, **kwargs)
        self.save_hyperparameters()


@pytest.mark.parametrize("logger_class", [CSVLogger, TensorBoardLogger])
def test_settings_reach_the_logger_beside_the_models_and_without_secrets(logger_class, tmp_path):
    url = "https://me:hunter2@localhost/rows.csv?X-Amz-Signature=hunter2"
    module = Private(url, "hunter2", ["hunter2"] * 200, batch_size=4, storage_options={"key": "hunter2"})
    module.predict = ["hunter2"]
    trainer = quiet_trainer(logger=logger_class(tmp_path), max_steps=1, log_every_n_steps=1)
    trainer.fit(Tuned(), module)
    logged = yaml.safe_load(next(tmp_path.rglob("hparams.yaml")).read_text())
    assert (logged["batch_size"], logged["seed"], logged["data/batch_size"], logged["data/val"]) == (7, "own", 4, 0.2)
    assert logged["data/seed"] == module.state_dict()["seed"]
    assert not any(b"hunter2" in file.read_bytes() for file in tmp_path.rglob("*") if file.is_file())
    assert module.hparams_initial["batch_size"] == 4
    if logger_class is TensorBoardLogger:
        events = EventAccumulator(trainer.logger.log_dir).Reload()
        session = events.PluginTagToContent("hparams")["_hparams_/session_start_info"]
        assert b"data/batch_size" in session and b"own" in session


def test_secrets_are_told_in_any_spelling(tmp_path):
    class Remote(Numbers):
        def __init__(self, accessToken, aws_access_key_id, pwd, database, headers, author, max_tokens):
            super().__init__()

    headers = {"Authorization": "Basic hunter2", "X-Api-Key": "hunter2", "Accept": "text/csv"}
    module = Remote("hunter2", "hunter2", "hunter2", "host=db password=hunter2", headers, "Ann", 9)
    quiet_trainer(logger=CSVLogger(tmp_path), max_steps=1, log_every_n_steps=1).fit(Tuned(), module)
    text = next(tmp_path.rglob("hparams.yaml")).read_text()
    assert "hunter2" not in text and all(kept in text for kept in ("text/csv", "author: Ann", "max_tokens: 9"))


def test_a_subclass_can_keep_its_settings_from_the_logger(tmp_path):
    class Silent(Numbers):
        def __init__(self):
            super().__init__()
            self.save_hyperparameters(logger=False)

    quiet_trainer(logger=CSVLogger(tmp_path), max_steps=1, log_every_n_steps=1).fit(Tuned(), Silent())
    assert yaml.safe_load(next(tmp_path.rglob("hparams.yaml")).read_text()) == {"batch_size": 7, "seed": "own"}
