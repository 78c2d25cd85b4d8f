import functools
import multiprocessing
from pathlib import Path

import numpy as np
import PIL.Image
import pytest
from lightning.pytorch.cli import LightningCLI

from examples import datapipe_join, dataset, landmarks
from lightning_data_kit import Augment, DatasetDataModule, StreamDataModule
from lightning_data_kit.engine.content import content_digest
from lightning_data_kit.testing import check_datamodule, run_ranks
from tests.helpers import Model, Rows

EXAMPLES = Path(dataset.__file__).parent
QUIET = ["--trainer.accelerator=cpu", "--trainer.enable_progress_bar=false", "--data.num_workers=0"]


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.argv", ["example"])


@pytest.fixture
def photos():
    rows = ["image,label"]
    for number in range(60):
        color = ["red", "green", "blue"][number % 3]
        (folder := Path("photos", color)).mkdir(parents=True, exist_ok=True)
        PIL.Image.new("RGB", (40 + number, 50), color).save(folder / f"a.{number}.jpg")
        rows.append(f"{color}/a.{number}.jpg,{color}")
    Path("labels.csv").write_text("\n".join(rows[:-5]))


def fit(example, *arguments):
    name = example.__name__.rpartition(".")[2]
    return example.main(["fit", f"--config={EXAMPLES / name}.yaml", *QUIET, *arguments])


def test_a_torchvision_dataset_from_yaml_learns_and_comes_back_from_its_checkpoint(photos):
    cli = fit(dataset, "--trainer.max_epochs=12")
    assert cli.trainer.callback_metrics["val_accuracy"] == 1
    loaded = DatasetDataModule.load_from_checkpoint(cli.trainer.checkpoint_callback.best_model_path)
    assert content_digest(list(loaded.val_dataloader())) == content_digest(list(cli.datamodule.val_dataloader()))


def test_the_join_writes_shards_of_the_labeled_images_and_learns_from_them(photos):
    cli = fit(datapipe_join, "--trainer.max_epochs=12")
    assert cli.trainer.callback_metrics["val_accuracy"] == 1
    samples = [sample for split in ("train", "val") for sample in cli.datamodule.datapipe(split)]
    assert len(samples) == 55
    assert all(sample["image"][0, 0].argmax() == 2 - sample["cls"] for sample in samples)


def test_the_landmarks_model_learns():
    landmarks.draw_faces("faces", 80)
    assert fit(landmarks, "--trainer.max_epochs=15").trainer.callback_metrics["val_pixels"] < 3


def test_the_subclasses_own_arguments_show_in_the_help(capsys):
    with pytest.raises(SystemExit):
        landmarks.main(["fit", "--help"])
    shown = " ".join(capsys.readouterr().out.split())
    assert "--data.occlusion OCCLUSION The chance that a patch" in shown
    assert "--data.global_batch_size" in shown


def faces(**kwargs):
    augment = Augment(hflip=0.5, rotate=20, scale=0.1, keypoint_pairs=[(0, 1)])
    return landmarks.LandmarksDataModule(image_size=96, train_transforms=augment, **kwargs)


def test_landmarks_stay_on_their_features_and_keep_the_contract(tmp_path):
    landmarks.draw_faces(tmp_path, 30)
    make = functools.partial(faces, csv=str(tmp_path / "landmarks.csv"))
    for images, targets in make(num_workers=0).train_dataloader():
        for image, points in zip(images, targets["keypoints"].round().long(), strict=True):
            assert np.allclose(image[:, points[:, 1], points[:, 0]].T, [[1, 1, 1], [1, 1, 1], [1, 0, 0]], atol=0.02)
            assert points[0, 0] < points[1, 0]
    check_datamodule(functools.partial(make, occlusion=0.5), world_sizes=(2,))


def numbered():
    return map(Rows(0).__getitem__, range(30))


def test_hooks_work_in_spawned_workers(tmp_path):
    landmarks.draw_faces(tmp_path, 12)

    def run():
        multiprocessing.set_start_method("spawn", force=True)
        make = functools.partial(faces, csv=str(tmp_path / "landmarks.csv"), occlusion=1, val=None, batch_size=4)
        return [content_digest([list(b) for b in make(num_workers=count).train_dataloader()]) for count in (0, 1)]

    in_process, spawned = run_ranks(run, 1, timeout=200)[0]
    assert in_process == spawned


def test_a_generator_function_can_be_named_in_yaml(monkeypatch):
    monkeypatch.setattr("tests.helpers.numbered", numbered, raising=False)
    arguments = ["fit", "--data.data=tests.helpers.numbered", "--data.key=id", "--trainer.max_epochs=1", *QUIET]
    model = (cli := LightningCLI(Model, StreamDataModule, args=arguments)).model
    assert cli.datamodule.key == "id"
    assert len({*model.evaluated, *(index for _, ids in model.trained for index in ids)}) == 30
